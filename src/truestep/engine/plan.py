"""Jobs that have passed their checks: running them, and reading what they gave."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import count

import torch

from truestep.engine import dtensors
from truestep.engine.job import Job, Namer, Report, all_outcomes
from truestep.engine.survey import advance_versions
from truestep.engine.tables import Tables
from truestep.program import Program
from truestep.program.stages import Fold


class Plan:
    """Nothing has changed until `run`."""

    def __init__(
        self,
        tables: Tables,
        jobs: Sequence[Job],
        given: Sequence[Job],
        versions: bytes | None,
        name: Namer,
        copies: list[dtensors.WholeState],
    ) -> None:
        self._name, self._copies = name, copies
        self._of_rounds: list[Report] = []
        self._given = given  # with DTensors, where `jobs` have their local parts
        self._versions = versions
        self._tables = tables
        self._jobs = jobs
        self.asked: Sequence[Job] | None = None  # the jobs before extensions split them
        self._results_of_members: list[torch.Tensor | None] = []
        self.totals: dict[Fold, torch.Tensor] = {}  # after `run`: each fold's, in float64

    @cached_property
    def _parts(self) -> list[tuple[range, list[int]]]:
        """For each job that was asked for: the jobs that it became, and its members in those."""
        parts, stop = [], 0
        for job in self.asked or ():
            start, places = stop, dict[int, int]()
            while stop == start or len(places) < len(job.parameters):
                places.update(zip(map(id, self._jobs[stop].parameters), count(len(places))))
                stop += 1
            parts.append((range(start, stop), [places[id(p)] for p in job.parameters]))
        return parts

    @property
    def programs(self) -> list[Program]:
        return [members.fit.program for members in self._tables.launchers]

    @property
    def written(self) -> list[tuple[int, str]]:
        """Each job's number with each of the slots that it stores."""
        return self._tables.written

    def run(self) -> None:
        # Autograd must refuse a graph that saved the old values, as after any in-place operation.
        if self._versions is not None:
            advance_versions(self._versions, self._tables.written_by_kernels)
        else:
            for jobs in [self._jobs] if self._given is self._jobs else [self._jobs, self._given]:
                for job, slot in self.written:
                    torch.autograd.graph.increment_version(jobs[job].tensors[slot])
        if self._tables.rounds:
            self._of_rounds = self._tables.rounds.run(self._jobs, self._name)
        self._results_of_members, self.totals = self._tables.run(self._jobs)
        if self._copies:
            dtensors.complete(self._copies)

    def results(self, job: int) -> torch.Tensor:
        """After `run`: a job's members x results, in float64, on its first member's device."""
        if self.asked is None:
            return self._results(job)
        parts, order = self._parts[job]
        tables = list(map(self._results, parts))
        return torch.cat([table.to(tables[0].device) for table in tables])[order]

    def _results(self, job: int) -> torch.Tensor:
        tables: list[torch.Tensor] = []
        numbers: list[int] = []
        for members, table in zip(self._tables.launchers, self._results_of_members):
            if job in members.numbers:
                table = members.folded_results(self.totals) if table is None else table
                numbers += members.numbers[job]
                tables.append(table[members.spans[job]])
        if len(tables) == 1:
            return tables[0]
        joined = torch.cat([table.to(tables[0].device) for table in tables])
        return joined[sorted(range(len(numbers)), key=numbers.__getitem__)]

    def outcomes(self) -> Report:
        """How the members ran, on demand. It holds only the parameters."""
        own = partial(self._tables.outcomes, [job.parameters for job in self._jobs])
        return partial(all_outcomes, [*self._of_rounds, own]) if self._of_rounds else own
