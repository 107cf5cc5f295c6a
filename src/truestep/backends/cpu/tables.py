"""The layout of the int64 tables that Python fills and generated code reads."""

import enum

# Elements in a chunk. A constant, because it fixes the order of a reduction on any thread count.
CHUNK = 65536
BROADCAST_CHUNK = 16384  # where rows or columns pass through scratch memory, which must stay cached


class Context(enum.IntEnum):
    """One launch. All but the counts are addresses."""

    TASKS = 0
    TASK_COUNT = 1
    CALLS = 2
    POINTERS = 3  # members x slots
    SLOT_COUNT = 4
    ARGUMENTS = 5
    TOTALS = 6  # the program's reductions: a line for each member, then for each chunk
    RESULTS = 7  # members x results
    WALKS = 8
    SCRATCH = 9
    SCRATCH_BYTES = 10  # for each thread
    YIELD = 11  # a function that lets another thread run
    ENVIRONMENT = 12  # the caller's floating-point modes, as `fegetenv` gives them
    NEXT_TASK = 24  # the three counters, on a cache line of their own
    TASKS_DONE = 25
    NEXT_THREAD = 26
    SIZE = 40


class Task(enum.IntEnum):
    """What one thread takes at a time: consecutive calls."""

    FIRST_CALL = 0
    END_CALL = 1
    AFTER = 2  # it starts when this many of the first tasks are done
    SIZE = 3


class Call(enum.IntEnum):
    """A generated function on one chunk. A spare one ends the table, for the prefetch to read.

    For the functions that visit no elements, START and COUNT are the tensor's lines of TOTALS.
    """

    FUNCTION = 0
    USES = 1  # the address of a `Use` for each slot
    MEMBER = 2
    START = 3
    COUNT = 4
    LINE = 5  # of TOTALS, for its own part of the reductions
    PLACE = 6  # of its first element in the full tensor
    JOB = 7
    WHOLE_SIZE = 8
    FIRST_WALK = 9  # Those that the kernel follows itself come just before it.
    END_WALK = 10
    BAND = 11  # of its tensor; see `walks.py`
    SIZE = 12


class Use(enum.IntFlag):
    """What must happen to a strided slot for a function."""

    GATHER = 1
    SCATTER = 2


class Walk(enum.IntEnum):
    """A slot whose elements are copied to scratch memory and back, a chunk at a time."""

    SLOT = 0
    ITEM_SIZE = 1
    DIMENSIONS = 2
    SHAPE = 3  # the address of three or more (size, stride) pairs, innermost first
    STEP = 4
    FIRST = 5
    GATHER = 6  # two functions of `lines.py`
    SCATTER = 7
    COPIES = 8  # if not 0, each band accumulates into a copy of its own there
    COPY_BYTES = 9
    OFFSETS = 10  # these two only where the kernel itself goes line by line; see `by_line.py`
    LENGTH = 11
    SIZE = 12


def read(name: str, table: str, index: int, kind: str = "i64") -> str:
    """Assembly that loads the word `index` of a table as `%name`."""
    return (
        f"%{name}.at = getelementptr i64, ptr {table}, i64 {int(index)}\n"
        f"  %{name} = load {kind}, ptr %{name}.at"
    )
