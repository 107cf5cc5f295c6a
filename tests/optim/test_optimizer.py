"""What users and frameworks expect of an Optimizer."""

import copy
import pickle
from collections import UserList

import numpy as np
import pytest
import torch

import truestep as ts
from tests.sameness import (
    BACKEND_OF,
    FORMS,
    assert_identical,
    assert_ran_on,
    assert_same,
    contents,
    parameters,
    set_gradients,
    train,
)
from truestep.backends.cpu.launch import compile_program


class Tiger(ts.optim.RuleOptimizer):
    def __init__(self, params, lr=1e-3, beta=0.965, **options):
        super().__init__(params, {"lr": lr, "beta": beta}, **options)

    @staticmethod
    def initial_state(param):
        return {"momentum": torch.zeros_like(param)}

    @staticmethod
    def rule(param, grad, state, *, lr, beta):
        state["momentum"] = torch.lerp(state["momentum"], grad, 1 - beta)
        return param - lr * state["momentum"].sign()


@pytest.mark.parametrize("form", FORMS)
def test_a_users_rule_gets_every_form(form):
    optimizer = train(Tiger(parameters(torch.float64), **FORMS[form]), 4, idle=False)
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    params = parameters(torch.float64)
    momenta = [torch.zeros_like(param) for param in params]
    for step in range(4):
        set_gradients(params, step)
        for param, momentum in zip(params, momenta):
            param -= 1e-3 * 0.875**step * momentum.lerp_(param.grad, 0.035).sign()
    assert_same(dict(enumerate(optimizer.param_groups[0]["params"])), dict(enumerate(params)))


@pytest.mark.parametrize("form", FORMS)
def test_a_rule_may_keep_an_old_value_and_swap_its_state(form):
    class Swapping(Tiger):
        @staticmethod
        def initial_state(param):
            return {"a": torch.zeros_like(param), "b": torch.ones_like(param)}

        @staticmethod
        def rule(param, grad, state, *, lr):
            state["a"], state["b"], state["old"] = state["b"], state["a"], param
            return param - lr * grad / grad.norm()

    (param,) = parameters(shapes=[(9,)])
    before = param.clone()
    state = train(Swapping([param], **FORMS[form]), 1, idle=False).state[param]
    assert state["a"].eq(1).all() and state["b"].eq(0).all() and torch.equal(state["old"], before)


def test_a_rule_that_cannot_be_traced_runs_as_a_loop_and_says_why():
    class Centred(Tiger):
        @staticmethod
        def rule(param, grad, state, *, lr):
            return param - lr * (grad - grad.median())

    (param,) = parameters(shapes=[(4, 3)])
    before = param.clone()
    with pytest.warns(ts.TruestepWarning, match="uses Tensor.median"):
        optimizer = train(Centred([param]), 1, idle=False)
    assert torch.equal(param, before - 1e-3 * (param.grad - param.grad.median()))
    assert ts.explain(optimizer).fused_fraction == 0


def test_a_changed_hyperparameter_compiles_nothing():
    optimizer = train(ts.optim.NAdam(parameters(), weight_decay=0.1), 1, idle=False)
    compiled = compile_program.cache_info().misses
    optimizer.param_groups[0].update(lr=0.0, betas=(0.0, 0.5), eps=1e-3, weight_decay=0.2)
    assert_ran_on(train(optimizer, 2, idle=False), "cpu")
    assert compile_program.cache_info().misses == compiled


