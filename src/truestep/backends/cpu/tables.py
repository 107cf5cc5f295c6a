"""The layout of the int64 tables that Python fills and generated code reads."""

import enum

# A constant, for it fixes the order of a reduction whatever the number of threads.
CHUNK = 65536


class Context(enum.IntEnum):
    """One launch of one pass. All but the counts are addresses."""

    KERNEL = 0
    CHUNKS = 1
    TASKS = 2  # the first chunk of each task, and the end of the last
    TASK_COUNT = 3
    POINTERS = 4  # rows x slots
    SLOT_COUNT = 5
    ARGUMENTS = 6
    TOTALS = 7  # rows x the program's reductions
    PARTIALS = 8  # chunks x the program's reductions
    WALKS = 9
    STORED = 10  # for each slot, whether this pass writes it
    SCRATCH = 11
    SCRATCH_BYTES = 12  # for each thread
    RESULTS = 13  # rows x results
    NEXT_TASK = 24  # the two counters, on a cache line of their own
    NEXT_THREAD = 25
    SIZE = 40


class Chunk(enum.IntEnum):
    """A run of one tensor's elements. A copy of the last one ends the table."""

    ROW = 0
    START = 1
    COUNT = 2
    PLACE = 3  # of its first element in the whole tensor
    ARGUMENT_ROW = 4
    WHOLE_SIZE = 5
    FIRST_WALK = 6
    END_WALK = 7
    SIZE = 8


class Walk(enum.IntEnum):
    """A slot whose elements are copied to scratch memory and back, a chunk at a time."""

    SLOT = 0
    ITEM_SIZE = 1
    DIMENSIONS = 2
    SHAPE = 3  # the address of (size, stride) pairs, innermost first
    SIZE = 4


def read(name: str, table: str, field: enum.IntEnum, kind: str = "i64") -> str:
    """Assembly that loads a field as `%name`."""
    return (
        f"%{name}.at = getelementptr i64, ptr {table}, i64 {field.value}\n"
        f"  %{name} = load {kind}, ptr %{name}.at"
    )
