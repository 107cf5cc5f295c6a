"""Checking jobs against their tensors, which turns them into a plan."""

from collections.abc import Sequence
from typing import Any

from truestep.backends import BACKENDS
from truestep.engine import capture, dtensors
from truestep.engine.fit import Fit
from truestep.engine.job import Job, Namer
from truestep.engine.plan import Plan
from truestep.engine.survey import survey
from truestep.engine.tables import Tables
from truestep.environment import variable
from truestep.errors import TruestepError
from truestep.torch_internals.modes import tracing

TABLES_KEPT = 8

_backend_variable = variable("TRUESTEP_BACKEND")


def forced_backend() -> str | None:
    forced = _backend_variable() or None
    if forced is not None and forced not in BACKENDS:
        raise TruestepError(f"TRUESTEP_BACKEND is {forced!r}; use one of {', '.join(BACKENDS)}.")
    return forced


class Engine:
    """Serves one caller on one thread at a time. It keeps recent tables, but no tensors."""

    def __init__(self) -> None:
        self._tables: dict[object, Tables] = {}
        self._fits: dict[object, Fit] = {}
        self._localiser: dtensors.Localiser | None = None  # once a DTensor has been met

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def prepare(self, jobs: Sequence[Job], name: Namer) -> Plan:
        """Check everything and change nothing. Run the result before any tensor is replaced."""
        given, copies = jobs, list[dtensors.WholeState]()
        if self._localiser is not None:
            jobs = [self._localiser(job, name, copies) for job in jobs]
        if tracing():
            jobs = [job.on("foreach", "its operations are being traced") for job in jobs]
        found = survey([each for job in jobs for each in job.tensors.values()])
        forced = forced_backend()
        key = (forced, found.layouts, *[job.tables_key() for job in jobs])
        known = self._tables.pop(key, None)
        is_unusual = known is None and found.versions is None  # or else all tensors are plain
        if is_unusual and self._localiser is None and dtensors.has_dtensors(jobs):
            self._localiser = dtensors.Localiser()
            return self.prepare(given, name)
        tables = known or Tables(jobs, found, name, forced, self._fits, Engine)
        if known is None:
            dtensors.refuse_flat_parameters(tables, jobs, name)
        if capture.is_capturing():
            capture.admit(tables, known is None, jobs, name)
        self._tables[key] = tables
        if len(self._tables) > TABLES_KEPT:
            del self._tables[next(iter(self._tables))]
        tables.point_at(found, jobs, name)
        versions = None if self._localiser else found.versions
        return Plan(tables, jobs, given, versions, name, copies)
