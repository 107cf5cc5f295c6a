"""A step that is a program: its jobs on this rank's pieces, and sending out what they write."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.engine import Combining, Job, Pieces, combining, refuse_aliases
from truestep.engine.copying import copier
from truestep.engine.share import WHOLE_SLOTS
from truestep.engine.survey import Survey, survey
from truestep.ranks import Cut, Spread, Transfer, digest, spreading
from truestep.ranks.gathering import Gathering, Part
from truestep.shard.partition import single_numbers
from truestep.shard.state import ShardedState

_MEMBERS_KEPT = 256


class _Members(NamedTuple):
    """What follows from a job's parameters alone."""

    mark: int  # a digest of their places in the groups
    cuts: list[Cut | None]
    parameters: list[Tensor]  # this rank's pieces
    pieces: Pieces
    whole: list[int]  # the places of those that this rank has all of
    partial: list[int]  # and those that it has a part of
    empties: dict[bytes, list[Tensor]]  # the last gradients' layouts, and an empty piece for each


class _Empties(dict[tuple[Any, ...], Tensor]):
    """An empty piece for each shape, dtype and device, made once: most of a step's are empty."""

    def __missing__(self, kind: tuple[Any, ...]) -> Tensor:
        return self.setdefault(kind, torch.empty(kind[0], dtype=kind[1], device=kind[2]))


class EvenShareStep:
    """Serves every step until the cuts or the optimizer's parameters change."""

    def __init__(self, state: ShardedState) -> None:
        self._state, self._comm, self._cuts = state, state.comm, state.partition.cuts
        self._parameters = [p for group in state.optimizer.param_groups for p in group["params"]]
        self._places = {id(p): place for place, p in enumerate(self._parameters)}
        self._addresses = b""
        self._empties = _Empties()
        self._known: dict[tuple[int, ...], _Members] = {}
        self._transfer: tuple[list[int], Gathering | Transfer] | None = None
        self._step: list[tuple[Job, _Members]] = []
        self._copies: dict[int, Tensor] = {}  # of gradients whose strides allow no flat piece
        self.written: Sequence[tuple[int, str]] = ()  # the jobs and slots that this step writes

    def cut(self, jobs: list[Job], found: Survey) -> list[Job]:
        """`found` is this step's survey of all parameters."""
        if jobs:
            self._check_addresses(found)
        self._step, self._copies = [(job, self._members(job.parameters)) for job in jobs], {}
        return [self._cut(job, members) for job, members in self._step]

    def digest(self) -> int:
        """Equal on ranks whose `exchange` will match."""
        return digest([members.mark for _, members in self._step], sorted(self.written))

    def exchange(self) -> int:
        """Collective. Give every rank the new weights and gradients. Returns the bytes sent."""
        stored = set(self.written)
        steps = {
            slot: [step for job, step in enumerate(self._step) if (job, slot) in stored]
            for slot in ("param", *WHOLE_SLOTS)
        }
        marks = [members.mark for _, members in steps["param"]]
        if self._transfer is None or self._transfer[0] != marks:
            self._transfer = None
            parts = self._parts(steps["param"], "param")
            self._transfer = marks, spreading(self._comm, parts, copier=copier)
        transfers = [self._transfer[1]]
        others = [slot for slot in WHOLE_SLOTS if steps[slot]]
        transfers += [spreading(self._comm, self._parts(steps[slot], slot)) for slot in others]
        for transfer in transfers:
            transfer.run()
        for slot in others if self._copies else ():
            for tensor in (each for job, _ in steps[slot] for each in job.tensors[slot]):
                tensor.detach().copy_(self._copies.get(id(tensor), tensor))
        return sum(transfer.bytes_sent for transfer in transfers)

    def forget_jobs(self) -> None:
        """Drop this step's jobs, which would keep the gradients alive."""
        self._step, self._copies, self.written = [], {}, ()

    def _check_addresses(self, found: Survey) -> None:
        """Drop the cached views of the parameters if any has been given other memory."""
        addresses = found.addresses + found.layouts
        if addresses == self._addresses:
            return
        self._known, self._transfer = {}, None
        # The step itself would find parameters that share memory only if one rank had both.
        refuse_aliases(self._state.optimizer, list(self._cuts))
        self._addresses = addresses

    def _members(self, parameters: list[Tensor]) -> _Members:
        key = tuple(map(id, parameters))
        if key not in self._known:
            if len(self._known) >= _MEMBERS_KEPT + len(self._places):
                self._known.clear()
            self._known[key] = self._new_members(parameters)
        return self._known[key]

    def _new_members(self, parameters: list[Tensor]) -> _Members:
        rank, cuts = self._comm.rank, list(map(self._cuts.get, parameters))
        reals = [2 if p.is_complex() else 1 for p in parameters]
        own = [cut.piece(p, rank) if cut else p for p, cut in zip(parameters, cuts)]
        combines = tuple(cut and self._combining(cut) for cut in cuts)
        keeps_dims = any(cut and cut.keeps_dims for cut in cuts)
        pieces = Pieces(
            tuple(cut.elements(rank).start * n if cut else 0 for cut, n in zip(cuts, reals)),
            tuple(p.numel() * n for p, n in zip(parameters, reals)),
            combines[0] if len(set(combines)) == 1 else combines,
            tuple(tuple(p.shape) for p in parameters) if keeps_dims else (),
            tuple(cut and self._spread(cut) for cut in cuts) if keeps_dims else (),
        )
        return _Members(
            digest([self._places[id(p)] for p in parameters]),
            cuts,
            own,
            pieces,
            [place for place, p in enumerate(parameters) if own[place] is p],
            [
                place
                for place, p in enumerate(parameters)
                if own[place] is not p and own[place].numel()
            ],
            {},
        )

    def _combining(self, cut: Cut) -> Combining:
        return combining((self._comm,), (cut.order[0] if cut.order and cut.keeps_dims else None,))

    def _spread(self, cut: Cut) -> Spread | None:
        """Where a matrix that a call needs lies: always whole, on one rank."""
        whole = (0,) * len(cut.shape), cut.shape
        return Spread(self._comm, {cut.first: whole}) if len(cut.bounds) == 2 else None

    def _cut(self, job: Job, members: _Members) -> Job:
        tensors = job.tensors | {"param": members.parameters}
        for slot in filter(job.tensors.__contains__, WHOLE_SLOTS):
            wholes = job.tensors[slot]
            layouts = survey([wholes]).layouts
            if layouts not in members.empties:
                members.empties.clear()
                members.empties[layouts] = [
                    self._empties[cut.shape_on(-1) if cut else (0,), whole.dtype, whole.device]
                    for cut, whole in zip(members.cuts, wholes)
                ]
            own = tensors[slot] = members.empties[layouts].copy()
            for place in members.whole:
                own[place] = wholes[place]
            for place in members.partial:
                cut: Cut = members.cuts[place]  # type: ignore[assignment]
                own[place] = cut.piece(self._viewable(wholes[place], cut), self._comm.rank)
        return replace(job, tensors=tensors, pieces=members.pieces, owners=job.parameters)

    def _viewable(self, tensor: Tensor, cut: Cut) -> Tensor:
        if cut.needs_copy(tensor) and id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor.detach().contiguous()
        return self._copies.get(id(tensor), tensor)

    def _parts(self, steps: list[tuple[Job, _Members]], slot: str) -> list[Part]:
        pairs = [pair for job, members in steps for pair in zip(members.cuts, job.tensors[slot])]
        parts = [(cut, self._viewable(tensor, cut)) for cut, tensor in pairs if cut]
        return parts + single_numbers(tensor for cut, tensor in pairs if not cut)
