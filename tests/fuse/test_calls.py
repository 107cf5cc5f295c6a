"""Each supported call, fused, against torch's own result."""

import copy
import math
from collections import deque

import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep as ts
from tests.fuse.twins import (
    assert_falls_back,
    assert_fuses,
    params_of,
    per_parameter,
    twins,
    weights,
)
from tests.sameness import set_gradients, ulps_apart

# Of two tensors of the parameter's shape, and a 0-d one.
ELEMENTWISE = """
a + b; a - 0.3; 0.3 - a; a * b; a * 0.3; a / b; a / 0.3; 0.3 / a; -a; abs(a); a * s; a + s; s / a
a.add(b, alpha=0.3); a.sub(b, alpha=s); a.addcmul(a, b, value=0.3); a.addcdiv(a, b, value=-0.3)
a.lerp(b, 0.3); a.lerp(b, 0.7); a.lerp(b, b.sigmoid()); torch.rsub(a, b, alpha=2)
a**2; a**3; a**-1; a**-2; a.abs() ** 0.5; a.abs() ** -0.5; a.abs() ** 0.7; 2**a; a.abs() ** b
a.abs().sqrt(); a.abs().rsqrt(); a.reciprocal(); a.square(); a.exp(); a.expm1(); a.exp2()
a.abs().log(); a.abs().log1p(); a.abs().log2(); a.abs().log10(); a.sin(); a.cos(); a.tanh()
a.atan(); a.atan2(b); a.erf(); a.sigmoid(); a.hypot(b); a.copysign(b); a.sign(); a.signbit()
a.floor(); a.ceil(); a.trunc(); a.round(); a.fmod(b); a % b; a.relu()
functional.softplus(a, beta=5)
a.maximum(b); torch.min(a, b); a.fmax(b); a.fmin(b); a.clamp(-0.3, 0.4); a.clamp(min=b)
a.clip(max=s); a.heaviside(b); a > b; a <= 0.3; a == b; (a > 0) & (b > 0); ~(a > 0) | (b > 0)
(a > 0) ^ (b > 0); torch.where(a > 0, a, b); torch.where(a > 0, 1.0, b); a.where(b > 0, b)
torch.where(a > 0, 1.0, 0.3); a.masked_fill(b > 0, 0.3); (a / (b > 0)).nan_to_num(1.0, 2.0)
(a / (b > 0)).isinf(); a.log().isnan(); a.log().isfinite(); (a > 0) * b; (a > 0).float()
a.float(); a.double(); a.bfloat16(); a.half(); (a * 5).long(); (a * 5).int() // 2; a.type_as(s)
a.to(torch.float32) * b; torch.full_like(a, 0.3); torch.ones_like(a, dtype=torch.float32)
a.new_zeros(a.shape); torch.zeros(a.size()); a.new_full((), 0.3); a * np.float64(0.3)
a * torch.tensor(0.3); a * torch.tensor([0.3]); a.view(-1).mul(2).view_as(a); copy.deepcopy(b)
torch.full_like(a > 0, 0.5); a.isclose(b, atol=0.5); torch.isclose(a.log(), a.log(), equal_nan=True)
"""
REDUCTIONS = """
a.sum(); a.mean(); a.max(); a.min(); a.amax(); torch.sum(a, dim=(0, 1)); a.mean((0, 1), True)
a.sum(dtype=torch.float64); a.norm(); a.norm(1); a.norm(p=3); a.norm(4); a.norm(math.inf)
a.norm(0); torch.linalg.norm(a); torch.linalg.norm(a, 'fro'); torch.linalg.vector_norm(a, 1)
torch.linalg.vector_norm(a, dtype=torch.float64); a.var(); a.std(); a.std(False); (a > 2).any()
a.var(correction=0); (a > -9).all(); (a > 0).sum(); a.count_nonzero(); torch.ones_like(a).sum()
torch.dot(a.flatten(), b.reshape(-1)); s.sum(); s.norm()
"""


def results_of(expressions, dtype):
    texts = [text.strip() for line in expressions.split("\n") for text in line.split(";") if text]
    names = {"torch": torch, "functional": functional, "np": np, "math": math, "copy": copy}

    def update(self, p, state):
        given = names | {"a": p.detach(), "b": p.grad, "s": state["s"]}
        state.update({text: eval(text, given).clone() for text in texts})

    pair = twins(per_parameter(update), lambda: weights(dtype, [(8, 32)] * 3)[:1], strict=True)
    for optimizer in pair:
        set_gradients(params := params_of(optimizer), 0)
        optimizer.state[params[0]]["s"] = torch.tensor(0.3, dtype=dtype)
        optimizer.step()
    assert ts.explain(pair[1]).fused_fraction == 1
    plain, fused = (next(iter(optimizer.state.values())) for optimizer in pair)
    return [(text, fused[text], plain[text]) for text in texts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "expressions", [ELEMENTWISE, REDUCTIONS], ids=["elementwise", "reductions"]
)
def test_values_dtypes_and_shapes_are_torchs(expressions, dtype):
    wrong = []
    for text, found, expected in results_of(expressions, dtype):
        if (found.dtype, found.shape) != (expected.dtype, expected.shape):
            right = False
        elif found.dtype in (torch.bfloat16, torch.float16):
            right = ulps_apart(found.reshape(-1), expected.reshape(-1)) <= 1
        elif found.is_floating_point():
            coarsest = torch.float64 if dtype == found.dtype == torch.float64 else torch.float32
            right = torch.allclose(found, expected, 4 * torch.finfo(coarsest).eps, 0, True)
        else:
            right = torch.equal(found, expected)
        wrong += [text] * (not right)
    assert not wrong


