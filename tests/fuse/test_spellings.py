"""Python and numpy on numbers from the data, and rarer spellings of torch calls."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep as ts
from tests.fuse.twins import (
    assert_falls_back,
    assert_fuses,
    next_assignments,
    params_of,
    per_parameter,
    take_steps,
    twins,
    weights,
)


def few():
    return weights(shapes=[(3, 4)] * 4)


def scaled_by(expression):
    """`w` is the weights' norm, which is 0 for one tensor; `u` the gradient's; `k` the step."""
    names = {"math": math, "np": np, "torch": torch, "functional": functional}
    scale = eval(f"lambda p, g, w, u, k, old: {expression}", names)

    def update(self, p, state):
        count = state.setdefault("count", torch.tensor(0)).add_(1).item()
        sizes = p.norm().item(), p.grad.norm().item()
        state["scale"] = scale(p, p.grad, *sizes, count, state.get("scale", 0.5))
        p.sub_(p.grad * state["scale"])

    return per_parameter(update)


@pytest.mark.parametrize(
    "expression",
    [
        "w / u if w != np.int64(0) else 1.0",
        "np.clip(w, 0.1, 3) / np.sqrt(u) if np.isfinite(u) else 1.0",
        "-(np.sqrt(2.0) * u) + 0.5 * old",
        "min(np.float64(1) / w, 1) * np.minimum(u, 2).item()",
        "torch.tensor(np.sqrt(u))",
        "k**-1 + 2**-k + k**2",
        "2**-k",
        "math.floor(g.norm()) + int(g.norm() > 1) + float((g > 0).any())",
        "torch.tensor([g.norm()]) * g.new_tensor(g.mean().view(1)).dim()",
        "torch.Tensor([1.0]) if w == 0 else p.norm()",
        "torch.pow(exponent=3, input=g.mean()) + torch.sum(input=g)",
        "torch._foreach_addcdiv([g], tensor2=[g * g + 1], tensor1=[p])[0].mean()",
        "torch.div(g.to(p.device, p.dtype, True), 2, rounding_mode=None).mean()",
        "torch.dist(p, g) + g.flatten() @ p.flatten() / 9",
        "functional.normalize(g.flatten(), dim=0).sum()",
        "functional.cosine_similarity(g.flatten(), p.flatten(), dim=0)",
        "1.0 if torch.isclose(p.norm(), torch.zeros_like(p.norm())) else 0.5",
        "1.0 if torch.allclose(p, g * 1e-9, atol=1e-6) else 0.5",
        "1.0 if torch.equal(p, torch.zeros_like(p)) else 0.5",
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:To copy construct")
def test_it_fuses_with_the_same_values_and_types(expression):
    assert_fuses(scaled_by(expression), steps=3, make_weights=few)


@pytest.mark.parametrize(
    "expression",
    ["1.0 if w == np.float32(0) else 0.5", "1.0 if hasattr(u, 'real') else 0.5", "len(repr(u))"],
)
def test_what_needs_the_real_number_is_left_to_python(expression):
    assert_falls_back(scaled_by(expression), "in plain Python", steps=2)


def test_numpys_floats_in_the_state_do_not_split_the_parameters():
    _, fused = assert_fuses(scaled_by("np.sqrt(u) + 0.5 * old"), steps=3, make_weights=few)
    assert len(next_assignments(fused)) == 1


def test_the_type_of_a_number():
    source = """
def factor(size, lr):
    return (type(size) is float) + 2 * (type(lr) is float) + 4 * (type(size) == int)

def update(self, p, state):
    p.sub_(p.grad, alpha=factor(p.grad.norm().item(), 0.1) / float(p.grad.norm()))
"""
    exec(source, module := {})
    assert_fuses(per_parameter(module["update"]), steps=2, make_weights=few)
    assert not {"type", "float", "int"} & module.keys()


def test_a_counter_on_the_class_counts_each_step_once():
    def factory(params):
        class Counting(torch.optim.SGD):
            steps = 0

            def step(self):
                type(self).steps += 1
                for p in params_of(self):
                    p.data.sub_(p.grad, alpha=1 / self.steps)

        kinds.append(Counting)
        return Counting(params)

    kinds = []
    pair = twins(factory, few, strict=True)
    take_steps(pair, 3)
    assert ts.explain(pair[1]).fused_fraction == 1
    assert [kind.steps for kind in kinds] == [3, 3]
