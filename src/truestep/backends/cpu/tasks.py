"""Ordering the calls of the generated functions, and dividing them into tasks for the threads.

A tensor that is a small part of a thread's work goes through all passes on one thread, each pass
in the opposite direction to the one before, so that it finds the most in the cache. The threads
divide each larger tensor among them, and wait for one another between the passes.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Batch, Integers
from truestep.backends.cpu.tables import CHUNK, Call, Task
from truestep.backends.cpu.walks import Walks
from truestep.program import Program, schedule

SMALL_PART = 8  # a tensor is not divided if a thread's work is at least this many times its size

# A task has at least TASK elements, and more where a phase would have over MOST_TASKS.
# A call costs as much as VISIT elements.
TASK = 32768
MOST_TASKS = 256
VISIT = 256


class Phase(NamedTuple):
    """Calls whose tasks may run in any order."""

    calls: Integers
    starts: Integers  # the calls at which a task may begin
    waits: bool  # for all phases before it
    reductions: tuple[int, ...] = ()  # those that are complete on this rank after it


class Division(NamedTuple):
    """All calls of one step. It has more than one run only where ranks combine reductions."""

    calls: Integers
    runs: list[tuple[Integers, tuple[int, ...]]]  # tasks, and the reductions to combine after them
    lines: int  # that the table of totals needs


def divide(
    batch: Batch,
    walks: Walks,
    function: Callable[[str], Integers],
    threads: int,
    combines: bool,
) -> Division:
    """`function` gives each member a generated function's address, and that of its slots' uses."""
    chunks, summaries = _chunks(batch, walks)
    phases = list(_phases(batch, chunks, summaries, function, threads, combines))
    runs: list[tuple[Integers, tuple[int, ...]]] = []
    parts: list[Integers] = []
    first_call = after = 0
    for phase in phases:
        after = sum(map(len, parts)) if phase.waits else after
        parts.append(_tasks(phase, first_call, after))
        first_call += len(phase.calls)
        if (combines and phase.reductions) or phase is phases[-1]:
            runs.append((np.concatenate(parts), phase.reductions))
            parts, after = [], 0
    calls = np.concatenate([*(phase.calls for phase in phases), chunks[-1:]])
    return Division(calls, runs, len(summaries) + len(chunks))


def _chunks(batch: Batch, walks: Walks) -> tuple[Integers, Integers]:
    """A call for each chunk, and one for each tensor. Both still lack their function."""
    sizes = batch.sizes
    summaries = np.zeros((len(sizes), Call.SIZE), dtype=np.int64)
    summaries[:, Call.MEMBER] = range(len(sizes))
    summaries[:, Call.JOB] = batch.jobs
    summaries[:, Call.WHOLE_SIZE] = batch.whole_sizes

    band_members, bands, band_sizes = _split(sizes, walks.band_sizes)
    of_band, nths, counts = _split(band_sizes, walks.chunk_sizes[band_members])
    members = band_members[of_band]
    starts = bands[of_band] * walks.band_sizes[members] + nths * walks.chunk_sizes[members]
    chunks = summaries[members]
    chunks[:, Call.BAND] = bands[of_band]
    chunks[:, Call.START] = starts
    chunks[:, Call.COUNT] = counts
    chunks[:, Call.LINE] = len(sizes) + np.arange(len(chunks))
    chunks[:, Call.PLACE] = batch.starts[members] + starts
    chunks[:, Call.FIRST_WALK] = walks.firsts[members] * (sizes[members] > 0)
    chunks[:, Call.END_WALK] = walks.ends[members] * (sizes[members] > 0)
    summaries[:, Call.START] = len(sizes) + np.searchsorted(members, range(len(sizes)))
    summaries[:, Call.COUNT] = np.bincount(members)
    return chunks, summaries


def _split(sizes: Integers, most: Integers) -> tuple[Integers, Integers, Integers]:
    """For each part of each size: which size it is of, its number there, and its own size."""
    # An empty tensor has a part too, so that its reductions start from something.
    counts = np.maximum(-(-sizes // most), 1)
    owners = np.repeat(np.arange(len(sizes)), counts)
    numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return owners, numbers, np.minimum(sizes[owners] - numbers * most[owners], most[owners])


def _phases(
    batch: Batch,
    chunks: Integers,
    summaries: Integers,
    function: Callable[[str], Integers],
    threads: int,
    combines: bool,
) -> Iterator[Phase]:
    def calls(name: str, table: Integers, of_members: NDArray[np.bool_]) -> Integers:
        chosen: Integers = table[of_members[table[:, Call.MEMBER]]]
        chosen[:, [Call.FUNCTION, Call.USES]] = function(name)[chosen[:, Call.MEMBER]]
        return chosen

    sizes = batch.sizes
    divided = (sizes > max(CHUNK, sizes.sum() // (threads * SMALL_PART))) | combines
    sequence = list(_sequence(batch.program, chunks, summaries))
    for index, (name, table, reductions) in enumerate(sequence if divided.any() else ()):
        own = calls(name, table, divided)
        is_new_band = np.diff(own[:, [Call.MEMBER, Call.BAND]], axis=0, prepend=-1).any(axis=1)
        yield Phase(own, np.flatnonzero(is_new_band), index > 0, reductions)
    if divided.all():
        return
    is_single = summaries[:, Call.COUNT] == 1
    single = calls("all_passes", chunks, ~divided & is_single)
    single[:, Call.LINE] = single[:, Call.MEMBER]  # its one chunk's reductions are its totals
    others = [calls(name, table, ~divided & ~is_single) for name, table, _ in sequence]
    own = np.concatenate([single, *others])
    # The longest first, so that the threads end together. The sort keeps each tensor's order.
    members = own[:, Call.MEMBER]
    own = own[np.lexsort((members, -summaries[members, Call.COUNT]))]
    yield Phase(own, np.flatnonzero(np.diff(own[:, Call.MEMBER], prepend=-1)), False)


def _sequence(
    program: Program, chunks: Integers, summaries: Integers
) -> Iterator[tuple[str, Integers, tuple[int, ...]]]:
    """The functions that a tensor goes through, each with its calls and what it reduces."""
    for index, each in enumerate(schedule(program).passes):
        yield f"pass{index}", chunks[::-1] if index % 2 else chunks, ()
        if each.reductions:
            yield f"total{index}", summaries, each.reductions
    yield "finish", summaries, ()


def _tasks(phase: Phase, first_call: int, after: int) -> Integers:
    costs = phase.calls[:, Call.COUNT] + VISIT
    numbers = (np.cumsum(costs) - costs)[phase.starts] // max(TASK, costs.sum() // MOST_TASKS)
    firsts = phase.starts[np.flatnonzero(np.diff(numbers, prepend=-1))]
    tasks = np.empty((len(firsts), Task.SIZE), dtype=np.int64)
    tasks[:, Task.FIRST_CALL] = first_call + firsts
    tasks[:, Task.END_CALL] = first_call + np.append(firsts[1:], len(costs))
    tasks[:, Task.AFTER] = after
    return tasks
