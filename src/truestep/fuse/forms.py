"""The form of a parameter's state: its containers, tensors and plain values, without the data."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.program import Kind

Shape = tuple[int, ...]
Path = tuple[Any, ...]  # which optimizer's state, and then keys and indices

FLOATS = (float, np.float64)
CONTAINERS = (dict, list, tuple, deque)
PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes}
    | {torch.dtype, torch.device, torch.Size, torch.memory_format}
    | {np.bool_, np.float16, np.float32, np.float64, np.int32, np.int64}
)


class Build(NamedTuple):
    """What it takes to make a tensor for a parameter."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape | None  # None for the parameter's own
    contiguous: bool  # whether it is known to be


class Entry(NamedTuple):
    """A tensor, or a float that differs between parameters, from before the step."""

    name: str  # of its slot
    path: Path
    build: Build
    kind: Kind | None  # None for a shape that no program can take
    is_float: bool = False


class Leaf(NamedTuple):
    """`tag` says what `place` counts.

    "entry"   the form's entries           "value"   the plain values that go with the form
    "alias"   the same, but detached       "new"     the tensors that the step made
    "number"  the numbers that the step computed from data
    """

    tag: str
    place: int


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]
    children: tuple["Leaf | Branch", ...]
    limit: int | None = None  # of a deque

    def make(self, children: Iterable[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, children))
        return deque(children, self.limit) if self.kind is deque else self.kind(children)


Tree = Leaf | Branch


class Form(NamedTuple):
    """Entry 0 is the parameter, and entry 1 its gradient if it has one."""

    entries: tuple[Entry, ...]
    has_grad: bool
    states: tuple[Branch | None, ...]  # in the optimizer, and in those that it wraps


def keys_of(container: Any) -> tuple[Any, ...]:
    return tuple(container) if type(container) is dict else tuple(range(len(container)))


def children_of(container: Any) -> Iterable[Any]:
    return container.values() if type(container) is dict else container


def leaves(tree: Tree | None, path: Path) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
    elif tree is not None:
        for key, child in zip(tree.keys, tree.children):
            yield from leaves(child, (*path, key))


def title(path: Path) -> str:
    """A slot's name, which errors and printed programs show."""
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
