import copy

import pytest
import torch

import truestep as ts
from tests.sameness import (
    BACKEND_OF,
    FORMS,
    assert_identical,
    assert_ran_on,
    contents,
    parameters,
    set_gradients,
    train,
)

HALF_DTYPES = [torch.bfloat16, torch.float16]
OPTIONS = [{"master_weights": True}, {"stochastic_rounding": True}]


def test_small_updates_are_lost_plainly_and_kept_with_either_option():
    def mean_after(**options):
        param = torch.ones(4096, dtype=torch.bfloat16)
        param.grad = torch.ones_like(param)
        optimizer = ts.optim.SGD([param], lr=2.0**-12, **options)
        for _ in range(512):
            optimizer.step()
        assert_ran_on(optimizer, "cpu")
        return param.double().mean().item()

    assert mean_after() == 1
    assert mean_after(master_weights=True) == 0.875
    assert mean_after(stochastic_rounding=True) == pytest.approx(0.875, abs=0.001)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("value", [1.3001, -700.77, 3.3e-7, 0.0, float("inf")])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, value):
    param = torch.zeros(200_000, dtype=dtype)
    param.grad = -torch.ones_like(param)
    optimizer = ts.optim.SGD([param], lr=abs(value), maximize=value < 0, stochastic_rounding=True)
    optimizer.step()
    low, high = param.min(), param.max()
    assert low.item() <= value <= high.item() and (
        low == high or torch.nextafter(low, high) == high
    )
    if low != high:
        assert abs(param.double().mean() - value) < 0.005 * (high.double() - low.double())


def test_stochastic_rounding_is_the_same_for_any_form_and_thread_count():
    def run(threads, **options):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            params = parameters(torch.bfloat16, [(400, 500), (400, 500), (7,)])
            params[1] = params[1].t().contiguous().t()
            optimizer = ts.optim.SGD(params, momentum=0.9, stochastic_rounding=True, **options)
            return contents(train(optimizer, 3))
        finally:
            torch.set_num_threads(before)

    expected = run(1)
    for options in FORMS["fused"], FORMS["foreach"], FORMS["loop"]:
        assert_identical(run(3, **options), expected)
    assert not torch.equal(run(1, rounding_seed=1)[0, "param"], expected[0, "param"])


@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_master_weights_follow_the_float32_run(dtype, form):
    params = parameters(dtype)
    twins = [param.float() for param in params]
    optimizer = ts.optim.AdamW(params, master_weights=True, **FORMS[form])
    wide = ts.optim.AdamW(twins, **FORMS[form])
    for step in range(6):
        if step == 3:  # as a load of the model would
            params[0].fill_(0.5), twins[0].fill_(0.5)
        set_gradients(params, step)
        for param, twin in zip(params, twins):
            twin.grad = param.grad.float()
        optimizer.step()
        wide.step()
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    for param, twin in zip(params, twins):
        assert torch.equal(optimizer.state[param]["master"], twin)
        assert torch.equal(param, twin.to(dtype))


@pytest.mark.parametrize("options", [{}, *OPTIONS])
@pytest.mark.parametrize("how", ["state_dict", "checkpoint"])
def test_a_16_bit_run_resumes_bit_for_bit(options, how, tmp_path):
    def make(**options):
        model = torch.nn.ParameterList([*parameters(torch.bfloat16), torch.ones(3)])
        return {"model": model, "optimizer": ts.optim.NAdam(model.parameters(), **options)}

    whole, first, second = make(**options), make(**options), make()
    train(whole["optimizer"], 6)
    train(first["optimizer"], 3)
    if how == "checkpoint":
        ts.save(tmp_path / "run", first)
        ts.load(tmp_path / "run", second)
    else:
        for key, each in second.items():
            each.load_state_dict(copy.deepcopy(first[key].state_dict()))
    assert_identical(contents(second["optimizer"]), contents(first["optimizer"]))
    assert_identical(contents(train(second["optimizer"], 3, 3)), contents(whole["optimizer"]))


@pytest.mark.parametrize("options", OPTIONS)
def test_an_option_can_begin_on_state_from_torch(options):
    params = parameters(torch.bfloat16)
    optimizer = ts.optim.AdamW(params, **options)
    optimizer.load_state_dict(train(torch.optim.AdamW(params), 2).state_dict())
    assert_ran_on(train(optimizer, 1, idle=False), "cpu")
    assert optimizer.state[params[1]].keys() & {"master", "rounding_stream"}
    assert optimizer.state[params[1]]["step"] == 3
