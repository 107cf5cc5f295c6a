"""Whatever users do to their tensors between steps: torch's result, or a refusal by name.

Everything here runs on the native checks and on the Python ones.
"""

import weakref

import pytest
import torch

import truestep as ts
from tests.sameness import (
    assert_identical,
    assert_ran_on,
    assert_same,
    contents,
    parameters,
    set_gradients,
    train,
)
from truestep.engine import survey
from truestep.engine.survey import sharing_storage

NAMES = ["AdamW", "NAdam", "Lamb"]
SHAPES = [(6, 10), (6, 10), (2, 3, 4, 5)]


@pytest.fixture(autouse=True, params=["native", "python"])
def checks(request, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CHECKS", request.param)
    assert (survey.native_checks() is not None) == (request.param == "native")


def plain(name, params):
    if hasattr(torch.optim, name):
        return getattr(torch.optim, name)(params, foreach=False)
    return getattr(ts.optim, name)(params, foreach=False, fused=False)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def spaced(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def replace_data(change):
    return lambda param, state: setattr(param, "data", change(param.data))


def replace_grad(change):
    return lambda param, state: setattr(param, "grad", change(param.grad))


def replace_state(key, change):
    return lambda param, state: state.update({key: change(state[key])})


HARMLESS = {
    "new data": replace_data(lambda t: t * 2),
    "transposed data": replace_data(transposed),
    "spaced data": replace_data(spaced),
    "data at an offset": replace_data(
        lambda t: torch.cat([t.flatten(), t.flatten()])[1 : 1 + t.numel()].view_as(t)
    ),
    "transposed gradient": replace_grad(transposed),
    "expanded gradient": replace_grad(lambda t: t[:1].expand_as(t)),
    "new state": replace_state("exp_avg", lambda t: t + 1),
    "transposed state": replace_state("exp_avg_sq", transposed),
    "new counter": replace_state("step", lambda t: t + 5),
    "float64 counter": replace_state("step", lambda t: t.double()),
    "integer counter": replace_state("step", lambda t: t.long()),
    "cleared state": lambda param, state: state.clear(),
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("name", NAMES)
def test_replaced_tensors_give_torchs_result(name, change):
    def run(make):
        params = parameters(torch.float64, SHAPES)
        optimizer = train(make(params), 2, idle=False)
        for step in (2, 3):
            set_gradients(params, step)
            for param in params[1:]:
                HARMLESS[change](param, optimizer.state[param])
            optimizer.step()
        return optimizer

    optimizer = run(getattr(ts.optim, name))
    assert_ran_on(optimizer, "cpu")
    assert_same(contents(optimizer), contents(run(lambda params: plain(name, params))))


def resize_storage(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


HARMFUL = {
    r"'exp_avg'\] of b has shape \(10, 6\)": replace_state("exp_avg", lambda t: t.t()),
    r"'exp_avg'\] of b has shape \(1, 10\)": replace_state("exp_avg", lambda t: t[:1]),
    r"'exp_avg'\] of b is torch.float64": replace_state("exp_avg", lambda t: t.double()),
    r"'exp_avg'\] of b is on meta": replace_state("exp_avg", lambda t: t.to("meta")),
    r"'exp_avg'\] of b is 'NoneType'": replace_state("exp_avg", lambda t: None),
    r"'exp_avg'\] of b has several elements": replace_state(
        "exp_avg", lambda t: t[:1].expand_as(t)
    ),
    r"'exp_avg'\] of b lies outside": replace_state(
        "exp_avg", lambda t: resize_storage(t.clone(), 0)
    ),
    r"'step'\] of b has shape \(2,\)": replace_state("step", lambda t: torch.ones(2)),
    r"'step'\] of b is 'int'": replace_state("step", int),
    r"state of b lacks \['exp_avg'\]": lambda param, state: state.pop("exp_avg"),
    "gradient of b is sparse": replace_grad(lambda t: t.to_sparse()),
    "gradient of b lies outside": replace_grad(lambda t: resize_storage(t, 236)),
    "of b has shape": replace_data(lambda t: torch.ones(7, 10)),
    "data of b and the gradient of b share": lambda param, state: setattr(
        param, "grad", param.data
    ),
    r"'exp_avg'\] of b and .*'exp_avg_sq'\] of b share": lambda param, state: state.update(
        exp_avg_sq=state["exp_avg"]
    ),
}


@pytest.mark.parametrize("form", [{}, {"foreach": True}, {"foreach": False, "fused": False}])
@pytest.mark.parametrize("message", HARMFUL)
def test_bad_tensors_are_refused_by_name_before_anything_changes(message, form):
    params = parameters(shapes=SHAPES)
    optimizer = ts.optim.AdamW([{"params": [pair]} for pair in zip("abc", params)], **form)
    params[2].grad = None
    for step in range(2):
        set_gradients(params[:2], step)
        optimizer.step()
    set_gradients(params, 2)
    before = {key: value for key, value in contents(optimizer).items() if key[0] != 1}
    HARMFUL[message](params[1], optimizer.state[params[1]])
    with pytest.raises(ts.TruestepError, match=message):
        optimizer.step()
    optimizer.state[params[1]].clear()
    assert_identical({k: v for k, v in contents(optimizer).items() if k[0] != 1}, before)


@pytest.mark.parametrize("name", NAMES)
def test_interleaved_views_change_only_their_own_elements(name):
    (base,) = parameters(torch.float64, [(300, 900)])
    before = base.clone()
    views = [base[:, 0::3], base[:, 1::3]]
    twins = [view.clone() for view in views]
    assert_ran_on(train(getattr(ts.optim, name)(views), 3), "cpu")
    train(plain(name, twins), 3)
    assert_same(dict(enumerate(views)), dict(enumerate(twins)))
    assert torch.equal(base[:, 2::3], before[:, 2::3])


def test_contiguous_state_resumes_into_a_channels_last_weight():
    def run(make):
        params = parameters(torch.float64, [(4, 3, 5, 5)])
        saved = train(torch.optim.AdamW(params), 2, idle=False).state_dict()
        optimizer = make([params[0].contiguous(memory_format=torch.channels_last)])
        optimizer.load_state_dict(saved)
        return contents(train(optimizer, 2, 2, idle=False))

    assert_same(run(ts.optim.AdamW), run(torch.optim.AdamW))


def test_overlapping_parameters_are_refused_also_when_they_come_to_overlap_later():
    base = torch.zeros(20)
    first, second = base[:10], base[10:]
    optimizer = train(ts.optim.SGD([("first", first), ("second", second)]), 1, idle=False)
    second.data = base[9:19]
    before = base.clone()
    for _ in range(2):
        with pytest.raises(ts.TruestepError, match="data of first and the data of second share"):
            optimizer.step()
    assert torch.equal(base, before)


def test_parameters_may_share_a_gradient():
    params = parameters(shapes=SHAPES[:2])
    params[0].grad = params[1].grad = torch.ones(6, 10)
    ts.optim.SGD(params, lr=1.0).step()
    assert_identical(
        *(dict(enumerate(x)) for x in (params, [p - 1 for p in parameters(shapes=SHAPES[:2])]))
    )


def test_backward_through_a_graph_from_before_the_step_is_an_error():
    param = torch.nn.Parameter(torch.ones(5))
    param.grad = torch.ones(5)
    optimizer = ts.optim.AdamW([param])
    loss = param.square().sum()
    optimizer.step()
    assert_ran_on(optimizer, "cpu")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("odd", "reason"),
    [(lambda t: t.as_subclass(Tagged), "subclass"), (lambda t: torch._neg_view(-t), "negated")],
)
def test_what_no_kernel_can_take_runs_in_plain_torch(name, odd, reason):
    params, twins = parameters(torch.float64, SHAPES), parameters(torch.float64, SHAPES)
    params[1] = odd(params[1])
    report = ts.explain(train(getattr(ts.optim, name)(params), 3, idle=False))
    train(plain(name, twins), 3, idle=False)
    assert_same(dict(enumerate(params)), dict(enumerate(twins)))
    assert [tensor.backend for tensor in report.tensors] == ["cpu", "loop", "cpu"]
    assert report.fused_fraction == 0.75 and reason in report.tensors[1].reason


def test_a_copy_on_write_tensor_is_copied_first():
    original = torch.ones(40)
    param = torch._lazy_clone(original)
    param.grad = torch.ones(40)
    ts.optim.SGD([param], lr=1.0).step()
    assert original.eq(1).all() and param.eq(0).all()


def test_tensors_of_many_dimensions():
    shapes = [(2, 1, 3, 2, 1, 2, 3)]
    found = train(ts.optim.AdamW([transposed(p) for p in parameters(torch.float64, shapes)]), 4)
    expected = train(torch.optim.AdamW(parameters(torch.float64, shapes)), 4)
    assert_same(contents(found), contents(expected))


def test_integer_weights_are_refused():
    param = torch.ones(3, dtype=torch.int64)
    param.grad = torch.ones(3, dtype=torch.int64)
    with pytest.raises(ts.TruestepError, match=r"data of count is torch\.int64"):
        ts.optim.AdamW([("count", param)]).step()


def test_a_step_keeps_no_gradient_alive():
    params = parameters()
    optimizer = train(ts.optim.Lamb(params, clip_grad_norm=1.0), 2, idle=False)
    gradient = weakref.ref(params[0].grad)
    optimizer.zero_grad()
    assert gradient() is None


@pytest.mark.parametrize("checks", ["native", "python"])
def test_tensors_that_share_their_storage_are_found_among_many(checks, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CHECKS", checks)
    tensors = [torch.ones(3) for _ in range(100)]
    kept = tensors[7][1:], tensors[98].detach(), tensors[50].untyped_storage()
    assert sharing_storage(tensors) == {7, 98} and kept
