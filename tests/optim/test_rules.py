"""Users' rules that are not written as the built-in ones are."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import truestep as ts
from tests.sameness import BACKEND_OF, FORMS, assert_ran_on, parameters, set_gradients


def optimizer_for(rule, params, options=None, **defaults):
    class Own(ts.optim.RuleOptimizer):
        @staticmethod
        def initial_state(param):
            return {"step": 0, "total": torch.zeros_like(param)}

    Own.rule = staticmethod(rule)
    return Own(params, defaults, **(options or {}))


def repeated(grad, times):
    for _ in range(times):
        grad = grad.sin()
    return grad


UNTRACEABLE = {
    "matrix product": lambda grad, times: grad @ grad,
    "index": lambda grad, times: grad[0] / len(grad),
    "list of tensors": lambda grad, times: torch.stack([grad, grad**2]).mean(0),
    "range": lambda grad, times: repeated(grad, times + 1),
    "table": lambda grad, times: grad * {1: 0.5, 2: 0.25}[times],
    "one dtype only": lambda grad, times: grad if grad.dtype == torch.float32 else grad.flip(0),
}


@pytest.mark.parametrize("kind", UNTRACEABLE)
def test_any_python_that_cannot_be_traced_runs_as_a_loop_and_warns_once(kind):
    def rule(param, grad, state, *, times):
        return param - UNTRACEABLE[kind](grad, times)

    (param,) = params = parameters(torch.float64, [(4, 4)])
    optimizer, expected = optimizer_for(rule, params, times=2), param.clone()
    with pytest.warns(ts.TruestepWarning, match="runs as a plain loop") as caught:
        for step in range(2):
            set_gradients(params, step)
            optimizer.step()
            expected -= UNTRACEABLE[kind](param.grad, 2)
    assert len(caught) == 1 and torch.equal(param, expected)


def test_a_change_inside_a_hyperparameter_takes_effect():
    def rule(param, grad, state, *, settings, table):
        return param - settings.lr * table["scale"] * grad

    param = torch.zeros(3)
    param.grad = torch.ones(3)
    settings, table = SimpleNamespace(lr=1.0), {"scale": 1.0}
    optimizer = optimizer_for(rule, [param], settings=settings, table=table)
    with pytest.warns(ts.TruestepWarning, match="its settings is not a number"):
        optimizer.step()
    settings.lr, table["scale"] = 2.0, 4.0
    optimizer.step()
    assert param.eq(-9).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_that_a_rule_changes_in_place_is_kept(dtype):
    def rule(param, grad, state):
        state["step"].add_(1)
        state["total"].add_(grad)
        return param - state["total"] * state["step"]

    param = torch.zeros(3, dtype=dtype)
    param.grad = torch.ones_like(param)
    optimizer = optimizer_for(rule, [param])
    with pytest.warns(ts.TruestepWarning, match="Tensor.add_"):
        for _ in range(3):
            optimizer.step()
    state = optimizer.state[param]
    assert state["step"] == 3 and state["total"].eq(3).all() and param.eq(-14).all()


@pytest.mark.parametrize("form", FORMS)
def test_augmented_assignment_leaves_the_gradient_alone(form):
    def rule(param, grad, state):
        grad += param
        state["total"] += grad
        param -= 0.25 * state["total"]
        return param

    param = torch.ones(3)
    param.grad = torch.ones(3)
    optimizer_for(rule, [param], FORMS[form]).step()
    assert param.eq(0.5).all() and param.grad.eq(1).all()


@pytest.mark.parametrize("form", ["fused", "loop"])
def test_a_rule_that_raises_creates_no_state(form):
    def rule(param, grad, state):
        return param - grad.mean(0) * state["missing"]

    params = parameters(shapes=[(2, 3), (4, 2)])
    set_gradients(params, 0)
    optimizer = optimizer_for(rule, params, FORMS[form])
    with warnings.catch_warnings(), pytest.raises(KeyError, match="missing"):
        warnings.simplefilter("ignore", ts.TruestepWarning)
        optimizer.step()
    assert not optimizer.state


def test_the_loop_takes_keyword_arguments_where_the_kernels_do():
    def rule(param, grad, state):
        return param - torch.sqrt(input=grad * grad) / torch.norm(grad, dtype=torch.float32)

    for form, backend in [("fused", "cpu"), ("loop", "loop")]:
        param = torch.zeros(4)
        param.grad = torch.full((4,), -2.0)
        optimizer = optimizer_for(rule, [param], FORMS[form])
        optimizer.step()
        assert_ran_on(optimizer, backend)
        assert param.eq(-0.5).all()


def in_place_on_an_alias(param, grad, state):
    total = state["total"]
    before = total.clone()
    total *= 0.5
    total += grad
    return param - total + before / 4


def remembering_a_view(param, grad, state):
    new = param - grad + (param - state.get("total")) / 2
    state["total"] = param.detach()
    return new


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rule", [in_place_on_an_alias, remembering_a_view])
def test_aliases_in_a_rule_behave_as_in_plain_torch(rule, form):
    (param,) = params = parameters(torch.float64, [(5,)])
    optimizer = optimizer_for(rule, params, FORMS[form])
    expected, state = param.clone(), {"total": torch.zeros_like(param)}
    for step in range(3):
        set_gradients(params, step)
        optimizer.step()
        expected = rule(expected, param.grad, state)
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    assert torch.equal(param, expected)
    assert torch.equal(optimizer.state[param]["total"], state["total"])


@pytest.mark.parametrize("select", [lambda grad: grad > 0, lambda grad: (grad > 0).sum()])
def test_augmented_assignment_does_not_truncate_a_float_to_an_integer_or_a_bool(select):
    def rule(param, grad, state):
        weight = select(grad)
        weight *= 0.5
        return param - weight * grad

    param = torch.zeros(3)
    param.grad = torch.ones(3)
    with (
        pytest.warns(ts.TruestepWarning, match="in place to torch.float32"),
        pytest.raises(RuntimeError, match="can't be cast"),
    ):
        optimizer_for(rule, [param]).step()
    assert not param.any()


@pytest.mark.parametrize("norm", [torch.norm, torch.linalg.norm, torch.linalg.vector_norm])
def test_the_loop_sums_every_spelling_of_a_norm_in_float64(norm):
    param = torch.zeros(1 << 21)
    param.grad = torch.full_like(param, 0.1)
    optimizer_for(lambda param, grad, state: param + norm(grad), [param], FORMS["loop"]).step()
    assert param[0] == param.grad.double().norm().float()


def test_a_closure_as_a_hyperparameter_is_called_at_every_step_and_warns_at_the_callers_line():
    def rule(param, grad, state, *, scale):
        return param - scale() * grad

    param, scales = torch.zeros(3), [1.0]
    param.grad = torch.ones(3)
    optimizer = optimizer_for(rule, [param], scale=lambda: scales[-1])
    with pytest.warns(ts.TruestepWarning, match="its scale is not a number") as caught:
        optimizer.step()
    scales.append(10.0)
    optimizer.step()
    assert param.eq(-11).all() and caught[0].filename == __file__
