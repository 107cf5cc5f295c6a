"""What each torch function is in the IR.

A lowering takes the graph and the function's own arguments. It contracts to a fused multiply-add
just where ATen does, and rounds its result to the dtype that torch would give it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from truestep.trace.promotion import INTEGERS, arithmetic_type, operand, result, result_type
from truestep.trace.values import LOWERINGS, Graph, Rank, Untraceable, Value

Operand = Value | float
Lowering = TypeVar("Lowering", bound=Callable[..., Value])


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _is(value: object, number: float) -> bool:
    return not isinstance(value, Value) and value == number


def elementwise(op: str, floating: bool, graph: Graph, *inputs: Operand) -> Value:
    values = [graph.lift(x) for x in inputs]
    dtype, rank = result_type(*values, floating=floating)
    nodes = [graph.convert(operand(x, dtype), arithmetic_type(dtype)) for x in values]
    return result(graph, graph.apply(op, *nodes), dtype, rank)


def _unary(op: str, floating: bool, graph: Graph, input: Operand) -> Value:
    return elementwise(op, floating, graph, input)


def _binary(op: str, floating: bool, graph: Graph, input: Operand, other: Operand) -> Value:
    return elementwise(op, floating, graph, input, other)


def _compare(op: str, swap: bool, graph: Graph, input: Operand, other: Operand) -> Value:
    values = [graph.lift(input), graph.lift(other)]
    dtype, rank = result_type(*values)
    # Here a GPU too rounds a number to 16 bits, which in arithmetic it does not.
    nodes = [x.node if x.dtype == dtype else graph.convert(x.node, dtype) for x in values]
    nodes = [graph.convert(node, arithmetic_type(dtype)) for node in nodes]
    return Value(graph, graph.apply(op, *(nodes[::-1] if swap else nodes)), torch.bool, rank)


def _logical(op: str, bitwise: bool, graph: Graph, *inputs: Operand) -> Value:
    values = [graph.lift(x) for x in inputs]
    if bitwise and any(x.dtype != torch.bool for x in values):
        raise Untraceable("it works on the bits of integers")
    node = graph.apply(op, *(x.held(torch.bool) for x in values))
    return Value(graph, node, torch.bool, max(x.rank for x in values))


for _name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tanh", "erf"):
    LOWERINGS[_name] = partial(_unary, _name, True)
for _name in ("neg", "abs", "floor", "ceil", "trunc"):
    LOWERINGS[_name] = partial(_unary, _name, False)
for _name in ("and", "or", "xor", "not"):
    LOWERINGS[f"logical_{_name}"] = partial(_logical, _name, False)
    LOWERINGS[f"bitwise_{_name}"] = partial(_logical, _name, True)
for _name in ("lt", "le", "eq", "ne"):
    LOWERINGS[_name] = partial(_compare, _name, False)
LOWERINGS.update(
    gt=partial(_compare, "lt", True),
    ge=partial(_compare, "le", True),
    atan=partial(_unary, "atan", True),
    round=partial(_unary, "rint", False),
    atan2=partial(_binary, "atan2", True),
    copysign=partial(_binary, "copysign", True),
    fmod=partial(_binary, "fmod", False),
    maximum=partial(_binary, "maximum", False),
    minimum=partial(_binary, "minimum", False),
)


@lowers("add")
def add(graph: Graph, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    if _is(alpha, 1):
        return elementwise("add", False, graph, input, other)
    a, b = graph.lift(input), graph.lift(other)
    dtype, rank = result_type(a, b)
    scale = Value(graph, graph.lift(alpha).held(torch.float64), torch.float64, Rank.NUMBER)
    node = graph.apply("fma", operand(b, dtype), operand(scale, dtype), operand(a, dtype))
    return result(graph, node, dtype, rank)


@lowers("sub", "subtract")
def sub(graph: Graph, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    if _is(alpha, 1):
        return elementwise("sub", False, graph, input, other)
    return add(graph, input, other, alpha=-alpha)


def _scale(op: str, graph: Graph, input: Operand, other: Operand) -> Value:
    """Multiplication and division, which do not round a scalar on their right to 16 bits."""
    a, b = graph.lift(input), graph.lift(other)
    dtype, rank = result_type(a, b, floating=op == "div")
    held = arithmetic_type(dtype)
    right = operand(b, dtype) if b.rank is Rank.DIMENSIONED else b.node
    node = graph.apply(op, graph.convert(operand(a, dtype), held), graph.convert(right, held))
    return result(graph, node, dtype, rank)


@lowers("mul", "multiply")
def mul(graph: Graph, input: Operand, other: Operand) -> Value:
    if isinstance(input, Value) and input.rank is not Rank.NUMBER:
        return _scale("mul", graph, input, other)
    return _scale("mul", graph, other, input)


@lowers("div", "divide", "true_divide")
def div(graph: Graph, input: Operand, other: Operand, *, rounding_mode: None = None) -> Value:
    if rounding_mode is not None:
        raise Untraceable("it rounds a quotient with rounding_mode=")
    a, b = graph.lift(input), graph.lift(other)
    if a.rank is Rank.NUMBER and b.rank is not Rank.NUMBER:
        return mul(graph, reciprocal(graph, b), a)  # as `Tensor.__rtruediv__` does
    return _scale("div", graph, a, b)


@lowers("rdiv")
def rdiv(graph: Graph, input: Operand, other: Operand) -> Value:
    return div(graph, other, input)


def fixed(graph: Graph, number: float) -> Value:
    """A number that belongs to an operation's definition."""
    dtype = torch.int64 if isinstance(number, int) else torch.float64
    return Value(graph, graph.constant(number), dtype, Rank.NUMBER)


