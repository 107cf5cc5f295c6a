"""The strides that the original step would give to each tensor that it leaves behind.

Kernels write into reused or contiguous memory. But whether a later `reshape` or `contiguous` copies
depends on strides, so the tensors are put into torch's order afterwards. A recording sees no
strides. It notes how they follow from the fields', and torch works them out for each member.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from truestep.engine import PLAIN_TYPES
from truestep.fuse.structure import Shape
from truestep.fuse.symbols import ROW_MAJOR, Derived, Order, TensorInfo
from truestep.strides import dimension_order
from truestep.torch_internals.modes import unobserved

_Layouts = tuple[tuple[Shape, Shape] | None, ...]  # the sizes and strides of each field
_ELEMENTWISE = "addcmul"  # which stands for any call of up to three operands


def order_of_result(operands: Sequence[TensorInfo], shape: Shape) -> Order:
    """Of an elementwise call. The first operand that spans two dimensions decides between them."""
    wide = [info for info in operands if len(info.shape) - info.shape.count(1) > 1]
    if all(info.order == ROW_MAJOR for info in wide):
        return ROW_MAJOR
    order = wide[0].order
    if wide[0].shape == shape and (isinstance(order, int) or order.call == _ELEMENTWISE):
        return order
    return Derived(_ELEMENTWISE, tuple(wide))


def order_of_view(source: TensorInfo, call: str, *args: Any, **kwargs: Any) -> Order:
    if call == "reshape" and (source.order == ROW_MAJOR or args == (source.shape,)):
        return source.order
    return Derived(call, (source,), args, tuple(kwargs.items()))


def reorder(tensors: Sequence[Any], orders: Sequence[tuple[int, Order]]) -> None:
    """Give some of a member's tensors, by their slots, these orders."""
    layouts = tuple([(t.shape, t.stride()) if isinstance(t, Tensor) else None for t in tensors])
    for slot, order in orders:
        tensor = tensors[slot]
        if type(tensor) not in PLAIN_TYPES:
            continue
        strides = _dense_strides(order, tensor.shape, layouts)
        if any(size > 1 and a != b for size, a, b in zip(tensor.shape, tensor.stride(), strides)):
            tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


@lru_cache(maxsize=4096)
def _dense_strides(order: Order, shape: Shape, layouts: _Layouts) -> Shape:
    with unobserved():
        return torch.empty_like(_example(order, shape, layouts)).stride()


@lru_cache(maxsize=4096)
def _example(order: Order, shape: Shape, layouts: _Layouts) -> Tensor:
    """A tensor without data."""
    if isinstance(order, int):
        layout = None if order == ROW_MAJOR else layouts[order]
        example = torch.empty(shape, device="meta")
        return example.new_empty_strided(*layout) if layout else example
    operands = [_example(info.order, info.shape, layouts) for info in order.operands]
    if order.call != _ELEMENTWISE:
        view: Tensor = getattr(operands[0], order.call)(*order.args, **dict(order.kwargs))
        return view
    small = [_shrunk(operand.expand(shape)) for operand in (operands + operands[-1:] * 2)[:3]]
    return torch.empty_permuted(
        shape, dimension_order(torch.addcmul(*small).stride()), device="meta"
    )


def _shrunk(tensor: Tensor) -> Tensor:
    """A few zeros with strides in the same order, for only torch's CPU kernels tell the rule."""
    ranks = [sorted({0, *tensor.stride()}).index(stride) for stride in tensor.stride()]
    zeros = torch.zeros(sum(ranks) + 1, device="cpu")
    return zeros.as_strided([min(size, 2) for size in tensor.shape], ranks)
