"""What native code gets in the place of the step's objects, and what it gives back."""

import copy
import gc
import logging
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from truestep.fuse.errors import POSITION
from truestep.fuse.numbers import Number
from truestep.fuse.recorder import Keywords
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import iteration
from truestep.fuse.watch.array_drafts import root_of
from truestep.fuse.watch.files import LaterFile
from truestep.fuse.watch.ledger import COUNTABLE
from truestep.fuse.watch.loops import Position
from truestep.fuse.watch.members import python_method
from truestep.fuse.watch.natives import is_watched
from truestep.fuse.watch.notes import BASES, copy_of
from truestep.fuse.watch.reasons import AS_A_WHOLE, SENDS_CHANGED, SENDS_TENSOR
from truestep.fuse.watch.run import Run
from truestep.fuse.watch.totals import Pending
from truestep.torch_internals import recording

INERT = PLAIN | {Number, torch.Tensor, torch.nn.Parameter}

_MOST_OBJECTS = 10_000
_NO_DATA = (
    types.GeneratorType,
    types.ModuleType,
    types.FunctionType,
    types.FrameType,
    logging.Logger,
    torch.Tensor,
)


def lend(run: Run, thing: Any, deeply: bool = True) -> Any:
    """An argument for native code that only reads it."""
    kind = type(thing)
    if kind in INERT:
        if run.recorder.stacks and (stack := run.notes.get(id(thing))) and stack.owners:
            run.loops.pay(AS_A_WHOLE)
        return thing
    if issubclass(kind, (*BASES, tuple)):
        note = run.shadow.note(thing)
        iteration.use_as_a_whole(run, note)
        view = run.shadow.lend(note)
        inside = _lend_inside(run, view) if deeply else view
        return view if inside is view else run.shadow.lend(note, inside)
    if kind is Pending:
        return thing.value
    if kind in iteration.WINDOWS:
        return iteration.through(run, thing)
    if kind is Position:
        run.loops.pay(POSITION)
    if issubclass(kind, np.ndarray):
        return current_array(run, thing)
    if issubclass(kind, type):
        return thing
    if hasattr(kind, "__next__"):
        return iteration.without_turns(run, iteration.iterate(run, thing))
    is_routine = callable(thing) and not python_method(run, thing, "__call__")
    if is_routine or any(_is_watched(run, thing, name) for name in ("__iter__", "__call__")):
        return Lent(run, thing)
    refuse_changed(run, [thing])
    return thing


def lend_to_read(run: Run, thing: Any) -> Any:
    """As `lend`. A list with a number from each parameter becomes that of the real numbers."""
    if type(thing) in (list, tuple) and Number in map(type, (note := run.shadow.note(thing)).view):
        owners, things = iteration.owners_of(run, note), note.read()
        if COUNTABLE.issuperset(map(type, things)) and run.ledger.is_over_parameters(
            things, owners
        ):
            return type(thing)(run.ledger.expanded(run.ledger.items_of(things, owners)))
    return lend(run, thing)


def holds_changes(run: Run, things: list[Any]) -> bool:
    """Whether native code could reach, from these objects, something that the step has changed."""
    pending = [thing for thing in things if type(thing) not in INERT]
    changed = run.shadow.changed_ids() | run.arrays.keys() if pending else set()
    seen: set[int] = set()
    while pending and changed:
        thing = pending.pop()
        if type(thing) in INERT or id(thing) in seen or isinstance(thing, _NO_DATA):
            continue
        seen.add(id(thing))
        if id(thing) in changed or len(seen) > _MOST_OBJECTS:
            return True
        if isinstance(thing, type):
            # Its methods may be run, and read its attributes and their globals.
            spaces = (getattr(member, "__globals__", None) for member in vars(thing).values())
            if not changed.isdisjoint(map(id, spaces)):
                return True
            pending += thing.__bases__
            continue
        pending += [type(thing), *gc.get_referents(thing)]
        if isinstance(thing, np.ndarray):
            pending.append(thing.base)
        elif type(thing).__dictoffset__:
            pending.append(vars(thing))
    return False


def refuse_changed(run: Run, things: list[Any]) -> None:
    if holds_changes(run, things):
        run.recorder.stop(SENDS_CHANGED)


