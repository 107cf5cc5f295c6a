"""All that a step can change beside the parameters' own state, so that a recording can be undone.

That is whatever is reached from the optimizer's attributes, its class's, and the global and
enclosing variables that its methods name. The walk does not enter modules or functions.
"""

import inspect
import logging
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from truestep.engine import stepper_of
from truestep.fuse.forms import PLAIN, same
from truestep.fuse.numbers import Number
from truestep.fuse.stops import Unfusable

DEEPEST = 2  # objects within objects; containers and optimizers do not count
MOST_OBJECTS = 100_000

_MISSING: Any = object()
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_OPAQUE = (
    *(torch.Tensor, torch.nn.Module, logging.Logger, type, types.ModuleType),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType),
)
_INERT = PLAIN | {torch.Tensor, torch.nn.Parameter, types.FunctionType}
_SCHEDULED = (int, float, torch.Tensor, np.float64, np.float32)


class Private:
    """The walk does not enter our own objects."""


class Variables(NamedTuple):
    """Some globals, class attributes or closure cells, each as its owner and its name."""

    places: tuple[tuple[Any, str], ...]

    def read(self) -> list[Any]:
        return [
            owner.get(name, _MISSING) if type(owner) is dict else getattr(owner, name, _MISSING)
            for owner, name in self.places
        ]

    def write(self, values: list[Any]) -> None:
        for (owner, name), old, value in zip(self.places, self.read(), values):
            if value is not old and value is not _MISSING:
                (dict.__setitem__ if type(owner) is dict else setattr)(owner, name, value)


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return [*holder, *holder.values()]
    if type(holder) is Variables:
        return holder.read()
    return [holder.tobytes()] if isinstance(holder, np.ndarray) else list(holder)


def _refill(holder: Any, contents: list[Any]) -> None:
    if type(holder) is Variables:
        holder.write(contents)
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(contents[0], holder.dtype).reshape(holder.shape)
    elif isinstance(holder, dict):
        half = len(contents) // 2
        if len(holder) != half or not all(map(is_, holder, contents)):
            holder.clear()
        for key, value in zip(contents[:half], contents[half:]):
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


class Changes(NamedTuple):
    """What one run of a step did to its surroundings, and what it returned."""

    holders: list[tuple[Any, list[Any]]]
    tensors: list[tuple[torch.Tensor, torch.Tensor]]
    result: Any

    def apply(self) -> None:
        for holder, contents in self.holders:
            _refill(holder, contents)
        for tensor, value in self.tensors:
            tensor.detach().copy_(value)

    def equals(self, other: "Changes") -> bool:
        return _alike(tuple(self), tuple(other))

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
        return _contents(thing) if type(thing) is not Variables else None
    if isinstance(thing, (*_OPAQUE, Private)) or type(thing) is Number:
        return None
    return _contents(vars(thing)) if hasattr(thing, "__dict__") else None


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


