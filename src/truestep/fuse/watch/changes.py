"""What a run of a step has done outside of its parameters' state, to be done once, for good.

Only what the step has changed is written, so what another thread has written meanwhile stays.
"""

import types
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from inspect import getattr_static
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.fuse.errors import KEEPS_LIST, LEAK, POSITION, NeedsValues
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN, same
from truestep.fuse.symbols import Memory, Symbol
from truestep.fuse.watch.attributes import store
from truestep.fuse.watch.deferred import Deferred
from truestep.fuse.watch.effects import outside_call
from truestep.fuse.watch.files import LaterFile
from truestep.fuse.watch.lending import Lent
from truestep.fuse.watch.loops import Position
from truestep.fuse.watch.notes import Draft, Note, Owned, States, base_of
from truestep.fuse.watch.reasons import (
    KEEPS_CALLBACK,
    KEEPS_ITERATOR,
    KEEPS_PARAMETERS,
    SHARED_STATE,
)
from truestep.fuse.watch.run import Run
from truestep.fuse.watch.totals import Pending

Edit = tuple[Callable[..., Any], tuple[Any, ...]]  # its first argument is what it changes


class Changes(NamedTuple):
    edits: list[Edit]
    output: list[Deferred]
    result: Any  # what the step has returned

    def apply(self) -> None:
        for function, arguments in self.edits:
            function(*arguments)

    def equals(self, other: "Changes") -> bool:
        return _alike(tuple(self), tuple(other))


def changes_of(run: Run, result: Any, in_state: set[int]) -> Changes:
    """The run's changes. `in_state` has the ids of the containers and memories in the state."""
    keeper = _Keeper(run, in_state)
    for draft in run.shadow.drafts if run.recorder.has_guessed else ():
        _settle_totals(draft)
    edits = [(edit, (thing, *map(keeper.kept, rest))) for edit, thing, *rest in edits_of(run)]
    for thing in run.sent if run.deferred else ():
        keeper.kept(thing)
    return Changes(edits, run.deferred, keeper.kept(result))


def _settle_totals(draft: Draft) -> None:
    """A total may come to the very object that it replaces, which is then no change."""
    view = draft.view
    if view is not draft.base and view is not draft.thing and isinstance(view, (dict, list)):
        for key, item in list(view.items() if isinstance(view, dict) else enumerate(view)):
            if type(item) is Pending:
                view[key] = item.value


def edits_of(run: Run) -> Iterator[tuple[Any, ...]]:
    for draft in run.shadow.drafts:
        yield from _edits_of_container(run, draft)
    for (_, name), (thing, value) in run.shadow.places.items():
        if run.ledger.differences.pairs:
            run.ledger.differences.refuse_replacing(getattr_static(thing, name, None), value)
        yield store, thing, name, value
    for array in run.arrays.values():
        for function, args, kwargs in array.writes:
            yield _call, function, args, tuple(kwargs.items())
    for tensor, value in run.recorder.drafts.values():
        yield _fill, tensor, value


def _edits_of_container(run: Run, draft: Draft) -> Iterator[tuple[Any, ...]]:
    thing, old, new = draft.thing, draft.base, draft.view
    if type(draft) is States:
        new = {key: item for key, item in new.items() if id(key) not in run.recorder.known}
    if old is None:
        old, new = type(draft.added or [])(), draft.added
    if new is None or new is old:
        return
    if isinstance(new, dict):
        kept = [key for key in old if key in new]
        in_order = next((i for i, (a, b) in enumerate(zip(kept, new)) if a is not b), len(kept))
        removed = (*(key for key in old if key not in new), *kept[in_order:])
        moved = islice(new.items(), in_order, None)
        changed = (*((k, new[k]) for k in kept[:in_order] if new[k] is not old[k]), *moved)
        for key, value in changed if run.ledger.differences.pairs else ():
            run.ledger.differences.refuse_replacing(old.get(key), value)
        if removed or changed:
            yield _edit_dict, thing, removed, changed
    elif isinstance(new, set):
        if new != old:
            yield _edit_set, thing, tuple(old - new), tuple(new - old)
    elif len(new) < len(old) or not all(map(is_, old, new)):
        yield _edit_sequence, thing, len(old), tuple(new)
    elif len(new) > len(old):
        yield base_of(thing).extend, thing, tuple(islice(new, len(old), None))


def _edit_dict(table: Any, removed: Any, changed: Any) -> None:
    base = base_of(table)
    for key in removed:
        base.pop(table, key, None)
    for key, value in changed:
        base.__setitem__(table, key, value)


def _edit_set(values: Any, removed: Any, added: Any) -> None:
    set.difference_update(values, removed)
    set.update(values, added)


def _edit_sequence(values: Any, count: int, new: Any) -> None:
    if isinstance(values, list):
        list.__setitem__(values, slice(count), new)
        return
    for _ in range(min(count, len(values))):
        deque.popleft(values)
    deque.extendleft(values, reversed(new))


def _call(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **dict(kwargs))


def _fill(tensor: torch.Tensor, value: torch.Tensor) -> None:
    tensor.detach().copy_(value.reshape(tensor.shape))


