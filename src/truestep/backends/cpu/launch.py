"""A batch as tables of chunks, and the compiled passes that run over them."""

import platform
from collections.abc import Container
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.backends.batch import Batch, Combine, Integers, Operands, Unavailable
from truestep.backends.cpu import jit, threads
from truestep.backends.cpu.assembly import MEMORY
from truestep.backends.cpu.codegen import generate
from truestep.backends.cpu.tables import CHUNK, Chunk, Context, Walk
from truestep.backends.cpu.worker import SCRATCH_FOR_A_SLOT, worker
from truestep.program import REDUCTIONS, Program, schedule

# A thread takes at least TASK elements at a time, and more where there would be over MOST_TASKS.
# Visiting a tensor costs as much as VISIT elements.
TASK = 32768
MOST_TASKS = 256
VISIT = 256
SMALL = CHUNK // 4  # elements of a tensor whose slots all fit in a core's own cache

_FOLDS = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}


@lru_cache(maxsize=512)
def compile_program(program: Program) -> jit.Module:
    dtypes = {slot.dtype for slot in program.slots}
    dtypes |= {node.attribute for node in program.nodes if node.op == "round"}
    for dtype in dtypes - MEMORY.keys():
        raise Unavailable(f"the CPU kernels do not take {dtype}")
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if is_x86 and not {"f16c", "fma", "sse4.1"} <= jit.features():
        raise Unavailable("this processor lacks the FMA or F16C instructions")
    assembly = generate(program, streaming=jit.is_zen())
    for name in assembly.library:
        jit.require_symbol(name)
    return jit.Module(assembly.text())


class Kernels:
    """A small tensor goes through all passes while it is in the cache; the others pass by pass."""

    def __init__(self, batch: Batch) -> None:
        if batch.device.type != "cpu":
            raise Unavailable(f"the CPU kernels cannot reach {batch.device}")
        self._batch = batch
        self._program = program = batch.program
        self._module = compile_program(program)
        self._plan = plan = schedule(program)
        self._walks = _Walks(batch)
        self._arguments = np.zeros((int(batch.argument_rows.max()) + 1, len(program.arguments)))
        self._totals = np.zeros((len(batch.sizes), len(plan.reductions)))
        self._results = np.zeros((len(batch.sizes), len(program.results)))
        self._pointers: Integers | None = None
        self._stages: list[tuple[_Stage, tuple[int, ...]]] = []  # each with what it reduces
        worker()  # compiled now, while a refusal is still possible

    def _lay_out(self, combines: bool) -> None:
        batch, plan = self._batch, self._plan
        small = (batch.sizes <= SMALL) & (not combines)
        chunks = _chunks(batch, batch.sizes, self._walks)
        if small.any():
            own = chunks[small[chunks[:, Chunk.ROW]]]
            self._add_stage("together", own, self._program.written, self._totals)
        if small.all():
            return
        chunks = chunks[~small[chunks[:, Chunk.ROW]]]
        self._large, self._first_chunks = np.unique(chunks[:, Chunk.ROW], return_index=True)
        self._partials = partials = np.zeros((len(chunks), len(plan.reductions)))
        for index, sweep in enumerate(plan.passes):
            self._add_stage(f"pass{index}", chunks, dict(sweep.stores), partials, sweep.reductions)
        if plan.finish.stores or self._program.results:
            rows = _chunks(batch, np.zeros_like(batch.sizes), self._walks)
            self._add_stage("finish", rows[self._large], (), partials)

    def _add_stage(
        self,
        name: str,
        chunks: Integers,
        stored: Container[str],
        partials: NDArray[np.float64],
        reductions: tuple[int, ...] = (),
    ) -> None:
        stage = _Stage(self._program, stored, chunks, self._walks)
        stage.context[Context.KERNEL] = self._module.address(name)
        stage.context[Context.ARGUMENTS] = self._arguments.ctypes.data
        stage.context[Context.TOTALS] = self._totals.ctypes.data
        stage.context[Context.PARTIALS] = partials.ctypes.data
        stage.context[Context.RESULTS] = self._results.ctypes.data
        self._stages.append((stage, reductions))

    def source(self) -> str:
        return self._module.source

    def run(self, operands: Operands) -> torch.Tensor | None:
        if self._pointers is None:
            self._lay_out(operands.combine is not None)
        if operands.pointers is not self._pointers:
            for stage, _ in self._stages:
                stage.context[Context.POINTERS] = operands.pointers.ctypes.data
            self._pointers = operands.pointers
        self._arguments[:] = operands.arguments
        for stage, reductions in self._stages:
            stage.run()
            if reductions:
                self._total(reductions, operands.combine)
        return torch.from_numpy(self._results.copy()) if self._program.results else None

    def _total(self, reductions: tuple[int, ...], combine: Combine | None) -> None:
        ops = [self._program.nodes[number].op for number in reductions]
        columns = list(map(self._plan.reductions.index, reductions))
        totals = np.empty((len(self._large), len(ops)))
        with np.errstate(all="ignore"):
            for k, (op, column) in enumerate(zip(ops, columns)):
                fold = _FOLDS[REDUCTIONS[op].fold]
                totals[:, k] = fold.reduceat(self._partials[:, column], self._first_chunks)
        if combine:
            combine(torch.from_numpy(totals), ops)
        self._totals[self._large[:, None], columns] = totals