def test_options_that_change_in_mid_run_take_effect():
    def run(cls):
        params = parameters(torch.float64)
        optimizer = train(cls(params[:3], lr=0.1), 2)
        optimizer.param_groups[0].update(weight_decay=0.1, momentum=0.9, dampening=0.5)
        optimizer.add_param_group({"params": params[3:], "lr": 0.01, "maximize": True})
        train(optimizer, 3, first=2)
        optimizer.state[params[1]]["momentum_buffer"] = None
        optimizer.param_groups[0]["weight_decay"] = 0
        return contents(train(optimizer, 3, first=5))

    assert_same(run(ts.optim.SGD), run(torch.optim.SGD))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "nesterov": True}), ("Adagrad", {"lr_decay": 0.1})],
)
def test_sparse_gradients_where_torch_takes_them(name, options):
    def run(module):
        table, bias = parameters(torch.float64, [(9, 4), (4,)])
        optimizer = getattr(module, name)(
            [table.requires_grad_(), bias.requires_grad_()], **options
        )
        for rows in ([1, 1, 4], [0, 4, 8], [2]):
            optimizer.zero_grad()
            found = torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True)
            (found + bias).square().sum().backward()
            optimizer.step()
        return optimizer, {key: value.to_dense() for key, value in contents(optimizer).items()}

    optimizer, found = run(ts.optim)
    assert_same(found, run(torch.optim)[1])
    assert [tensor.backend for tensor in ts.explain(optimizer).tensors] == ["loop", "cpu"]


def test_the_closure_runs_first_with_grad_enabled_and_each_hook_fires_once():
    param = torch.nn.Parameter(torch.ones(3))
    optimizer, seen = ts.optim.AdamW([param], clip_grad_norm=1.0), []
    kinds = [
        f"{event}_{when}"
        for event in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: seen.append(kind))

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 3
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == kinds and optimizer.grad_norm == torch.ones(3).norm()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(clone):
    optimizer = train(ts.optim.NAdam(parameters(), clip_grad_norm=0.5), 2)
    twin = clone(optimizer)
    assert_identical(contents(train(twin, 2, 2)), contents(train(optimizer, 2, 2)))
    assert_ran_on(twin, "cpu")


def test_a_load_keeps_the_form_and_leaves_the_callers_dict_alone():
    saved = train(torch.optim.AdamW(parameters(), foreach=False, fused=False), 2).state_dict()
    for entries in saved["state"].values():
        entries["step"] = int(entries["step"])  # as old versions of torch saved it
    before = copy.deepcopy(saved)
    optimizer = ts.optim.AdamW(parameters())
    optimizer.load_state_dict(saved)
    assert_ran_on(train(optimizer, 2), "cpu")
    torch.testing.assert_close(saved["state"], before["state"], rtol=0, atol=0)
    assert saved["param_groups"] == before["param_groups"]


def test_a_state_dict_that_does_not_fit_is_refused_whole_and_by_name():
    saved = train(torch.optim.Adam(parameters(shapes=[(2,), (3,), (4,)])), 3).state_dict()
    params = parameters(shapes=[(3,), (2,), (4,)])
    optimizer = train(ts.optim.Adam(list(zip("abc", params)), lr=0.5), 1)
    before = contents(optimizer)
    with pytest.raises(ts.TruestepError, match=r"(?s)a: 'exp_avg' has shape \(2,\).*b: 'exp_avg'"):
        optimizer.load_state_dict(saved)
    assert_identical(contents(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.5 * 0.875


@pytest.mark.parametrize(
    "bad", [{"betas": (1.0, 0.9)}, {"lr": float("nan")}, {"eps": -1.0}, {"lr": torch.ones(2)}]
)
def test_a_bad_hyperparameter_is_refused_wherever_it_comes_in(bad):
    params = parameters()
    with pytest.raises(ValueError):
        ts.optim.AdamW([{"params": params, **bad}])
    optimizer = train(ts.optim.AdamW([{"params": params[:2]}, {"params": params[2:]}]), 1)
    before = contents(optimizer)
    optimizer.param_groups[1].update(bad)
    with pytest.raises(ValueError):
        train(optimizer, 1)
    assert_identical(contents(optimizer), before)


@pytest.mark.parametrize("form", ["fused", "loop"])
@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("Adam", {"betas": np.array([0.5, 0.75])}, {"betas": (0.5, 0.75)}),
        ("NAdam", {"betas": UserList([0.5, 0.75])}, {"betas": (0.5, 0.75)}),
        ("RAdam", {"eps": np.array(0.25), "lr": np.float32(0.5)}, {"eps": 0.25, "lr": 0.5}),
        ("RMSprop", {"centered": np.True_}, {"centered": True}),
        ("ASGD", {"lr": torch.tensor([0.5])}, {"lr": 0.5}),
        ("Rprop", {"lr": torch.tensor([[0.5]], dtype=torch.float64)}, {"lr": 0.5}),
    ],
)
def test_hyperparameters_in_other_containers(name, given, meant, form):
    found, expected = (
        contents(train(getattr(ts.optim, name)(parameters(), **options, **FORMS[form]), 3))
        for options in (given, meant)
    )
    assert_identical(found, expected)


