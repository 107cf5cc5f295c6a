"""What the engine works out once for given jobs and layouts: who runs where, on which tables."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from truestep import backends
from truestep.backends import Batch, Launch, Operands, Unavailable
from truestep.backends.batch import Integers
from truestep.backends.foreach import Sliced
from truestep.engine.binding import Binding, Misfit, Refused, bind, slot_title
from truestep.engine.job import Job, Namer, Outcome
from truestep.engine.layout import Layout, describe
from truestep.engine.overlap import Footprints
from truestep.engine.survey import Survey
from truestep.errors import TruestepError, TruestepWarning

GENERATED = ("cpu", "triton")


class Row(NamedTuple):
    job: int
    number: int
    binding: Binding
    places: dict[str, int]  # of each slot's tensor in the survey


@dataclass(eq=False)
class Unit:
    """The rows that share a launch."""

    backend: str
    reason: str
    rows: list[Row]
    batch: Batch
    launch: Launch
    jobs: list[int]  # in the order of the batch's argument rows
    places: Integers
    pointers: Integers | None = None
    mirrors: dict[str, torch.Tensor] = field(default_factory=dict)

    def column(self, jobs: Sequence[Job], name: str) -> list[torch.Tensor]:
        columns = {job: jobs[job].columns[name] for job in self.jobs}
        return [columns[job][row % len(columns[job])] for job, row, _, _ in self.rows]

    def point_at(self, pointers: Integers) -> None:
        table = pointers[self.places]
        for name, mirror in self.mirrors.items():
            table[:, self.batch.program.slot_index[name]] = mirror.data_ptr()
        if self.pointers is None or not np.array_equal(table, self.pointers):
            self.pointers = table

    def run(self, jobs: Sequence[Job]) -> torch.Tensor | None:
        assert self.pointers is not None
        first = jobs[self.jobs[0]]
        for name, mirror in self.mirrors.items():
            mirror.copy_(first.columns[name][0].detach().reshape(()))
        names = self.batch.program.arguments
        arguments = [[jobs[job].arguments[name] for name in names] for job in self.jobs]
        combine = first.pieces.combine if first.pieces else None
        return self.launch.run(
            Operands(self.pointers, arguments, partial(self.column, jobs), combine)
        )


class Plan:
    """Making one checks every tensor's shape, dtype and device, and compiles what is new."""

    def __init__(self, jobs: Sequence[Job], found: Survey, name: Namer, forced: str | None) -> None:
        tensors = list(chain.from_iterable(c for job in jobs for c in job.columns.values()))
        numbers = found.numbers.tolist()
        layouts = {n: describe(tensor)[0] for n, tensor in dict(zip(numbers, tensors)).items()}
        self._rows = list(_bind_rows(jobs, numbers, layouts, name))
        self.units = [
            unit for key, rows in _partition(jobs, self._rows, forced).items()
            for unit in _prepare(jobs, key.backend, key.reason, rows)
        ]  # fmt: skip
        self.written = list(
            dict.fromkeys(
                (job, slot)
                for unit in self.units
                if unit.backend in GENERATED
                for job in unit.jobs
                for slot in unit.batch.program.written
            )
        )
        addressable = {n for n, layout in layouts.items() if layout.addressable and layout.numel}
        writes = {
            place: slot in row.binding.program.written
            for row in self._rows
            for slot, place in row.places.items()
            if numbers[place] in addressable
        }
        self._footprints = Footprints(
            np.array(list(writes), dtype=np.int64),
            [layouts[numbers[place]] for place in writes],
            np.array(list(writes.values()), dtype=np.bool_),
        )
        self._addresses: bytes | None = None

    def point_at(self, pointers: Integers, jobs: Sequence[Job], name: Namer) -> None:
        """Take this step's addresses, unless the step would write memory that it meets twice."""
        addresses = pointers.tobytes()
        if addresses == self._addresses:
            return
        if clash := self._footprints.clash(pointers):
            found = [
                next(
                    (slot, name(jobs[row.job].parameters[row.number]))
                    for row in self._rows
                    for slot, at in row.places.items()
                    if at == place
                )
                for place in clash
            ]
            first, second = (f"{slot_title(slot)} of {owner}" for slot, owner in found)
            # After `Refused` a caller may fall back on plain torch, which would step these twice.
            twice = all(slot == "param" for slot, _ in found)
            raise (TruestepError if twice else Refused)(
                f"{first} and {second} share memory, which one step would update twice or read "
                "half updated. Tie weights by using one Parameter, listed once; otherwise clone() "
                "one of them."
            )
        self._addresses = None
        for unit in self.units:
            unit.point_at(pointers)
        self._addresses = addresses

    def outcomes(self, parameters: Sequence[Sequence[torch.Tensor]]) -> Iterator[Outcome]:
        """For the first jobs, given the parameters of each."""
        for unit in self.units:
            for job, number, binding, _ in unit.rows:
                if job < len(parameters):
                    how = (unit.backend, unit.reason, binding.program, unit.launch.source)
                    yield Outcome(parameters[job][number], binding.size, *how)