def aliases(self, p, state):
    m = state.setdefault("m", torch.zeros_like(p))
    flat, data = m.view(-1), p.data
    flat.add_(p.grad.view(-1))
    torch.mul(m, 0.9, out=m.detach())
    data -= 0.1 * m[...]
    p.grad[:] = p


def masks(self, p, state):
    sign = p.grad.sign()
    sign[p > 0] = 0.5
    p.sub_(sign)


def rotates(self, p, state):
    queue = state.setdefault("queue", deque(maxlen=2))
    queue.append(p.grad * 2)
    p.sub_(queue[0])


def swaps(self, p, state):
    if not state:
        state.update(a=torch.zeros_like(p), b=torch.ones_like(p), gone=1)
    state["a"], state["b"] = state["b"].add_(p.grad), state["a"]
    state.pop("gone", None)
    p.sub_(state["a"])


def nests(self, p, state):
    inner = state.setdefault("inner", {0.9: [p.clone(), 0], "pair": (p.grad.norm(), None)})
    inner[0.9][0].mul_(0.9).add_(p.grad)
    inner[0.9][1] += 1
    p.sub_(inner[0.9][0] / inner["pair"][0])


def rebinds_data(self, p, state):
    old = p.data
    p.data = p.data - p.grad + 0.5 * (p.data - state.get("old", old))
    state["old"] = old


def trades_data_with_state(self, p, state):
    other = state["other"] if state else torch.ones_like(p)
    state["other"], p.data = p.data, other.sub_(p.grad)


def swaps_data_within_the_state(self, p, state):
    if not state:
        state.update(a=torch.zeros_like(p), b=torch.ones_like(p))
    state["a"].data, state["b"].data = state["b"].data + p.grad, state["a"].data
    size = p.norm()
    size[...].data = size * 2
    p.sub_(state["a"] / (1 + size))


def rebinds_and_drops_gradients(self, p, state):
    p.grad = p.grad + p
    p.sub_(p.grad, alpha=0.1)
    if p.ndim == 1:
        p.grad = None


def branches_change_the_state(self, p, state):
    if p.grad.mean() > 0:
        state["ups"] = state.get("ups", 0) + 1
        state["last"] = p.grad.clone()
    elif "last" in state:
        p.add_(state.pop("last"))
    p.sub_(p.grad)


def computes_in_python(self, p, state):
    size = p.grad.square().mean().item()
    assert isinstance(size, float)
    state["total"] = 0.9 * state.get("total", 0.0) + size
    state["large"] = int((p.grad > 1).sum()) // 2 % 3
    p.sub_(p.grad / (math.sqrt(state["total"]) + abs(-size) ** 0.3 + math.floor(size)))
    p.mul_(max(0.9, min(1.0, math.exp(-size))))


def counts_in_a_tensor(self, p, state):
    step = state.setdefault("step", torch.zeros((), dtype=torch.int64))
    step += 1
    if step % 2 == 0:
        p.sub_(p.grad, alpha=1 / step.item())


def initialises(self, p, state):
    if not state:
        state["m"] = torch.nn.init.constant_(torch.empty_like(p), 0.5)
        state["n"] = torch.zeros(1, dtype=p.dtype)
    state["n"] += p.grad.norm()
    p.addcmul_(state["m"], state["n"], value=-0.01)


@pytest.mark.parametrize(
    "update",
    [
        *(aliases, masks, rotates, swaps, nests, rebinds_data, trades_data_with_state),
        *(rebinds_and_drops_gradients, branches_change_the_state, computes_in_python),
        *(counts_in_a_tensor, initialises, swaps_data_within_the_state),
    ],
)
def test_ways_of_writing_a_step(update):
    assert_fuses(per_parameter(update))
    assert "float" not in globals() and globals()["math"].__name__ == "math"


def test_a_write_through_a_reshape_that_may_be_a_copy_is_left_to_torch():
    kind = per_parameter(lambda self, p, state: p.reshape(-1).sub_(1))

    def factory(params):
        params[0].data = params[0].data.t().contiguous().t()
        return kind(params)

    assert_falls_back(factory, "may or may not be a copy")


@pytest.mark.parametrize("kind", ["Adam", "NAdam", "RAdam", "Adagrad", "ASGD", "Rprop", "SGD"])
def test_torchs_foreach_forms(kind):
    make = getattr(torch.optim, kind)
    assert_fuses(lambda params: make(params, foreach=True, maximize=True), steps=3, error=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_foreach_product_rounds_its_number_where_torch_does(dtype):
    def update(self, p, state):
        torch._foreach_mul_([p], 0.3771234)
        torch._foreach_mul_([p.grad], [0.999])
        state["scaled"] = torch._foreach_mul([p], 0.3771234)[0]

    assert_fuses(per_parameter(update), 1, error=0, make_weights=lambda: weights(dtype))
