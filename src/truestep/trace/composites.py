"""Elementwise torch functions that are written with other torch functions."""

import math

import torch

from truestep.trace.lowering import Operand, fixed, in_one_step, lowers, sub, where
from truestep.trace.promotion import result_type
from truestep.trace.values import LOWERINGS, Graph, Rank, Untraceable, Value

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
    return where(graph, mask, Value(graph, filling.node, input.dtype, input.rank), input)


@lowers("isinf")
def isinf(graph: Graph, input: Value) -> Value:
    return abs(input) == fixed(graph, math.inf)


@lowers("signbit")
def signbit(graph: Graph, input: Value) -> Value:
    return input.ones_like().copysign(input) < fixed(graph, 0)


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
        (input == fixed(graph, math.inf), posinf, largest),
        (input == fixed(graph, -math.inf), neginf, -largest),
    )
    for mask, given, default in replacements:
        input = masked_fill(graph, input, mask, fixed(graph, default) if given is None else given)
    return input


@lowers("relu")
def relu(graph: Graph, input: Value, inplace: bool = False) -> Value:
    if inplace:
        raise Untraceable("it calls relu with inplace=True; call relu_")
    return input.clamp_min(fixed(graph, 0))


@lowers("softplus")
def softplus(graph: Graph, input: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    def compute(x: Value) -> Value:
        scaled = x * beta
        return where(graph, scaled > threshold, x, scaled.exp().log1p() / beta)

    return in_one_step(graph, input, compute)


@lowers("exp2")
def exp2(graph: Graph, input: Value) -> Value:
    return in_one_step(graph, input, lambda x: fixed(graph, 2.0) ** x)


@lowers("hypot")
def hypot(graph: Graph, input: Value, other: Value) -> Value:
    """In float64, where the squares of narrower numbers cannot overflow."""
    dtype, _ = result_type(input, other)
    if dtype == torch.float64:
        big, small = abs(input).maximum(abs(other)), abs(input).minimum(abs(other))
        scaled = big * ((small / big).square() + fixed(graph, 1)).sqrt()
        return where(graph, (big == fixed(graph, 0)) | big.isinf(), big, scaled)
    a, b = input.to(dtype).double(), other.to(dtype).double()
    return (a * a + b * b).sqrt().to(dtype)


@lowers("heaviside")
def heaviside(graph: Graph, input: Value, values: Value) -> Value:
    zero = fixed(graph, 0)
    return where(graph, input == zero, values, (input > zero).to(input.dtype))


@lowers("fmax")
def fmax(graph: Graph, input: Value, other: Value) -> Value:
    return where(graph, (input > other) | other.isnan(), input, other)


@lowers("fmin")
def fmin(graph: Graph, input: Value, other: Value) -> Value:
    return where(graph, (input < other) | other.isnan(), input, other)


@lowers("floor_divide")
def floor_divide(graph: Graph, input: Operand, other: Operand) -> Value:
    a, b = graph.lift(input), graph.lift(other)
    dtype, rank = result_type(a, b)
    if dtype.is_floating_point and rank is not Rank.NUMBER:
        raise Untraceable("it takes a floored quotient of floating-point tensors")
    a, b = a.double(), b.double()
    return ((a - a % b) / b).round().to(dtype)
