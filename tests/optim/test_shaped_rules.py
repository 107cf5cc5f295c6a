"""Users' rules with rows, columns, views, and sums over all parameters."""

import math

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

pytestmark = pytest.mark.filterwarnings("error::truestep.TruestepWarning")

F64 = torch.float64
QUICK = ("fused", "loop")
EVERY_FORM = [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FORMS]


def optimizer_of(rule, initial_state=lambda param: {}, **defaults):
    members = {"rule": staticmethod(rule), "initial_state": staticmethod(initial_state)}
    kind = type("Own", (ts.optim.RuleOptimizer,), members)
    return lambda params, **options: kind(params, {"lr": 0.1} | defaults, **options)


def by_hand(rule, initial_state, params, steps):
    """The rule as plain torch, on plain dicts."""
    states, lr = [{} for _ in params], 0.1
    for step in range(steps):
        set_gradients(params, step, idle=True)
        for param, state in zip(params, states):
            if param.grad is not None:
                state.update(state or initial_state(param))
                param.copy_(rule(param.contiguous(), param.grad, state, lr=lr))
        lr *= 0.875
    pairs = enumerate(zip(params, states))
    return {(i, k): v for i, (p, state) in pairs for k, v in {"param": p, **state}.items()}


def by_rows(param, grad, state, *, lr):
    """Gradient centralisation, and a second moment for each output channel."""
    if param.ndim < 2:
        return param - lr * grad
    rows = grad.view(len(param), -1)
    rows = rows - rows.mean(dim=1, keepdim=True)
    state["rows"] = 0.9 * state["rows"] + rows.square().mean(dim=1)
    scale = math.sqrt(max(1, param.size(0) / param.size(1)))
    return param - lr * scale * (rows / (state["rows"].sqrt().unsqueeze(1) + 0.1)).view_as(param)


def rows_state(param):
    return {"rows": torch.zeros(len(param), dtype=param.dtype)} if param.ndim > 1 else {}


def factored(param, grad, state, *, lr):
    """Vectors for the rows and the columns, which a square matrix does not tell apart."""
    squares = grad.flatten(1).square()
    state["columns"] = state["columns"].maximum(squares.amax(0))
    state["rows"] = state["rows"] + squares.sum(1)
    return param - lr * grad / (torch.outer(state["rows"], state["columns"]) + 1).view(param.shape)


def factored_state(param):
    return {"columns": torch.zeros_like(param[0]).flatten(), "rows": param.new_zeros(len(param))}


def sampled(param, grad, state, *, lr):
    state["sample"] = state["sample"].lerp(grad.flatten()[::4], 0.5)
    return param - lr * grad * state["sample"].abs().mean()


RULES = {
    "rows": (by_rows, rows_state, [(6, 6), (4, 3, 2, 2), (5,), (7, 2)]),
    "factored": (factored, factored_state, [(6, 6), (4, 2, 2, 1), (1, 5)]),
    "sampled": (sampled, lambda p: {"sample": p.flatten()[::4] * 0}, [(3, 3), (5,), (2,)]),
}


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("kind", RULES)
def test_a_rule_gives_what_its_text_gives(kind, form):
    rule, initial_state, shapes = RULES[kind]
    params = parameters(F64, shapes)
    params = [p.contiguous(memory_format=torch.channels_last) if p.ndim == 4 else p for p in params]
    optimizer = optimizer_of(rule, initial_state)(params, **FORMS[form])
    for step in range(4):
        set_gradients(params, step, idle=True)
        for param in params:
            if param.grad is not None:
                param.grad = torch.empty_like(param).copy_(param.grad)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.875
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    assert_same(contents(optimizer), by_hand(rule, initial_state, parameters(F64, shapes), 4))


