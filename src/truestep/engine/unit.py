"""The rows that share a launch: choosing their back end, and making their tables."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import torch

from truestep import backends
from truestep.backends import GENERATED, Unavailable
from truestep.backends.batch import Integers
from truestep.engine.binding import Binding
from truestep.engine.job import Job
from truestep.engine.launcher import Launcher
from truestep.engine.rows import RowGroup
from truestep.engine.temporaries import Temporaries
from truestep.errors import warn
from truestep.program import ELEMENTS, Axes, cut
from truestep.program.stages import Fold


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
        self.places = np.concatenate([group.places for group in groups])[order]

        self.argument_rows = argument_rows.astype(np.int64)
        self.bindings = [group.binding for group in groups]
        self.group_of_row = np.repeat(range(len(groups)), counts)[order]
        self.combine = groups[0].combine
        self.starts = self.for_each_row(lambda binding: binding.start)
        self.whole_sizes = self._whole_counts(jobs, ELEMENTS)

        stages = cut(binding.program)
        self.temporaries = Temporaries(stages, binding, self.sizes, backend in GENERATED)
        for name, axes in stages.counts.items():
            self.temporaries.buffers[name].copy_(torch.from_numpy(self._whole_counts(jobs, axes)))
        self.stages = [Launcher(self, stage) for stage in stages.stages]

    def for_each_row(self, number: Callable[[Binding], int]) -> Integers:
        return np.array(list(map(number, self.bindings)), dtype=np.int64)[self.group_of_row]

    def sizes(self, axes: Axes) -> Integers:
        """How many places each row has over `axes`, on this rank."""
        return self.for_each_row(lambda each: math.prod(axes.shape(each.shape, each.start)))

    def _whole_counts(self, jobs: Sequence[Job], axes: Axes) -> Integers:
        counts = self.sizes(axes)
        for job, span in self.spans.items():
            if pieces := jobs[job].pieces:
                counts[span] = [pieces.whole_count(row, axes) for row in self.rows[job]]
        return counts

    def source(self) -> str:
        return "\n".join(stage.launch.source() for stage in self.stages)

    def parameters(self, jobs: Sequence[Job]) -> Iterator[torch.Tensor]:
        return (jobs[job].parameters[row] for job, rows in self.rows.items() for row in rows)

    def written_places(self) -> Integers:
        """Where the tensors that it writes are in the survey."""
        program = self.binding.program
        return self.places[:, [program.slot_index[name] for name, _ in program.stores]]

    def point_at(self, pointers: Integers) -> None:
        for stage in self.stages:
            stage.point_at(pointers)

    def tensors(self, jobs: Sequence[Job], name: str) -> list[torch.Tensor]:
        """A slot's tensor for each row."""
        found: list[torch.Tensor] = []
        for job, rows in self.rows.items():
            column = jobs[job].tensors[name]
            found += column * len(rows) if len(column) == 1 else map(column.__getitem__, rows)
        return found

    def folded_results(self, totals: Mapping[Fold, torch.Tensor]) -> torch.Tensor:
        """Rows x results, for a program whose results are all totals of folds."""
        program = self.binding.program
        found = torch.stack([totals[program.nodes[n].attribute] for n in program.results])
        return found.expand(len(self.places), -1)


def make_units(jobs: Sequence[Job], groups: list[RowGroup], forced: str | None) -> Iterator[Unit]:
    """Kernels serve rows of several jobs at once, unless those need something of their own."""
    parts: dict[tuple[str, str, object], list[RowGroup]] = {}
    for group in groups:
        binding = group.binding
        backend, reason = _choose(jobs[group.job], binding, forced)
        if reason and not (jobs[group.job].backend or forced or binding.device.type == "meta"):
            _warn_once(reason)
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
