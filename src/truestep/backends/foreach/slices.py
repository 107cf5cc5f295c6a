"""The tensors of a batch in portions of a bounded size.

Small tensors share a slice, so that one foreach call serves them all. Large ones are cut, so that
the temporaries do not grow with the model, and on a CPU stay in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.program.noise import memory_order

# Elements in a slice: what stays in the cache of one CPU thread, or enough to hide an accelerator's
# launches.
CPU_SLICE = 1 << 17
ACCELERATOR_SLICE = 1 << 23


def usual_limit(device: torch.device) -> int:
    return CPU_SLICE * torch.get_num_threads() if device.type == "cpu" else ACCELERATOR_SLICE


@dataclass
class Slice:
    """Several whole tensors, or a part of one."""

    rows: list[int]  # in the batch, in the order of their sizes
    sizes: list[int]
    dense: bool  # whether each slot's tensors lie in memory as their parameters do, without gaps
    offset: int | None = None  # where the part begins, in the order of the parameter's memory
    index: tuple[slice, ...] = ()  # selects the part of a tensor that is not dense

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """How many tensors in a row have one size, and that size."""
        return [(len(list(equal)), size) for size, equal in groupby(self.sizes)]

    def views(self, tensors: list[Tensor]) -> list[Tensor]:
        """Its share of a slot, given that slot's tensor for each row of the batch."""
        if self.offset is None:
            return list(map(tensors.__getitem__, self.rows))
        tensor = tensors[self.rows[0]]
        if self.dense:
            return [flat(tensor)[self.offset : self.offset + self.sizes[0]]]
        return [tensor[self.index]]


def cut(batch: Batch, leaders: Sequence[Tensor], limit: float) -> list[Slice]:
    """Slices of at most `limit` elements, without the empty rows. `leaders` are the parameters."""
    sizes = batch.sizes.tolist()
    walked = {row for row, _ in batch.walks}
    slices: list[Slice] = []
    room = 0.0  # in the last slice
    for apart, size, row in sorted((row in walked, size, row) for row, size in enumerate(sizes)):
        if size > limit:
            slices += _parts(row, leaders[row], int(limit), not apart)
            room = 0
        elif size > room or (size and slices[-1].dense == apart):
            slices.append(Slice([row], [size], not apart))
            room = limit - size
        elif size:
            slices[-1].rows.append(row)
            slices[-1].sizes.append(size)
            room -= size
    return slices


def _parts(row: int, leader: Tensor, limit: int, dense: bool) -> Iterator[Slice]:
    total = leader.numel()
    if dense:
        for offset in range(0, total, limit):
            yield Slice([row], [min(limit, total - offset)], True, offset)
        return
    offset = 0
    whole = [slice(0, size) for size in leader.shape]
    for index in _boxes(whole, memory_order(leader.stride()), limit):
        size = math.prod(each.stop - each.start for each in index)
        yield Slice([row], [size], False, offset, index)
        offset += size


def _boxes(box: list[slice], order: list[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cut along the outermost dimension, and further in where one index of it is too large."""
    d, *inner = order
    each = math.prod(box[i].stop for i in inner)
    step = max(1, limit // each)
    for start in range(0, box[d].stop, step):
        part = [*box[:d], slice(start, min(start + step, box[d].stop)), *box[d + 1 :]]
        yield from _boxes(part, inner, limit) if each > limit else [tuple(part)]


def flat(tensor: Tensor) -> Tensor:
    """A view of a dense tensor's elements, in the order of its memory."""
    return tensor.ravel() if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))