def as_changed(run: Run, thing: Any) -> Any:
    """For native code that only looks: a deep copy with the step's changes, if there are any."""
    return run.invoke(copy.deepcopy, (thing,)) if holds_changes(run, [thing]) else thing


class Lent:
    """A function or an iterable in native code's hands. What that does to it is watched."""

    def __init__(self, run: Run, thing: Any) -> None:
        self._run, self.__wrapped__ = run, thing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.invoke(self.__wrapped__, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iteration.without_turns(self._run, iteration.iterate(self._run, self.__wrapped__))

    def __len__(self) -> int:
        return self._run.invoke(len, (self.__wrapped__,))

    def __getitem__(self, index: Any) -> Any:
        return self._run.invoke(operator.getitem, (self.__wrapped__, index))

    def __getattr__(self, name: str) -> Any:
        return self._run.invoke(getattr, (self.__wrapped__, name))

    def __bool__(self) -> bool:
        return self._run.invoke(bool, (self.__wrapped__,))

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is Lent else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)


def _is_watched(run: Run, thing: Any, name: str) -> bool:
    method = python_method(run, thing, name)
    return type(method) is types.FunctionType and is_watched(method)


def _lend_inside(run: Run, view: Any) -> Any:
    values = list(view.values() if isinstance(view, dict) else view)
    if isinstance(view, set):
        refuse_changed(run, values)
    if isinstance(view, set) or INERT.issuperset(map(type, values)):
        return view
    holders = (*BASES, tuple, np.ndarray, Position, Pending)
    refuse_changed(run, [each for each in values if not isinstance(each, (*holders, type))])
    lent = [lend(run, each) if isinstance(each, holders) else each for each in values]
    return view if all(a is b for a, b in zip(lent, values)) else refilled(view, lent)


def refilled(container: Any, values: list[Any]) -> Any:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), values)
    new = copy_of(container)
    for place, value in zip(list(new) if isinstance(new, dict) else range(len(new)), values):
        new[place] = value
    return new


def frozen(run: Run, thing: Any) -> Any:
    """A value as it is now, for a call that is made later or outside of the shadow."""
    if type(thing) is Pending:
        return thing.value
    if run.recorder.symbol_of(thing) or id(thing) in run.recorder.stacks:
        if type(thing) is Number:
            run.recorder.need_value()
        run.recorder.stop(SENDS_TENSOR)
    if isinstance(thing, torch.Tensor):
        now = run.recorder.present(thing)
        with recording.natively():
            return now.clone() if now.numel() == 1 else now
    if isinstance(thing, np.ndarray):
        return current_array(run, thing).copy()
    if type(thing) is not Position and not isinstance(thing, (*BASES, tuple)):
        if run.shadow.is_fresh(thing) and type(thing) is not LaterFile:
            run.sent.append(thing)
        return thing
    view = lend(run, thing, deeply=False)
    if isinstance(view, set):
        return set(view)
    values = view.values() if isinstance(view, dict) else view
    return refilled(view, [frozen(run, each) for each in values])


def noted(run: Run, result: Any, may_be_new: bool = True) -> Any:
    """Take what native code has returned. If nothing else holds it, it is noted as new."""
    kind = type(result)
    if kind in INERT or kind is tuple:
        return result
    if kind is Lent:
        return result.__wrapped__
    if id(result) in run.notes:
        return run.notes[id(result)].thing
    if may_be_new and sys.getrefcount(result) <= _references(None, []):
        return run.made_iterator(result) if hasattr(kind, "__next__") else run.shadow.fresh(result)
    return result


def _references(run: None, result: Any) -> int:
    """The count for an argument that nothing else holds. `torch.compile` can change it."""
    return sys.getrefcount(result)


def current_array(run: Run, array: np.ndarray) -> np.ndarray:
    root = root_of(array)
    if note := run.notes.get(id(root)):
        note.read()
    elif run.recorder.early is not None:
        run.recorder.early.append(root)
    if (draft := run.arrays.get(id(root))) is None:
        return array
    return draft.current(array)


def call_purely(run: Run, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    options = {name: lend(run, value) for name, value in kwargs.items()}
    return noted(run, function(*[lend_to_read(run, x) for x in args], **options))
