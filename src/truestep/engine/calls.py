"""Programs that call a torch function on whole matrices, as Muon does for its matrix products.

Such a program runs in rounds, each on a bounded number of elements. In a round, kernels write the
matrices into stacks of equal shape, the function is called once for each stack, and kernels then
do the update. A matrix that is spread over ranks is given to one of them for the call.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.engine.alike import Alike
from truestep.engine.job import Job, Namer, Outcome
from truestep.program import GenericProgram, Program
from truestep.program.calls import Part, parts_of
from truestep.ranks import Collecting, Spread

# The elements that one rank takes in a round, unless a single matrix has more. A CPU is quickest
# while a stack stays in its cache, and a GPU needs a large one to be busy.
ROUND_ON_CPU = 1 << 20
ROUND_ON_DEVICE = 1 << 25

# The passes over a matrix take about as long as products with this many more rows.
_ROWS_FOR_PASSES = 32


def cost_of_call(shape: Sequence[int]) -> int:
    """An estimate for balancing ranks, which supposes that the function multiplies matrices."""
    short, long = sorted([shape[0], math.prod(shape[1:])])
    return short * long * (short + _ROWS_FOR_PASSES) + 2 * short**3


class _PartOf(NamedTuple):
    """One part of a program."""

    program: GenericProgram
    number: int

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        return parts_of(self.program.specialise(dtypes))[self.number].program


class _Matrix(NamedTuple):
    job: int
    member: int
    shape: tuple[int, ...]  # of the whole parameter
    parts: tuple[Part, ...]
    spread: Spread | None
    owner: int = 0  # the rank that makes the call

    @property
    def is_own(self) -> bool:
        return self.spread is None or self.owner == self.spread.comm.rank

    @property
    def travels(self) -> bool:
        return self.spread is not None and len(self.spread.boxes) > 1


class Rounds:
    """The rounds for some members of a step's jobs. All ranks come to the same ones."""

    def __init__(
        self,
        jobs: Sequence[Job],
        groups: Sequence[Alike],
        make_engine: Callable[[], Any],
    ) -> None:
        kinds: dict[object, list[_Matrix]] = {}
        programs = {(g.job, member): g.fit.program for g in groups for member in g.members.tolist()}
        for (number, member), program in sorted(programs.items()):
            matrix = _matrix(jobs[number], number, member, parts_of(program))
            dtypes = tuple(part.call and part.call.dtype for part in matrix.parts)
            device = jobs[number].tensors["param"][member].device
            kinds.setdefault((device, matrix.spread and matrix.spread.comm, dtypes), []).append(
                matrix
            )
        self._rounds = [
            _Round(matrices, device, make_engine)
            for (device, *_), alike in kinds.items()  # type: ignore[misc]
            for matrices in _dealt(alike, ROUND_ON_CPU if device.type == "cpu" else ROUND_ON_DEVICE)
        ]

    def run(self, jobs: Sequence[Job], name: Namer) -> list[Callable[[], Iterator[Outcome]]]:
        """Returns how the members ran."""
        return [each.run(jobs, name) for each in self._rounds]


def _matrix(job: Job, number: int, member: int, parts: tuple[Part, ...]) -> _Matrix:
    pieces, here = job.pieces, job.tensors["param"][member]
    if pieces and pieces.spreads and (spread := pieces.spreads[member]):
        return _Matrix(number, member, pieces.whole_shapes[member], parts, spread)
    assert not pieces or pieces.whole_sizes[member] == here.numel(), "a piece is no whole matrix"
    return _Matrix(number, member, tuple(here.shape), parts, None)


def _dealt(matrices: list[_Matrix], limit: int) -> Iterator[list[_Matrix]]:
    """Rounds of matrices with owners. The costliest goes first, to the rank with the least work."""
    loads, sizes, taken = Counter[int](), Counter[int](), list[_Matrix]()
    for matrix in sorted(matrices, key=lambda each: -cost_of_call(each.shape)):
        ranks: Iterable[int] = [0]
        if matrix.spread is not None:
            ranks = range(matrix.spread.comm.size) if matrix.travels else matrix.spread.boxes or [0]
        owner, size = min(ranks, key=loads.__getitem__), math.prod(matrix.shape)
        if sizes[owner] and sizes[owner] + size > limit:
            yield sorted(taken)
            sizes, taken = Counter(), []
        loads[owner] += cost_of_call(matrix.shape)
        sizes[owner] += size
        taken.append(matrix._replace(owner=owner))
    yield sorted(taken)


