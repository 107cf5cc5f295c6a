"""The hooks on the items of containers. `methods.py` serves the calls of their methods."""

import operator
from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch

from truestep.fuse.errors import KEEPS_LIST, NEIGHBOUR, POSITION
from truestep.fuse.recorder import Keywords
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import arrays, effects, iteration, lending
from truestep.fuse.watch.loops import Owners, Position, is_same, is_uniform, summary
from truestep.fuse.watch.members import python_method
from truestep.fuse.watch.notes import BASES, MISSING, Closed, Draft, Note, Owned, States, base_of
from truestep.fuse.watch.reasons import (
    ADDS_KEYS,
    AS_A_WHOLE,
    CHANGES_SHARED,
    IDENTITY,
    OTHER_KEY,
    UNCOPIABLE,
    UNLIKE_LISTS,
)
from truestep.fuse.watch.run import Run, hook
from truestep.fuse.watch.tensors import torch_call
from truestep.fuse.watch.totals import real

_READERS = frozenset(
    {"index", "count", "keys", "values", "items", "union", "intersection", "difference"}
    | {"symmetric_difference", "isdisjoint", "issubset", "issuperset", "__reversed__"}
    | {"__repr__", "__eq__", "__ne__", "__reduce__", "__reduce_ex__", "__sizeof__"}
)


def key(run: Run, value: Any) -> Any:
    """Check a value that is about to be hashed, or compared with others by identity."""
    if type(value := real(value)) not in PLAIN and run.loops.is_sample:
        if isinstance(value, torch.Tensor) or type(run.notes.get(id(value))) in (Owned, Closed):
            run.loops.pay(IDENTITY)
        if isinstance(value, (tuple, list, set, frozenset)):
            for item in lending.lend(run, value):
                key(run, item)
    return value


@hook
def made(run: Run, thing: Any) -> Any:
    if thing and type(thing) in (set, dict) and not PLAIN.issuperset(map(type, thing)):
        for each in thing:
            key(run, each)
    return run.shadow.fresh(thing)


# Dicts.


def _table(run: Run, note: Note, name: Any, writes: bool = False) -> Any:
    """Where a dict's item is, if the dict is one with parameters for keys. None for any other."""
    is_keyed = type(note) is States
    if type(note) is Note and run.loops.is_sample and isinstance(name, torch.Tensor):
        is_keyed = bool(note.owners or not note.read()) and note.born is None
    if not is_keyed or not isinstance(name, torch.Tensor):
        key(run, name)
        return None
    loops, symbol = run.loops, run.recorder.known.get(id(name))
    if symbol is None or symbol.owner.parameter_id != id(name):
        loops.pay(IDENTITY)
    elif symbol.owner is not loops.owner and (writes or loops.turn or type(note) is Note):
        loops.pay(NEIGHBOUR)
    if writes:
        loops.note_computing()
    return note.view


def find(run: Run, note: Note, name: Any) -> Any:
    if type(name) is not str and (table := _table(run, note, name)) is not None:
        return dict.get(table, name, MISSING)
    if isinstance(note, Draft):
        value = dict.get(note.added if name in (note.added or ()) else note.view, name, MISSING)
        if run.early is not None:
            run.early.append((note.thing, name, value))
        return value
    return dict.get(note.read(), name, MISSING)


def find_if_any(run: Run, note: Note, name: Any) -> Any:
    """As `find`. To look for a parameter in an empty dict from outside tells none apart."""
    is_empty = type(name) is not str and type(note) is Draft and not (note.view or note.added)
    if not is_empty:
        return find(run, note, name)
    note.read()
    return MISSING


