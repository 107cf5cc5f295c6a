"""Compiling a batch's program, and running it on the batch's tables."""

import ctypes
import platform
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from truestep.backends.batch import Batch, Integers, Operands, Unavailable
from truestep.backends.cpu import jit, threads
from truestep.backends.cpu.assembly import MEMORY
from truestep.backends.cpu.by_line import Pattern
from truestep.backends.cpu.codegen import generate
from truestep.backends.cpu.tables import Context, Task, Use
from truestep.backends.cpu.tasks import divide
from truestep.backends.cpu.walks import Walks
from truestep.backends.cpu.worker import ENVIRONMENT_BYTES, worker
from truestep.program import Pass, Program, schedule


def _require_support(program: Program) -> None:
    for dtype in program.dtypes - MEMORY.keys():
        raise Unavailable(f"the CPU kernels do not take {dtype}")
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if is_x86 and not {"f16c", "fma", "sse4.1"} <= jit.features():
        raise Unavailable("this processor lacks the FMA or F16C instructions")


@lru_cache(maxsize=512)
def compile_program(program: Program, pattern: Pattern = ()) -> jit.Module:
    assembly = generate(program, jit.prefetching(), pattern)
    for name in assembly.library:
        jit.require_symbol(name)
    return jit.Module(assembly.text())


class _Run(NamedTuple):
    tasks: tuple[int, int]  # their address and their count
    threads: int
    reductions: tuple[int, ...]  # to combine after it


class Kernels:
    """The CPU's `Launch`. It keeps alive all that its context points to."""

    def __init__(self, batch: Batch) -> None:
        if batch.device.type != "cpu":
            raise Unavailable(f"the CPU kernels cannot reach {batch.device}")
        self._batch = batch
        self._program = program = batch.program
        _require_support(program)
        self._walks = Walks(batch)
        self._modules = {each: compile_program(program, each) for each in self._walks.patterns}
        self._worker = worker()
        self._arguments = np.zeros((int(batch.jobs.max()) + 1, len(program.arguments)))
        self._results = np.zeros((len(batch.sizes), len(program.results)))
        self._pointers: Integers | None = None
        self._threads = 0  # for which the runs were made

        self._uses = _uses_by_function(program)
        self._context = context = np.zeros(Context.SIZE, dtype=np.int64)
        context[Context.SLOT_COUNT] = len(program.slots)
        context[Context.ARGUMENTS] = self._arguments.ctypes.data
        context[Context.RESULTS] = self._results.ctypes.data
        context[Context.WALKS] = self._walks.table.ctypes.data
        context[Context.SCRATCH_BYTES] = self._walks.bytes_a_thread
        context[Context.YIELD] = threads.yield_function()
        self._modes = ctypes.create_string_buffer(ENVIRONMENT_BYTES)
        context[Context.ENVIRONMENT] = ctypes.addressof(self._modes)
        self._address = context.ctypes.data
        self._task_list = context[Context.TASKS : Context.TASK_COUNT + 1]
        self._counters = context[Context.NEXT_TASK : Context.NEXT_THREAD + 1]

    def source(self) -> str:
        return next(iter(self._modules.values())).source

    def run(self, operands: Operands) -> torch.Tensor | None:
        if self._threads != torch.get_num_threads():
            self._divide(torch.get_num_threads(), operands.combine is not None)
        if operands.pointers is not self._pointers:
            self._pointers = operands.pointers
            self._context[Context.POINTERS] = operands.pointers.ctypes.data
        self._arguments[:] = operands.arguments
        jit.require_symbol("fegetenv")(self._modes)
        self._walks.begin()
        for tasks, count, reductions in self._runs:
            self._task_list[:] = tasks
            self._counters.fill(0)
            threads.run(self._worker, self._address, count)
            if reductions and operands.combine:
                members = slice(len(self._batch.sizes))
                fields = list(map(schedule(self._program).reductions.index, reductions))
                totals = np.ascontiguousarray(self._totals[members, fields])
                ops = [self._program.nodes[number].op for number in reductions]
                operands.combine(torch.from_numpy(totals), ops)
                self._totals[members, fields] = totals
        self._walks.end(operands.pointers)
        return torch.from_numpy(self._results.copy()) if self._program.results else None

    def _divide(self, most_threads: int, combines: bool) -> None:
        self._division = division = divide(
            self._batch, self._walks, self._function, most_threads, combines
        )
        self._runs = [
            _Run(
                (tasks.ctypes.data, len(tasks)),
                min(most_threads, int(np.bincount(tasks[:, Task.AFTER]).max())),
                reductions,
            )
            for tasks, reductions in division.runs
        ]
        self._totals = np.zeros((division.lines, len(schedule(self._program).reductions)))
        self._context[Context.CALLS] = division.calls.ctypes.data
        self._context[Context.TOTALS] = self._totals.ctypes.data
        self._context[Context.SCRATCH] = self._walks.scratch(most_threads)
        self._threads = most_threads

    def _function(self, name: str) -> Integers:
        uses, found = self._uses.get(name), np.empty((len(self._batch.sizes), 2), dtype=np.int64)
        for pattern, members in self._walks.patterns.items():
            found[members if len(members) < len(found) else slice(None)] = (
                self._modules[pattern].address(name),
                0 if uses is None else uses.ctypes.data,
            )
        return found


@lru_cache(maxsize=512)
def _uses_by_function(program: Program) -> dict[str, Integers]:
    passes = schedule(program).passes
    uses = {f"pass{number}": _uses(program, [each]) for number, each in enumerate(passes)}
    return uses | {"all_passes": _uses(program, passes)}


def _uses(program: Program, passes: Sequence[Pass]) -> Integers:
    uses = np.zeros(len(program.slots), dtype=np.int64)
    for each in passes:
        uses[[program.slot_index[name] for name in each.loads.values()]] |= Use.GATHER
        for name, _ in each.stores:
            # A pass that skips writes nothing, and what is scattered must then be the old values.
            old = Use(0) if program.skip is None else Use.GATHER
            uses[program.slot_index[name]] |= Use.SCATTER | old
    return uses
