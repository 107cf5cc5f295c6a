"""What the kinds of update hand to the engine, and what it tells them afterwards."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from truestep.backends import Combine
from truestep.program import Axes, GenericProgram, Program
from truestep.ranks import Spread

Namer = Callable[[torch.Tensor], str]

# The parameters of a group that have a gradient, and those gradients.
Stepped = tuple[list[torch.Tensor], list[torch.Tensor]]


class Pieces(NamedTuple):
    """Says that a job's tensors are pieces of larger ones, whose other pieces other ranks hold.

    With `combine`, every rank must run the same jobs with the same members, empty ones included.
    It is one for all members, or one for each: None where all of a member's tensor is here.
    """

    starts: tuple[int, ...]
    whole_sizes: tuple[int, ...]
    combine: Combine | tuple[Combine | None, ...] | None = None
    whole_shapes: tuple[tuple[int, ...], ...] = ()  # needed where a program has partial axes
    spreads: tuple[Spread | None, ...] = ()  # needed where it has calls; None for a whole tensor

    def combine_of(self, member: int) -> Combine | None:
        return self.combine[member] if isinstance(self.combine, tuple) else self.combine

    def whole_count(self, member: int, axes: Axes) -> int:
        """How many places the whole tensor has over `axes`."""
        whole = self.whole_shapes[member] if axes.is_partial else (self.whole_sizes[member],)
        return math.prod(axes.shape(whole))

    def select(self, members: Sequence[int]) -> "Pieces":
        fields: list[Any] = [
            tuple([field[member] for member in members])
            if field and isinstance(field, tuple)
            else field
            for field in self
        ]
        return Pieces(*fields)


@dataclass
class Job:
    """One program with one set of arguments, on any number of parameters, its members.

    `tensors` has a list for each slot, with a tensor for each member, or one for a shared slot.
    "param" must be there: it gives each member its shape, device and order of elements, in which
    members may differ. "grad" is what clipping scales.
    """

    program: GenericProgram
    tensors: dict[str, list[torch.Tensor]]
    arguments: dict[str, float] = field(default_factory=dict)
    backend: str | None = None  # "foreach" or "loop" in place of the fastest that applies
    reason: str = ""  # why that back end was asked for
    pieces: Pieces | None = None
    owners: list[torch.Tensor] | None = None  # the parameters, where "param" holds other tensors
    recorded: bool = False  # whether a dispatch mode may replay the step without its Python

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.tensors["param"] if self.owners is None else self.owners

    def first_program(self) -> Program | None:
        """Its first member's program. None if a tensor does not suit; the engine will say why."""
        firsts = {name: each[0] for name, each in self.tensors.items() if each}
        try:
            return self.program.specialise({name: t.dtype.to_real() for name, t in firsts.items()})
        except Exception:
            return None

    def tables_key(self) -> tuple[object, ...]:
        """All that the engine's tables depend on, beside the layouts of the tensors."""
        lengths = map(len, self.tensors.values())
        return self.program, self.backend, self.reason, self.pieces, *self.tensors, *lengths

    def on(self, backend: str, reason: str) -> "Job":
        """The same job kept off the kernels, unless it is already."""
        return self if self.backend else replace(self, backend=backend, reason=reason)

    def extended(
        self,
        program: GenericProgram,
        tensors: dict[str, list[torch.Tensor]],
        arguments: dict[str, float],
    ) -> "Job":
        """The same job with a larger program, which has these further inputs."""
        job = Job(**vars(self))  # several times as quick as `replace`
        job.program = program
        job.tensors, job.arguments = self.tensors | tensors, self.arguments | arguments
        return job

    def select(self, members: Sequence[int]) -> "Job":
        """The same job on some of its members."""
        count = len(self.parameters)
        chosen = {
            name: [each[member] for member in members] if len(each) == count else each
            for name, each in self.tensors.items()
        }
        pieces = self.pieces and self.pieces.select(members)
        owners = self.owners and [self.owners[member] for member in members]
        return replace(self, tensors=chosen, pieces=pieces, owners=owners)


class Outcome(NamedTuple):
    """How one parameter was updated."""

    parameter: torch.Tensor
    elements: int
    backend: str  # "cpu" or "triton" for generated kernels; else "foreach", "loop" or "original"
    reason: str = ""  # why no kernel ran
    program: Program | None = None
    source: Callable[[], str] | None = None


# Outcomes are made only when `ts.explain` asks for them, so that a step does not pay for them.
Report = Callable[[], Iterable[Outcome]]


def all_outcomes(reports: Iterable[Report]) -> Iterator[Outcome]:
    return (outcome for report in reports for outcome in report())
