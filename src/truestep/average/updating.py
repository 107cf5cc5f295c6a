"""One update of the averages: inside an optimizer's jobs where it can be, and after them."""

from itertools import chain, filterfalse
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep import signals
from truestep.average.applying import refuse_if_applied
from truestep.average.rule import Averaging
from truestep.average.schedule import Clock
from truestep.average.store import Entry, Store
from truestep.engine import Job, Step, Stepper, is_capturing
from truestep.errors import TruestepError
from truestep.program import Chained
from truestep.ranks import batches
from truestep.torch_internals.distributed import is_dtensor, local_part
from truestep.torch_internals.foreach import copy_all
from truestep.torch_internals.profiler import named_range

_PROGRAM_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_STAGED_ELEMENTS = 2**26


class _Match(NamedTuple):
    """Which members of an optimizer's job the EMA can join. It holds while `parameters` do."""

    parameters: list[Tensor]
    joined: list[int]
    others: list[int]
    entries: list[Entry]
    averages: list[list[Tensor]]
    """A list for each decay, with a tensor for each joined member."""


class _Work:
    """A store's entries, sorted by how they are updated.

    A program reads a `direct` entry's live tensor where it is, in an optimizer's job or in one of
    the EMA's own. A `staged` one's is first moved, cast or cut to fit the average.
    """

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
        self.has_dtensors = any(is_dtensor(entry.live) for entry in entries)
        self._matches: dict[int, _Match] = {}  # by the id of the job's first parameter
        self._rest: tuple[list[_Match], list[list[Tensor]]] | None = None

    def match(self, parameters: list[Tensor]) -> _Match:
        """The same object as before, if a job had these parameters before."""
        known = self._matches.get(id(parameters[0]))
        if known is None or not _identical(known.parameters, parameters):
            if len(self._matches) > len(self.entries):
                self._matches.clear()
            known = self._matches[id(parameters[0])] = self._match(parameters)
        return known

    def rest(self, matches: list[_Match]) -> list[list[Tensor]]:
        """The live tensors and the averages of the direct entries that are in none of these."""
        if self._rest is None or not _identical(self._rest[0], matches):
            joined = set(chain.from_iterable(match.entries for match in matches))
            left = list(filterfalse(joined.__contains__, self.direct.values()))
            self._rest = list(matches), _by_slot(left)
        return self._rest[1]

    def _match(self, parameters: list[Tensor]) -> _Match:
        found = list(map(self.direct.get, map(id, parameters)))
        entries = [entry for entry in found if entry]
        joined = [member for member, entry in enumerate(found) if entry]
        others = [member for member, entry in enumerate(found) if not entry]
        return _Match(parameters, joined, others, entries, _by_slot(entries)[1:])


