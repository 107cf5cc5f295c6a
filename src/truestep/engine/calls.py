"""Programs that call a torch function on whole matrices, as Muon does for its matrix products.

Such a program runs in rounds, each on a bounded number of elements. In a round, kernels write the
matrices into stacks of equal shape, the function is called once for each stack, and kernels then
do the update. A matrix that is spread over ranks is given to one of them for the call.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.engine.alike import Alike
from truestep.engine.job import Job, Namer, Outcome, Report, all_outcomes
from truestep.program import GenericProgram, Program
from truestep.program.calls import parts_of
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
    program: Program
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
        kinds: dict[tuple[torch.device, object, object], list[_Matrix]] = {}
        programs = {(g.job, member): g.fit.program for g in groups for member in g.members.tolist()}
        for (number, member), program in sorted(programs.items()):
            matrix = _matrix(jobs[number], number, member, program)
            device = jobs[number].tensors["param"][member].device
            comm = matrix.spread and matrix.spread.comm
            dtypes = tuple(part.call and part.call.dtype for part in parts_of(program))
            kinds.setdefault((device, comm, dtypes), []).append(matrix)
        self._rounds = [
            _Round(matrices, device, make_engine)
            for (device, _, _), alike in kinds.items()
            for matrices in _dealt(alike, ROUND_ON_CPU if device.type == "cpu" else ROUND_ON_DEVICE)
        ]

    def run(self, jobs: Sequence[Job], name: Namer) -> list[Report]:
        """Returns how the members ran."""
        return [each.run(jobs, name) for each in self._rounds]


def _matrix(job: Job, number: int, member: int, program: Program) -> _Matrix:
    pieces, here = job.pieces, job.tensors["param"][member]
    if pieces and pieces.spreads and (spread := pieces.spreads[member]):
        return _Matrix(number, member, pieces.whole_shapes[member], program, spread)
    assert not pieces or pieces.whole_sizes[member] == here.numel(), "a piece is no whole matrix"
    return _Matrix(number, member, tuple(here.shape), program, None)


def _dealt(matrices: list[_Matrix], limit: int) -> Iterator[list[_Matrix]]:
    """Rounds of matrices with owners. The costliest goes first, to the rank with the least work."""
    loads, sizes, taken = Counter[int](), Counter[int](), list[_Matrix]()
    for matrix in sorted(matrices, key=lambda each: -cost_of_call(each.shape)):
        ranks: Iterable[int] = [0]
        if matrix.spread is not None:
            ranks = range(matrix.spread.comm.size) if matrix.travels else matrix.spread.boxes or [0]
        owner, size = min(ranks, key=loads.__getitem__), math.prod(matrix.shape)
        # While one rank has a matrix beyond the limit, the others may take as much.
        if sizes[owner] and sizes[owner] + size > max(limit, *sizes.values()):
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
        self._engines = [make_engine() for _ in parts_of(matrices[0].program)]
        self._members = {
            job: [each.member for each in own]
            for job, own in groupby(matrices, lambda each: each.job)
        }
        self._stacks: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for place, matrix in enumerate(matrices):
            if matrix.is_own and 0 not in matrix.shape:
                self._stacks.setdefault((matrix.job, matrix.shape), []).append(place)
        self._travelling = [place for place, matrix in enumerate(matrices) if matrix.travels]
        moving = [matrices[place] for place in self._travelling]
        spreads = [each.spread for each in moving if each.spread]
        self._collecting = Collecting(spreads, [each.owner for each in moving]) if moving else None

    def run(self, jobs: Sequence[Job], name: Namer) -> Report:
        own = [jobs[number].select(members) for number, members in self._members.items()]
        reports = []
        for number, engine in enumerate(self._engines):
            part = parts_of(self._matrices[0].program)[number]
            if part.call:
                stacks, buffers = self._allocate(own, part.call.dtype)
                own = _with_slot(own, part.buffer, buffers)
            plan = engine.prepare(
                [replace(j, program=_PartOf(j.program, number)) for j in own], name
            )
            plan.run()
            reports.append(plan.outcomes())
            if part.call:
                self._call(jobs, number, stacks, [buffers[place] for place in self._travelling])
        programs = {id(jobs[m.job].parameters[m.member]): m.program for m in self._matrices}
        return partial(_joined, reports, programs)

    def _call(
        self, jobs: Sequence[Job], number: int, stacks: list[Tensor], travelling: list[Tensor]
    ) -> None:
        """Replace the matrices by the function's results."""
        if self._collecting:
            arrivals = self._arrivals(stacks)
            self._collecting.collect(travelling, arrivals)
        for ((job, shape), places), stack in zip(self._stacks.items(), stacks):
            part = parts_of(self._matrices[places[0]].program)[number]
            matrices = stack.view(len(stack), shape[0], -1)
            matrices.copy_(part.apply(matrices, jobs[job].arguments))
        if self._collecting:
            self._collecting.hand_back(arrivals, travelling)

    def _allocate(self, jobs: list[Job], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
        """The stacks, and for each matrix the memory for this rank's part of it."""
        options: Any = dict(dtype=dtype, device=self._device)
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


def _joined(reports: list[Report], programs: Mapping[int, Program]) -> Iterator[Outcome]:
    """One outcome for each parameter, with its whole program and the code of all parts."""
    by_parameter: dict[int, list[Outcome]] = {}
    for outcome in all_outcomes(reports):
        by_parameter.setdefault(id(outcome.parameter), []).append(outcome)
    for key, parts in by_parameter.items():
        source = partial(_code, [each.source for each in parts if each.source])
        yield parts[-1]._replace(program=programs[key], source=source)


def _code(sources: list[Callable[[], str]]) -> str:
    return "\n".join(source() for source in sources)