def test_a_group_may_turn_nesterovs_momentum_off():
    def run(cls):
        params = parameters(torch.float64)
        groups = [{"params": params[:3]}, {"params": params[3:], "momentum": 0}]
        return contents(train(cls(groups, momentum=0.9, nesterov=True), 3))

    assert_same(run(ts.optim.SGD), run(torch.optim.SGD))


@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {})])
def test_a_users_own_entries_in_the_state_are_left_alone_and_load(name, options, form):
    def make(module, **more):
        params = parameters(torch.float64, [(5, 7), (4,)])
        return train(getattr(module, name)(params, **options, **more), 1, idle=False)

    optimizer = make(ts.optim, **FORMS[form])
    for param, entries in optimizer.state.items():
        entries.update(mask=param > 0, history=torch.ones(3), count=torch.tensor(1), who="me")
    notes = {k: v for k, v in contents(optimizer).items() if k[1] in ("mask", "history", "count")}
    train(optimizer, 1, first=1)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    found = contents(train(optimizer, 1, first=2))
    expected = contents(train(make(torch.optim), 2, first=1))
    assert_same({key: found[key] for key in expected}, expected)
    assert_identical({key: found[key] for key in notes}, notes)


def test_a_momentum_buffer_of_the_wrong_shape_is_not_taken_for_a_note():
    saved = train(torch.optim.SGD(parameters(shapes=[(2,)]), momentum=0.9), 2).state_dict()
    with pytest.raises(ts.TruestepError, match="'momentum_buffer' has shape"):
        ts.optim.SGD(parameters(shapes=[(3,)])).load_state_dict(saved)


@pytest.mark.parametrize(("how", "first"), [("dict", 0.5), ("dict", 1), ("checkpoint", 1)])
def test_a_tensor_lr_that_is_shared_or_whole_loads_each_groups_rate(how, first, tmp_path):
    model = torch.nn.Linear(2, 2)
    groups = [{"params": [model.weight], "lr": 0.25}, {"params": [model.bias], "lr": 0.125}]
    source = ts.optim.SGD(groups)
    lr = torch.tensor(first)
    target = ts.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], lr=lr)
    if how == "dict":
        target.load_state_dict(source.state_dict())
    else:
        ts.save(tmp_path, {"model": model, "optimizer": source})
        ts.load(tmp_path, {"model": model, "optimizer": target})
    assert [float(group["lr"]) for group in target.param_groups] == [0.25, 0.125]
    assert (target.param_groups[0]["lr"] is lr) == lr.is_floating_point()


