"""The methods of dicts, lists, sets and deques, as calls of the hooks on their items."""

from collections import deque
from typing import Any

from truestep.fuse.recorder import Keywords
from truestep.fuse.watch import items, iteration, lending
from truestep.fuse.watch.items import find, put
from truestep.fuse.watch.members import python_method
from truestep.fuse.watch.notes import MISSING, Note, base_of
from truestep.fuse.watch.run import Run, hook


def call_method(run: Run, thing: Any, name: str, args: Any, kwargs: Keywords) -> Any:
    """Call a method of the container's built-in type, and not one that a subclass has."""
    note = run.shadow.note(thing)
    if isinstance(thing, dict) and name in _DICT_METHODS:
        return _DICT_METHODS[name](run, note, *args, **kwargs)
    if name in _METHODS:
        return _METHODS[name](run, thing, *args)
    if name in ("keys", "values", "items") and (owners := iteration.owners_of(run, note)):
        return run.shadow.fresh(tuple(getattr(base_of(note.view), name)(note.view)), owners[:])
    if name == "copy":
        owners, view = iteration.owners_of(run, note), note.read()
        return run.shadow.fresh(base_of(view).copy(view), owners and owners[:])
    return items.call_natively(run, thing, name, args, kwargs)


def _get(run: Run, note: Note, name: Any, default: Any = None) -> Any:
    value = items.find_if_any(run, note, name)
    return default if value is MISSING else value


def _setdefault(run: Run, note: Note, name: Any, default: Any = None) -> Any:
    if (value := find(run, note, name)) is MISSING:
        put(run, note, name, value := default)
    return value


def _pop(run: Run, note: Note, name: Any, default: Any = MISSING) -> Any:
    if (value := find(run, note, name)) is not MISSING:
        put(run, note, name, MISSING)
    elif (value := default) is MISSING:
        raise KeyError(name)
    return value


@hook
def contents(run: Run, thing: Any) -> Any:
    """A mapping or a sequence for native code that only takes its items out."""
    if isinstance(thing, dict) and not python_method(run, thing, "__iter__"):
        return lending.lend(run, thing, deeply=False)
    if python_method(run, thing, "keys"):
        names = iteration.collect_plain(run, run.invoke(type(thing).keys, (thing,)))
        return {name: items.get_item(run, thing, name) for name in names}
    if isinstance(thing, (list, tuple, deque, *iteration.WINDOWS)):
        return lending.lend(run, thing, deeply=False)
    return thing


def _update(run: Run, note: Note, other: Any = (), /, **more: Any) -> None:
    pairs = contents(run, other) if hasattr(other, "keys") else iteration.collect_plain(run, other)
    for name, value in dict(pairs, **more).items():
        put(run, note, name, value)


_DICT_METHODS: dict[str, Any] = {
    "get": _get,
    "setdefault": _setdefault,
    "pop": _pop,
    "update": _update,
}
_METHODS: dict[str, Any] = {
    "__getitem__": items.get_plainly,
    "__setitem__": items.set_plainly,
    "__delitem__": items.set_plainly,
    "__contains__": items.contains_plainly,
    "__len__": items.length,
    "__iter__": lambda run, thing: iteration.iterate(run, thing, is_native=True),
    "add": lambda run, thing, value: items.add_member(run, value, thing),
    "append": lambda run, thing, value: items.append(run, value, thing),
    "extend": lambda run, thing, values: items.extend(run, values, thing),
}
