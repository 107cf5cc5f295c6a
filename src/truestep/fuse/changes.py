"""What a run of a step did to the Python objects around it, so that it can be done again.

A holder is anything whose contents can be read and put back: a dict, list, set, deque or numpy
array, or some `Variables`.
"""

import logging
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from truestep.engine import Stepper
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN, identical, same

MISSING: Any = object()
# What is not looked into.
OPAQUE = (
    *(torch.Tensor, torch.nn.Module, Stepper, logging.Logger, type, types.ModuleType),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType),
)


class Variables(NamedTuple):
    """Some globals, class attributes or closure cells, each as its owner and its name."""

    places: tuple[tuple[Any, str], ...]

    def read(self) -> list[Any]:
        return [
            owner.get(name, MISSING) if type(owner) is dict else getattr(owner, name, MISSING)
            for owner, name in self.places
        ]

    def write(self, values: list[Any]) -> None:
        for (owner, name), old, value in zip(self.places, self.read(), values):
            if value is not old and value is not MISSING:
                (dict.__setitem__ if type(owner) is dict else setattr)(owner, name, value)


def contents_of(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return [*holder, *holder.values()]
    if type(holder) is Variables:
        return holder.read()
    return [holder.tobytes()] if isinstance(holder, np.ndarray) else list(holder)


def refill(holder: Any, contents: list[Any]) -> None:
    if type(holder) is Variables:
        holder.write(contents)
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(contents[0], holder.dtype).reshape(holder.shape)
    elif isinstance(holder, dict):
        half = len(contents) // 2
        if not identical(list(holder), contents[:half]):
            holder.clear()
        for key, value in zip(contents[:half], contents[half:]):
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


class Changes(NamedTuple):
    """Each changed holder and tensor with its new contents, and what the step returned."""

    holders: list[tuple[Any, list[Any]]]
    tensors: list[tuple[torch.Tensor, torch.Tensor]]
    result: Any

    def apply(self) -> None:
        for holder, contents in self.holders:
            refill(holder, contents)
        for tensor, value in self.tensors:
            tensor.detach().copy_(value)

    def equals(self, other: "Changes") -> bool:
        return _alike(tuple(self), tuple(other))

    def places(self) -> set[Any]:
        """Before they are applied: roughly where they lie, by name or by kind of container."""
        places: set[Any] = {torch.Tensor} if self.tensors else set()
        for holder, contents in self.holders:
            if isinstance(holder, dict):
                items = zip(contents[: len(contents) // 2], contents[len(contents) // 2 :])
                changed = [key for key, value in items if holder.get(key, MISSING) is not value]
                places.update(key if type(key) is str else dict for key in changed)
            elif type(holder) is Variables:
                values = zip(holder.places, holder.read(), contents)
                places.update(name for (_, name), old, new in values if old is not new)
            else:
                places.add(type(holder))
        return places

    def things(self) -> Iterator[Any]:
        """Every object that is left in a changed place, or returned."""
        pending, seen = [self.result, *(contents for _, contents in self.holders)], set()
        old = {id(holder) for holder, _ in self.holders}
        while pending:
            thing = pending.pop()
            if id(thing) not in seen and id(thing) not in old and type(thing) not in PLAIN:
                seen.add(id(thing))
                yield thing
                if not isinstance(thing, Optimizer):
                    pending += _parts(thing) or ()


def _parts(thing: Any) -> list[Any] | None:
    if isinstance(thing, (dict, list, tuple, set, frozenset, deque)):
        return contents_of(thing) if type(thing) is not Variables else None
    if isinstance(thing, OPAQUE) or type(thing) is Number:
        return None
    return contents_of(vars(thing)) if hasattr(thing, "__dict__") else None


def _alike(left: Any, right: Any, depth: int = 0) -> bool:
    if left is right:
        return True
    if type(left) is not type(right) or depth > 32:
        return False
    if type(left) in PLAIN:
        return same(left, right)
    if isinstance(left, (torch.Tensor, np.ndarray)):
        return bool(left.dtype == right.dtype) and repr(left.tolist()) == repr(right.tolist())
    a, b = _parts(left), _parts(right)
    if a is None or b is None:
        return bool(left == right)
    return len(a) == len(b) and all(_alike(x, y, depth + 1) for x, y in zip(a, b))