@pytest.mark.parametrize("form", ["fused", "foreach"])
def test_a_second_pass_reads_the_terms_of_a_sum_and_not_its_totals(form):
    def rule(param, grad, state, *, lr):
        return param - lr * (grad - grad.mean(0)) / (grad.var(1, keepdim=True) + grad.std())

    optimizer = train(optimizer_of(rule)(parameters(F64, [(3, 5)]), **FORMS[form]), 3)
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    assert_same(contents(optimizer), by_hand(rule, lambda p: {}, parameters(F64, [(3, 5)]), 3))


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("options", [{}, {"clip_grad_norm": 100.0}])
def test_a_parameter_counts_in_a_sum_that_it_does_not_use(form, options):
    def rule(param, grad, state, shared, *, lr):
        total = shared.sum("all", grad)
        return [param, param - grad, param - total][param.ndim - 1]

    params = [torch.zeros(shape) for shape in [(2,), (1, 3), (2, 2, 1)]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optimizer_of(rule)(params, **FORMS[form], **options)
    optimizer.step()
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    assert [param.unique().item() for param in params] == [0, -1, -9]


@pytest.mark.parametrize("start", [lambda p: p[:, 0], lambda p: p.new_ones(()).expand(len(p))])
def test_first_state_may_be_a_view(start):
    def rule(param, grad, state, *, lr):
        state["rows"] = state["rows"] + grad.sum(1)
        return param - grad

    param = torch.ones(2, 3)
    param.grad = torch.arange(6.0).view(2, 3)
    optimizer = optimizer_of(rule, lambda p: {"rows": start(p)})([param])
    optimizer.step()
    assert optimizer.state[param]["rows"].tolist() == [4, 13]
    assert torch.equal(param, 1 - param.grad)


def test_a_rule_follows_a_parameter_that_changes_shape():
    def rule(param, grad, state, *, lr):
        return param - grad / len(param)

    params = [torch.zeros(2) for _ in range(40)]
    optimizer = optimizer_of(rule)(params)
    for size in (2, 4):
        params[7].grad, params[7].data = None, torch.zeros(size)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assert params[7].tolist() == [-1 / size] * size
    assert params[8].tolist() == [-1, -1]


def history(param, grad, state, *, lr):
    state["norms"] = torch.cat([state["norms"][1:], grad.norm()[None]])
    return param - lr * grad / state["norms"].max()


def through_a_view(param, grad, state, *, lr):
    flat = state["total"].view(-1)
    flat += grad.view(-1)
    return param - lr * state["total"]


@pytest.mark.parametrize(
    ("rule", "initial_state", "reason"),
    [
        (history, lambda p: {"norms": p.new_zeros(5)}, "not made of the dimensions"),
        (through_a_view, lambda p: {"total": torch.zeros_like(p)}, "changes a view"),
        (lambda p, g, s, *, lr: p - lr * g / g.norm(dim=1), lambda p: {}, "different places"),
    ],
)
def test_what_no_program_can_say_runs_as_a_loop(rule, initial_state, reason):
    with pytest.warns(ts.TruestepWarning, match=reason):
        optimizer = train(optimizer_of(rule, initial_state)(parameters(F64, [(4, 4)] * 2)), 3)
    assert_same(contents(optimizer), by_hand(rule, initial_state, parameters(F64, [(4, 4)] * 2), 3))


def test_a_write_through_a_view_that_torch_cannot_make_is_an_error():
    param = torch.ones(3, 2).T
    param.grad = torch.ones(2, 3)
    make = optimizer_of(through_a_view, lambda p: {"total": torch.zeros_like(p)})
    with pytest.raises(ts.TruestepError, match="changes one of the two in place"):
        make([param], **FORMS["loop"]).step()
    assert torch.equal(param, torch.ones(2, 3))


def standardised(param, grad, state, shared, *, lr):
    """The second sum needs the first, and only matrices have a say in the maximum."""
    total = state["total"]
    total += grad
    mean = shared.sum("sum", total) / shared.sum("count", grad.numel())
    update = (total - mean) / shared.sum("squares", (total - mean).square()).sqrt()
    return param - lr * (update * shared.max("largest", update) if param.ndim > 1 else update)


def standardised_by_hand(params, steps):
    totals = [torch.zeros_like(param) for param in params]
    for step in range(steps):
        set_gradients(params, step, idle=True)
        stepped = [
            (p, total.add_(p.grad)) for p, total in zip(params, totals) if p.grad is not None
        ]
        joined = torch.cat([total.flatten() for _, total in stepped])
        updates = [(p, (t - joined.mean()) / (joined - joined.mean()).norm()) for p, t in stepped]
        largest = max(update.max() for p, update in updates if p.ndim > 1)
        for param, update in updates:
            param -= 0.1 * 0.875**step * update * (largest if param.ndim > 1 else 1)
    return dict(enumerate(params))


Standardised = optimizer_of(standardised, lambda param: {"total": torch.zeros_like(param)})
SHAPES = [(5,), (3, 4), (2, 3), (), (4, 2)]


@pytest.mark.parametrize("form", EVERY_FORM)
def test_sums_run_over_all_groups(form):
    params = parameters(F64, SHAPES)
    optimizer = train(
        Standardised([{"params": params[:2]}, {"params": params[2:]}], **FORMS[form]), 4
    )
    assert_ran_on(optimizer, BACKEND_OF.get(form, form))
    assert_same(dict(enumerate(params)), standardised_by_hand(parameters(F64, SHAPES), 4))


@pytest.mark.parametrize(
    ("form", "backends"), [("loop", {"loop"}), ("foreach", {"cpu", "foreach"})]
)
def test_sums_run_over_groups_of_different_forms(form, backends):
    params = parameters(F64, SHAPES)
    optimizer = train(
        Standardised([{"params": params[:2]}, {"params": params[2:], **FORMS[form]}]), 4
    )
    assert {tensor.backend for tensor in ts.explain(optimizer).tensors} == backends
    assert_same(dict(enumerate(params)), standardised_by_hand(parameters(F64, SHAPES), 4))


def test_autograd_follows_a_sum_from_one_parameter_to_another():
    def run(*grads):
        params = parameters(F64, [(2,), (2, 2)])
        optimizer = Standardised(params, differentiable=True)
        for _ in range(2):
            for param, grad in zip(params, grads):
                param.grad = grad * param.clone().cos()
            optimizer.step()
        return tuple(params)

    grads = [grad.requires_grad_() for grad in parameters(F64, [(2,), (2, 2)], seed=1)]
    assert torch.autograd.gradcheck(run, grads, fast_mode=True)


def test_a_rule_that_cannot_be_traced_has_the_sums_too():
    def rule(param, grad, state, shared, *, lr):
        return param - grad * (1 / shared.sum("squares", grad.square()).item())

    params = [torch.zeros(2), torch.zeros(1)]
    params[0].grad, params[1].grad = torch.zeros(2), torch.full((1,), 2.0)
    with pytest.warns(ts.TruestepWarning, match="runs as a plain loop"):
        optimizer_of(rule)(params).step()
    assert params[1].item() == -0.5


def twice(param, grad, state, shared, *, lr):
    return param - shared.sum("total", grad) * shared.sum("total", param)


def circular(param, grad, state, shared, *, lr):
    first, second = ("a", "b") if param.ndim == 1 else ("b", "a")
    return param - shared.sum(second, grad * shared.sum(first, grad))


@pytest.mark.parametrize("form", QUICK)
@pytest.mark.parametrize(("rule", "message"), [(twice, "'total' twice"), (circular, "'a', 'b'")])
def test_a_sum_without_one_meaning_is_refused(rule, message, form):
    params = parameters(F64, [(3,), (2, 2)])
    with pytest.raises(ts.TruestepError, match=message):
        train(optimizer_of(rule)(params, **FORMS[form]), 1, idle=False)
    assert_identical(dict(enumerate(params)), dict(enumerate(parameters(F64, [(3,), (2, 2)]))))
