"""One torch call on a parameter's symbols, as a node of its graph and a description of the result.

`Recorder.apply` keeps each answer, so this runs only at a call's first recording.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from truestep.fuse.orders import order_of_result
from truestep.fuse.shapes import dims_in_order, is_in_order
from truestep.fuse.structure import Shape
from truestep.fuse.symbols import CPU, ROW_MAJOR, Owner, Static, Symbol, TensorInfo
from truestep.fuse.traps import unsure_integers
from truestep.torch_internals.recording import unguarded
from truestep.trace import (
    REDUCING,
    SHAPING,
    Dims,
    ParameterShape,
    Priority,
    ShapeUse,
    Untraceable,
    Value,
    lower,
)


class Lowered(NamedTuple):
    node: int
    info: TensorInfo
    use: ShapeUse  # how much of the parameter's shape mattered
    integers: list[tuple[int, torch.dtype]]  # those that must be in range for torch's result


def lower_call(owner: Owner, op: str, operands: Sequence[Any], keywords: Sequence[str]) -> Lowered:
    """The last of the operands go with the `keywords`. Raises `Untraceable`."""
    graph, infos = owner.graph, [x.info for x in operands if type(x) is Symbol]
    widest = _widest(infos)
    is_traced = op in SHAPING or "dim" in keywords or not _match_up(infos, widest)
    shape = graph.parameter = ParameterShape(owner.shape)
    values = list(_values(owner, operands, op in REDUCING, is_traced))
    count = len(values) - len(keywords)
    with unguarded():
        value = lower(op, graph, *values[:count], **dict(zip(keywords, values[count:])))
    node, use = value.node, shape.use
    if is_traced:
        result = _placed(widest, graph.dims_of(value), owner.shape, infos)
        node = graph.as_scalar(node) if result.is_single and result.shape else node
    else:
        result = widest.replace(shape=()) if op in REDUCING else widest
    if is_traced or any(info.is_single and len(info.shape) > 1 for info in infos):
        use = use if widest.is_single else max(use, ShapeUse.DIMENSIONS)
    dimensions = sum(size != 1 for size in result.shape) if is_traced else len(result.shape)
    requires_grad = any(info.requires_grad for info in infos) and torch.is_grad_enabled()
    result = result.replace(
        dtype=value.dtype,
        contiguous=dimensions < 2 or all(info.contiguous for info in infos),
        order=ROW_MAJOR if _is_row_major(op, operands) else order_of_result(infos, result.shape),
        requires_grad=requires_grad and value.dtype.is_floating_point,
    )
    return Lowered(node, result, use, [] if op in SHAPING else unsure_integers(op, values, value))


def _is_row_major(op: str, operands: Sequence[Any]) -> bool:
    """Whether torch makes the result contiguous, whatever the operands are."""
    is_power_of_number = op == "pow" and type(operands[0]) is not Symbol
    return op in REDUCING or op == "masked_fill" or is_power_of_number


def _values(owner: Owner, operands: Sequence[Any], reduces: bool, is_traced: bool) -> Iterator[Any]:
    """The operands as a lowering takes them."""
    graph, count = owner.graph, len(owner.scalars)
    for operand in operands:
        if type(operand) is Symbol:
            node, info = operand.memory.node, operand.info
            if isinstance(node, str):
                raise Untraceable(node)
            value = Value(graph, node, info.dtype, info.priority)
            if is_traced and info.shape:
                value.dims = info.dims or dims_in_order(info.shape, owner.shape, graph.shape())
            elif reduces and info.is_single:  # so that it does not go over the elements
                value.priority = Priority.ZERO_DIM
            yield value
        elif type(operand) in (float, int):
            dtype = torch.float64 if type(operand) is float else torch.int64
            yield Value(graph, owner.argument_at(count), dtype, Priority.NUMBER)
            count += 1
        else:
            yield operand.value if type(operand) is Static else operand


def _widest(infos: Sequence[TensorInfo]) -> TensorInfo:
    """The operand whose device the result has, and whose shape unless some are broadcast."""
    widest = max(infos, key=lambda i: (not i.is_single, i.priority, len(i.shape), i.device != CPU))
    for info in infos:
        if info.device != widest.device and (info.shape or info.device != CPU):
            raise Untraceable(f"it computes with tensors on {widest.device} and on {info.device}")
    return widest


def _match_up(infos: Sequence[TensorInfo], widest: TensorInfo) -> bool:
    """Whether operands meet element by element, so that their traced shapes do not matter."""
    return all(
        len(info.shape) <= len(widest.shape)
        if info.is_single
        else info.dims is None and info.shape == widest.shape
        for info in infos
    )


def _placed(
    info: TensorInfo, dims: Dims, parameter: Shape, operands: Sequence[TensorInfo]
) -> TensorInfo:
    """The description of a result that has a traced shape."""
    result = info.replace(shape=ParameterShape(parameter).sizes_of(dims))
    if result.is_single or is_in_order(dims, parameter):
        return result.replace(dims=None, guesses=frozenset())
    is_sure = any(operand.dims == dims and not operand.guesses for operand in operands)
    guesses = [] if is_sure else [operand.guesses for operand in operands]
    return result.replace(dims=dims, guesses=frozenset().union(*guesses))
