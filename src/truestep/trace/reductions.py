"""The torch functions that reduce a tensor: all of it, or some of its dimensions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from truestep.program import CELL, ELEMENTS
from truestep.trace.promotion import arithmetic_type
from truestep.trace.shapes import Dims, Untraceable
from truestep.trace.values import (
    SEES_SHAPES,
    Graph,
    Lowering,
    Priority,
    Value,
    lower,
    lowers,
    position,
)

REDUCING: set[str] = set()  # the names of the lowerings here, `numel` aside


def _reduces(*names: str) -> Callable[[Lowering], Lowering]:
    REDUCING.update(names)
    SEES_SHAPES.update(names)
    return lowers(*names)


class Span:
    """What a reduction of `input` along `dim` runs over, and the shape that it leaves."""

    def __init__(self, input: Value, dim: Any = None, keepdim: bool = False) -> None:
        self.graph = graph = input.graph
        self.over = self.removed = ELEMENTS if input.priority is Priority.DIMENSIONED else CELL
        self.to = CELL
        self.dims: Dims = ()
        asked = [] if dim is None else dim if isinstance(dim, Sequence) else [dim]
        if not asked and not keepdim and input.dims is None:
            return
        if dims := graph.dims_of(input):
            gone = {position(d, len(dims)) for d in asked} or range(len(dims))
            self.dims = tuple(
                () if i in gone else d for i, d in enumerate(dims) if keepdim or i not in gone
            )
            shape = graph.shape()
            self.to, self.removed = shape.axes_of(self.dims), shape.axes_of([dims[i] for i in gone])
            # A view may have dropped a dimension of size 1 that the node still has.
            self.over = shape.axes_of(dims) | graph.axes(input.node)

    @property
    def count(self) -> Value:
        """How many elements go into each result."""
        if self.removed.is_scalar:
            return self.graph.lift(1)
        return Value(self.graph, self.graph.numel(self.removed), torch.int64, Priority.NUMBER)

    def reduce(self, op: str, input: Value) -> Value:
        """The result, still in float64."""
        node = self.graph.reduce(op, _wide(input).node, self.over, self.to)
        priority = Priority.DIMENSIONED if self.dims else Priority.ZERO_DIM
        return Value(self.graph, node, torch.float64, priority, self.dims or None)


SEES_SHAPES.add("numel")


@lowers("numel")
def numel(graph: Graph, input: Value) -> Value:
    return Span(input).count


def _wide(input: Value) -> Value:
    """The same numbers in the dtype that torch computes in, so that nothing rounds to 16 bits."""
    dtype = arithmetic_type(input.dtype)
    return Value(input.graph, input.held(dtype), dtype, input.priority, input.dims)


def _floating(input: Value, dtype: torch.dtype | None = None) -> Value:
    input = input.to(dtype or input.dtype)
    if not input.dtype.is_floating_point:
        raise Untraceable(f"it takes a mean or a norm of {input.dtype}")
    return input


@_reduces("sum")
def total(
    graph: Graph,
    input: Value,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    return Span(input, dim, keepdim).reduce("sum", input.to(dtype)).to(dtype)


@_reduces("mean")
def mean(
    graph: Graph,
    input: Value,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    input, span = _floating(input, dtype), Span(input, dim, keepdim)
    return (span.reduce("sum", input) / span.count).to(input.dtype)


def _extreme(op: str, graph: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return Span(input, dim, keepdim).reduce(op, input).to(input.dtype)


class _Places:
    """The indices that `max(dim)` returns beside the values. Code may hold them, and no more."""

    def __getattr__(self, name: str) -> Any:
        raise Untraceable("it looks for the places of elements")


class _Extremes:
    def __init__(self, values: Value) -> None:
        self.values, self.indices = values, _Places()

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.indices))

    def __getitem__(self, index: int) -> Any:
        return (self.values, self.indices)[index]


def _max_or_min(
    op: str, graph: Graph, input: Value, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    if other is not None or isinstance(dim, (Value, torch.Tensor)):
        return lower(f"{op}imum", graph, input, dim if other is None else other)
    values = _extreme(op, graph, input, dim, keepdim)
    return values if dim is None else _Extremes(values)


for _name in ("max", "min"):
    _reduces(_name)(partial(_max_or_min, _name))
    _reduces(f"a{_name}")(partial(_extreme, _name))


@_reduces("any")
def any_true(graph: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if isinstance(dim, Sequence) and not dim:  # Unlike the others, this then reduces nothing.
        return input.bool().clone()
    return Span(input, dim, keepdim).reduce("sum", input.bool().float()).bool()


@_reduces("all")
def all_true(graph: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return ~any_true(graph, ~input.bool(), dim, keepdim)


@_reduces("count_nonzero")
def count_nonzero(graph: Graph, input: Value, dim: Any = None) -> Value:
    return Span(input, dim).reduce("sum", input.bool().float()).to(torch.int64)


@_reduces("dot", "vdot")
def dot(graph: Graph, input: Value, tensor: Value) -> Value:
    if input.dtype != graph.lift(tensor).dtype:
        raise Untraceable("it takes the dot product of two dtypes")
    products = _wide(input) * _wide(tensor)
    return Span(products).reduce("sum", products).to(input.dtype)


def _variance(
    root: bool,
    graph: Graph,
    input: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    exact, span = _floating(input).double(), Span(input, dim, keepdim)
    centre = Span(input, dim, keepdim=dim is not None).reduce("sum", exact) / span.count
    freedom = span.count - (int(unbiased) if correction is None else correction)
    variance = span.reduce("sum_squares", exact - centre) / freedom.clamp(min=0)
    return (variance.sqrt() if root else variance).to(input.dtype)


_reduces("var")(partial(_variance, False))
_reduces("std")(partial(_variance, True))


@_reduces("norm")
def norm(
    graph: Graph,
    input: Value,
    p: float | str | None = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: torch.dtype | None = None,
) -> Value:
    if out is not None:
        raise Untraceable("it calls norm with out=")
    if isinstance(p, str) and isinstance(dim, (list, tuple)) and len(dim) > 2:
        raise Untraceable("it takes a matrix norm over more than two dimensions; pass p=2")
    p = 2 if p is None or (isinstance(p, str) and p == "fro") else p
    if isinstance(p, (Value, str)):
        raise Untraceable("it takes a matrix norm, or a norm whose order is not a plain number")
    input, reduce = _floating(input, dtype), Span(input, dim, keepdim).reduce
    size = abs(_wide(input))
    if p == 2:
        value = reduce("sum_squares", input).sqrt()
    elif p in (1, math.inf, -math.inf):
        value = reduce({1: "sum", math.inf: "max", -math.inf: "min"}[p], size)
    elif p == 0:
        value = reduce("sum", input.bool().float())
    else:
        powers = reduce("sum_squares", size * size) if p == 4 else reduce("sum", size**p)
        value = powers ** (1 / p)
    return value.to(input.dtype)


@_reduces("linalg_vector_norm")
def vector_norm(graph: Graph, x: Value, ord: float = 2, *args: Any, **options: Any) -> Value:
    return norm(graph, x, ord, *args, **options)


@_reduces("linalg_norm")
def linalg_norm(
    graph: Graph, input: Value, ord: Any = None, dim: Any = None, *args: Any, **options: Any
) -> Value:
    """With an order, two dimensions are a matrix, whose norms are not those of its elements."""
    if ord is not None:
        asked = graph.dims_of(input) if dim is None else dim if isinstance(dim, Sequence) else [dim]
        if len(asked) != (2 if isinstance(ord, str) else 1):
            raise Untraceable("it takes a matrix norm")
    return norm(graph, input, ord, dim, *args, **options)
