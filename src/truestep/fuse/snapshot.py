"""A snapshot of all that a step can change beside the parameters' own state, to undo a run.

That is whatever is reached from the optimizer's attributes, its class's, and the global and
enclosing variables that its methods name, themselves or through helpers in their module. Of a
`torch.nn.Module` only its own attributes count, and the contents of its public containers.
"""

import inspect
import io
import random
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from truestep.engine import stepper_of
from truestep.fuse.changes import MISSING, OPAQUE, Variables, contents_of, refill
from truestep.fuse.errors import Unfusable
from truestep.fuse.structure import PLAIN, identical
from truestep.torch_internals.step_hooks import hook_tables

DEEPEST = 2  # objects within objects; containers and optimizers do not count
MOST_OBJECTS = 100_000

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_HOLDERS = (dict, list, set, deque)
_INERT = PLAIN | {torch.Tensor, torch.nn.Parameter}
_SCHEDULED = (int, float, torch.Tensor, np.float64, np.float32)


class Snapshot:
    """It also finds the optimizers that this one wraps, whose state counts as state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizers: list[Optimizer] = []
        self.states: list[dict[Any, Any]] = []
        self._holders: list[tuple[Any, list[Any]]] = []
        self._generators: list[Any] = [random, np.random]
        self._seen: set[int] = set()
        self._alive: list[Any] = []  # so that no id in it is used again
        self._settings: set[int] = set()  # holders whose numbers a schedule may change
        self._volatile: set[int] = set()  # places of holders that change all the time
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
        variables = _variables(type(optimizer))  # type: ignore[arg-type]
        self._seen.update([id(optimizer), id(state), *(id(group["params"]) for group in groups)])
        self._seen.update(map(id, hook_tables(optimizer)))
        self._settings.update(map(id, (vars(optimizer), *groups)))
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
            self._alive.append(thing)
            if len(seen) > MOST_OBJECTS:
                raise Unfusable("it holds too many Python objects to undo a recording")
            if isinstance(thing, (*_HOLDERS, Variables)):
                contents = contents_of(thing)
                self._holders.append((thing, contents))
            elif isinstance(thing, tuple):
                contents = list(thing)
            else:
                self._visit(thing, depth)
                continue
            if not _INERT.issuperset(map(type, contents)):
                pending += [(item, depth) for item in contents if type(item) not in _INERT]

    def _visit(self, thing: Any, depth: int) -> None:
        if isinstance(thing, torch.nn.Module):
            public = (item for name, item in vars(thing).items() if not name.startswith("_"))
            for holder in (vars(thing), *(x for x in public if isinstance(x, _HOLDERS))):
                self._volatile.add(len(self._holders))
                self._holders.append((holder, contents_of(holder)))
        elif isinstance(thing, (types.FunctionType, types.MethodType, partial)):
            if depth < DEEPEST:
                self._pending.append((_enclosed(thing), depth + 1))
        elif isinstance(thing, (*OPAQUE, io.IOBase)):
            return
        elif isinstance(thing, Optimizer):
            if depth == 0 and self._shares_parameters(thing):
                self._enter(thing)
        elif isinstance(thing, _GENERATORS):
            self._generators.append(thing)
        elif isinstance(thing, np.ndarray):
            if not thing.dtype.hasobject:
                self._holders.append((thing, contents_of(thing)))
        elif hasattr(type(thing), "__next__"):
            raise Unfusable(f"it holds a {type(thing).__name__}, which cannot be wound back")
        elif depth < DEEPEST:
            if hasattr(thing, "__dict__"):
                self._pending.append((vars(thing), depth + 1))
            if slots := getattr(type(thing), "__slots__", None):
                names = [slots] if isinstance(slots, str) else slots
                self._pending.append((Variables(tuple((thing, n) for n in names)), depth + 1))

    def _shares_parameters(self, other: Optimizer) -> bool:
        own = {id(p) for group in self.optimizers[0].param_groups for p in group["params"]}
        return any(id(p) in own for g in getattr(other, "param_groups", ()) for p in g["params"])

    def undo(self) -> list[tuple[Any, list[Any]]]:
        """Put everything back. Returns each holder that had changed, and what it held."""
        changed = []
        for holder, old in self._holders:
            new = contents_of(holder)
            if not identical(new, old):
                if isinstance(holder, np.ndarray) and new == old:
                    continue
                changed.append((holder, new))
                refill(holder, old)
        return changed

    def is_shared(self, container: Any) -> bool:
        """Whether a container in a parameter's state can also be reached from outside it."""
        return id(container) in self._seen and type(container) is not tuple

    def random_states(self) -> list[Any]:
        return list(map(_random_state, self._generators))

    def has_drawn_since(self, states: list[Any]) -> bool:
        return not all(map(_same_random_state, states, self.random_states()))

    def rewind(self, states: list[Any]) -> None:
        for generator, old, new in zip(self._generators, states, self.random_states()):
            if not _same_random_state(old, new):
                if isinstance(generator, np.random.Generator):
                    generator.bit_generator.state = old
                else:
                    (getattr(generator, "setstate", None) or generator.set_state)(old)

    def fingerprint(self) -> int:
        """Changes with the snapshot, but not with the numbers that a schedule sets."""
        marks = []
        for place, (holder, contents) in enumerate(self._holders):
            if id(holder) in self._settings or type(holder) is Variables:
                marks.append(hash(tuple(map(_setting_mark, contents))))
            elif contents and place not in self._volatile and type(holder) is not np.ndarray:
                marks.append(hash(tuple(map(id, contents))))
        return hash(tuple(marks))


