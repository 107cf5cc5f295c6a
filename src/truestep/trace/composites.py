"""Elementwise torch functions that are written with other torch functions."""

import math

import torch

from truestep.trace.elementwise import Operand, rounded_once, sub, where
from truestep.trace.promotion import result_type
from truestep.trace.values import LOWERINGS, Graph, Priority, Untraceable, Value, lowers

_SYNONYMS = {
    "absolute": "abs",
    "arctan": "atan",
    "arctan2": "atan2",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "negative": "neg",
    "not_equal": "ne",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "special_expm1": "expm1",
    "special_log1p": "log1p",
}
LOWERINGS.update({synonym: LOWERINGS[name] for synonym, name in _SYNONYMS.items()})


@lowers("rsub")
def rsub(graph: Graph, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    return sub(graph, other, input, alpha=alpha)


@lowers("masked_fill")
def masked_fill(graph: Graph, input: Value, mask: Value, value: Operand) -> Value:
    filling = graph.lift(value).to(input.dtype)
    return where(graph, mask, Value(graph, filling.node, input.dtype, input.priority), input)


@lowers("isinf")
def isinf(graph: Graph, input: Value) -> Value:
    return abs(input) == math.inf


@lowers("signbit")
def signbit(graph: Graph, input: Value) -> Value:
    return input.ones_like().copysign(input) < 0


@lowers("nan_to_num")
def nan_to_num(
    graph: Graph,
    input: Value,
    nan: Operand | None = None,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Value:
    if not input.dtype.is_floating_point:
        return input
    largest = torch.finfo(input.dtype).max
    replacements = (
        (input.isnan(), nan, 0.0),
        (input == math.inf, posinf, largest),
        (input == -math.inf, neginf, -largest),
    )
    for mask, given, default in replacements:
        input = masked_fill(graph, input, mask, default if given is None else given)
    return input


@lowers("relu")
def relu(graph: Graph, input: Value, inplace: bool = False) -> Value:
    if inplace:
        raise Untraceable("it calls relu with inplace=True; call relu_")
    return input.clamp_min(0)


@lowers("softplus")
def softplus(graph: Graph, input: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    def compute(x: Value) -> Value:
        scaled = x * beta
        return where(graph, scaled > threshold, x, scaled.exp().log1p() / beta)

    return rounded_once(graph, input, compute)


@lowers("exp2")
def exp2(graph: Graph, input: Value) -> Value:
    return rounded_once(graph, input, lambda x: 2.0**x)


@lowers("hypot")
def hypot(graph: Graph, input: Value, other: Value) -> Value:
    """In float64, where the squares of narrower numbers cannot overflow."""
    dtype, _ = result_type(input, other)
    if dtype == torch.float64:
        big, small = abs(input).maximum(abs(other)), abs(input).minimum(abs(other))
        scaled = big * ((small / big).square() + 1).sqrt()
        return where(graph, (big == 0) | big.isinf(), big, scaled)
    a, b = input.to(dtype).double(), other.to(dtype).double()
    return (a * a + b * b).sqrt().to(dtype)


@lowers("isclose")
def isclose(
    graph: Graph,
    input: Value,
    other: Value,
    rtol: Operand = 1e-5,
    atol: Operand = 1e-8,
    equal_nan: bool = False,
) -> Value:
    if input.dtype != other.dtype or not input.dtype.is_floating_point:
        raise Untraceable(f"it calls isclose on {input.dtype} and {other.dtype}")
    gap = abs(input - other)
    close = (input == other) | (gap.isfinite() & (gap <= abs(other * rtol) + atol))
    return close | (input.isnan() & other.isnan()) if equal_nan else close


@lowers("heaviside")
def heaviside(graph: Graph, input: Value, values: Value) -> Value:
    return where(graph, input == 0, values, (input > 0).to(input.dtype))


@lowers("fmax")
def fmax(graph: Graph, input: Value, other: Value) -> Value:
    return where(graph, (input > other) | other.isnan(), input, other)


@lowers("fmin")
def fmin(graph: Graph, input: Value, other: Value) -> Value:
    return where(graph, (input < other) | other.isnan(), input, other)


@lowers("floor_divide")
def floor_divide(graph: Graph, input: Operand, other: Operand) -> Value:
    a, b = graph.lift(input), graph.lift(other)
    dtype, priority = result_type(a, b)
    if dtype.is_floating_point and priority is not Priority.NUMBER:
        raise Untraceable("it takes a floored quotient of floating-point tensors")
    a, b = a.double(), b.double()
    return ((a - a % b) / b).round().to(dtype)