class _Keeper:
    """Makes sure that what outlasts the run holds nothing that exists only for the run."""

    def __init__(self, run: Run, in_state: set[int]) -> None:
        self._run, self._in_state = run, in_state
        self._seen: set[int] = set()
        self._copies: dict[Memory, torch.Tensor] = {}

    def kept(self, thing: Any) -> Any:
        """What to keep in its place. If it cannot be kept, the line that stored it is blamed."""
        if type(thing) in PLAIN:
            return thing
        recorder, outer = self._run.recorder, self._run.recorder.blamed
        recorder.blamed = self._run.shadow.stored_at.get(id(thing), outer)
        thing = self._final(thing)
        recorder.blamed = outer
        return thing

    def _final(self, thing: Any) -> Any:
        kind, run, recorder = type(thing), self._run, self._run.recorder
        if kind is Pending:
            return thing.value
        note, symbol = run.notes.get(id(thing)), recorder.known.get(id(thing))
        if isinstance(note, Owned) or (symbol and symbol.owner.parameter_id == id(thing)):
            run.loops.pay(KEEPS_PARAMETERS)
        elif symbol or kind is Number or id(thing) in recorder.stacks:
            return self._measured(thing, symbol)
        elif kind is torch.Tensor and run.ledger.tensors:
            run.ledger.settle_tensor(thing)
        if kind is Position or (type(note) is Note and note.owners):
            run.loops.pay(POSITION if kind is Position else KEEPS_LIST)
        if kind is Lent:
            recorder.stop(KEEPS_CALLBACK)
        if kind is LaterFile:
            outside_call(run, open, (), {}, False)
        if id(thing) in run.iterators and hasattr(kind, "__next__"):
            recorder.stop(KEEPS_ITERATOR)
        if id(thing) in self._in_state:
            recorder.stop(SHARED_STATE.naming(kind.__name__))
        if isinstance(thing, tuple):
            values = list(map(self.kept, thing))
            return thing if all(map(is_, values, thing)) else tuple.__new__(kind, values)
        if type(note) is Note and id(thing) not in self._seen:
            self._seen.add(id(thing))
            self._look_inside(thing)
        return run.shadow.real(thing)

    def _measured(self, thing: Any, symbol: Symbol | None) -> torch.Tensor:
        """A single number of a parameter's as a real tensor, unless the state holds it too."""
        recorder = self._run.recorder
        if type(thing) is not Number:
            if not (symbol and recorder.is_single(thing)) or symbol.memory.field is not None:
                recorder.stop(LEAK)
            if id(symbol.memory) in self._in_state:
                recorder.stop(LEAK)
        if symbol is None or not recorder.is_measuring:
            recorder.stop(LEAK, NeedsValues)
        if symbol.memory not in self._copies:
            self._copies[symbol.memory] = recorder.real_copy(symbol)
        return self._copies[symbol.memory]

    def _look_inside(self, thing: Any) -> None:
        if isinstance(thing, (dict, list, deque)):
            base = base_of(thing)
            keys: Any = list(dict.keys(thing)) if isinstance(thing, dict) else range(len(thing))
            for key in keys:
                base.__setitem__(thing, self.kept(key), self.kept(base.__getitem__(thing, key)))
        elif isinstance(thing, (set, frozenset)):
            self._require_final(tuple(thing))
        if type(thing).__dictoffset__ and not isinstance(thing, (type, torch.Tensor)):
            self._look_inside(vars(thing))
        self._require_final(tuple(_hidden_parts(thing)))

    def _require_final(self, parts: tuple[Any, ...]) -> None:
        """Check parts that cannot be replaced where they are, such as the members of a set."""
        if Pending in map(type, parts):
            self._run.recorder.stop(LEAK, NeedsValues)
        if any(map(self._run.recorder.symbol_of, parts)) and self._run.recorder.is_measuring:
            self._run.recorder.stop(LEAK)
        self.kept(parts)


def _hidden_parts(thing: Any) -> Iterator[Any]:
    """What an object holds in slots, a function in its cells, or a `partial` as arguments."""
    if type(thing) is types.FunctionType:
        yield from (c.cell_contents for c in thing.__closure__ or () if c != types.CellType())
        yield thing.__defaults__
    elif type(thing) is types.MethodType:
        yield thing.__self__
    elif type(thing) is partial:
        yield from (thing.func, *thing.args, *thing.keywords.values())
    for base in type(thing).__mro__:
        if "__slots__" in vars(base):
            slots = [x for x in vars(base).values() if type(x) is types.MemberDescriptorType]
            yield from (getattr(thing, slot.__name__, None) for slot in slots)


def _parts(thing: Any) -> list[Any] | None:
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    if isinstance(thing, (list, tuple, deque, set, frozenset)):
        return list(thing)
    if type(thing) is types.FunctionType:
        return [thing.__code__, *_hidden_parts(thing)]
    if type(thing) is types.BuiltinMethodType:
        return [thing.__name__, thing.__self__]
    if type(thing) is types.MethodType:
        return [thing.__func__, thing.__self__]
    if type(thing).__dictoffset__ or hasattr(type(thing), "__slots__"):
        return [getattr(thing, "__dict__", None), *_hidden_parts(thing)]
    return None


def _alike(left: Any, right: Any, depth: int = 0) -> bool:
    if left is right:
        return True
    if type(left) is not type(right) or depth > 32:
        return False
    if type(left) in PLAIN:
        return same(left, right)
    if isinstance(left, (torch.Tensor, np.ndarray)):
        if isinstance(left, np.ndarray) and left.base is not None and left.base is right.base:
            return bool(left.__array_interface__ == right.__array_interface__)
        return bool(left.dtype == right.dtype) and repr(left.tolist()) == repr(right.tolist())
    a, b = _parts(left), _parts(right)
    if a is None or b is None:
        return bool(left == right)
    return len(a) == len(b) and all(_alike(x, y, depth + 1) for x, y in zip(a, b))
