"""Binds jobs to their tensors, checks them, and launches."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from truestep.engine import capture
from truestep.engine.job import Job, Namer, Outcome
from truestep.engine.plan import Plan
from truestep.engine.survey import mark_written, survey
from truestep.errors import TruestepError
from truestep.program import Program
from truestep.torch_internals.modes import tracing

BACKENDS = ("cpu", "triton", "foreach", "loop")
PLANS_KEPT = 8


def forced_backend() -> str | None:
    forced = os.environ.get("TRUESTEP_BACKEND") or None
    if forced is not None and forced not in BACKENDS:
        raise TruestepError(f"TRUESTEP_BACKEND is {forced!r}; use one of {', '.join(BACKENDS)}.")
    return forced


class Engine:
    """Serves one caller on one thread at a time. It keeps recent plans, and no tensor of theirs."""

    def __init__(self) -> None:
        self._plans: dict[object, Plan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def prepare(self, jobs: Sequence[Job], name: Namer) -> "Ready":
        """Check everything and change nothing. Run the result before any tensor is replaced."""
        if tracing():
            jobs = [job.on("foreach", "its operations are being traced") for job in jobs]
        found = survey([column for job in jobs for column in job.columns.values()])
        forced = forced_backend()
        key = (forced, found.numbers.tobytes(), *[job.outline() for job in jobs])
        known = self._plans.pop(key, None)
        plan = known or Plan(jobs, found, name, forced)
        if capture.is_capturing():
            capture.admit(plan, known is None, jobs, name)
        self._plans[key] = plan
        if len(self._plans) > PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        plan.point_at(found.pointers, jobs, name)
        return Ready(plan, jobs)


class Ready:
    """Jobs that have passed their checks."""

    def __init__(self, plan: Plan, jobs: Sequence[Job]) -> None:
        self._plan = plan
        self._jobs = jobs
        self.tables: list[torch.Tensor | None] = []

    @property
    def programs(self) -> list[Program]:
        return [unit.batch.program for unit in self._plan.units]

    def run(self) -> None:
        if self._plan.written:
            mark_written([self._jobs[job].columns[slot] for job, slot in self._plan.written])
        self.tables = [unit.run(self._jobs) for unit in self._plan.units]

    def results(self, job: int) -> torch.Tensor:
        """After `run`: a job's rows x results, in float64, on the device of its first rows."""
        tables: list[torch.Tensor] = []
        numbers: list[int] = []
        for unit, table in zip(self._plan.units, self.tables):
            if table is not None and job in unit.jobs:
                mine = [i for i, row in enumerate(unit.rows) if row.job == job]
                numbers += [unit.rows[i].number for i in mine]
                # A job's rows are neighbours in a unit.
                tables.append(table[mine[0] : mine[-1] + 1])
        if len(tables) == 1:
            return tables[0]
        joined = torch.cat([table.to(tables[0].device) for table in tables])
        return joined[sorted(range(len(numbers)), key=numbers.__getitem__)]

    def outcomes(self, count: int | None = None) -> Callable[[], Iterator[Outcome]]:
        """How the rows of the first `count` jobs ran, on demand. It holds only the parameters."""
        return partial(self._plan.outcomes, [job.parameters for job in self._jobs[:count]])