def in_one_step(graph: Graph, input: Value, compute: Callable[[Value], Value]) -> Value:
    """A floating function of one tensor, made of several operations and rounded once."""
    dtype, rank = result_type(input, floating=True)
    wide = Value(graph, input.held(dtype), arithmetic_type(dtype), rank)
    return result(graph, compute(wide).node, dtype, rank)


@lowers("reciprocal")
def reciprocal(graph: Graph, input: Value) -> Value:
    return elementwise("div", True, graph, fixed(graph, 1), input)


@lowers("rsqrt")
def rsqrt(graph: Graph, input: Value) -> Value:
    return in_one_step(graph, input, lambda x: x.sqrt().reciprocal())


@lowers("sigmoid")
def sigmoid(graph: Graph, input: Value) -> Value:
    return in_one_step(graph, input, lambda x: ((-x).exp() + fixed(graph, 1)).reciprocal())


@lowers("square")
def square(graph: Graph, input: Value) -> Value:
    return elementwise("mul", False, graph, input, input)


# The exponents for which ATen does not call `pow`.
POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: x.reciprocal(),
    -2: lambda x: (x * x).reciprocal(),
}


@lowers("pow")
def power(graph: Graph, input: Operand, exponent: Operand) -> Value:
    floating = isinstance(input, Value) and input.dtype.is_floating_point
    if floating and not isinstance(exponent, Value) and exponent in POWERS:
        return in_one_step(graph, graph.lift(input), POWERS[exponent])
    return elementwise("pow", False, graph, input, exponent)


@lowers("remainder")
def remainder(graph: Graph, input: Operand, other: Operand) -> Value:
    rest, divisor, zero = (
        LOWERINGS["fmod"](graph, input, other),
        graph.lift(other),
        fixed(graph, 0),
    )
    return where(graph, (rest != zero) & ((rest < zero) ^ (divisor < zero)), rest + divisor, rest)


def _scaled_product(
    graph: Graph, input: Value, tensor1: Value, tensor2: Value, value: Operand
) -> tuple[int, int, int, torch.dtype, Rank]:
    values = [graph.lift(x) for x in (input, tensor1, tensor2)]
    dtype, rank = result_type(*values)
    a, b, c = (operand(x, dtype) for x in values)
    if not _is(value, 1):
        b = graph.apply("mul", graph.lift(value).held(dtype), b)
    return a, b, c, dtype, rank


@lowers("addcmul")
def addcmul(
    graph: Graph, input: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1
) -> Value:
    a, b, c, dtype, rank = _scaled_product(graph, input, tensor1, tensor2, value)
    return result(graph, graph.apply("fma", b, c, a), dtype, rank)


