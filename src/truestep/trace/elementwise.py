"""Elementwise torch functions that are written with the IR's operations.

Each contracts to a fused multiply-add just where ATen does, and rounds its result to the dtype
that torch would give it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truestep.program import OPERATIONS
from truestep.trace.promotion import INTEGERS, arithmetic_type, operand, result, result_type
from truestep.trace.values import LOWERINGS, Graph, Priority, Untraceable, Value, lowers

Operand = Value | float


def _is(value: object, number: float) -> bool:
    return not isinstance(value, Value) and value == number


def elementwise(op: str, floating: bool, graph: Graph, *inputs: Operand) -> Value:
    values = [graph.lift(x) for x in inputs]
    dtype, priority = result_type(*values, floating=floating)
    nodes = [graph.convert(operand(x, dtype), arithmetic_type(dtype)) for x in values]
    return result(graph, graph.apply(op, *nodes), dtype, priority)


def _operation(op: str, graph: Graph, input: Operand, other: Operand | None = None) -> Value:
    inputs = [input] if other is None else [input, other]
    return elementwise(op, op not in _KEEPS_INTEGERS, graph, *inputs)


def _compare(op: str, swap: bool, graph: Graph, input: Operand, other: Operand) -> Value:
    values = [graph.lift(input), graph.lift(other)]
    dtype, priority = result_type(*values)
    # Here a GPU too rounds a number to 16 bits, which in arithmetic it does not.
    nodes = [x.node if x.dtype == dtype else graph.convert(x.node, dtype) for x in values]
    nodes = [graph.convert(node, arithmetic_type(dtype)) for node in nodes]
    return Value(graph, graph.apply(op, *(nodes[::-1] if swap else nodes)), torch.bool, priority)


def _logical(op: str, bitwise: bool, graph: Graph, *inputs: Operand) -> Value:
    values = [graph.lift(x) for x in inputs]
    if bitwise and any(x.dtype != torch.bool for x in values):
        raise Untraceable("it works on the bits of integers")
    node = graph.apply(op, *(x.held(torch.bool) for x in values))
    return Value(graph, node, torch.bool, max(x.priority for x in values))


_KEEPS_INTEGERS = {"neg", "abs", "floor", "ceil", "trunc", "rint", "fmod", "maximum", "minimum"}

# An operation that has the name of its torch function is that function's lowering, unless one of
# those below takes its place.
for _name, _row in OPERATIONS.items():
    if _row.torch is getattr(torch, _name, None):
        LOWERINGS[_name] = partial(_operation, _name)
for _name in ("and", "or", "xor", "not"):
    LOWERINGS[f"logical_{_name}"] = partial(_logical, _name, False)
    LOWERINGS[f"bitwise_{_name}"] = partial(_logical, _name, True)
for _name in ("lt", "le", "eq", "ne"):
    LOWERINGS[_name] = partial(_compare, _name, False)
LOWERINGS.update(
    gt=partial(_compare, "lt", True),
    ge=partial(_compare, "le", True),
    round=partial(_operation, "rint"),
)


@lowers("add")
def add(graph: Graph, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    if _is(alpha, 1):
        return elementwise("add", False, graph, input, other)
    a, b = graph.lift(input), graph.lift(other)
    dtype, priority = result_type(a, b)
    scale = Value(graph, graph.lift(alpha).held(torch.float64), torch.float64, Priority.NUMBER)
    node = graph.apply("fma", operand(b, dtype), operand(scale, dtype), operand(a, dtype))
    return result(graph, node, dtype, priority)


@lowers("sub", "subtract")
def sub(graph: Graph, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    if _is(alpha, 1):
        return elementwise("sub", False, graph, input, other)
    return add(graph, input, other, alpha=-alpha)


def _scale(op: str, graph: Graph, input: Operand, other: Operand) -> Value:
    """Multiplication and division, which do not round a scalar on their right to 16 bits."""
    a, b = graph.lift(input), graph.lift(other)
    dtype, priority = result_type(a, b, floating=op == "div")
    held = arithmetic_type(dtype)
    right = operand(b, dtype) if b.priority is Priority.DIMENSIONED else b.node
    node = graph.apply(op, graph.convert(operand(a, dtype), held), graph.convert(right, held))
    return result(graph, node, dtype, priority)


@lowers("mul", "multiply")
def mul(graph: Graph, input: Operand, other: Operand) -> Value:
    if isinstance(input, Value) and input.priority is not Priority.NUMBER:
        return _scale("mul", graph, input, other)
    return _scale("mul", graph, other, input)


@lowers("div", "divide", "true_divide")
def div(graph: Graph, input: Operand, other: Operand, *, rounding_mode: None = None) -> Value:
    if rounding_mode is not None:
        raise Untraceable("it rounds a quotient with rounding_mode=")
    a, b = graph.lift(input), graph.lift(other)
    if a.priority is Priority.NUMBER and b.priority is not Priority.NUMBER:
        return mul(graph, reciprocal(graph, b), a)  # as `Tensor.__rtruediv__` does
    return _scale("div", graph, a, b)


def rounded_once(graph: Graph, input: Value, compute: Callable[[Value], Value]) -> Value:
    """A floating function of one tensor, made of several operations and rounded once."""
    dtype, priority = result_type(input, floating=True)
    wide = Value(graph, input.held(dtype), arithmetic_type(dtype), priority)
    return result(graph, compute(wide).node, dtype, priority)


@lowers("reciprocal")
def reciprocal(graph: Graph, input: Value) -> Value:
    return elementwise("div", True, graph, 1, input)


@lowers("rsqrt")
def rsqrt(graph: Graph, input: Value) -> Value:
    return rounded_once(graph, input, lambda x: x.sqrt().reciprocal())


@lowers("sigmoid")
def sigmoid(graph: Graph, input: Value) -> Value:
    return rounded_once(graph, input, lambda x: ((-x).exp() + 1).reciprocal())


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
        return rounded_once(graph, graph.lift(input), POWERS[exponent])
    return elementwise("pow", False, graph, input, exponent)


@lowers("remainder")
def remainder(graph: Graph, input: Operand, other: Operand) -> Value:
    rest, divisor = _operation("fmod", graph, input, other), graph.lift(other)
    return where(graph, (rest != 0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)


def _scaled_product(
    graph: Graph, input: Value, tensor1: Value, tensor2: Value, value: Operand
) -> tuple[int, int, int, torch.dtype, Priority]:
    values = [graph.lift(x) for x in (input, tensor1, tensor2)]
    dtype, priority = result_type(*values)
    a, b, c = (operand(x, dtype) for x in values)
    if not _is(value, 1):
        b = graph.apply("mul", graph.lift(value).held(dtype), b)
    return a, b, c, dtype, priority


@lowers("addcmul")
def addcmul(
    graph: Graph, input: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1
) -> Value:
    a, b, c, dtype, priority = _scaled_product(graph, input, tensor1, tensor2, value)
    return result(graph, graph.apply("fma", b, c, a), dtype, priority)


@lowers("addcdiv")
def addcdiv(
    graph: Graph, input: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1
) -> Value:
    a, b, c, dtype, priority = _scaled_product(graph, input, tensor1, tensor2, value)
    return result(graph, graph.apply("add", a, graph.apply("div", b, c)), dtype, priority)


@lowers("lerp")
def lerp(graph: Graph, input: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that the weights 0 and 1 are exact."""
    start, stop, share = graph.lift(input), graph.lift(end), graph.lift(weight)
    dtype, priority = result_type(start, stop)
    a, b, w = operand(start, dtype), operand(stop, dtype), share.held(dtype)
    held = arithmetic_type(dtype)
    near = graph.apply("lt", graph.apply("abs", w), graph.constant(0.5, held))
    slope = graph.apply("select", near, w, graph.apply("sub", w, graph.constant(1, held)))
    node = graph.apply("fma", slope, graph.apply("sub", b, a), graph.apply("select", near, a, b))
    return result(graph, node, dtype, max(priority, share.priority))


