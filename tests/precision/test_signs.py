"""State that looks non-negative at the first step, and is negative at a later one."""

import pytest
import torch

import truestep as ts
from tests.precision.runs import distance, encodings, movement, run, weights
from tests.sameness import FORMS

UPDATES = {
    "factor": lambda m, g, a, t: 0.9 * m + a * g.abs(),
    "derived factor": lambda m, g, a, t: 0.9 * m + (1 - a) * g.abs(),
    "extrapolation": lambda m, g, a, t: m.lerp(g.abs(), a),
    "branch": lambda m, g, a, t: 0.9 * m + (g.abs() if a < 1 else g),
    "counter": lambda m, g, a, t: 0.9 * m + (2 - t) * g.abs(),
}


def optimizer_with(update, use=lambda m: m, a=0.5, **options):
    class Turning(ts.optim.RuleOptimizer):
        @staticmethod
        def initial_state(param):
            return {"step": 0, "m": torch.zeros_like(param)}

        @staticmethod
        def rule(param, grad, state, *, a):
            state["step"] = state["step"] + 1
            state["m"] = update(state["m"], grad, a, state["step"])
            return param - 0.01 * use(state["m"])

    return Turning(weights()[:1], {"a": a}, **options)


@pytest.mark.parametrize(
    ("name", "later", "form"),
    [
        ("factor", -1.0, "fused"),
        ("derived factor", 2.0, "loop"),
        ("extrapolation", 1.4, "loop"),
        ("extrapolation", -0.4, "loop"),
        ("branch", 2.0, "loop"),
    ],
)
def test_state_takes_signed_codes_when_a_hyperparameter_could_make_it_negative(name, later, form):
    narrow = run(optimizer_with(UPDATES[name], state_dtype="int8", **FORMS[form]), 3)
    exact = run(optimizer_with(UPDATES[name], **FORMS["loop"]), 3)
    assert encodings(narrow) == {"m": torch.uint8}
    for optimizer in (narrow, exact):
        optimizer.param_groups[0]["a"] = later
        run(optimizer, 2, 3)
    assert encodings(narrow) == {"m": torch.int8}
    assert distance(movement(narrow), movement(exact)) < 0.05


@pytest.mark.parametrize(
    ("update", "options"),
    [
        (UPDATES["counter"], {}),
        (UPDATES["factor"], {"a": torch.tensor(-1.0)}),
        (lambda m, g, a, t: 0.9 * m + g / 10, {"use": lambda m: (m + 9).sqrt()}),
        (lambda m, g, a, t: 0.9 * m + g, {"use": lambda m: torch.where(m > 0, m, 1).sqrt()}),
    ],
)
def test_state_whose_sign_nothing_shows_is_left_alone(update, options):
    options = options | FORMS["loop"]
    narrow = run(optimizer_with(update, state_dtype="int8", **options), 4)
    assert torch.equal(movement(narrow), movement(run(optimizer_with(update, **options), 4)))
    assert "nothing shows that it stays non-negative" in str(ts.explain(narrow))
