"""The torch functions that make one number of a whole tensor."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truestep.trace.elementwise import elementwise
from truestep.trace.promotion import arithmetic_type, result_type
from truestep.trace.values import Graph, Lowering, Priority, Untraceable, Value, lowers

REDUCING: set[str] = set()  # the names of the lowerings whose result has one element


def _reduces(*names: str) -> Callable[[Lowering], Lowering]:
    REDUCING.update(names)
    return lowers(*names)


@lowers("numel")
def numel(graph: Graph, input: Value) -> Value:
    if input.priority is not Priority.DIMENSIONED:
        return graph.lift(1)
    return Value(graph, graph.node("numel", (), torch.float64), torch.int64, Priority.NUMBER)


def _wide(input: Value) -> Value:
    """The same numbers in the dtype that torch computes in, so that nothing rounds to 16 bits."""
    dtype = arithmetic_type(input.dtype)
    return Value(input.graph, input.held(dtype), dtype, input.priority)


def _reduce(op: str, input: Value) -> Value:
    """A reduction over all elements, still in float64."""
    graph = input.graph
    node = _wide(input).node
    if input.priority is Priority.DIMENSIONED:
        node = graph.reduce(op, node)
    else:
        node = graph.convert(node, torch.float64)
        node = graph.apply("mul", node, node) if op == "sum_squares" else node
    return Value(graph, node, torch.float64, Priority.ZERO_DIM)


def _floating(input: Value, dtype: torch.dtype | None = None) -> Value:
    input = input.to(dtype or input.dtype)
    if not input.dtype.is_floating_point:
        raise Untraceable(f"it takes a mean or a norm of {input.dtype}")
    return input


@_reduces("sum")
def total(graph: Graph, input: Value, *, dtype: torch.dtype | None = None) -> Value:
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    return _reduce("sum", input.to(dtype)).to(dtype)


@_reduces("mean")
def mean(graph: Graph, input: Value, *, dtype: torch.dtype | None = None) -> Value:
    input = _floating(input, dtype)
    return (_reduce("sum", input) / numel(graph, input)).to(input.dtype)


def _extreme(op: str, graph: Graph, input: Value, other: Value | None = None) -> Value:
    if other is None:
        return _reduce(op, input).to(input.dtype)
    if not isinstance(other, Value):
        raise Untraceable("it reduces rows or columns")
    return elementwise(f"{op}imum", False, graph, input, other)


for _name in ("max", "min"):
    _reduces(_name, f"a{_name}")(partial(_extreme, _name))


@_reduces("any")
def any_true(graph: Graph, input: Value) -> Value:
    return _reduce("sum", input.bool().float()).bool()


@_reduces("all")
def all_true(graph: Graph, input: Value) -> Value:
    return ~any_true(graph, ~input.bool())


@_reduces("count_nonzero")
def count_nonzero(graph: Graph, input: Value) -> Value:
    return _reduce("sum", input.bool().float()).to(torch.int64)


@_reduces("dot", "vdot")
def dot(graph: Graph, input: Value, tensor: Value) -> Value:
    if input.dtype != tensor.dtype:
        raise Untraceable("it takes the dot product of two dtypes")
    return _reduce("sum", _wide(input) * _wide(tensor)).to(result_type(input, tensor)[0])


def _variance(graph: Graph, input: Value, correction: float) -> Value:
    exact, count = _floating(input).double(), numel(graph, input)
    squares = _reduce("sum_squares", exact - _reduce("sum", exact) / count)
    return squares / (count - correction).clamp(min=0)


@_reduces("var")
def var(graph: Graph, input: Value, *, correction: float = 1) -> Value:
    return _variance(graph, input, correction).to(input.dtype)


@_reduces("std")
def std(graph: Graph, input: Value, *, correction: float = 1) -> Value:
    return _variance(graph, input, correction).sqrt().to(input.dtype)


@_reduces("norm")
def norm(
    graph: Graph,
    input: Value,
    p: float | str | None = 2,
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: torch.dtype | None = None,
) -> Value:
    if dim is not None or keepdim or out is not None:
        raise Untraceable("it reduces rows or columns")
    p = 2 if p is None or (isinstance(p, str) and p == "fro") else p
    if isinstance(p, (Value, str)):
        raise Untraceable("it takes a matrix norm, or a norm whose order is not a plain number")
    input = _floating(input, dtype)
    size = abs(_wide(input))
    if p == 2:
        value = _reduce("sum_squares", input).sqrt()
    elif p in (1, math.inf, -math.inf):
        value = _reduce({1: "sum", math.inf: "max", -math.inf: "min"}[p], size)
    elif p == 0:
        value = count_nonzero(graph, input)
    else:
        powers = _reduce("sum_squares", size * size) if p == 4 else _reduce("sum", size**p)
        value = powers ** (1 / p)
    return value.to(input.dtype)


@_reduces("linalg_vector_norm")
def vector_norm(graph: Graph, x: Value, ord: float = 2, **options: Any) -> Value:
    return norm(graph, x, ord, **options)