class Surroundings:
    """A snapshot. It also finds the optimizers that this one wraps, whose state counts as state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizers: list[Optimizer] = []
        self.states: list[dict[Any, Any]] = []
        self.holders: list[tuple[Any, list[Any]]] = []
        self._generators: list[Any] = [random, np.random]
        self._seen: set[int] = set()
        self._settings: set[int] = set()  # holders whose numbers a schedule may change
        self._pending: deque[tuple[Any, int]] = deque()
        self._enter(optimizer)
        self.watch(())

    def _enter(self, optimizer: Optimizer) -> None:
        state, groups = getattr(optimizer, "state", None), getattr(optimizer, "param_groups", None)
        if not isinstance(state, dict) or not isinstance(groups, list):
            raise Unfusable("its state or param_groups is not of the usual kind")
        if self.optimizers and stepper_of(optimizer):
            raise Unfusable("the optimizer that it wraps is one of truestep's, and fuses by itself")
        self.optimizers.append(optimizer)
        if id(state) not in self._seen:
            self.states.append(state)
        variables = _variables(type(optimizer))
        self._seen.update([id(optimizer), id(state), *(id(group["params"]) for group in groups)])
        self._seen.add(id(vars(optimizer).get("_truestep")))
        self._settings.update(map(id, (vars(optimizer), variables, *groups)))
        for inner in vars(optimizer).values():
            if isinstance(inner, Optimizer) and id(inner) not in self._seen:
                self._enter(inner)
        self._pending += ((vars(optimizer), 0), (variables, 0))

    def watch(self, roots: Iterable[Any]) -> None:
        """Add more holders, and all that they hold."""
        pending, seen = self._pending, self._seen
        pending += ((root, 0) for root in roots)
        while pending:
            thing, depth = pending.popleft()
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            if len(seen) > MOST_OBJECTS:
                raise Unfusable("it holds too many Python objects to undo a recording")
            if isinstance(thing, (dict, list, set, deque, Variables)):
                contents = _contents(thing)
                self.holders.append((thing, contents))
            elif isinstance(thing, tuple):
                contents = list(thing)
            else:
                self._visit(thing, depth)
                continue
            if not _INERT.issuperset(map(type, contents)):
                pending += [(item, depth) for item in contents if type(item) not in _INERT]

    def _visit(self, thing: Any, depth: int) -> None:
        if isinstance(thing, (*_OPAQUE, Private)):
            return
        if isinstance(thing, Optimizer):
            if depth == 0 and self._steps_the_same(thing):
                self._enter(thing)
        elif isinstance(thing, _GENERATORS):
            self._generators.append(thing)
        elif isinstance(thing, np.ndarray):
            if not thing.dtype.hasobject:
                self.holders.append((thing, _contents(thing)))
        elif hasattr(type(thing), "__next__"):
            if depth == 0:
                raise Unfusable(f"it holds a {type(thing).__name__}, which cannot be wound back")
        elif depth < DEEPEST:
            if hasattr(thing, "__dict__"):
                self._pending.append((vars(thing), depth + 1))
            if slots := getattr(type(thing), "__slots__", None):
                names = [slots] if isinstance(slots, str) else slots
                self._pending.append((Variables(tuple((thing, n) for n in names)), depth + 1))

    def _steps_the_same(self, other: Optimizer) -> bool:
        own = {id(p) for group in self.optimizers[0].param_groups for p in group["params"]}
        return any(id(p) in own for g in getattr(other, "param_groups", ()) for p in g["params"])

    def undo(self) -> list[tuple[Any, list[Any]]]:
        """Put everything back. Returns each holder that had changed, and what it held."""
        changed = []
        for holder, old in self.holders:
            new = _contents(holder)
            if len(new) != len(old) or not all(map(is_, new, old)):
                if isinstance(holder, np.ndarray) and new == old:
                    continue
                changed.append((holder, new))
                _refill(holder, old)
        return changed

    def is_shared(self, container: Any) -> bool:
        return id(container) in self._seen and type(container) is not tuple

    def random_states(self) -> list[Any]:
        return list(map(_random_state, self._generators))

    def rewind(self, states: list[Any]) -> bool:
        """Put the random generators back; whether one had been drawn from."""
        drawn = False
        for generator, old, new in zip(self._generators, states, self.random_states()):
            if not _same_random_state(old, new):
                drawn = True
                if isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = old
                else:
                    (getattr(generator, "setstate", None) or generator.set_state)(old)
        return drawn

    def fingerprint(self) -> int:
        """Changes with the surroundings, but not with the numbers that a schedule sets."""
        marks = []
        for holder, contents in self.holders:
            if id(holder) in self._settings:
                marks.append(hash(tuple(map(_setting_mark, contents))))
            elif contents and not isinstance(holder, np.ndarray):
                marks.append(hash(tuple(map(id, contents))))
        return hash(tuple(marks))


def _setting_mark(value: Any) -> int:
    kind = type(value)
    if kind in _SCHEDULED or (kind is tuple and all(type(item) is float for item in value)):
        return 0
    return id(value)


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _same_random_state(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return all(map(_same_random_state, old.values(), new.values()))
    return old.tobytes() == new.tobytes() if isinstance(old, np.ndarray) else bool(old == new)


@lru_cache(maxsize=256)
def _variables(kind: type) -> Variables:
    places: dict[tuple[int, str], tuple[Any, str]] = {}
    for base in kind.__mro__:
        if base.__module__.split(".")[0] in ("torch", "builtins", "abc") or "_unfused" in vars(
            base
        ):
            continue
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            if isinstance(member, types.FunctionType) and name != "__init__":
                found = _named_by(inspect.unwrap(member))
            else:
                found = [] if name.startswith(("__", "_abc_")) else [(base, name)]
            for owner, key in found:
                (value,) = Variables(((owner, key),)).read()
                if value is not _MISSING and not callable(value) and not _is_machinery(value):
                    places[id(owner), key] = (owner, key)
    return Variables(tuple(places.values()))


def _is_machinery(value: Any) -> bool:
    return isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")


def _named_by(function: Any) -> list[tuple[Any, str]]:
    if not isinstance(function, types.FunctionType):
        return []
    cells = [(cell, "cell_contents") for cell in function.__closure__ or () if _is_filled(cell)]
    return cells + [(function.__globals__, name) for name in _names(function.__code__)]


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _names(code: types.CodeType) -> Iterable[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return chain(code.co_names, *inner)
