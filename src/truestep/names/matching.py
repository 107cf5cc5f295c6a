"""Matching two sets of tensors by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from truestep.errors import TruestepError

Shape = tuple[int, ...]
Shaped = Mapping[str, Tensor | Sequence[int]]


@dataclass(frozen=True)
class Differences:
    """How two sets of named tensors differ. It is false when they match."""

    only_left: dict[str, Shape]
    only_right: dict[str, Shape]
    reshaped: dict[str, tuple[Shape, Shape]]

    def __bool__(self) -> bool:
        return bool(self.only_left or self.only_right or self.reshaped)

    def lines(self, left: str, right: str) -> list[str]:
        """One line a name, where `left` and `right` are what the two sides are called."""
        return [
            *(f"{name}: only in {left}, shape {shape}" for name, shape in self.only_left.items()),
            *(f"{name}: only in {right}, shape {shape}" for name, shape in self.only_right.items()),
            *(
                f"{name}: shape {one} in {left}, but {other} in {right}"
                for name, (one, other) in self.reshaped.items()
            ),
        ]


def compare(left: Shaped, right: Shaped) -> Differences:
    """Compare two mappings from names to tensors, or to shapes."""
    one, other = _shapes(left), _shapes(right)
    return Differences(
        only_left={name: shape for name, shape in one.items() if name not in other},
        only_right={name: shape for name, shape in other.items() if name not in one},
        reshaped={
            name: (shape, other[name])
            for name, shape in one.items()
            if other.get(name, shape) != shape
        },
    )


def require_match(left: Shaped, right: Shaped, sides: tuple[str, str], advice: str = "") -> None:
    """Raise an error that lists every difference, if there is one.

    `sides` is what the two are called, such as ("the average", "the model").
    """
    if differences := compare(left, right):
        lines = [f"  {line}" for line in differences.lines(*sides)]
        headline = f"The tensors of {sides[0]} do not match those of {sides[1]}:"
        raise TruestepError("\n".join([headline, *lines, advice]).rstrip())


def _shapes(named: Shaped) -> dict[str, Shape]:
    return {
        name: tuple(value.shape if isinstance(value, Tensor) else value)
        for name, value in named.items()
    }
