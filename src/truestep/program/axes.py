"""What a value varies over: the parameters, and which of each parameter's dimensions.

An operation has the union of its inputs' axes, and a reduction removes some. Axes are always in
terms of the parameter's own dimensions, whatever shape a tensor that holds the value has.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True, eq=False)
class Axes:
    """Each exists once, so `is` compares them. Get them from the constants and the two methods."""

    parameters: bool  # whether each parameter has a value of its own
    kept: tuple[bool, ...] | None  # for each dimension; None for all of them, () for none
    step: int  # above 1, only every `step`-th element of the flattened parameter

    def __reduce__(self) -> tuple[Any, ...]:
        return _axes, (self.parameters, self.kept, self.step)

    @staticmethod
    def without(dims: Iterable[int], ndim: int) -> "Axes":
        """All dimensions but `dims`: the mean of each row of a matrix is `without([-1], 2)`."""
        removed = {range(ndim)[d] for d in dims}
        return _keeping(tuple(d not in removed for d in range(ndim))) if removed else ELEMENTS

    @staticmethod
    def sampled(step: int) -> "Axes":
        """The elements `flatten()[::step]`."""
        if step < 1:
            raise ValueError(f"A sample's step must be at least 1, but is {step}.")
        return _axes(True, None, step)

    @property
    def is_scalar(self) -> bool:
        """Whether a parameter has one number at most."""
        return self.kept == ()

    @property
    def is_partial(self) -> bool:
        """Whether it has some dimensions and lacks others, as a row's or a column's mean does."""
        return bool(self.kept)

    def has(self, dim: int) -> bool:
        return self.kept is None or (self.is_partial and self.kept[dim])

    def covers(self, other: "Axes") -> bool:
        """Whether a value over `other` can be broadcast to these axes."""
        return (other.is_scalar or other.step == self.step) and self | other is self

    def __or__(self, other: "Axes") -> "Axes":
        if self is other or other is SHARED:
            return self
        if self.is_scalar or other.is_scalar:
            return other if self.is_scalar else self
        if self.step != other.step:
            raise ValueError(f"A value over {self} cannot meet one over {other}.")
        if self.kept is None or other.kept is None:
            return ELEMENTS
        if len(self.kept) != len(other.kept):
            raise ValueError(f"{self} and {other} are for parameters of different dimensions.")
        return _keeping(tuple(map(max, self.kept, other.kept)))

    def shape(self, parameter: Sequence[int], start: int = 0) -> tuple[int, ...]:
        """The value's shape, with a 1 for each removed dimension.

        `start` is the place of the first element, where `parameter` is a piece of a larger tensor.
        """
        if self.step > 1:
            return (len(range(-start % self.step, math.prod(parameter), self.step)),)
        if self.is_scalar:
            return ()
        return tuple(size if self.has(d) else 1 for d, size in enumerate(parameter))

    def __repr__(self) -> str:
        if self.kept:
            return f"[{', '.join(':' if kept else '1' for kept in self.kept)}]"
        if self.step > 1:
            return f"[::{self.step}]"
        return "elements" if self.kept is None else "cell" if self.parameters else "shared"


@cache
def _axes(parameters: bool, kept: tuple[bool, ...] | None, step: int) -> Axes:
    return Axes(parameters, kept, step)


def _keeping(kept: tuple[bool, ...]) -> Axes:
    return ELEMENTS if all(kept) else _axes(True, kept, 1) if any(kept) else CELL


SHARED = _axes(False, (), 1)  # one number for all parameters, such as a tensor lr
CELL = _axes(True, (), 1)  # one number for each parameter, such as its step count
ELEMENTS = _axes(True, None, 1)  # one for each element
