"""One update of the averages: inside an optimizer's jobs where it can be, and after them."""

from collections.abc import Iterator
from dataclasses import replace
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.average.applying import refuse_if_applied
from truestep.average.rule import Averaging
from truestep.average.schedule import Clock
from truestep.average.store import Entry, Store, is_sharded
from truestep.engine import Chain, Engine, Job, is_capturing
from truestep.engine.interrupts import Uninterrupted
from truestep.errors import TruestepError
from truestep.torch_internals.foreach import copy_all
from truestep.torch_internals.profiler import named_range

_READABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_STAGED_ELEMENTS = 2**26


class _Rows(NamedTuple):
    """The rows of an optimizer's job that the EMA can join. It holds while `parameters` do."""

    parameters: list[Tensor]
    joined: list[int]
    others: list[int]
    entries: list[Entry]
    averages: list[list[Tensor]]


class _Work:
    """A store's entries, sorted by how they are updated."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.copied: dict[torch.dtype, list[Entry]] = {}
        for entry in entries:
            if not entry.averaged:
                self.copied.setdefault(entry.live.dtype, []).append(entry)
        averaged = [e for e in entries if e.averaged and (not e.cut or e.held[0].numel())]
        self.direct = {id(entry.live): entry for entry in averaged if _is_direct(entry)}
        self.staged = [entry for entry in averaged if id(entry.live) not in self.direct]
        devices = {tensor.device for entry in entries for tensor in (entry.live, *entry.held)}
        self.device = devices.pop() if len(devices) == 1 else None
        self.sharded = any(is_sharded(entry.live) for entry in entries)
        self.rows: list[_Rows] = []
        self._rest: tuple[list[_Rows], list[list[Tensor]]] | None = None

    def rest(self) -> list[list[Tensor]]:
        """The live tensors that no job has taken, and then a column for each decay."""
        if self._rest is None or not _same(self._rest[0], self.rows):
            taken = {entry for rows in self.rows for entry in rows.entries}
            left = [(e.live, *e.held) for e in self.direct.values() if e not in taken]
            self._rest = self.rows, [list(column) for column in zip(*left)]
        columns = self._rest[1]
        return [list(map(_local, column)) for column in columns] if self.sharded else columns


class Updater:
    """An update is `begin`, then `join` if an optimizer has jobs, then `finish`."""

    def __init__(self, store: Store, clock: Clock, capturable: bool) -> None:
        self.store, self.clock, self.capturable = store, clock, capturable
        self._engine = Engine()
        self._work: _Work | None = None
        self._weights: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, (self.store, self.clock, self.capturable)

    def update(self, skipped: Tensor | None = None, capturable: bool = False) -> None:
        self.begin(capturable or (skipped is not None and not skipped.is_cpu))
        self.join([])
        with Uninterrupted():
            self.finish(skipped)

    def begin(self, on_device: bool) -> None:
        """All that can refuse. No average or count changes."""
        self.store.follow()
        self.store.require_values()
        refuse_if_applied((entry.live for entry in self.store.entries), "update an EMA")
        on_device = on_device or self.capturable or self.clock.device is not None
        if not (on_device or is_capturing()):
            self._weights = self.clock.next_weights()
            if self._weights is not None:
                self._sorted()
            return
        device = self._sorted().device
        if is_capturing() and (device is None or device != self.clock.device):
            raise TruestepError(
                "The EMA counts on the host, so a CUDA graph would repeat one update for ever. "
                "Create it with capturable=True, keep it and the whole model on one device, and "
                "run one step before the capture."
            )
        # Other accelerators may have no float64 to count in.
        self.clock.keep_on(device if device and device.type in ("cpu", "cuda") else None)
        self._weights = self.clock.next_weights()

    def join(self, jobs: list[Job]) -> list[Job]:
        """`jobs`, with the update chained to each row that steps one of the model's tensors."""
        work, weights = self._work, self._weights
        if work is None or weights is None:
            return jobs
        known = work.rows
        work.rows = [
            known[i]
            if i < len(known) and _is_plain(job) and _same(known[i].parameters, job.parameters)
            else self._match(work, job)
            for i, job in enumerate(jobs)
        ]
        result = []
        for job, rows in zip(jobs, work.rows):
            if not rows.joined:
                result.append(job)
                continue
            if rows.others:
                result.append(job.select(rows.others))
                job = job.select(rows.joined)
            recipe = self._recipe(f"average{len(job.columns)}.")
            columns = job.columns | recipe.columns(rows.averages, weights)
            arguments = job.arguments | recipe.arguments(weights)
            chained = Chain(job.recipe, recipe)
            result.append(replace(job, recipe=chained, columns=columns, arguments=arguments))
        return result

    def finish(self, skipped: Tensor | None) -> None:
        """Update what no job has, and count the step."""
        clock, work, weights = self.clock, self._work, self._weights
        if skipped is not None and clock.device is None and bool(skipped):
            return
        if work is None or weights is None:
            clock.advance()
            return
        with torch.no_grad(), named_range("truestep::ema"):
            lives, *averages = work.rest() or [[]]
            jobs = [self._job(lives, averages, weights)] if lives else []
            ready = self._engine.prepare(jobs, self._name) if jobs else None
            due = clock.advance(skipped)
            if ready:
                ready.run()
            for entries in _slices(work.staged):
                averages = [list(map(_local, column)) for column in zip(*(e.held for e in entries))]
                job = self._job(list(map(_stage, entries)), averages, weights)
                self._engine.prepare([job], self._name).run()
            for entries in work.copied.values():
                _copy(entries, due)

    def forget(self) -> None:
        """Let go of tensors that the store has replaced."""
        self._work = None

    def _sorted(self) -> _Work:
        self.store.allocate()
        if self._work is None or self._work.entries is not self.store.entries:
            self._work = _Work(self.store.entries)
        return self._work

    def _match(self, work: _Work, job: Job) -> _Rows:
        found = [work.direct.get(id(parameter)) for parameter in job.parameters]
        if job.owners is not None:
            stepped = job.columns["param"]
            found = [e if e and _is_all_of(t, e.live) else None for e, t in zip(found, stepped)]
        # Apart, the update runs on a kernel even where the step was asked not to. A job whose
        # ranks combine their reductions must not be split.
        if job.backend or (job.pieces and None in found):
            found = [None] * len(found)
        entries = [entry for entry in found if entry]
        averages = [list(column) for column in zip(*(entry.held for entry in entries))]
        if job.owners is not None and not any(map(is_sharded, job.columns["param"])):
            averages = [list(map(_local, column)) for column in averages]
        return _Rows(
            list(job.parameters) if _is_plain(job) else [],
            [row for row, entry in enumerate(found) if entry],
            [row for row, entry in enumerate(found) if not entry],
            entries,
            averages,
        )

    def _recipe(self, prefix: str) -> Averaging:
        return Averaging(prefix, self.store.count, self.clock.device is not None)

    def _job(self, lives: list[Tensor], averages: list[list[Tensor]], weights: list[Any]) -> Job:
        recipe = self._recipe("average")
        columns = {"param": lives} | recipe.columns(averages, weights)
        return Job(recipe, columns, recipe.arguments(weights))

    def _name(self, tensor: Tensor) -> str:
        names = (entry.names[0] for entry in self.store.entries if _local(entry.live) is tensor)
        return next(names, f"a tensor of shape {tuple(tensor.shape)}")


