"""Binds jobs to their tensors, checks them, and launches."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch

from truestep.backends import BACKENDS
from truestep.engine import capture, dtensors
from truestep.engine.job import Job, Namer, Outcome
from truestep.engine.plan import Plan
from truestep.engine.rows import Fit
from truestep.engine.survey import advance_versions, survey
from truestep.environment import variable
from truestep.errors import TruestepError
from truestep.program import Program
from truestep.program.stages import Fold
from truestep.torch_internals.modes import tracing

PLANS_KEPT = 8

_backend_variable = variable("TRUESTEP_BACKEND")


def forced_backend() -> str | None:
    forced = _backend_variable() or None
    if forced is not None and forced not in BACKENDS:
        raise TruestepError(f"TRUESTEP_BACKEND is {forced!r}; use one of {', '.join(BACKENDS)}.")
    return forced


class Engine:
    """Serves one caller on one thread at a time. It keeps recent plans, and no tensor of theirs."""

    def __init__(self) -> None:
        self._plans: dict[object, Plan] = {}
        self._fits: dict[object, Fit] = {}
        self._localiser: dtensors.Localiser | None = None  # once a DTensor has been met

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def prepare(self, jobs: Sequence[Job], name: Namer) -> "Prepared":
        """Check everything and change nothing. Run the result before any tensor is replaced."""
        given, copies = jobs, list[dtensors.WholeState]()
        if self._localiser is not None:
            jobs = [self._localiser(job, name, copies) for job in jobs]
        if tracing():
            jobs = [job.on("foreach", "its operations are being traced") for job in jobs]
        found = survey([column for job in jobs for column in job.tensors.values()])
        forced = forced_backend()
        key = (forced, found.layouts, *[job.plan_key() for job in jobs])
        known = self._plans.pop(key, None)
        is_unusual = known is None and found.versions is None  # or else all tensors are plain
        if is_unusual and self._localiser is None and dtensors.has_dtensors(jobs):
            self._localiser = dtensors.Localiser()
            return self.prepare(given, name)
        plan = known or Plan(jobs, found, name, forced, self._fits, Engine)
        if known is None:
            dtensors.refuse_flat_parameters(plan, jobs, name)
        if capture.is_capturing():
            capture.admit(plan, known is None, jobs, name)
        self._plans[key] = plan
        if len(self._plans) > PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        plan.point_at(found, jobs, name)
        versions = None if self._localiser else found.versions
        return Prepared(plan, jobs, given, versions, name, copies)


class Prepared:
    """Jobs that have passed their checks."""

    def __init__(
        self,
        plan: Plan,
        jobs: Sequence[Job],
        given: Sequence[Job],
        versions: bytes | None,
        name: Namer,
        copies: list[dtensors.WholeState],
    ) -> None:
        self._name, self._copies = name, copies
        self._of_rounds: list[Callable[[], Iterator[Outcome]]] = []
        self._given = given  # with DTensors, where `jobs` have their local parts
        self._versions = versions
        self._plan = plan
        self._jobs = jobs
        self.asked: Sequence[Job] | None = None  # the jobs before extensions split them
        self.tables: list[torch.Tensor | None] = []
        self.totals: dict[Fold, torch.Tensor] = {}  # after `run`: each fold's, in float64

    @cached_property
    def _parts(self) -> list[tuple[range, list[int]]]:
        """For each job that was asked for: the jobs that it became, and its rows among theirs."""
        parts, stop = [], 0
        for job in self.asked or ():
            start, rows = stop, dict[int, int]()
            while stop == start or len(rows) < len(job.parameters):
                rows.update(zip(map(id, self._jobs[stop].parameters), count(len(rows))))
                stop += 1
            parts.append((range(start, stop), [rows[id(p)] for p in job.parameters]))
        return parts

    @property
    def programs(self) -> list[Program]:
        return [unit.binding.program for unit in self._plan.units]

    @property
    def written(self) -> list[tuple[int, str]]:
        """Each job's number with each of the slots that it stores."""
        return self._plan.written

    def run(self) -> None:
        # Autograd must refuse a graph that saved the old values, as after any in-place operation.
        if self._versions is not None:
            advance_versions(self._versions, self._plan.written_by_kernels)
        else:
            for jobs in [self._jobs] if self._given is self._jobs else [self._jobs, self._given]:
                for job, slot in self.written:
                    torch.autograd.graph.increment_version(jobs[job].tensors[slot])
        if self._plan.rounds:
            self._of_rounds = self._plan.rounds.run(self._jobs, self._name)
        self.tables, self.totals = self._plan.run(self._jobs)
        if self._copies:
            dtensors.complete(self._copies)

    def results(self, job: int) -> torch.Tensor:
        """After `run`: a job's rows x results, in float64, on the device of its first rows."""
        if self.asked is None:
            return self._results(job)
        parts, order = self._parts[job]
        tables = list(map(self._results, parts))
        return torch.cat([table.to(tables[0].device) for table in tables])[order]

    def _results(self, job: int) -> torch.Tensor:
        tables: list[torch.Tensor] = []
        numbers: list[int] = []
        for unit, table in zip(self._plan.units, self.tables):
            if job in unit.rows:
                table = unit.folded_results(self.totals) if table is None else table
                numbers += unit.rows[job]
                tables.append(table[unit.spans[job]])
        if len(tables) == 1:
            return tables[0]
        joined = torch.cat([table.to(tables[0].device) for table in tables])
        return joined[sorted(range(len(numbers)), key=numbers.__getitem__)]

    def outcomes(self) -> Callable[[], Iterator[Outcome]]:
        """How the rows ran, on demand. It holds only the parameters."""
        own = partial(self._plan.outcomes, [job.parameters for job in self._jobs])
        return partial(_all_outcomes, [*self._of_rounds, own]) if self._of_rounds else own


def _all_outcomes(reports: list[Callable[[], Iterator[Outcome]]]) -> Iterator[Outcome]:
    return (outcome for report in reports for outcome in report())