@pytest.mark.parametrize("option", [{"clip_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_a_group_cannot_clip_by_itself(option):
    with pytest.raises(ValueError, match="give it to the optimizer"):
        ts.optim.AdamW([{"params": parameters(), **option}])


def test_lars_refuses_a_trust_of_zero_which_would_read_as_a_zero_weight():
    with pytest.raises(ValueError, match="trust_coefficient"):
        ts.optim.Lars(parameters(), trust_coefficient=0.0)


def test_a_sparse_gradient_from_before_a_resize_is_refused():
    table = torch.nn.Parameter(torch.zeros(3, 2))
    table.grad = torch.ones(3, 2).to_sparse()
    table.data = torch.zeros(5, 2)
    with pytest.raises(ts.TruestepError, match=r"gradient of table has shape \(3, 2\)"):
        ts.optim.SGD([("table", table)]).step()
    assert not table.any()


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_state_dict_with_the_same_names_in_another_order_is_refused(prefix):
    def named(names):
        return ts.optim.Adam(zip(names, parameters(shapes=[(3,)] * 3)))

    saved = train(named([prefix + name for name in "abc"]), 1, idle=False).state_dict()
    target = named("bac")
    with pytest.raises(ts.TruestepError, match=f"b: it would get the state of {prefix}a"):
        target.load_state_dict(saved)
    assert not target.state
    target = named("abc")
    target.load_state_dict(saved)
    assert len(target.state) == 3 and target.param_groups[0]["param_names"] == ["a", "b", "c"]


def test_names_need_not_be_strings():
    saved = train(ts.optim.Adam(enumerate(parameters())), 1, idle=False).state_dict()
    target = ts.optim.Adam(enumerate(parameters()))
    target.load_state_dict(saved)
    assert len(target.state) == len(saved["state"]) > 0


def test_distributed_checkpoint_may_match_names_in_another_order():
    from torch.distributed.checkpoint import state_dict as dcp

    model = torch.nn.ParameterDict(zip("abc", parameters(shapes=[(3,)] * 3)))
    source = train(ts.optim.Adam(model.named_parameters()), 1, idle=False)
    target = ts.optim.Adam(list(model.named_parameters())[::-1])
    dcp.set_optimizer_state_dict(model, target, dcp.get_optimizer_state_dict(model, source))
    assert target.param_groups[0]["param_names"] == ["c", "b", "a"]
    for param in model.parameters():
        assert source.state[param]["exp_avg"].any()
        assert torch.equal(target.state[param]["exp_avg"], source.state[param]["exp_avg"])


def test_one_memory_in_a_loop_group_and_in_a_kernel_group_is_refused():
    memory = torch.ones(4)
    first, second = torch.nn.Parameter(memory), torch.nn.Parameter(memory)
    first.grad, second.grad = torch.ones(4), torch.ones(4)
    groups = [{"params": [("a", first)], **FORMS["loop"]}, {"params": [("b", second)]}]
    with pytest.raises(ts.TruestepError, match="data of a and the data of b share memory"):
        ts.optim.SGD(groups).step()
    assert memory.eq(1).all()


@pytest.mark.parametrize("name, betas", [("Adan", (0.9, 0.99)), ("Adam", (0.9, 0.99, 0.9))])
def test_the_wrong_number_of_betas_is_refused_at_once(name, betas):
    with pytest.raises(ValueError, match=f"takes {5 - len(betas)} of them"):
        getattr(ts.optim, name)(parameters(), betas=betas)


def test_a_value_that_goes_bad_later_is_refused_with_its_group():
    first, second = parameters(shapes=[(2,), (3,)])
    optimizer = ts.optim.Adam([{"params": [first]}, {"params": [second]}])
    optimizer.param_groups[1]["eps"] = -1
    with pytest.raises(ValueError, match=r"epsilon value: -1 \(in param_groups\[1\]\)"):
        train(optimizer, 1)


def test_adagrad_shares_its_sums():
    optimizer = ts.optim.Adagrad(parameters(shapes=[(2,), (3,)]))
    optimizer.share_memory()
    assert [entries["sum"].is_shared() for entries in optimizer.state.values()] == [True, True]


@pytest.mark.parametrize("options", [{}, {"foreach": False, "fused": False}])
def test_sgd_does_not_dampen_while_a_tensor_momentum_is_0(options):
    ours, theirs = (torch.tensor([1.0, -2.0], dtype=torch.float64) for _ in range(2))
    for momentum in (0.0, 0.7):
        given = dict(lr=0.1, dampening=0.3)
        optimizers = (
            ts.optim.SGD(
                [ours], momentum=torch.tensor(momentum, dtype=ours.dtype), **given, **options
            ),
            torch.optim.SGD([theirs], momentum=momentum, **given),
        )
        for _ in range(3):
            for param, optimizer in zip((ours, theirs), optimizers):
                param.grad = param.sin()
                optimizer.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)