def _same(known: list[Any], found: list[Any]) -> bool:
    return len(known) == len(found) and all(map(is_, known, found))


def _is_plain(job: Job) -> bool:
    return job.owners is None and job.backend is None


def _is_direct(entry: Entry) -> bool:
    """Whether a program can read the live tensor where it is."""
    live, held = entry.live, entry.held[0]
    return live.dtype in _READABLE and live.device == held.device and live.shape == held.shape


def _is_all_of(tensor: Tensor, live: Tensor) -> bool:
    """False for a master copy, or for one rank's piece of a tensor that all ranks hold."""
    tensor, live = _local(tensor), _local(live)
    return tensor is live or (tensor.dtype == live.dtype and tensor.is_set_to(live))


def _local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, and any other tensor itself."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def _copy(entries: list[Entry], due: Tensor | None) -> None:
    copies = [_local(entry.held[0]) for entry in entries]
    sources = [_local(entry.live).to(entry.held[0].device) for entry in entries]
    if due is not None:
        sources = [_choose(due, source, copy) for source, copy in zip(sources, copies)]
    copy_all(copies, sources)


def _choose(due: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if new.layout == torch.strided:
        return torch.where(due, new, old)
    return new if due else old


def _stage(entry: Entry) -> Tensor:
    live, average = entry.own(_local(entry.live)), entry.held[0]
    return live.to(average.device, live.dtype if live.dtype in _READABLE else average.dtype)


def _slices(entries: list[Entry]) -> Iterator[list[Entry]]:
    """So that averaging on another device needs no copy of the whole model there."""
    taken: list[Entry] = []
    elements = 0
    for entry in entries:
        taken.append(entry)
        elements += entry.live.numel()
        if elements >= _STAGED_ELEMENTS or entry is entries[-1]:
            yield taken
            taken, elements = [], 0