class _Walks:
    """The table of a batch's strided slots, and the scratch memory that they pass through."""

    def __init__(self, batch: Batch) -> None:
        entries = sorted(batch.walks.items())
        self._shapes = [np.array(list(zip(*walk))[::-1], dtype=np.int64) for _, walk in entries]
        self.table = np.zeros((len(entries), Walk.SIZE), dtype=np.int64)
        for record, ((_, slot), _), shape in zip(self.table, entries, self._shapes):
            record[Walk.SLOT] = slot
            record[Walk.ITEM_SIZE] = batch.program.slots[slot].dtype.itemsize
            record[Walk.DIMENSIONS] = len(shape)
            record[Walk.SHAPE] = shape.ctypes.data
        rows = np.array([row for (row, _), _ in entries], dtype=np.int64)
        self.bounds = np.searchsorted(rows, np.arange(len(batch.sizes) + 1))
        most = int(np.diff(self.bounds).max())
        self.share = most and 8 * len(batch.program.slots) + most * SCRATCH_FOR_A_SLOT
        self._scratch = np.empty(0, dtype=np.uint8)

    def scratch(self, threads: int) -> int:
        if len(self._scratch) < threads * self.share:
            self._scratch = np.empty(threads * self.share, dtype=np.uint8)
        return int(self._scratch.ctypes.data)


def _chunks(batch: Batch, sizes: Integers, walks: _Walks) -> Integers:
    """Every row has a chunk, an empty one too, so that its reductions start from something."""
    counts = np.maximum(-(-sizes // CHUNK), 1)
    rows = np.repeat(np.arange(len(sizes)), counts)
    starts = (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * CHUNK
    table = np.zeros((len(rows), Chunk.SIZE), dtype=np.int64)
    table[:, Chunk.ROW] = rows
    table[:, Chunk.START] = starts
    table[:, Chunk.COUNT] = np.minimum(sizes[rows] - starts, CHUNK)
    table[:, Chunk.PLACE] = batch.starts[rows] + starts
    table[:, Chunk.ARGUMENT_ROW] = batch.argument_rows[rows]
    table[:, Chunk.WHOLE_SIZE] = batch.whole_sizes[rows]
    table[:, Chunk.FIRST_WALK] = walks.bounds[rows] * (sizes[rows] > 0)
    table[:, Chunk.END_WALK] = walks.bounds[rows + 1] * (sizes[rows] > 0)
    return table


class _Stage:
    """One function over one table of chunks. It keeps alive all that its context points to."""

    def __init__(
        self, program: Program, stored: Container[str], chunks: Integers, walks: _Walks
    ) -> None:
        costs = chunks[:, Chunk.COUNT] + VISIT
        task_of_chunk = (np.cumsum(costs) - costs) // max(TASK, costs.sum() // MOST_TASKS)
        firsts = np.flatnonzero(np.diff(task_of_chunk, prepend=-1))
        self._tasks = np.append(firsts, len(costs)).astype(np.int64)
        self._task_count = len(firsts)
        self._chunks = chunks = np.concatenate([chunks, chunks[-1:]])
        self._walks = walks
        self._stored = np.array([slot.name in stored for slot in program.slots], dtype=np.int64)
        self.context = context = np.zeros(Context.SIZE, dtype=np.int64)
        context[Context.CHUNKS] = chunks.ctypes.data
        context[Context.TASKS] = self._tasks.ctypes.data
        context[Context.TASK_COUNT] = self._task_count
        context[Context.SLOT_COUNT] = len(program.slots)
        context[Context.WALKS] = walks.table.ctypes.data
        context[Context.STORED] = self._stored.ctypes.data
        context[Context.SCRATCH_BYTES] = walks.share
        self._address = context.ctypes.data
        self._counters = context[Context.NEXT_TASK : Context.NEXT_THREAD + 1]
        self._worker = worker()

    def run(self) -> None:
        count = min(torch.get_num_threads(), self._task_count)
        if self._walks.share:
            self.context[Context.SCRATCH] = self._walks.scratch(count)
        self._counters.fill(0)
        threads.run(self._worker, self._address, count)
