"""Walking, copying and comparing nested containers that hold tensors, real or stored."""

import argparse
import copy
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.storage.stored import InMemory, StoredTensor

KeyPath = tuple[Any, ...]
"""The keys and indices that lead to an item."""

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """The keys or indices of a container, each with its item; nothing for any other value."""
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return iter(vars(value).items() if type(value) in _NAMESPACES else ())


def tensors_in(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every tensor in a value, with its path."""
    if isinstance(value, StoredTensor | Tensor):
        yield path, value
    else:
        for key, item in children(value):
            if type(item) not in (str, int, float, bool):
                yield from tensors_in(item, (*path, key))


def find_in(
    value: Any, is_wanted: Callable[[Any], bool], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """The parts of a value that are wanted, outermost first, each with its path.

    Numbers and strings inside it are passed over.
    """
    if is_wanted(value):
        yield path, value
    for key, item in children(value):
        if type(item) not in (str, int, float, bool):
            yield from find_in(item, is_wanted, (*path, key))


def path_text(path: KeyPath) -> str:
    return "/".join(map(str, path))


def map_with_path(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """The value in new containers of the same types, with `change(path, tensor)` for a tensor."""
    if isinstance(value, StoredTensor | Tensor):
        return change(path, value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_with_path(item, change, (*path, key))
        return result
    kind = type(value)
    if kind in _NAMESPACES:
        return kind(**map_with_path(vars(value), change, path))
    if isinstance(value, list | tuple | deque):
        items = [map_with_path(item, change, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return kind(items, value.maxlen)
        if kind is list or any(map(operator.is_not, items, value)):
            return getattr(kind, "_make", kind)(items)  # A named tuple takes a list only so.
    return copy.copy(value) if isinstance(value, list | set | bytearray | np.ndarray) else value


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    return map_with_path(value, lambda _, tensor: change(tensor))


def copy_containers(value: Any) -> Any:
    """The same tensors in new containers."""
    return map_tensors(value, lambda tensor: tensor)


def materialize(value: Any, device: torch.device | str = "cpu") -> Any:
    """A copy of a value with real tensors. Those that were one tensor are one again."""
    made: dict[int, Tensor] = {}

    def read(tensor: Any) -> Tensor:
        if id(tensor) not in made:
            is_stored = isinstance(tensor, StoredTensor)
            made[id(tensor)] = tensor.read(device) if is_stored else tensor.to(device, copy=True)
        return made[id(tensor)]

    return map_tensors(value, read)


def identical(first: Any, second: Any) -> bool:
    """Whether two decoded values have the same types and bits. NaN equals NaN; -0.0 is not 0.0."""
    if first is second:
        return True
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        one, other = (s.read().reshape(-1).view(torch.uint8) for s in (first, second))
        return torch.equal(one, other)
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):  # Only a sparse tensor is decoded as a real one.
        sparse = (tensor.to_sparse().coalesce() for tensor in (first, second))
        return identical(*((t.shape, InMemory(t.indices()), InMemory(t.values())) for t in sparse))
    if isinstance(first, np.ndarray | np.generic):
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and first.tobytes() == second.tobytes()
    if isinstance(first, float | complex):
        return repr(first) == repr(second)
    left, right = dict(children(first)), dict(children(second))
    if left or right:
        return left.keys() == right.keys() and all(identical(v, right[k]) for k, v in left.items())
    return bool(first == second)
