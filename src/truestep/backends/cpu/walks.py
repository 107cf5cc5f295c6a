"""The table of a batch's strided slots, and the scratch memory that they pass through.

A reduction over some dimensions adds each chunk into its result, so two threads must not meet
there. A tensor is therefore cut into bands, each of which one thread takes in order. Bands end
between the rows of a result that has rows. Of any other result each band has a copy, and the copies
are combined in order. The bands depend on the tensor's shape alone, so any number of threads gives
the same bits.
"""

import ctypes
import math
from collections import defaultdict
from functools import cache
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, Integers
from truestep.backends.batch import Walk as Strides
from truestep.backends.cpu import lines
from truestep.backends.cpu.by_line import Pattern, lines_of, offsets
from truestep.backends.cpu.tables import BROADCAST_CHUNK, CHUNK, Walk
from truestep.backends.cpu.worker import SCRATCH_FOR_A_SLOT
from truestep.program import REDUCTIONS

_SMALLEST_BAND = 1 << 18
_MOST_BANDS = 64
_TERMS = 128  # that a band adds to each entry of a copy, at least; so the copies stay small
_ALIGNMENT = 64  # of a band's first element, as blocks of 8-bit state need


class _Arranged(NamedTuple):
    """One tensor's walks by slot, and their records. Those of the `pattern` come first."""

    pattern: Pattern
    walks: list[tuple[int, Strides]]
    records: list[Integers]


class Walks:
    def __init__(self, batch: Batch) -> None:
        self._program = batch.program
        self._kept: list[Integers] = []  # what the table points to
        of_members: dict[int, list[tuple[int, Strides]]] = defaultdict(list)
        for (member, slot), walk in sorted(batch.walks.items()):
            of_members[member].append((slot, walk))
        arrange = cache(self._arrange)
        arranged = {
            member: arrange(tuple(own), int(batch.sizes[member]))
            for member, own in of_members.items()
        }
        entries = [entry for each in arranged.values() for entry in each.walks]
        self.table = np.array([r for each in arranged.values() for r in each.records], np.int64)

        self.patterns: dict[Pattern, list[int]] = defaultdict(list)  # the members that have each
        self.chunk_sizes = np.full_like(batch.sizes, CHUNK)
        counts, staged = np.zeros_like(batch.sizes), np.zeros_like(batch.sizes)
        if dense := list(filterfalse(arranged.__contains__, range(len(batch.sizes)))):
            self.patterns[()] = dense
        for member, (pattern, walks, _) in arranged.items():
            self.patterns[pattern].append(member)
            counts[member], staged[member] = len(walks), len(walks) - len(pattern)
            if not pattern and any(0 in walk.strides for _, walk in walks):
                self.chunk_sizes[member] = BROADCAST_CHUNK
        self.ends = np.cumsum(counts)
        self.firsts = self.ends - staged  # of each member's walks that pass through scratch memory
        self.band_sizes = self.chunk_sizes.copy()
        self._copies: list[tuple[int, int, str, NDArray[np.float64]]] = []
        slots = batch.program.slots
        for member in np.flatnonzero(batch.sizes > BROADCAST_CHUNK).tolist():
            numbers = range(self.ends[member] - counts[member], self.ends[member])
            reducing = {i: entries[i][1] for i in numbers if slots[entries[i][0]].reduction}
            if reducing:
                self._cut_into_bands(batch, member, reducing)

        most = int(staged.max())
        self.bytes_a_thread = most and 8 * len(slots) + 64 + most * SCRATCH_FOR_A_SLOT
        self._scratch = np.empty(0, dtype=np.uint8)

    def _arrange(self, walks: tuple[tuple[int, Strides], ...], size: int) -> _Arranged:
        pattern, length = lines_of(self._program, dict(walks), size)
        own = [(slot, walk) for slot, walk in walks if pattern and 0 in walk.strides]
        others = [each for each in walks if each not in own]
        records = [self._followed(*each, length) for each in own]
        return _Arranged(pattern, own + others, records + [self._staged(*each) for each in others])

    def _followed(self, slot: int, walk: Strides, length: int) -> Integers:
        self._kept.append(starts := offsets(walk, length))
        record = np.zeros(Walk.SIZE, dtype=np.int64)
        record[[Walk.SLOT, Walk.OFFSETS, Walk.LENGTH]] = slot, starts.ctypes.data, length
        return record

    def _staged(self, slot: int, walk: Strides) -> Integers:
        pairs = [(1, 0), (1, 0), *zip(walk.sizes, walk.strides)][::-1]
        self._kept.append(shape := np.array(pairs, dtype=np.int64))
        declared = self._program.slots[slot]
        size, stride = declared.dtype.itemsize, walk.strides[-1] * walk.step
        length = walk.sizes[-1] if 0 in walk.strides and walk.step == 1 else 0
        record = np.zeros(Walk.SIZE, dtype=np.int64)
        record[Walk.SLOT] = slot
        record[Walk.ITEM_SIZE] = size
        record[Walk.DIMENSIONS] = len(walk.sizes)
        record[Walk.SHAPE] = shape.ctypes.data
        record[Walk.STEP] = walk.step
        record[Walk.FIRST] = walk.first
        record[Walk.GATHER] = lines.gather(size, stride, length)
        record[Walk.SCATTER] = lines.scatter(size, stride, declared.reduction, length)
        return record

    def _cut_into_bands(self, batch: Batch, member: int, reducing: dict[int, Strides]) -> None:
        size = int(batch.sizes[member])
        copied = {i: _entries(walk) for i, walk in reducing.items() if not walk.strides[0]}
        outer_rows = [size // walk.sizes[0] for walk in reducing.values() if walk.strides[0]]
        unit = math.lcm(_ALIGNMENT, *outer_rows)
        least = max(_SMALLEST_BAND, size // _MOST_BANDS, *(_TERMS * n for n in copied.values()))
        self.band_sizes[member] = band = -(-least // unit) * unit
        for i, count in copied.items() if size > band else ():
            slot, copies = int(self.table[i, Walk.SLOT]), np.empty((-(-size // band), count))
            self._copies.append((member, slot, batch.program.slots[slot].reduction or "", copies))
            self.table[i, [Walk.COPIES, Walk.COPY_BYTES]] = copies.ctypes.data, copies.strides[0]

    def scratch(self, threads: int) -> int:
        if len(self._scratch) < threads * self.bytes_a_thread:
            self._scratch = np.empty(threads * self.bytes_a_thread, dtype=np.uint8)
        return int(self._scratch.ctypes.data)

    def begin(self) -> None:
        for _, _, op, copies in self._copies:
            copies.fill(REDUCTIONS[op].start)

    def end(self, pointers: Integers) -> None:
        """Combine the bands' copies into the results, which are dense."""
        for member, slot, op, copies in self._copies:
            memory = (ctypes.c_double * copies.shape[1]).from_address(int(pointers[member, slot]))
            with np.errstate(all="ignore"):
                getattr(np, REDUCTIONS[op].fold).reduce(copies, 0, out=np.frombuffer(memory))


def _entries(walk: Strides) -> int:
    return math.prod(size for size, stride in zip(walk.sizes, walk.strides) if stride)
