"""Python's `max` and `min` of a number and a tensor, which give the one or the other."""

import math
import textwrap
from functools import partial

import pytest
import torch

import truestep as ts
from tests.fuse.twins import (
    assert_fuses,
    next_assignments,
    our_warnings,
    per_parameter,
    take_steps,
    twins,
    weights,
)

few = partial(weights, shapes=[(3, 4)] * 3)  # the second is zero, so it takes the number


def optimizer_with(body):
    namespace = {"torch": torch, "math": math}
    start = "def update(self, p, state):\n    size = p.norm()\n    x = max(0.3, size)\n"
    exec(start + textwrap.indent(body, "    "), namespace)
    return per_parameter(namespace["update"])


@pytest.mark.parametrize(
    "body",
    [
        "p.add_(p.grad.clone().mul_(x * 0.1), alpha=-x)",
        "y = 0.5\ny *= min(size, 1)\np -= p.grad / x\np *= y * (1 - y / 4)\nsize.div_(y)",
        "size.mul_(0.5)\nstate['s'] = torch.mul(size, x)\np.sub_(2**x * p.grad)",
    ],
)
def test_arithmetic_on_it_is_no_branch(body):
    _, fused = assert_fuses(optimizer_with(body), 2, make_weights=few)
    assert [len(each.paths) for each in next_assignments(fused)] == [1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_side_is_rounded_as_its_own_type_is(dtype):
    kind = optimizer_with("state['y'] = p.grad.double() * (max(0.3, p.abs().max()) * 0.77 * 0.31)")
    assert_fuses(kind, 1, error=0, make_weights=lambda: few(dtype))


@pytest.mark.parametrize(
    "body",
    [
        "state['x'] = x",
        "state['x'] = [2 * x]",
        "state['is'] = isinstance(x, float), torch.is_tensor(x)",
        "state['is'] = type(x).__name__",
        "state['is'] = x is size",
        "state['is'] = hasattr(x, 'item')",
        "match x:\n    case float(): state['is'] = True",
        "x *= 2\nstate['size'] = size",
        "state['x'] = float(x) + math.sqrt(x) + abs(x)",
        "state['x'] = bool(x > 1)",
        "try: 1 / (x - 0.3)\nexcept ZeroDivisionError: state['is'] = True",
        "self.param_groups[0]['x'] = x",
        "self.param_groups[0]['x'] = self.param_groups[0].get('x', 0) + x",
    ],
)
def test_a_step_that_looks_at_it_sees_the_real_one(body):
    pair = twins(optimizer_with(body), few)
    with our_warnings():
        take_steps(pair, 1)
    assert ts.explain(pair[1]).backend != "original" or "param_groups" in body
