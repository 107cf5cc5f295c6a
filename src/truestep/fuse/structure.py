"""The structure of a parameter's state: its containers, tensors and plain values, without data."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.program import CELL, ELEMENTS, Axes, Slot
from truestep.trace import Dims, ParameterShape

Shape = tuple[int, ...]
KeyPath = tuple[Any, ...]  # which optimizer's state, and then keys and indices

FLOATS = (float, np.float64)
CONTAINERS = (dict, list, tuple, deque)
PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes}
    | {torch.dtype, torch.device, torch.Size, torch.memory_format}
    | {np.bool_, np.float16, np.float32, np.float64, np.int32, np.int64}
)

PARAM_FIELD, GRAD_FIELD = 0, 1
PARAM, GRAD = ("param",), ("grad",)  # their paths

Table = dict[KeyPath, list[Any]]  # for each path, a list with an item for each parameter


class TensorSpec(NamedTuple):
    """What it takes to make a tensor for a parameter: of its shape, if no other is given."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape | None  # of one element, or of a tensor that no program can take
    contiguous: bool  # whether it is known to be
    dims: Dims | None = None  # its traced shape, where its sizes follow from the parameter's

    def slot(self, name: str, parameter: Shape) -> Slot:
        """For all parameters of as many dimensions."""
        if self.dims is not None:
            return ParameterShape(parameter).slot(name, self.dtype, self.dims)
        return Slot(name, self.dtype, ELEMENTS if self.shape is None else CELL)

    def sizes(self, parameter: Shape) -> Shape:
        if self.dims is not None:
            return ParameterShape(parameter).sizes_of(self.dims)
        return parameter if self.shape is None else self.shape

    @property
    def holds_values(self) -> bool:
        """Whether it has floating-point numbers for the parameter's elements, rows or columns."""
        return self.dtype.is_floating_point and self.shape is None

    def can_hold(self, other: "TensorSpec") -> bool:
        return self._replace(contiguous=other.contiguous) == other


class Field(NamedTuple):
    """An input of the step: a tensor, or a float that differs between parameters."""

    name: str  # of its slot
    path: KeyPath
    spec: TensorSpec
    axes: Axes | None  # None for a shape that no program can take
    is_float: bool
    from_data: bool  # false for a counter


class Leaf(NamedTuple):
    """`tag` says what `place` counts.

    "field"   the structure's fields      "value"   the plain values that go with the structure
    "alias"   the same, but detached      "new"     the tensors that the step made
    "number"  the numbers that the step computed from data
    """

    tag: str
    place: int


class Container(NamedTuple):
    """One that is closed has not been looked into. Its children are what was appended to it."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple["Leaf | Container", ...]
    maxlen: int | None = None  # of a deque
    origin: KeyPath | None = None  # where this very object was before the step; never a tuple's
    is_closed: bool = False

    def make(self, children: Iterable[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, children))
        return deque(children, self.maxlen) if self.kind is deque else self.kind(children)


Tree = Leaf | Container
Trees = tuple[Container | None, ...]  # the state in the optimizer, and in each one that it wraps


class StateStructure(NamedTuple):
    fields: tuple[Field, ...]  # the parameter, its gradient if it has one, and then its state
    has_grad: bool
    states: Trees

    @property
    def first_state_field(self) -> int:
        return 1 + self.has_grad


def keys_of(container: Any) -> tuple[Any, ...]:
    return tuple(container) if type(container) is dict else tuple(range(len(container)))


def leaves(trees: Trees) -> list[tuple[KeyPath, Leaf]]:
    return [found for which, tree in enumerate(trees) for found in _leaves(tree, (which,))]


def _leaves(tree: Tree | None, path: KeyPath) -> Iterator[tuple[KeyPath, Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
    elif tree is not None:
        for key, child in zip(tree.keys, tree.children):
            yield from _leaves(child, (*path, key))


def containers(trees: Iterable[Any]) -> Iterator[Any]:
    """All in some trees that have an origin."""
    for tree in trees:
        if type(tree) is Container:
            if tree.origin is not None:
                yield tree
            yield from containers(tree.children)


def slot_name(path: KeyPath) -> str:
    """The name that errors and printed programs show."""
    which, *keys = path
    if isinstance(which, str):
        return which
    words = [key if isinstance(key, str) and key.isidentifier() else repr(key) for key in keys]
    return ".".join([f"state{which or ''}", *words])


def same(left: Any, right: Any) -> bool:
    """Equality of plain values, or of lists of them, in which types count and NaN is itself."""
    if type(left) is list:
        typed = list(map(type, left)) == list(map(type, right))
        return typed and (left == right or repr(left) == repr(right))
    return type(left) is type(right) and bool(left == right or (left != left and right != right))


def identical(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def pick(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return list(itemgetter(*places)(items)) if len(places) > 1 else [items[i] for i in places]


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of equal keys."""
    groups: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        groups.setdefault(key, []).append(place)
    return list(groups.values())
