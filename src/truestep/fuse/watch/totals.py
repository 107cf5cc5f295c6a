"""Totals over parameters: sums, products and extremes to which each has added its number.

A total is a chain of links, and has no value until the step needs one. Then a query gives every
parameter's number, and they are combined here, in the step's order and with its roundings.
Only a float32 sum whose terms cancel is rounded just once.
"""

import ctypes
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from truestep.fuse.errors import Place
from truestep.fuse.symbols import Owner, Term

UNSET: Any = object()

FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "or": operator.or_,
    "and": operator.and_,
    # torch's extremes keep a NaN. Python's keep their first argument unless the second wins.
    "maximum": lambda total, x: total if total >= x or total != total else x,
    "minimum": lambda total, x: total if total <= x or total != total else x,
    "max": max,
    "min": min,
    "swapped max": lambda total, x: max(x, total),
    "swapped min": lambda total, x: min(x, total),
}
EXACT_DTYPES = (torch.float64, torch.int64, torch.bool)
DTYPES = (*EXACT_DTYPES, torch.float32, torch.bfloat16, torch.float16)


class Item(NamedTuple):
    """One parameter's number in a list or a total, or a plain value there."""

    value: Any  # a `Term`, or the value itself
    owner: Owner | None  # whose twin must have a like item, if it stands for a bucket's
    loop: object = None  # the one that has added it
    kind: type = float  # of a term's value
    scale: float = 1
    dtype: torch.dtype | None = None  # that torch converts it to first

    def values(self, found: list[Any]) -> list[Any]:
        """What a total gets of the numbers that were found for this item."""
        if type(self.value) is Term and self.kind is not float:
            found = list(map(self.kind, found))
        if self.dtype is not None and self.dtype not in EXACT_DTYPES:
            found = torch.tensor(found, dtype=torch.float64).to(self.dtype).tolist()
        return found if self.scale == 1 else [self.scale * each for each in found]


class Link:
    """A total up to one of its items."""

    __slots__ = ("before", "dtype", "item", "op", "place", "source", "turn", "value")

    def __init__(self, op: str, before: Any, item: Item, source: Any, turn: int) -> None:
        self.op = op
        self.before = before  # a link, or the value that the total starts from
        self.item = item
        self.source = source  # the object that the step has added the item to
        self.turn = turn
        self.dtype: torch.dtype | None = None  # where the total is a tensor
        self.place: Place = None  # of the call, where it is Python's `max` or `min` of tensors
        self.value = UNSET

    def open_links(self) -> Iterator["Link"]:
        """This one and those before it, back to the last whose value is known."""
        link = self
        while type(link) is Link and link.value is UNSET:
            yield link
            link = link.before

    def fold(self, start: Any, values: Sequence[Any]) -> Any:
        combine, dtype = FOLDS[self.op], self.dtype
        if dtype is None or dtype in EXACT_DTYPES or self.op not in ("add", "mul"):
            return reduce(combine, values, start)
        total = rounded(start, dtype)
        if self.op == "add" and dtype == self.item.dtype == torch.float32:
            terms = (total, *values)
            if min(terms) < 0 < max(terms):
                # Partial sums may dwarf this total, and their rounding errors with them. The plain
                # step's cannot be had, since its terms differ from ours in the last bit.
                return rounded(reduce(combine, terms), dtype)
        for value in values:
            total = rounded(combine(total, value), dtype)
        return total


def rounded(value: float, dtype: torch.dtype) -> float:
    if dtype == torch.float32:
        return ctypes.c_float(value).value
    return torch.tensor(value, dtype=torch.float64).to(dtype).item()


class Pending:
    """A Python number that is a total. Whatever looks at it gets the real one."""

    __slots__ = ("_settle", "link")

    def __init__(self, link: Link, settle: Callable[[Link], Any]) -> None:
        self.link, self._settle = link, settle

    @property
    def value(self) -> Any:
        return self._settle(self.link)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


def real(thing: Any) -> Any:
    return thing.value if type(thing) is Pending else thing


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(Pending, f"__{name}__", lambda self, *rest: function(self.value, *map(real, rest)))


# The hooks unwrap a total before Python computes with it. These serve native code that finds one.
for _function in (bool, float, int, hash, repr, str, format):
    _forward(_function.__name__, _function)
for _name in ("index", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward(_name, getattr(operator, _name))
