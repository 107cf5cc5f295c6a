"""The torch functions that give a value another shape, and outer products."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truestep.program import CELL
from truestep.trace.shapes import Dim, Dims, Every, Untraceable, sample_in
from truestep.trace.values import SHAPING, Graph, Lowering, Priority, Value, lower, position


def _shapes(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        SHAPING.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def _view(input: Value, dims: Sequence[Any], node: int | None = None) -> Value:
    graph, node = input.graph, input.node if node is None else node
    if dims:
        result = Value(graph, node, input.dtype, Priority.DIMENSIONED, tuple(dims))
    else:
        result = Value(graph, graph.narrowed(node, CELL), input.dtype, Priority.ZERO_DIM)
    input.is_aliased = result.is_aliased = True
    return result


def _integers(values: Sequence[Any]) -> list[int]:
    """From `view(2, 3)` or `view((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], Sequence):
        values = values[0]
    if any(isinstance(value, torch.dtype) for value in values):
        raise Untraceable("it looks at the bits of a tensor")
    return list(map(operator.index, values))


@_shapes("view", "reshape")
def view(graph: Graph, input: Value, *sizes: Any, shape: Any = None) -> Value:
    wanted = _integers(sizes if shape is None else shape)
    return _view(input, graph.shape().viewed(graph.dims_of(input), wanted))


@_shapes("view_as", "reshape_as")
def view_as(graph: Graph, input: Value, other: Value) -> Value:
    shape, own, wanted = graph.shape(), graph.dims_of(input), graph.dims_of(graph.lift(other))
    if _order(own) == _order(wanted):
        return _view(input, wanted)
    return view(graph, input, shape.sizes_of(wanted))


def _order(dims: Dims) -> list[Any]:
    return [part for dim in dims for part in (dim if isinstance(dim, tuple) else [dim])]


@_shapes("flatten", "ravel")
def flatten(graph: Graph, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    dims = graph.dims_of(input) or ((),)
    start, end = position(start_dim, len(dims)), position(end_dim, len(dims)) + 1
    if start >= end:
        raise Untraceable("it flattens from a dimension to an earlier one")
    return _view(input, (*dims[:start], graph.shape().merge(dims[start:end]), *dims[end:]))


@_shapes("unsqueeze")
def unsqueeze(graph: Graph, input: Value, dim: int) -> Value:
    dims = list(graph.dims_of(input))
    dims.insert(position(dim, len(dims) + 1), ())
    return _view(input, dims)


@_shapes("squeeze")
def squeeze(graph: Graph, input: Value, dim: Any = None) -> Value:
    dims, shape = graph.dims_of(input), graph.shape()
    asked = range(len(dims)) if dim is None else _integers([dim])
    gone = {position(d, max(len(dims), 1)) for d in asked}
    return _view(input, [d for i, d in enumerate(dims) if i not in gone or shape.size_of(d) != 1])


@_shapes("permute")
def permute(graph: Graph, input: Value, *order: Any, dims: Any = None) -> Value:
    own = graph.dims_of(input)
    places = [position(d, len(own)) for d in _integers(order if dims is None else dims)]
    if sorted(places) != list(range(len(own))):
        raise Untraceable(f"it permutes {len(own)} dimensions by {places}")
    return _view(input, [own[place] for place in places])


@_shapes("transpose", "swapaxes", "swapdims")
def transpose(graph: Graph, input: Value, dim0: int, dim1: int) -> Value:
    dims = list(graph.dims_of(input))
    a, b = position(dim0, len(dims)), position(dim1, len(dims))
    dims[a], dims[b] = dims[b], dims[a]
    return _view(input, dims)


@_shapes("t")
def reversed_dims(graph: Graph, input: Value) -> Value:
    return _view(input, graph.dims_of(input)[::-1])


@_shapes("movedim", "moveaxis")
def movedim(graph: Graph, input: Value, source: int, destination: int) -> Value:
    dims = list(graph.dims_of(input))
    old, new = position(source, len(dims)), position(destination, len(dims))
    dims.insert(new, dims.pop(old))
    return _view(input, dims)


@_shapes("contiguous")
def contiguous(graph: Graph, input: Value, *, memory_format: Any = None) -> Value:
    result = Value(graph, input.node, input.dtype, input.priority, input.dims)
    input.is_aliased = result.is_aliased = True
    return result


@_shapes("expand_as")
def expand_as(graph: Graph, input: Value, other: Value) -> Value:
    shape, wanted = graph.shape(), graph.dims_of(graph.lift(other))
    dims = shape.broadcast(graph.dims_of(input), wanted)
    if dims != wanted and shape.sizes_of(dims) != shape.sizes_of(wanted):
        raise Untraceable("it expands a tensor to a smaller shape")
    return _view(input, dims)


@_shapes("expand", "broadcast_to")
def expand(graph: Graph, input: Value, *sizes: Any) -> Value:
    shape, own, wanted = graph.shape(), graph.dims_of(input), _integers(sizes)
    padded = shape.sizes_of(((),) * (len(wanted) - len(own)) + own)
    wanted = [old if new == -1 else new for old, new in zip(padded, wanted)]
    for dims in shape.candidates(wanted):
        try:
            return expand_as(graph, input, _view(input, dims))
        except Untraceable:
            continue
    raise Untraceable(f"it expands the shape {shape.sizes_of(own)} to {tuple(wanted)}")


@_shapes("__getitem__")
def index(graph: Graph, input: Value, key: Any) -> Value:
    """Indexing by `None`, `...` and `:`, and a flattened tensor's `[::step]`."""
    keys, left = key if isinstance(key, tuple) else (key,), list(graph.dims_of(input))
    used = sum(isinstance(each, slice) for each in keys)
    node = input.node
    dims: list[Dim] = []
    for each in keys:
        if each is None:
            dims.append(())
        elif each is Ellipsis:
            dims += [left.pop(0) for _ in range(len(left) - used)]
        elif not isinstance(each, slice) or not left or each.start or each.stop is not None:
            raise Untraceable("it indexes or slices a tensor")
        else:
            used -= 1
            dims.append(left.pop(0))
            if each.step is not None and (step := operator.index(each.step)) != 1:
                if step < 1 or dims[-1] != tuple(range(graph.shape().ndim)):
                    raise Untraceable("it takes every nth row or column")
                node, dims[-1] = graph.sample(node, step), Every(step)
    return _view(input, dims + left, node)


@_shapes("every")
def every(graph: Graph, input: Value, step: int) -> Value:
    """`input[::step]`, for a caller whose arguments must be hashable."""
    return index(graph, input, slice(None, None, step))


@_shapes("outer", "ger")
def outer(graph: Graph, input: Value, vec2: Value) -> Value:
    input, vec2 = graph.lift(input), graph.lift(vec2)
    if len(graph.dims_of(input)) != 1 or len(graph.dims_of(vec2)) != 1:
        raise Untraceable("it takes the outer product of tensors that are not vectors")
    return lower("mul", graph, unsqueeze(graph, input, 1), vec2)


@_shapes("matmul", "mm", "bmm")
def matmul(graph: Graph, input: Value, other: Value) -> Value:
    """The product of a column and a row, which is elementwise."""
    input, other = graph.lift(input), graph.lift(other)
    left, right = graph.dims_of(input), graph.dims_of(other)
    if input.dtype != other.dtype or min(len(left), len(right)) < 2 or sample_in(left + right):
        raise Untraceable("it takes a product of vectors, or of two dtypes")
    if graph.shape().sizes_of((left[-1], right[-2])) != (1, 1):
        raise Untraceable("it takes a matrix product")
    return lower("mul", graph, input, other)
