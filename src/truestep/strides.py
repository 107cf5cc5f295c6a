"""What follows from a tensor's sizes and strides: how far it reaches, and in which order."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return reach(tensor.shape, tensor.stride()) * tensor.itemsize


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """Where a tensor begins and ends in its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + extent(tensor)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether these are a contiguous tensor's strides, in every dimension whose stride matters."""
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, row_major(shape)))


def fewest_dimensions(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many a view needs that keeps the order of the elements; 0 if they are contiguous."""
    if is_row_major(shape, strides):
        return 0
    dims = [(size, stride) for size, stride in zip(shape, strides) if size != 1]
    return 1 + sum(outer != size * stride for (_, outer), (size, stride) in pairwise(dims))


def is_expanded(tensor: Tensor) -> bool:
    """Whether a stride of 0 puts several of its elements at one address."""
    strides = tensor.stride()
    return 0 in strides and any(n > 1 and not step for n, step in zip(tensor.shape, strides))


def dimension_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions in the order of memory."""
    return tuple(sorted(range(len(strides)), key=lambda d: -strides[d]))


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, if the tensor is dense but not row-major."""
    if tensor.is_contiguous():
        return None
    order = dimension_order(tensor.stride())
    return order if tensor.permute(order).is_contiguous() else None


def places(like: Tensor, is_row_major: bool = False) -> Tensor:
    """Each element's place, by default in the order of `like`'s memory."""
    order = range(like.ndim) if is_row_major else dimension_order(like.stride())
    counted = torch.arange(like.numel(), device=like.device).view([like.shape[d] for d in order])
    return counted.permute([order.index(d) for d in range(like.ndim)])
