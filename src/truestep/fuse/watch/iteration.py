"""Iterating while a step is watched: a list whose items have owners gives each its turn."""

import gc
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from truestep.fuse.errors import CARRIES
from truestep.fuse.watch.loops import Owners
from truestep.fuse.watch.members import python_method
from truestep.fuse.watch.notes import BASES, Note, States, base_of
from truestep.fuse.watch.reasons import (
    AS_A_WHOLE,
    INTERLEAVED,
    OUTSIDE_ITERATOR,
    STATE_ORDER,
    UNFINISHED,
    WHOLE_STATE,
)
from truestep.fuse.watch.run import Run, hook

_TABLES: tuple[Any, ...] = ({}, OrderedDict())
WINDOWS: set[type] = {type(view) for t in _TABLES for view in (t.keys(), t.values(), t.items())}
WINDOWS.add(types.MappingProxyType)


class Walk:
    """An iterator over items with owners. Until it starts, `zip` and `enumerate` can take it."""

    __slots__ = ("_turns", "items", "owners", "run")

    def __init__(self, run: Run, items: Iterable[Any], owners: Owners) -> None:
        self.run, self.items, self.owners = run, items, owners
        self._turns: Iterator[Any] | None = None
        run.made_iterator(self)

    def __iter__(self) -> "Walk":
        return self

    def __next__(self) -> Any:
        if self._turns is None:
            self._turns = self.run.made_iterator(self.run.loops.over(self.items, self.owners))
        return next(self._turns)

    def take(self) -> Iterable[Any]:
        """Its items without their turns. It is used up."""
        if self._turns is not None:
            self.run.loops.pay(INTERLEAVED)
        self._turns = iter(())
        return self.items


def key_owners(run: Run, note: Note) -> Owners:
    return [symbol.owner if symbol else None for symbol in map(run.recorder.symbol_of, note.view)]


def use_as_a_whole(run: Run, note: Note) -> None:
    """The step pays if the container has items for parameters, whatever their order."""
    if type(note) is States and run.loops.is_sample and note.view:
        run.loops.pay(WHOLE_STATE)
    if owners_of(run, note):
        run.loops.pay(AS_A_WHOLE)


def owners_of(run: Run, note: Note) -> Owners | None:
    """The owners of a container's items. The step pays if its loop is still filling it."""
    loop = run.loops.loop
    if type(note) is States and run.loops.is_sample:
        if loop is not None:
            run.loops.pay(WHOLE_STATE)
        if not run.surroundings.is_in_order(note.thing):
            run.loops.pay(STATE_ORDER)
        return key_owners(run, note)
    if type(note) is Note:
        note.read()
    if note.owners and loop is not None and note.appended_in >= loop.first_turn:
        run.loops.pay(UNFINISHED)
    return note.owners


@hook
def iterate(run: Run, thing: Any, is_native: bool = False) -> Any:
    kind = type(thing)
    if kind is not list and not is_native:
        if method := python_method(run, thing, "__iter__"):
            return advancing(run, run.invoke(method, (thing,)))
        if not hasattr(kind, "__iter__") and python_method(run, thing, "__getitem__"):
            return run.made_iterator(_by_index(run, thing))
    if issubclass(kind, torch.Tensor) and id(thing) in run.recorder.stacks:
        thing, kind = run.invoke(torch.Tensor.unbind, (thing,)), tuple
    if issubclass(kind, (*BASES, tuple)):
        note = run.shadow.note(thing)
        if owners := owners_of(run, note):
            return Walk(run, iter(note.view), owners)
        base = tuple if issubclass(kind, tuple) else base_of(thing)
        return run.made_iterator(base.__iter__(note.live()))
    if kind is np.ndarray:
        return run.made_iterator(
            run.invoke(np.ndarray.__getitem__, (thing, row)) for row in range(len(thing))
        )
    if hasattr(kind, "__next__"):
        return advancing(run, thing)
    return run.made_iterator(iter(through(run, thing) if kind in WINDOWS else thing))


def advancing(run: Run, iterator: Any) -> Any:
    """Check an iterator that the step is about to advance, and give the one to use."""
    if method := python_method(run, iterator, "__next__"):
        return run.made_iterator(_by_calls(run, method, iterator))
    born = run.iterators.get(id(iterator))
    if born is None:
        run.recorder.stop(OUTSIDE_ITERATOR.naming(type(iterator).__name__))
    if run.loops.turn not in (0, born):
        run.loops.pay(CARRIES)
    return iterator


def _by_calls(run: Run, method: Any, iterator: Any) -> Iterator[Any]:
    while True:
        try:
            yield run.invoke(method, (iterator,))
        except StopIteration:
            return


def _by_index(run: Run, thing: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            yield run.invoke(type(thing).__getitem__, (thing, index))
        except IndexError:
            return
        index += 1


def without_turns(run: Run, iterator: Iterator[Any], reason: str = AS_A_WHOLE) -> Iterator[Any]:
    """The iterator for native code, which may count its items. So none may be a parameter's."""
    loops, turn = run.loops, run.loops.turn
    for item in iterator:
        if loops.turn != turn:
            loops.pay(reason)
        yield item
        turn = loops.turn


@hook
def unpack(run: Run, thing: Any) -> Any:
    if type(thing) is tuple and id(thing) not in run.notes and len(thing) < 4:
        return thing
    iterator = iterate(run, thing)
    return without_turns(run, iterator) if run.loops.is_sample else iterator


def collect(run: Run, thing: Any) -> tuple[list[Any], Owners | None]:
    """All items, and their owners if they have any."""
    iterator, loops = iterate(run, thing), run.loops
    if type(iterator) is Walk:
        items = list(iterator.take())
        return items, iterator.owners[: len(items)]
    if loops.turn or not loops.is_sample:
        return list(iterator), None
    items, owners = [], []
    for item in iterator:
        items.append(item)
        owners.append(loops.owner)
    return items, owners if any(owners) else None


def collect_plain(run: Run, values: Any) -> list[Any]:
    """A new list of the items, which must have no owners."""
    items, owners = collect(run, values)
    if owners:
        run.loops.pay(AS_A_WHOLE)
    return run.shadow.fresh(items)


def through(run: Run, window: Any) -> Any:
    """A view of a dict, or a proxy for one, as it is with the step's writes."""
    table = gc.get_referents(window)[0]
    if not isinstance(table, dict):
        return window
    use_as_a_whole(run, note := run.shadow.note(table))
    view = run.shadow.lend(note)
    if type(window) is types.MappingProxyType:
        return types.MappingProxyType(view)
    return getattr(view, type(window).__name__.partition("_")[2])()