def _bind_rows(
    jobs: Sequence[Job], numbers: list[int], layouts: dict[int, Layout], name: Namer
) -> Iterator[Row]:
    start = 0
    for index, job in enumerate(jobs):
        count = len(job.columns["param"])
        columns: list[Sequence[int]] = []
        for column in job.columns.values():
            assert len(column) in (1, count)
            columns.append(range(start, start + count) if len(column) == count else [start] * count)
            start += len(column)
        bindings: dict[tuple[int, ...], Binding] = {}
        for row, places in enumerate(zip(*columns)):
            signature = tuple([numbers[place] for place in places])
            if signature not in bindings:
                try:
                    found = {slot: layouts[n] for slot, n in zip(job.columns, signature)}
                    bindings[signature] = bind(job.recipe, found)
                except Misfit as misfit:
                    owner = name(job.parameters[row])
                    message = f"{slot_title(misfit.slot)} of {owner} {misfit.problem}."
                    raise Refused(message) from None
            binding = bindings[signature]
            used = binding.program.slot_index
            yield Row(index, row, binding, {s: p for s, p in zip(job.columns, places) if s in used})


class _Key(NamedTuple):
    backend: str
    reason: str
    shared: object


def _partition(jobs: Sequence[Job], rows: list[Row], forced: str | None) -> dict[_Key, list[Row]]:
    """Kernels serve rows of several jobs at once, unless those need something of their own."""
    parts: dict[_Key, list[Row]] = {}
    keys: dict[int, _Key] = {}
    for row in rows:
        job, binding = jobs[row.job], row.binding
        if id(binding) not in keys:
            backend, reason = _choose(job, binding, forced)
            combines = job.pieces is not None and job.pieces.combine is not None
            alone = backend not in GENERATED or combines or binding.remote_slots
            shared = (binding.program, binding.device, binding.host_slots, row.job if alone else -1)
            keys[id(binding)] = _Key(backend, reason, shared)
        parts.setdefault(keys[id(binding)], []).append(row)
    return parts


def _choose(job: Job, binding: Binding, forced: str | None) -> tuple[str, str]:
    if binding.oddity:
        return "loop", binding.oddity
    if forced in ("foreach", "loop"):
        return forced, f"TRUESTEP_BACKEND is {forced}"
    if job.backend:
        return job.backend, job.reason
    if binding.device.type not in backends.KERNELS:
        return "foreach", f"there are no kernels for {binding.device.type} devices"
    return forced or backends.KERNELS[binding.device.type], ""


def _prepare(jobs: Sequence[Job], backend: str, reason: str, rows: list[Row]) -> Iterator[Unit]:
    members = {job: place for place, job in enumerate(dict.fromkeys(row.job for row in rows))}
    program, device, _, _, host_slots, remote_slots, _ = rows[0].binding
    spans = [
        (pieces.starts[row.number], pieces.whole_sizes[row.number])
        if (pieces := jobs[row.job].pieces)
        else (0, row.binding.size)
        for row in rows
    ]
    table = partial(np.array, dtype=np.int64)
    batch = Batch(
        program,
        device,
        table([row.binding.size for row in rows]),
        table([start for start, _ in spans]),
        table([whole for _, whole in spans]),
        table([members[row.job] for row in rows]),
        {(i, slot): w for i, row in enumerate(rows) for slot, w in row.binding.walks.items()},
        host_slots,
    )
    mirrors = {}
    if backend in GENERATED:
        try:
            launch = backends.prepare(backend, batch)
        except Unavailable as error:
            _warn_once(str(error))
            for job in members:
                yield from _prepare(jobs, "foreach", str(error), [r for r in rows if r.job == job])
            return
        for slot in remote_slots:
            mirrors[slot] = torch.empty((), dtype=program.slot(slot).dtype, device=device)
    else:
        launch = Sliced(batch, whole=backend == "loop")
    places = table([[row.places[slot.name] for slot in program.slots] for row in rows])
    yield Unit(backend, reason, rows, batch, launch, list(members), places, mirrors=mirrors)


@cache
def _warn_once(reason: str) -> None:
    message = f"truestep runs an update in plain torch, which is slower: {reason}"
    warnings.warn(message, TruestepWarning, stacklevel=2)
