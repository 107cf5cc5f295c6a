"""The int64 table that tells the kernels where each tensor is, and how work is cut up."""

import enum

import numpy as np

from truestep.backends.batch import Batch, Integers

# A thread block works on one chunk of one tensor, a block of elements at a time. These are
# constants, because they fix the order of a reduction.
WARPS = 4
BLOCK = 1024
CHUNK = 4 * BLOCK

# Scalars are computed by one warp for this many tensors, so that no two threads share a cell.
ROWS = 32


class Field(enum.IntEnum):
    """A row has these, an address for each slot, and the place of each strided slot's walk.

    The walks follow the last row. One is (size, stride) pairs, innermost first, in which the
    outermost size is given as 0.
    """

    FIRST_CHUNK = 0
    SIZE = 1
    START = 2
    WHOLE_SIZE = 3
    ARGUMENT_ROW = 4
    IS_STRIDED = 5
    ADDRESSES = 6


def strided_slots(batch: Batch) -> tuple[str, ...]:
    """The slots that some row has to walk."""
    walked = {slot for _, slot in batch.walks}
    return tuple(slot.name for index, slot in enumerate(batch.program.slots) if index in walked)


class Table:
    """All of a batch's table but the addresses. Its size does not depend on the tensors' sizes."""

    def __init__(self, batch: Batch) -> None:
        slots = batch.program.slots
        strided = strided_slots(batch)
        counts = -(-batch.sizes // CHUNK)
        self.rows = len(batch.sizes)
        self.chunks = int(counts.sum())
        self._first_walk = Field.ADDRESSES + len(slots)
        fields = np.zeros((self.rows, self._first_walk + len(strided)), dtype=np.int64)
        fields[:, Field.FIRST_CHUNK] = np.cumsum(counts) - counts
        fields[:, Field.SIZE] = batch.sizes
        fields[:, Field.START] = batch.starts
        fields[:, Field.WHOLE_SIZE] = batch.whole_sizes
        fields[:, Field.ARGUMENT_ROW] = batch.argument_rows
        walks = [0, 1]
        fields[:, self._first_walk :] = fields.size
        for (row, slot), walk in batch.walks.items():
            fields[row, Field.IS_STRIDED] = 1
            column = self._first_walk + strided.index(slots[slot].name)
            fields[row, column] = fields.size + len(walks)
            for pair in reversed(list(zip((0, *walk.sizes[1:]), walk.strides))):
                walks += pair
        self._field_count = fields.size
        self._entries = np.append(fields, walks)

    def with_addresses(self, pointers: Integers) -> Integers:
        entries = self._entries.copy()
        fields = entries[: self._field_count].reshape(self.rows, -1)
        fields[:, Field.ADDRESSES : self._first_walk] = pointers
        return entries
