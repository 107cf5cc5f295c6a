"""A rule's hyperparameters and state may have any names, and its state may follow the shapes."""

import copy
import pickle

import pytest
import torch

import truestep as ts
from tests.sameness import FORMS, assert_identical, contents, parameters, set_gradients, train

SHAPES = [(5, 7), (16,), (3, 2, 4), (15,), (5, 7)]
NAMES = ["param", "grad", "state", "grad_norm", "clip_grad_norm", "skip_nonfinite", "step"]
NAMES += ["maximize", "master_weights", "stochastic_rounding", "rounding_seed", "average0"]


def rule_with(name):
    made = {}
    exec(f"def rule(p, g, s, *, lr, {name}): return p - lr * g * sum({name})", made)
    exec(f"def scalar(p, g, s, *, lr, {name}): return p - lr * g * {name}", made)
    return [
        type("Rule", (ts.optim.RuleOptimizer,), {"rule": staticmethod(made[each])})
        for each in ("scalar", "rule")
    ]


@pytest.mark.parametrize("form", ["foreach", "loop"])
@pytest.mark.parametrize("name", NAMES)
def test_a_hyperparameter_named_like_something_of_ours(name, form):
    scalar, summing = rule_with(name)
    half = torch.tensor(0.5)
    for kind, value in [(scalar, 0.5), (scalar, half), (summing, (half / 2, 0.25))]:
        params, expected = parameters(shapes=SHAPES), parameters(shapes=SHAPES)
        groups = [{"params": params[:2]}, {"params": params[2:], name: value}]
        optimizer = kind(groups, {"lr": 0.1, name: value}, clip_grad_norm=2.0, **FORMS[form])
        optimizer = copy.deepcopy(optimizer)
        params = [p for group in optimizer.param_groups for p in group["params"]]
        for each in (params, expected):
            set_gradients(each, 0)
        optimizer.step()
        torch.nn.utils.clip_grad_norm_(expected, 2.0)
        torch.optim.SGD(expected, lr=0.05).step()
        torch.testing.assert_close(params, expected)


def test_names_that_would_mean_two_things_are_refused():
    with pytest.raises(TypeError, match="torch reads 'capturable'"):
        rule_with("capturable")[0](parameters(), {"lr": 0.1, "capturable": 0.5})
    with pytest.raises(TypeError, match="maximize is a hyperparameter"):
        rule_with("maximize")[0](parameters(), {"lr": 0.1, "maximize": 0.5}, maximize=True)


def momentum_under(key, is_declared=True):
    def rule(param, grad, state, *, lr):
        state[key] = 0.5 * state.get(key, 0) + grad
        return param - lr * state[key]

    def initial_state(param):
        return {key: torch.zeros_like(param)} if is_declared else {}

    members = {"rule": staticmethod(rule), "initial_state": staticmethod(initial_state)}
    return type("Rule", (ts.optim.RuleOptimizer,), members)


@pytest.mark.parametrize("form", ["fused", "loop"])
@pytest.mark.parametrize("option", [None, "master_weights", "stochastic_rounding"])
@pytest.mark.parametrize("key", ["master", "rounding_stream", "step"])
def test_a_state_key_named_like_something_of_ours(key, option, form):
    def run(key):
        def make(params):
            return momentum_under(key)(params, {"lr": 0.1}, **options)

        params = parameters(torch.bfloat16, SHAPES)
        first, second = train(make(params), 2), make(params)
        second.load_state_dict(first.state_dict())
        return params, [train(second, 2, first=2).state[params[0]][key]]

    options = FORMS[form] | ({option: True} if option else {})
    torch.testing.assert_close(run(key), run("momentum"), rtol=0, atol=0)


def test_a_key_of_an_option_that_the_rule_makes_later_is_refused():
    params = parameters(torch.bfloat16, SHAPES)
    optimizer = momentum_under("master", False)(params, {"lr": 0.1}, master_weights=True)
    with pytest.raises(ts.TruestepError, match="Create that key in initial_state"):
        train(optimizer, 1)
    torch.testing.assert_close(params, parameters(torch.bfloat16, SHAPES))


class ByShape(ts.optim.RuleOptimizer):
    """Matrices have momentum and one scale; vectors have a scale for each element; others none."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1}, **options)

    @staticmethod
    def initial_state(param):
        if param.ndim == 2:
            return {"momentum": torch.zeros_like(param), "scale": param.shape[1]}
        return {"scale": torch.ones_like(param)} if param.ndim == 1 else {}

    @staticmethod
    def rule(param, grad, state, *, lr):
        if "momentum" in state:
            grad = state["momentum"] = 0.5 * state["momentum"] + grad
        if "scale" in state:
            state["scale"] = state["scale"] + 1
        return param - lr * grad / state.get("scale", 1)


@pytest.mark.parametrize("form", ["fused", "foreach", "loop", "capturable"])
def test_state_that_depends_on_the_shape(form):
    params, expected = parameters(shapes=SHAPES), parameters(shapes=SHAPES)
    optimizer, momenta = ByShape(params, **FORMS[form]), [0] * len(SHAPES)
    for step in range(3):
        for each in (params, expected):
            set_gradients(each, step)
        optimizer.step()
        for index, p in enumerate(expected):
            momenta[index] = (p.ndim == 2) * 0.5 * momenta[index] + p.grad
            p -= 0.1 * momenta[index] / {1: 2 + step, 2: 8 + step, 3: 1}[p.ndim]
    torch.testing.assert_close(params, expected)
    assert ts.explain(optimizer).fused_fraction == (form in ("fused", "capturable"))

    resumed = ByShape(copy.deepcopy(params), **FORMS[form])
    resumed.load_state_dict(optimizer.state_dict())
    copied = pickle.loads(pickle.dumps(optimizer))
    for each in (resumed, copied, optimizer):
        train(each, 2)
    assert_identical(contents(resumed), contents(optimizer))
    assert_identical(contents(copied), contents(optimizer))
    del optimizer.state[params[0]]["momentum"]
    with pytest.raises(ts.TruestepError, match=r"lacks \['momentum'\]"):
        train(optimizer, 1, idle=False)


class Sorting(ts.optim.RuleOptimizer):
    @staticmethod
    def rule(param, grad, state, *, lr):
        return param - lr * grad.sort().values


def test_strict_refuses_a_rule_that_is_no_program():
    optimizer = ts.fuse(Sorting([("w", torch.ones(3))], {"lr": 0.1}), strict=True)
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        with pytest.raises(ts.TruestepError, match=r"Sorting\.rule cannot be fused, for w"):
            train(each, 1, idle=False)
        assert each.param_groups[0]["params"][0].eq(1).all()
