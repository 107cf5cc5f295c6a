"""The int64 table that tells the kernels where each tensor is, and how work is cut up."""

import enum
import math
from typing import NamedTuple

import numpy as np

from truestep.backends.batch import Batch, Integers, Walk
from truestep.program import Program

# A thread block works on one chunk of one tensor, `LANES` elements at a time. These are constants,
# because they fix the order of a reduction.
LANES = 1024
CHUNK = 4 * LANES

# A reduction along some dimensions takes square tiles of elements. A long one is cut in segments.
SIDE = math.isqrt(LANES)
LEAST_SEGMENT = 256
MOST_SEGMENTS = 256

# Scalars are computed by one warp for this many tensors, so that no two threads share a cell.
MEMBERS = 32


class Field(enum.IntEnum):
    """A member's entry has these, each slot's address, each strided slot's walk, and `Tiling`s.

    A walk is given by its place in the table, after the last entry. There it has its first element,
    its step, and (size, stride) pairs, innermost first, in which the outermost size is given as 0.
    """

    FIRST_CHUNK = 0
    SIZE = 1
    START = 2
    WHOLE_SIZE = 3
    JOB = 4
    IS_STRIDED = 5
    ADDRESSES = 6


class Tiling(enum.IntEnum):
    """For a slot that accumulates: the elements as a matrix, with a line for each of its entries.

    A thread block of `accumulate` takes one segment of `SIDE` lines, and leaves a partial result
    for each. A thread block of `settle` combines those of `LANES` lines.
    """

    FIRST_ACCUMULATE = 0  # the first thread block of that kernel which serves this member
    FIRST_SETTLE = 1
    FIRST_PARTIAL = 2
    LINES = 3
    LENGTH = 4  # of a line
    SEGMENT = 5  # the length of one
    ACROSS = 6  # whether neighbours in memory belong to different lines
    LINE_WALK = 7  # to a line's first element
    TERM_WALK = 8  # from there to its others
    ENTRY_WALK = 9  # to a line's entry in the slot


class Offsets(NamedTuple):
    """Where a member's entry in the table has what."""

    walks: dict[str, int]
    tilings: dict[str, int]
    width: int


def offsets(program: Program, strided: tuple[str, ...]) -> Offsets:
    first_walk = Field.ADDRESSES + len(program.slots)
    first_tiling = first_walk + len(strided)
    accumulated = [slot.name for slot in program.slots if slot.reduction]
    return Offsets(
        {name: first_walk + k for k, name in enumerate(strided)},
        {name: first_tiling + k * len(Tiling) for k, name in enumerate(accumulated)},
        first_tiling + len(accumulated) * len(Tiling),
    )


def strided_slots(batch: Batch) -> tuple[str, ...]:
    """The slots that some member has to walk."""
    walked = {slot for _, slot in batch.walks}
    slots = enumerate(batch.program.slots)
    return tuple(slot.name for index, slot in slots if index in walked and not slot.reduction)


class Table:
    """All of a batch's table but the addresses. Its size does not depend on the tensors' sizes."""

    def __init__(self, batch: Batch, strided: tuple[str, ...] = ()) -> None:
        slots, place = batch.program.slots, offsets(batch.program, strided)
        self.members = len(batch.sizes)
        self._first_walk = Field.ADDRESSES + len(slots)
        fields = np.zeros((self.members, place.width), dtype=np.int64)
        self._field_count = fields.size
        self._walks: list[int] = []
        self._known_walks: dict[Walk, int] = {}

        self.chunks = _lay_out(-(-batch.sizes // CHUNK), fields[:, Field.FIRST_CHUNK])
        fields[:, Field.SIZE] = batch.sizes
        fields[:, Field.START] = batch.starts
        fields[:, Field.WHOLE_SIZE] = batch.whole_sizes
        fields[:, Field.JOB] = batch.jobs
        fields[:, list(place.walks.values())] = self._walk(Walk((0,), (1,)))
        for (member, slot), walk in batch.walks.items():
            if slots[slot].name in place.walks:
                fields[member, Field.IS_STRIDED] = 1
                fields[member, place.walks[slots[slot].name]] = self._walk(walk)

        # For each slot that accumulates: its kernels' thread blocks, and their partial results.
        self.accumulating: dict[str, int] = {}
        self.settling: dict[str, int] = {}
        self.line_partials = 0
        for name, first in place.tilings.items():
            self._tile(batch, name, fields[:, first : first + len(Tiling)])
        self._entries = np.append(fields, np.array(self._walks, dtype=np.int64))

    def with_addresses(self, pointers: Integers) -> Integers:
        entries = self._entries.copy()
        fields = entries[: self._field_count].reshape(self.members, -1)
        fields[:, Field.ADDRESSES : self._first_walk] = pointers
        return entries

    def _walk(self, walk: Walk) -> int:
        if walk not in self._known_walks:
            self._known_walks[walk] = self._field_count + len(self._walks)
            self._walks += walk.first, walk.step
            for pair in reversed(list(zip((0, *walk.sizes[1:]), walk.strides or (0,)))):
                self._walks += pair
        return self._known_walks[walk]

    def _tile(self, batch: Batch, name: str, fields: Integers) -> None:
        slot = batch.program.slot_index[name]
        for member, size in enumerate(batch.sizes.tolist()):
            sizes, strides, *_ = batch.walks.get((member, slot), Walk((size,), (1,)))
            apart = [math.prod(sizes[d + 1 :]) for d in range(len(sizes))]
            kept = [d for d, stride in enumerate(strides) if stride]
            reduced = [d for d, stride in enumerate(strides) if not stride]
            for field, dims, steps in (
                (Tiling.LINE_WALK, kept, apart),
                (Tiling.TERM_WALK, reduced, apart),
                (Tiling.ENTRY_WALK, kept, strides),
            ):
                walk = Walk(tuple(sizes[d] for d in dims), tuple(steps[d] for d in dims))
                fields[member, field] = self._walk(walk)
            fields[member, Tiling.LINES] = math.prod(sizes[d] for d in kept) if size else 0
            fields[member, Tiling.LENGTH] = math.prod(sizes[d] for d in reduced)
            fields[member, Tiling.ACROSS] = strides[-1] != 0
        lines, length = fields[:, Tiling.LINES], fields[:, Tiling.LENGTH]
        fields[:, Tiling.SEGMENT] = np.maximum(
            -(-length // (MOST_SEGMENTS * SIDE)) * SIDE, LEAST_SEGMENT
        )
        segments = -(-length // fields[:, Tiling.SEGMENT])
        bands = -(-lines // SIDE)
        self.accumulating[name] = _lay_out(bands * segments, fields[:, Tiling.FIRST_ACCUMULATE])
        self.settling[name] = _lay_out(-(-lines // LANES), fields[:, Tiling.FIRST_SETTLE])
        partials = _lay_out(lines * segments, fields[:, Tiling.FIRST_PARTIAL])
        self.line_partials = max(self.line_partials, partials)


def _lay_out(counts: Integers, firsts: Integers) -> int:
    """Put the members' shares end to end: note where each begins, and return their total."""
    firsts[:] = np.cumsum(counts) - counts
    return int(counts.sum())
