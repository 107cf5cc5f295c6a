"""What the kinds of update hand to the engine, and what it tells them afterwards."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch

from truestep.backends import Combine
from truestep.program import Axes, Program, chain
from truestep.ranks import Spread

Namer = Callable[[torch.Tensor], str]

# The parameters of a group that have a gradient, and those gradients.
Stepped = tuple[list[torch.Tensor], list[torch.Tensor]]


class Recipe(Protocol):
    """A program, up to the dtypes of its tensors. Equal recipes must give equal programs.

    A `Program` is one. The engine refuses a tensor whose dtype is not that of its slot.
    """

    def __hash__(self) -> int: ...

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program: ...


class Template(NamedTuple):
    """The recipe `build(*options, *dtypes)`, given the dtypes of the slots that it names."""

    build: Callable[..., Program]
    slots: tuple[str, ...]
    options: tuple[Hashable, ...] = ()

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        return _built(self.build, *self.options, *(dtypes[slot] for slot in self.slots))


@lru_cache(maxsize=1024)
def _built(build: Callable[..., Program], *arguments: Hashable) -> Program:
    return build(*arguments)


class Chain(NamedTuple):
    """Two recipes in one pass; see `program.chain`."""

    first: Recipe
    second: Recipe
    keep: bool = True

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        return _chain(self.first.specialise(dtypes), self.second.specialise(dtypes), self.keep)


_chain = lru_cache(maxsize=1024)(chain)


class Pieces(NamedTuple):
    """Says that a job's tensors are pieces of larger ones, whose other pieces other ranks hold.

    With `combine`, every rank must run the same jobs with the same rows, empty ones included.
    It is one for all rows, or one for each: None where all of a row's tensor is here.
    """

    starts: tuple[int, ...]
    whole_sizes: tuple[int, ...]
    combine: Combine | tuple[Combine | None, ...] | None = None
    whole_shapes: tuple[tuple[int, ...], ...] = ()  # needed where a program has partial axes
    spreads: tuple[Spread | None, ...] = ()  # needed where it has calls; None for a whole tensor

    def combine_of(self, row: int) -> Combine | None:
        return self.combine[row] if isinstance(self.combine, tuple) else self.combine

    def whole_count(self, row: int, axes: Axes) -> int:
        """How many places the whole tensor has over `axes`."""
        whole = self.whole_shapes[row] if axes.is_partial else (self.whole_sizes[row],)
        return math.prod(axes.shape(whole))

    def plan_key(self) -> tuple[object, ...]:
        return self

    def select(self, rows: Sequence[int]) -> "Pieces":
        fields: list[Any] = [
            tuple([field[row] for row in rows]) if field and isinstance(field, tuple) else field
            for field in self
        ]
        return Pieces(*fields)


@dataclass
class Job:
    """One recipe with one set of arguments, on any number of tensors.

    `tensors` has a list for each slot, with a tensor for each row, or one for a shared slot. The
    column "param" must be there: it gives each row its shape, device and order of elements. Rows
    may differ in shape, dtype and device. The column "grad" is what clipping scales.
    """

    recipe: Recipe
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
        """That of its first row. None if a tensor does not suit the recipe; a plan will say why."""
        firsts = {name: column[0] for name, column in self.tensors.items() if column}
        try:
            return self.recipe.specialise({name: t.dtype.to_real() for name, t in firsts.items()})
        except Exception:
            return None

    def plan_key(self) -> tuple[object, ...]:
        """All that a plan depends on, beside the layouts of the tensors."""
        pieces = self.pieces and self.pieces.plan_key()
        lengths = map(len, self.tensors.values())
        return self.recipe, self.backend, self.reason, pieces, *self.tensors, *lengths

    def on(self, backend: str, reason: str) -> "Job":
        """The same job kept off the kernels, unless it is already."""
        return self if self.backend else replace(self, backend=backend, reason=reason)

    def extended(
        self, recipe: Recipe, tensors: dict[str, list[torch.Tensor]], arguments: dict[str, float]
    ) -> "Job":
        """The same job with a larger program, which has these further inputs."""
        job = Job(**vars(self))  # several times as quick as `replace`
        job.recipe = recipe
        job.tensors, job.arguments = self.tensors | tensors, self.arguments | arguments
        return job

    def select(self, rows: Sequence[int]) -> "Job":
        """The same job on some of its rows."""
        count = len(self.parameters)
        columns = {
            name: [column[row] for row in rows] if len(column) == count else column
            for name, column in self.tensors.items()
        }
        pieces = self.pieces and self.pieces.select(rows)
        owners = self.owners and [self.owners[row] for row in rows]
        return replace(self, tensors=columns, pieces=pieces, owners=owners)


class Outcome(NamedTuple):
    """How one parameter was updated."""

    parameter: torch.Tensor
    elements: int
    backend: str  # "cpu" or "triton" for generated kernels; else "foreach", "loop" or "original"
    reason: str = ""  # why no kernel ran
    program: Program | None = None
    source: Callable[[], str] | None = None
