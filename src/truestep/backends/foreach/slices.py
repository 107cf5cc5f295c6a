"""The tensors of a batch in portions of a bounded size.

Small tensors share a slice, so that one foreach call serves them all. Large ones are cut, so that
the temporaries do not grow with the model, and on a CPU stay in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.program.ir import BLOCK
from truestep.strides import dimension_order

# Elements in a slice. On a CPU, each thread's share should stay in the last-level cache. On an
# accelerator, a slice should take long enough to hide the cost of its launches.
CPU_SLICE = 1 << 19
ACCELERATOR_SLICE = 1 << 23


def usual_limit(device: torch.device) -> int:
    if device.type != "cpu":
        return ACCELERATOR_SLICE
    return min(CPU_SLICE * torch.get_num_threads(), ACCELERATOR_SLICE)


@dataclass
class Slice:
    """Several whole tensors, or a part of one."""

    members: list[int]  # in the batch, in the order of their sizes
    sizes: list[int]
    dense: bool  # whether the tensors may be taken as vectors, and joined
    offset: int | None = None  # where the part begins, in the order that elements are visited in
    index: tuple[slice, ...] = ()  # selects the part of a tensor that is not dense
    # For each slot that accumulates: views of its tensors, which are the engine's own and stay.
    totals: dict[str, list[tuple[Tensor, list[int]]]] = field(default_factory=dict)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """How many tensors in a row have one size, and that size."""
        return [(len(list(equal)), size) for size, equal in groupby(self.sizes)]

    def views(self, tensors: list[Tensor]) -> list[Tensor]:
        """Its share of a slot, given that slot's tensor for each member of the batch."""
        if self.offset is None:
            return list(map(tensors.__getitem__, self.members))
        tensor = tensors[self.members[0]]
        if self.dense:
            return [flat(tensor)[self.offset : self.offset + self.sizes[0]]]
        return [tensor[self.index]]

    def blocks(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same, of a slot with an entry for each block."""
        if self.offset is None:
            return self.views(tensors)
        end = -(-(self.offset + self.sizes[0]) // BLOCK)
        return [tensors[self.members[0]][self.offset // BLOCK : end]]


def cut(batch: Batch, leaders: Sequence[Tensor], limit: float) -> list[Slice]:
    """Slices of at most `limit` elements, without empty members. `leaders` are the parameters."""
    sizes = batch.sizes.tolist()
    unit = BLOCK if batch.program.has_blocks else 1
    shaped = {member for member, _ in batch.walks} | {
        r for r, size in enumerate(sizes) if size % unit
    }
    slices: list[Slice] = []
    room = 0.0  # in the last slice
    for apart, size, member in sorted(
        (member in shaped, size, member) for member, size in enumerate(sizes)
    ):
        if size > limit:
            slices += _parts(member, leaders[member], int(limit), not apart, unit)
            room = 0
        elif size > room or (size and slices[-1].dense == apart):
            slices.append(Slice([member], [size], not apart))
            room = limit - size
        elif size:
            slices[-1].members.append(member)
            slices[-1].sizes.append(size)
            room -= size
    return slices


def _parts(member: int, leader: Tensor, limit: int, dense: bool, unit: int) -> Iterator[Slice]:
    total = leader.numel()
    if dense:
        for offset in range(0, total, limit):
            yield Slice([member], [min(limit, total - offset)], True, offset)
        return
    offset = 0
    whole = [slice(0, size) for size in leader.shape]
    order = list(dimension_order(leader.stride())) if unit == 1 else list(range(leader.ndim))
    for index in _boxes(whole, order, limit, unit):
        size = math.prod(each.stop - each.start for each in index)
        yield Slice([member], [size], False, offset, index)
        offset += size


def _boxes(
    box: list[slice], order: list[int], limit: int, unit: int
) -> Iterator[tuple[slice, ...]]:
    """Cut along the outermost dimension, and further in where one index of it is too large.

    Each part begins at a multiple of `unit`, even if it then exceeds the limit.
    """
    d, *inner = order
    each, length = math.prod(box[i].stop for i in inner), box[d].stop
    least = unit // math.gcd(unit, each) if length > 1 else 1
    step = max(1, limit // (each * least)) * least
    for start in range(0, length, step):
        part = [*box[:d], slice(start, min(start + step, length)), *box[d + 1 :]]
        yield from _boxes(part, inner, limit, unit) if each > limit and least == 1 else [(*part,)]


def flat(tensor: Tensor) -> Tensor:
    """A view of a dense tensor's elements, in the order of its memory."""
    return tensor.ravel() if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))