@lowers("addcdiv")
def addcdiv(
    graph: Graph, input: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1
) -> Value:
    a, b, c, dtype, rank = _scaled_product(graph, input, tensor1, tensor2, value)
    return result(graph, graph.apply("add", a, graph.apply("div", b, c)), dtype, rank)


@lowers("lerp")
def lerp(graph: Graph, input: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that the weights 0 and 1 are exact."""
    start, stop, share = graph.lift(input), graph.lift(end), graph.lift(weight)
    dtype, rank = result_type(start, stop)
    a, b, w = operand(start, dtype), operand(stop, dtype), share.held(dtype)
    held = arithmetic_type(dtype)
    near = graph.apply("lt", graph.apply("abs", w), graph.constant(0.5, held))
    slope = graph.apply("select", near, w, graph.apply("sub", w, graph.constant(1, held)))
    node = graph.apply("fma", slope, graph.apply("sub", b, a), graph.apply("select", near, a, b))
    return result(graph, node, dtype, max(rank, share.rank))


@lowers("where")
def where(graph: Graph, condition: Value, input: Operand, other: Operand) -> Value:
    test, a, b = graph.lift(condition), graph.lift(input), graph.lift(other)
    if test.dtype != torch.bool:
        raise Untraceable(
            "it selects by a condition that is not bool; call torch.where(mask, a, b)"
        )
    dtype, rank = result_type(a, b)
    if rank is Rank.NUMBER and dtype.is_floating_point and test.rank is not Rank.NUMBER:
        dtype = torch.get_default_dtype()
    node = graph.apply("select", test.node, operand(a, dtype), operand(b, dtype))
    return result(graph, node, dtype, max(rank, test.rank))


@lowers("sign", "sgn")
def sign(graph: Graph, input: Value) -> Value:
    zero = fixed(graph, 0)
    return (input > zero).to(input.dtype) - (input < zero).to(input.dtype)


@lowers("clamp", "clip")
def clamp(
    graph: Graph, input: Value, min: Operand | None = None, max: Operand | None = None
) -> Value:
    if min is not None:
        input = elementwise("maximum", False, graph, input, min)
    return input if max is None else elementwise("minimum", False, graph, input, max)


@lowers("clamp_min")
def clamp_min(graph: Graph, input: Value, min: Operand) -> Value:
    return clamp(graph, input, min=min)


@lowers("clamp_max")
def clamp_max(graph: Graph, input: Value, max: Operand) -> Value:
    return clamp(graph, input, max=max)


@lowers("isfinite")
def isfinite(graph: Graph, input: Value) -> Value:
    return abs(input) < fixed(graph, math.inf)


@lowers("isnan")
def isnan(graph: Graph, input: Value) -> Value:
    return input != input


@lowers("to")
def to(graph: Graph, input: Value, dtype: torch.dtype) -> Value:
    if not isinstance(dtype, torch.dtype):
        raise Untraceable("it moves a tensor")
    node = input.node
    if dtype in INTEGERS and input.dtype.is_floating_point:
        node = graph.apply("trunc", node)
    return input if dtype == input.dtype else result(graph, node, dtype, input.rank)


LOWERINGS.update(
    float=partial(to, dtype=torch.float32),
    double=partial(to, dtype=torch.float64),
    half=partial(to, dtype=torch.float16),
    bfloat16=partial(to, dtype=torch.bfloat16),
    bool=partial(to, dtype=torch.bool),
)


@lowers("clone", "detach")
def clone(graph: Graph, input: Value, *, memory_format: Any = None) -> Value:
    return input


@lowers("full_like")
def full_like(
    graph: Graph,
    input: Value,
    fill_value: Operand,
    *,
    dtype: torch.dtype | None = None,
    memory_format: Any = None,
) -> Value:
    return result(graph, graph.lift(fill_value).node, dtype or input.dtype, input.rank)


@lowers("zeros_like")
def zeros_like(graph: Graph, input: Value, **options: Any) -> Value:
    return full_like(graph, input, fixed(graph, 0), **options)


@lowers("ones_like")
def ones_like(graph: Graph, input: Value, **options: Any) -> Value:
    return full_like(graph, input, fixed(graph, 1), **options)
