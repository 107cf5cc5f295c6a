"""The rows that share a launch: choosing their back end, and making their tables."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch

from truestep import backends
from truestep.backends import GENERATED, Batch, Launch, Operands, Unavailable
from truestep.backends.batch import Integers
from truestep.backends.foreach import Sliced
from truestep.engine.binding import Binding
from truestep.engine.job import Job
from truestep.engine.rows import RowGroup
from truestep.errors import warn


class Unit:
    """Its rows are in the order of the jobs, and of the rows within each."""

    def __init__(
        self, jobs: Sequence[Job], groups: list[RowGroup], backend: str, reason: str
    ) -> None:
        self.backend, self.reason = backend, reason
        self.binding = binding = groups[0].binding
        counts = [len(group.rows) for group in groups]
        owners = np.repeat([group.job for group in groups], counts)
        rows = np.concatenate([group.rows for group in groups])
        order = np.lexsort((rows, owners))
        members, firsts, argument_rows = np.unique(
            owners[order], return_index=True, return_inverse=True
        )
        # For each of its jobs: where that job's rows lie here, and which of its rows they are.
        self.spans = dict(zip(members.tolist(), map(slice, firsts, [*firsts[1:], None])))
        self.rows: dict[int, list[int]] = {
            j: rows[order[s]].tolist() for j, s in self.spans.items()
        }
        self._places = np.concatenate([group.places for group in groups])[order]

        sizes = np.repeat([group.binding.size for group in groups], counts).astype(np.int64)[order]
        starts, whole_sizes = np.zeros_like(sizes), sizes.copy()
        for job, span in self.spans.items():
            if pieces := jobs[job].pieces:
                starts[span] = np.take(pieces.starts, self.rows[job])
                whole_sizes[span] = np.take(pieces.whole_sizes, self.rows[job])
        group_of_row = np.repeat(range(len(groups)), counts)[order]
        walks = {
            (row, slot): walk
            for index, group in enumerate(groups)
            for slot, walk in group.binding.walks.items()
            for row in np.flatnonzero(group_of_row == index).tolist()
        }
        self.batch = Batch(
            binding.program, binding.device, sizes, starts, whole_sizes,
            argument_rows.astype(np.int64), walks, binding.host_slots,
        )  # fmt: skip
        self._pointers: Integers | None = None
        self._mirrors: dict[str, torch.Tensor] = {}
        if backend not in GENERATED:
            self.launch: Launch = Sliced(self.batch, whole=backend == "loop")
            return
        self.launch = backends.prepare(backend, self.batch)
        for slot in binding.remote_slots:
            dtype = binding.program.slot(slot).dtype
            self._mirrors[slot] = torch.empty((), dtype=dtype, device=binding.device)

    def parameters(self, jobs: Sequence[Job]) -> Iterator[torch.Tensor]:
        return (jobs[job].parameters[row] for job, rows in self.rows.items() for row in rows)

    def written_places(self) -> Integers:
        """Where the tensors that it writes are in the survey."""
        program = self.batch.program
        return self._places[:, [program.slot_index[name] for name, _ in program.stores]]

    def point_at(self, pointers: Integers) -> None:
        table = pointers.take(self._places)
        for name, mirror in self._mirrors.items():
            table[:, self.batch.program.slot_index[name]] = mirror.data_ptr()
        if self._pointers is None or not np.array_equal(table, self._pointers):
            self._pointers = table

    def run(self, jobs: Sequence[Job]) -> torch.Tensor | None:
        assert self._pointers is not None
        job, rows = next(iter(self.rows.items()))
        for name, mirror in self._mirrors.items():
            mirror.copy_(jobs[job].tensors[name][0].detach().reshape(()))
        combine = pieces.combine_of(rows[0]) if (pieces := jobs[job].pieces) else None
        names = self.batch.program.arguments
        arguments = [[jobs[job].arguments[name] for name in names] for job in self.rows]
        operands = Operands(self._pointers, arguments, partial(self._column, jobs), combine)
        return self.launch.run(operands)

    def _column(self, jobs: Sequence[Job], name: str) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for job, rows in self.rows.items():
            column = jobs[job].tensors[name]
            found += column * len(rows) if len(column) == 1 else map(column.__getitem__, rows)
        return found


def make_units(jobs: Sequence[Job], groups: list[RowGroup], forced: str | None) -> Iterator[Unit]:
    """Kernels serve rows of several jobs at once, unless those need something of their own."""
    parts: dict[tuple[str, str, object], list[RowGroup]] = {}
    for group in groups:
        binding = group.binding
        backend, reason = _choose(jobs[group.job], binding, forced)
        alone = backend not in GENERATED or group.combine is not None or binding.remote_slots
        job = group.job if alone else None
        shared = binding.program, binding.device, binding.host_slots, job, id(group.combine)
        parts.setdefault((backend, reason, shared), []).append(group)
    for (backend, reason, _), part in parts.items():
        try:
            yield Unit(jobs, part, backend, reason)
        except Unavailable as error:
            _warn_once(str(error))
            for job in dict.fromkeys(group.job for group in part):
                yield Unit(jobs, [each for each in part if each.job == job], "foreach", str(error))


def _choose(job: Job, binding: Binding, forced: str | None) -> tuple[str, str]:
    if binding.needs_torch:
        return "loop", binding.needs_torch
    if forced in ("foreach", "loop"):
        return forced, f"TRUESTEP_BACKEND is {forced}"
    if job.backend:
        return job.backend, job.reason
    if binding.device.type not in backends.KERNELS:
        return "foreach", f"there are no kernels for {binding.device.type} devices"
    return forced or backends.KERNELS[binding.device.type], ""


@cache
def _warn_once(reason: str) -> None:
    warn(f"truestep runs an update in plain torch, which is slower: {reason}")