@lowers("where")
def where(graph: Graph, condition: Value, input: Operand, other: Operand) -> Value:
    test, a, b = graph.lift(condition), graph.lift(input), graph.lift(other)
    if test.dtype != torch.bool:
        raise Untraceable(
            "it selects by a condition that is not bool; call torch.where(mask, a, b)"
        )
    dtype, priority = result_type(a, b)
    if (
        priority is Priority.NUMBER
        and dtype.is_floating_point
        and test.priority is not Priority.NUMBER
    ):
        dtype = torch.get_default_dtype()
    node = graph.apply("select", test.node, operand(a, dtype), operand(b, dtype))
    return result(graph, node, dtype, max(priority, test.priority))


@lowers("sign", "sgn")
def sign(graph: Graph, input: Value) -> Value:
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype)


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
    return abs(input) < math.inf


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
    return input if dtype == input.dtype else result(graph, node, dtype, input.priority)


CASTS = {
    name: getattr(torch, name)
    for name in ("float", "double", "half", "bfloat16", "bool", "long", "int")
}
LOWERINGS.update({name: partial(to, dtype=dtype) for name, dtype in CASTS.items()})


@lowers("clone")
def clone(graph: Graph, input: Value, *, memory_format: Any = None) -> Value:
    return Value(graph, input.node, input.dtype, input.priority)


@lowers("detach")
def detach(graph: Graph, input: Value) -> Value:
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
    return result(graph, graph.lift(fill_value).node, dtype or input.dtype, input.priority)


@lowers("zeros_like")
def zeros_like(graph: Graph, input: Value, **options: Any) -> Value:
    return full_like(graph, input, 0, **options)


@lowers("ones_like")
def ones_like(graph: Graph, input: Value, **options: Any) -> Value:
    return full_like(graph, input, 1, **options)