class _Round:
    """Its matrices are in the order of the jobs and their members, and are known by place."""

    def __init__(
        self, matrices: list[_Matrix], device: torch.device, make_engine: Callable[[], Any]
    ) -> None:
        self._matrices, self._device = matrices, device
        self._engines = [make_engine() for _ in matrices[0].parts]
        self._members = {
            job: [each.member for each in own]
            for job, own in groupby(matrices, lambda each: each.job)
        }
        self._stacks: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for place, matrix in enumerate(matrices):
            if matrix.is_own and math.prod(matrix.shape):
                self._stacks.setdefault((matrix.job, matrix.shape), []).append(place)
        self._travelling = [place for place, matrix in enumerate(matrices) if matrix.travels]
        moving = [matrices[place] for place in self._travelling]
        spreads = [each.spread for each in moving if each.spread]
        self._collecting = Collecting(spreads, [each.owner for each in moving]) if moving else None

    def run(self, jobs: Sequence[Job], name: Namer) -> Callable[[], Iterator[Outcome]]:
        own = [jobs[number].select(members) for number, members in self._members.items()]
        for number, engine in enumerate(self._engines[:-1]):
            part = self._matrices[0].parts[number]
            stacks, buffers = self._allocate(own, part)
            own = _with_slot(own, part.buffer, buffers)
            engine.prepare(_parts(own, number), name).run()
            if self._collecting:
                travelling = [buffers[place] for place in self._travelling]
                self._collecting.collect(travelling, self._arrivals(stacks))
            for ((job, shape), places), stack in zip(self._stacks.items(), stacks):
                result = (
                    self._matrices[places[0]]
                    .parts[number]
                    .apply(stack.view(len(stack), shape[0], -1), jobs[job].arguments)
                )
                stack.view(result.shape).copy_(result)
            if self._collecting:
                self._collecting.hand_back(self._arrivals(stacks), travelling)
        plan = self._engines[-1].prepare(_parts(own, -1), name)
        plan.run()
        return plan.outcomes()  # type: ignore[no-any-return]

    def _allocate(self, jobs: list[Job], part: Part) -> tuple[list[Tensor], list[Tensor]]:
        """The stacks, and for each matrix the memory for this rank's part of it."""
        assert part.call is not None
        options: Any = dict(dtype=part.call.dtype, device=self._device)
        stacks = [torch.empty(len(p), *shape, **options) for (_, shape), p in self._stacks.items()]
        found = self._matrices_in(stacks)
        for place in self._travelling:
            found.pop(place, None)
        empties: dict[torch.Size, Tensor] = {}
        for place, here in enumerate(chain.from_iterable(job.tensors["param"] for job in jobs)):
            if place not in found:
                if here.numel() or here.shape not in empties:
                    empties[here.shape] = torch.empty(here.shape, **options)
                found[place] = empties[here.shape]
        return stacks, [found[place] for place in range(len(found))]

    def _matrices_in(self, stacks: list[Tensor]) -> dict[int, Tensor]:
        places = chain.from_iterable(self._stacks.values())
        return dict(zip(places, chain.from_iterable(map(Tensor.unbind, stacks))))

    def _arrivals(self, stacks: list[Tensor]) -> dict[int, Tensor]:
        """The travelling matrices that this rank owns, by their places among those that travel."""
        found = self._matrices_in(stacks)
        return {n: found[place] for n, place in enumerate(self._travelling) if place in found}


def _with_slot(jobs: list[Job], name: str, tensors: list[Tensor]) -> list[Job]:
    """The jobs with one more slot, given its tensors for all of their members."""
    rest = iter(tensors)
    return [
        replace(job, tensors=job.tensors | {name: [next(rest) for _ in job.tensors["param"]]})
        for job in jobs
    ]


def _parts(jobs: list[Job], number: int) -> list[Job]:
    return [replace(job, program=_PartOf(job.program, number)) for job in jobs]