def _setting_mark(value: Any) -> int:
    kind = type(value)
    if (
        kind is OrderedDict
        or kind in _SCHEDULED
        or (kind is tuple and all(type(item) is float for item in value))
    ):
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
    """A class's attributes, and the variables that its methods name."""
    places: dict[tuple[int, str], tuple[Any, str]] = {}
    followed: set[int] = set()
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("torch", "builtins", "abc") or "_unfused" in vars(base):
            continue
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            if isinstance(member, types.FunctionType) and name != "__init__":
                found = _named_by(inspect.unwrap(member), followed)
            else:
                found = [] if name.startswith(("__", "_abc_")) else [(base, name)]
            for owner, key in found:
                (value,) = Variables(((owner, key),)).read()
                if value is not MISSING and not callable(value) and not _is_machinery(value):
                    places[id(owner), key] = (owner, key)
    return Variables(tuple(places.values()))


def _enclosed(function: Any) -> tuple[Any, ...]:
    """What a callable carries with it."""
    if isinstance(function, partial):
        return function.func, function.args, function.keywords
    if isinstance(function, types.MethodType):
        return (function.__self__,)
    return Variables(tuple(_cells(function))), function.__defaults__


def _is_machinery(value: Any) -> bool:
    return isinstance(value, types.ModuleType) or hasattr(type(value), "__get__")


def _named_by(function: Any, followed: set[int]) -> list[tuple[Any, str]]:
    if not isinstance(function, types.FunctionType) or id(function) in followed:
        return []
    followed.add(id(function))
    names = tuple(_names(function.__code__))
    places = [*_cells(function), *((function.__globals__, name) for name in names)]
    for value in Variables(tuple(places)).read():
        if isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            places += _named_by(inspect.unwrap(value), followed)
        elif isinstance(value, type) and value.__module__ == function.__module__:
            places += [(value, name) for name in names if name in vars(value)]
    return places


def _cells(function: types.FunctionType) -> list[tuple[Any, str]]:
    filled = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    return [(cell, "cell_contents") for cell in filled]


def _names(code: types.CodeType) -> Iterable[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return chain(code.co_names, *inner)
