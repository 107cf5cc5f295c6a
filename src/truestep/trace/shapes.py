"""The shape of a traced value, in terms of its parameter's dimensions.

A traced shape has an entry for each dimension of the value: the dimensions of the parameter that
are merged in it. For a convolution kernel, the weights are `((0,), (1,), (2,), (3,))`,
`view(len(p), -1)` is `((0,), (1, 2, 3))`, and the mean of those rows with `keepdim` is
`((0,), ())`. A view only changes this description. The program computes on the parameter's own
dimensions, so it holds for every size of them.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch

from truestep.errors import TruestepError
from truestep.program import CELL, Axes, Slot

Sizes = tuple[int, ...]


class Untraceable(TruestepError):
    """The code does something that a program cannot represent."""


class Clash(Untraceable):
    """Two shapes meet that are not along the same dimensions of the parameter."""

    def __init__(self, problem: str = "it pairs elements from different places of a tensor"):
        super().__init__(problem)


@dataclass(frozen=True)
class Every:
    """The one dimension of `flatten()[::step]`."""

    step: int


Dim = tuple[int, ...] | Every
Dims = tuple[Dim, ...]


class ShapeUse(enum.IntEnum):
    """How much of a parameter's shape some code has looked at."""

    NONE = 0
    DIMENSIONS = 1
    SHAPE = 2


def merged(dims: Sequence[Dim]) -> tuple[int, ...]:
    """The parameter's dimensions that these hold, in their order."""
    return tuple(chain.from_iterable(dim for dim in dims if isinstance(dim, tuple)))


def sample_in(dims: Sequence[Dim]) -> Every | None:
    return next((dim for dim in dims if isinstance(dim, Every)), None)


class ParameterShape:
    """The shape of the parameter that is traced. The trace holds for all that agree up to `use`."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = tuple(sizes)
        self.use = ShapeUse.NONE

    @property
    def ndim(self) -> int:
        self.use = max(self.use, ShapeUse.DIMENSIONS)
        return len(self._sizes)

    @property
    def sizes(self) -> Sizes:
        self.use = ShapeUse.SHAPE
        return self._sizes

    def own(self) -> Dims:
        return tuple((d,) for d in range(self.ndim))

    def size_of(self, dim: Dim) -> int:
        if isinstance(dim, Every):
            return -(-math.prod(self.sizes) // dim.step)
        return math.prod(self.sizes[d] for d in dim)

    def sizes_of(self, dims: Dims) -> Sizes:
        return tuple(map(self.size_of, dims))

    def axes_of(self, dims: Sequence[Dim]) -> Axes:
        if sample := sample_in(dims):
            return Axes.sampled(sample.step)
        if not (held := merged(dims)):
            return CELL
        return Axes.without(set(range(self.ndim)).difference(held), self.ndim)

    def slot(self, name: str, dtype: torch.dtype, dims: Dims) -> Slot:
        """The slot of a tensor with this traced shape."""
        axes = self.axes_of(dims)
        usual = tuple((d,) if axes.has(d) else () for d in range(self.ndim))
        if axes.is_scalar or axes.step > 1 or dims == usual:
            return Slot(name, dtype, axes)
        return Slot(name, dtype, axes, tuple(merged([dim]) for dim in dims))

    def broadcast(self, a: Dims, b: Dims) -> Dims:
        """The shape of an elementwise result. Element i of a dimension must meet element i."""
        pairs = zip_longest(reversed(a), reversed(b), fillvalue=())
        dims = tuple(self._meet(*pair) for pair in pairs)[::-1]
        held = merged(dims)
        repeated = [d for d in set(held) if held.count(d) > 1]
        samples = sum(isinstance(dim, Every) for dim in dims)
        if self._long(repeated) or (samples and (samples > 1 or held)):
            raise Clash
        if repeated:  # They have the size 1, so the shape is the same without them.
            return tuple(tuple(d for d in merged([dim]) if d not in repeated) for dim in dims)
        return dims

    def _meet(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == ():
            return a
        if a == ():
            return b
        if isinstance(a, tuple) and isinstance(b, tuple):
            long_a, long_b = self._long(a), self._long(b)
            if long_a == long_b or not long_a or not long_b:
                return a if long_a else b
        raise Clash

    def _long(self, dims: Sequence[int]) -> list[int]:
        return [d for d in dims if self.sizes[d] != 1]

    def merge(self, dims: Sequence[Dim]) -> Dim:
        """Neighbouring dimensions as one."""
        held = merged(dims)
        if list(held) != sorted(held) and self._long(held) != self._long(sorted(held)):
            raise Untraceable("it flattens a transposed tensor")
        return sample_in(dims) or tuple(sorted(set(held)))

    def viewed(self, dims: Dims, sizes: Sequence[int]) -> Dims:
        """`dims` after `view(sizes)`, which may merge the parameter's dimensions and split none."""
        if tuple(sizes) == (-1,):
            return (self.merge(dims),)
        count, known = math.prod(self.sizes_of(dims)), math.prod(s for s in sizes if s != -1)
        wanted = tuple(count // known if size == -1 and known else size for size in sizes)
        sample = sample_in(dims)
        left: list[Dim] = [sample] if sample else [(d,) for d in merged(dims)]
        parts: list[list[Dim]] = []
        for size in wanted:
            part = [left.pop(0)] if left and (size != 1 or self.size_of(left[0]) == 1) else []
            while left and math.prod(map(self.size_of, part)) != size:
                part.append(left.pop(0))
            parts.append(part)
        if parts:
            next((part for part in reversed(parts) if part), parts[-1]).extend(left)
        result = tuple(map(self.merge, parts))
        if self.sizes_of(result) != wanted or math.prod(wanted) != count:
            raise Untraceable(f"it views the shape {self.sizes_of(dims)} as {tuple(sizes)}")
        return result

    def candidates(self, sizes: Sequence[int]) -> Iterator[Dims]:
        """The traced shapes that a tensor of these sizes may have, the likeliest first.

        A vector as long as a square matrix's side has two. Any of them is safe to assume, since
        code that uses the tensor in another way is then untraceable.
        """
        sizes, count = tuple(sizes), math.prod(self.sizes)
        if len(sizes) == self.ndim and all(a in (b, 1) for a, b in zip(sizes, self.sizes)):
            yield tuple((d,) if a == self.sizes[d] else () for d, a in enumerate(sizes))
        yield from self._runs(sizes, frozenset())
        if len(sizes) == 1 and 0 < sizes[0] < count:
            sample = Every(-(-count // sizes[0]))
            if self.size_of(sample) == sizes[0]:
                yield (sample,)

    def _runs(self, sizes: Sizes, taken: frozenset[int]) -> Iterator[Dims]:
        """Each way to give every size a run of neighbouring dimensions of its own."""
        if not sizes:
            yield ()
            return
        runs = [tuple(range(i, j)) for i in range(self.ndim) for j in range(self.ndim, i, -1)]
        for run in [*runs, ()]:
            if taken.isdisjoint(run) and self.size_of(run) == sizes[0]:
                yield from ((run, *rest) for rest in self._runs(sizes[1:], taken.union(run)))