class Updater:
    """An update is `begin`, then `join` for any jobs of the optimizer, then `finish`."""

    def __init__(self, store: Store, clock: Clock, capturable: bool) -> None:
        self.store, self.clock, self.capturable = store, clock, capturable
        self.weights: list[Any] | None = None
        """The model's share in each average, at the update begun last; None if none was due."""
        self._stepper = Stepper()
        self._joined: list[_Match] = []  # since `begin`
        self._work: _Work | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, (self.store, self.clock, self.capturable)

    def update(self, skipped: Tensor | None = None, capturable: bool = False) -> None:
        with signals.held():
            self.begin(capturable or (skipped is not None and not skipped.is_cpu))
            self.finish(skipped)

    def begin(self, count_on_device: bool) -> None:
        """All that can refuse. No average or count changes."""
        self._joined = []
        self.store.follow()
        self.store.require_values()
        refuse_if_applied((entry.live for entry in self.store.entries), "update an EMA")
        capturing = is_capturing()
        if count_on_device or capturing or self.capturable or self.clock.device is not None:
            device = self._current_work().device
            if capturing and (device is None or device != self.clock.device):
                raise TruestepError(
                    "The EMA counts on the host, so a CUDA graph would repeat one update for ever. "
                    "Create it with capturable=True, keep it and the whole model on one device, "
                    "and run one step before the capture."
                )
            # Other accelerators may have no float64 to count in.
            self.clock.keep_on(device if device and device.type in ("cpu", "cuda") else None)
        self.weights = self.clock.next_weights()
        if self.weights is not None:
            self._current_work()

    def join(self, jobs: list[Job]) -> list[Job]:
        """`jobs`, with the update chained to each member that steps one of the model's tensors."""
        work, weights = self._work, self.weights
        if work is None or weights is None:
            return jobs
        result = []
        for job in jobs:
            # Apart, the update runs on a kernel even where the step was asked not to.
            match = None if job.backend or not job.parameters else work.match(job.parameters)
            if match is None or not match.joined:
                result.append(job)
                continue
            self._joined.append(match)
            if match.others:
                result.append(job.select(match.others))
                job = job.select(match.joined)
            averaging = self._averaging(f"average{len(job.tensors)}.")
            tensors = averaging.tensors(match.averages, weights)
            arguments = averaging.arguments(weights)
            result.append(job.extended(Chained(job.program, averaging), tensors, arguments))
        return result

    def finish(self, skipped: Tensor | None) -> None:
        """Update what no job has, and count the step."""
        clock, work, weights = self.clock, self._work, self.weights
        if skipped is not None and clock.device is None and bool(skipped):
            return
        tensors = [] if work is None or weights is None else work.rest(self._joined)
        if work is None or weights is None or not (tensors or work.staged or work.copied):
            clock.advance(skipped)
            return
        step = Step(None, self._stepper, name=self._name)
        with torch.no_grad(), named_range("truestep::ema"), step.writing():
            if work.has_dtensors:
                tensors = [list(map(local_part, own)) for own in tensors]
            if tensors:
                step.prepare([self._job(tensors, weights)])
            due = clock.advance(skipped)  # On a device, this zeroes the weights of a skipped step.
            if tensors:
                step.run()
            for entries in batches(work.staged, Entry.size, _STAGED_ELEMENTS):
                averages = [list(map(local_part, own)) for own in _by_slot(entries)[1:]]
                step.prepare([self._job([list(map(_stage, entries)), *averages], weights)])
                step.run()
            for entries in work.copied.values():
                _copy(entries, due)
        self._stepper.outcomes = None  # Nobody reads them, and they would keep the staged copies.

    def forget(self) -> None:
        """Let go of tensors that the store has replaced."""
        self._work, self._joined = None, []

    def _current_work(self) -> _Work:
        self.store.allocate()
        if self._work is None or self._work.entries is not self.store.entries:
            self._work = _Work(self.store.entries)
        return self._work

    def _averaging(self, prefix: str) -> Averaging:
        return Averaging(prefix, self.store.count, self.clock.device is not None)

    def _job(self, tensors: list[list[Tensor]], weights: list[Any]) -> Job:
        averaging = self._averaging("average")
        named = {"param": tensors[0]} | averaging.tensors(tensors[1:], weights)
        counts_there = self.clock.device is not None  # so that the update can be replayed
        return Job(averaging, named, averaging.arguments(weights), recorded=counts_there)

    def _name(self, tensor: Tensor) -> str:
        names = (entry.names[0] for entry in self.store.entries if local_part(entry.live) is tensor)
        return next(names, f"a tensor of shape {tuple(tensor.shape)}")


def _by_slot(entries: list[Entry]) -> list[list[Tensor]]:
    """The live tensors, and then a list for each decay. Nothing, if there are no entries."""
    return [list(own) for own in zip(*((entry.live, *entry.held) for entry in entries))]


def _identical(known: list[Any], found: list[Any]) -> bool:
    return known is found or (len(known) == len(found) and all(map(is_, known, found)))


def _is_direct(entry: Entry) -> bool:
    live, held = entry.live, entry.held[0]
    return live.dtype in _PROGRAM_DTYPES and live.device == held.device and live.shape == held.shape


def _stage(entry: Entry) -> Tensor:
    live, average = entry.shard_of(local_part(entry.live)), entry.held[0]
    return live.to(average.device, live.dtype if live.dtype in _PROGRAM_DTYPES else average.dtype)


def _copy(entries: list[Entry], due: Tensor | None) -> None:
    """`due` is given where only the device knows whether this step updates."""
    copies = [local_part(entry.held[0]) for entry in entries]
    sources = [local_part(entry.live).to(entry.held[0].device) for entry in entries]
    if due is not None:
        sources = [_where(due, source, copy) for source, copy in zip(sources, copies)]
    copy_all(copies, sources)


def _where(due: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if new.layout == torch.strided:
        return torch.where(due, new, old)
    return new if due else old