def put(run: Run, note: Note, name: Any, value: Any, is_attribute: bool = False) -> None:
    """Set a dict's item, or with `MISSING` delete it."""
    table = None if type(name) is str else _table(run, note, name, writes=True)
    if type(note) is Draft:
        run.shadow.note_stored(value)
    if table is None and note.owners:
        run.loops.pay(OTHER_KEY)
    is_keyed = table is not None and type(note) is Note
    if type(note) is States and name not in note.view:
        note.inserted.append(name)
    if table is None and type(note) is Owned:
        table = note.write()
    elif table is None:
        old = find(run, note, name) if run.loops.turn else value
        changes = old is not value and _differs(run, note, old, value)
        reason = ADDS_KEYS if old is MISSING and not is_attribute else CHANGES_SHARED
        table = note.view if type(note) is States else None
        if table is None and value is not MISSING:
            table = note.additions()
        if table is None:
            table = note.write(changes, (name, value), reason)
        elif changes:
            _note_addition(run, (name, value), reason)
    if value is MISSING:
        base_of(table).__delitem__(table, name)
    else:
        base_of(table).__setitem__(table, name, value)
    if is_keyed:
        note.owners, note.appended_in = iteration.key_owners(run, note), run.loops.turn


def _differs(run: Run, note: Note, old: Any, new: Any) -> bool:
    return run.loops.differs(old, new) if note.born is None else not is_same(old, new)


def _note_addition(run: Run, value: Any, reason: str = CHANGES_SHARED) -> None:
    run.loops.changed(run.loops.turn, value, reason)
    run.loops.note_computing()


def _missing(run: Run, thing: Any, note: Note, name: Any) -> Any:
    if method := python_method(run, thing, "__missing__"):
        return run.invoke(method, (thing, name))
    if not isinstance(thing, defaultdict) or thing.default_factory is None:
        raise KeyError(name)
    put(run, note, name, value := run.invoke(thing.default_factory, ()))
    return value


# Lists whose items have owners.


def _place(run: Run, note: Note, index: Any, writes: bool) -> Any:
    """The index into a sequence's view."""
    loops, owners = run.loops, iteration.owners_of(run, note)
    if type(index) is Position:
        if index.owners[index.place] is not loops.owner:
            loops.pay(NEIGHBOUR)
        if owners == index.owners:
            return index.place
        if owners or not is_uniform(note.read(), index.owners):
            loops.pay(UNLIKE_LISTS if owners else POSITION)
        if not writes:
            return 0
        if type(note) is not Note or note.born is not None:
            loops.pay(POSITION)
        del note.view[len(index.owners) :]  # as made by `[None] * len(params)`
        note.owners = index.owners[:]
        return index.place
    # The first and the last are in the sample, and a look at their dtype or device is harmless.
    is_end = type(index) is int and index in (0, -1)
    if owners and (writes or not (is_end and isinstance(note.view[index], (torch.Tensor, int)))):
        loops.pay(POSITION)
    if owners:
        loops.log.append(summary(note.view[index]))
    return index


def _get_from_sequence(run: Run, thing: Any, note: Note, index: Any) -> Any:
    if type(index) is slice and (owners := iteration.owners_of(run, note)):
        if index.start is not None or index.stop is not None or index.step not in (None, 1, -1):
            run.loops.pay(POSITION)
        return run.shadow.fresh(note.view[index], owners[index])
    if type(note) is Draft and note.added and type(thing) is list:
        # The end of a long history, without a copy of the rest.
        is_tail = type(index) is slice and index.stop is None and index.step is None
        start = index.start if is_tail else index
        if type(start) is int and start < 0:
            item = (thing[start:] + note.added)[index]
            return run.shadow.fresh(item) if is_tail else item
    if type(index) is Position or note.owners or note.born is not run.loops.owner:
        index = _place(run, note, index, False)
    base = tuple if isinstance(thing, tuple) else base_of(thing)
    item = base.__getitem__(note.read(), index)
    return run.shadow.fresh(item) if type(index) is slice and type(item) is list else item


@hook
def append(run: Run, value: Any, thing: Any) -> None:
    _add(run, run.shadow.note(thing), [value], None)


@hook
def extend(run: Run, values: Any, thing: Any) -> None:
    _add(run, run.shadow.note(thing), *iteration.collect(run, values))


def _add(run: Run, note: Note, values: list[Any], owners: Owners | None) -> None:
    loops = run.loops
    for value in values if type(note) is Draft else ():
        run.shadow.note_stored(value)
    if type(note) is Note and type(note.read()) is list and note.born is None:
        if owners or note.owners or loops.owner is not None:
            known: Owners = note.owners or [None] * len(note.view)
            note.owners = known + (owners or [loops.owner] * len(values))
            note.appended_in = loops.turn
            loops.note_computing()
        note.view.extend(values)
    elif owners:
        loops.pay(AS_A_WHOLE if type(note) is Note else KEEPS_LIST)
    elif (added := note.additions()) is not None:
        if type(note) is Draft:
            _note_addition(run, values)
        added.extend(values)
    else:
        view = note.write(True, values)
        base_of(view).extend(view, values)


@hook
def as_tuple(run: Run, items: Any) -> tuple[Any, ...]:
    values, owners = iteration.collect(run, items)
    return run.shadow.fresh(tuple(values), owners) if owners else tuple(values)


# Subscripts.


@hook
def get_item(run: Run, thing: Any, index: Any) -> Any:
    if type(thing) is dict:  # most are, so the way is kept short
        value = find(run, run.notes.get(id(thing)) or run.shadow.note(thing), index)
        if value is not MISSING:
            return value
    elif method := python_method(run, thing, "__getitem__"):
        return run.invoke(method, (thing, index))
    return get_plainly(run, thing, index)


def get_plainly(run: Run, thing: Any, index: Any) -> Any:
    kind = type(thing)
    if issubclass(kind, dict):
        value = find(run, note := run.shadow.note(thing), index)
        return _missing(run, thing, note, index) if value is MISSING else value
    if issubclass(kind, (list, tuple, deque)) and kind is not torch.Size:
        return _get_from_sequence(run, thing, run.shadow.note(thing), index)
    if issubclass(kind, np.ndarray):
        return arrays.call(run, operator.getitem, (thing, index), {})
    if owners := stack_owners(run, thing):
        return run.recorder.stacks[id(thing)][_place_in_stack(run, owners, index)]
    if kind in iteration.WINDOWS:
        thing = iteration.through(run, thing)
    return thing[index if issubclass(kind, torch.Tensor) else key(run, index)]


def stack_owners(run: Run, thing: Any) -> Owners | None:
    """The owners of a tensor's elements, if it has one for each parameter."""
    note = run.notes.get(id(thing)) if type(run.recorder.stacks.get(id(thing))) is list else None
    return note.owners if note else None


def _place_in_stack(run: Run, owners: Owners, index: Any) -> int:
    if type(index) is not Position or index.owners != owners:
        run.loops.pay(POSITION)
    return int(index.place)


@hook
def set_item(run: Run, value: Any, thing: Any, index: Any) -> None:
    name = "__delitem__" if value is MISSING else "__setitem__"
    if type(thing) is not dict and (method := python_method(run, thing, name)):
        run.invoke(method, (thing, index) if value is MISSING else (thing, index, value))
    else:
        set_plainly(run, thing, index, value)


@hook
def add_item(run: Run, name: Any, value: Any, thing: Any) -> None:
    put(run, run.shadow.note(thing), name, value)


@hook
def delete_item(run: Run, thing: Any, index: Any) -> None:
    set_item(run, MISSING, thing, index)


def set_plainly(run: Run, thing: Any, index: Any, value: Any = MISSING) -> None:
    function: Any = operator.delitem if value is MISSING else operator.setitem
    operands = (thing, index) if value is MISSING else (thing, index, value)
    if isinstance(thing, dict):
        put(run, run.shadow.note(thing), index, value)
    elif isinstance(thing, (list, deque)):
        note = run.shadow.note(thing)
        if value is MISSING or type(index) is slice:
            call_natively(run, thing, f"__{function.__name__}__", operands[1:], {})
            return
        place = _place(run, note, index, True)
        if type(note) is Draft:
            run.shadow.note_stored(value)
        if iteration.owners_of(run, note) and type(note) is Note:
            run.loops.note_computing()
            note.view[place] = value
        else:
            old = base_of(thing).__getitem__(note.read(), place)
            base_of(thing).__setitem__(
                note.write(_differs(run, note, old, value), value), place, value
            )
    elif isinstance(thing, torch.Tensor):
        torch_call(run, function, operands, {})
    elif isinstance(thing, np.ndarray):
        arrays.call(run, function, operands, {}, [thing])
    elif type(thing) in PLAIN or isinstance(thing, tuple):
        function(*operands)  # raises
    else:
        if isinstance(thing, (np.void, np.flatiter)):
            run.recorder.stop(UNCOPIABLE)
        effects.outside_call(run, function, operands, {}, False)


@hook
def contains(run: Run, is_negated: bool, value: Any, thing: Any) -> bool:
    if type(thing) is not dict and (method := python_method(run, thing, "__contains__")):
        return bool(run.invoke(method, (thing, value))) != is_negated
    return contains_plainly(run, thing, value) != is_negated


def contains_plainly(run: Run, thing: Any, value: Any) -> bool:
    if not isinstance(thing, (*BASES, tuple)):
        return key(run, value) in lending.lend(run, thing)
    note = run.shadow.note(thing)
    if isinstance(thing, dict):
        return find_if_any(run, note, value) is not MISSING
    iteration.use_as_a_whole(run, note)
    view = note.read()
    base = tuple if isinstance(view, tuple) else base_of(view)
    if python_method(run, value, "__eq__"):  # which is about to run unwatched
        lending.refuse_changed(run, [value, *base.__iter__(view)])
    return base.__len__(view) > 0 and bool(base.__contains__(view, key(run, value)))


def length(run: Run, thing: Any, is_exact: bool = True) -> int:
    """A container's length. Without `is_exact`, the caller only asks whether it is 0."""
    note, loops = run.shadow.note(thing), run.loops
    if type(note) is States and loops.is_sample and not loops.turn:
        return loops.count(iteration.key_owners(run, note))
    if type(note) is Draft and type(note.added) is list and type(thing) is list:
        return len(thing) + len(note.added)
    view = note.read()
    if owners := iteration.owners_of(run, note):
        if is_exact:
            return loops.count(owners)
        loops.log.append(True)
    return int((tuple if isinstance(view, tuple) else base_of(view)).__len__(view))


def call_natively(run: Run, thing: Any, name: str, args: Any, kwargs: Keywords) -> Any:
    """A method of the built-in type, which gets the container as a whole."""
    note = run.shadow.note(thing)
    iteration.use_as_a_whole(run, note)
    if name == "__setitem__" and type(args[0]) is slice:
        args = (args[0], lending.lend(run, iteration.collect_plain(run, args[1]), deeply=False))
    elif name not in ("insert", "appendleft"):
        args = [key(run, lending.lend(run, each)) for each in args]
        kwargs = {keyword: lending.lend(run, each) for keyword, each in kwargs.items()}
    view = run.shadow.lend(note) if name in _READERS else note.write()
    if name in ("sort", "index", "count", "remove", "__eq__", "__ne__") and not kwargs.get("key"):
        lending.lend(run, thing)  # its items will be compared
    return lending.noted(run, getattr(base_of(view), name)(view, *args, **kwargs), name != "pop")


@hook
def add_member(run: Run, value: Any, thing: Any) -> None:
    note = run.shadow.note(thing)
    if (added := note.additions()) is None:
        set.add(note.write(key(run, value) not in note.read(), value), value)
    elif key(run, value) not in added and value not in note.thing:
        _note_addition(run, value)
        added.add(value)
