"""The hooks on attributes and variables. They follow Python's own rules, through the shadow."""

import builtins
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from truestep.engine import PLAIN_TYPES
from truestep.fuse.watch import effects, items, lending
from truestep.fuse.watch.files import LaterFile
from truestep.fuse.watch.loops import Variable
from truestep.fuse.watch.members import NATIVE, NOWHERE, is_ours, look_up, python_method
from truestep.fuse.watch.notes import MISSING, Draft, Note
from truestep.fuse.watch.reasons import (
    ATTRIBUTES,
    COPIES_CHANGED,
    MATCHES_CHANGED,
    TENSOR_ATTRIBUTE,
)
from truestep.fuse.watch.run import Run, hook


def bound(run: Run, member: Any, thing: Any, kind: type, name: str) -> Any:
    """What a member of a class gives to an instance, or with None to the class."""
    sort = type(member)
    if sort is types.FunctionType:
        return member if thing is None else types.MethodType(member, thing)
    if method := python_method(run, member, "__get__"):
        return run.invoke(method, (member, thing, kind))
    if thing is not None and issubclass(sort, property) and member.fget is not None:
        return run.invoke(member.fget, (thing,))
    if name == "__dict__" and thing is not None and not isinstance(thing, type):
        return attributes_of(run, thing).thing  # type: ignore[union-attr]
    if sort is types.MemberDescriptorType and thing is not None:
        _touch(run, thing)
        if place := run.shadow.places.get((id(thing), name)):
            return _present(place[1], thing, name)
        if run.early is not None and not run.shadow.is_fresh(thing):
            run.early.append((thing, name, _in_slot(member, thing)))
    return sort.__get__(member, thing, kind) if hasattr(sort, "__get__") else member


def _in_slot(slot: Any, thing: Any) -> Any:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return MISSING


def _note_absent(run: Run, holder: Any, name: str) -> None:
    """The closure may yet create it."""
    if run.early is not None:
        run.early.append((holder, name, MISSING))


def _touch(run: Run, thing: Any) -> None:
    if (note := run.notes.get(id(thing))) and type(note) is Note:
        note.read()


def _present(value: Any, thing: Any, name: str) -> Any:
    if value is MISSING or value is NOWHERE:
        raise AttributeError(f"{type(thing).__name__!r} object has no attribute {name!r}")
    return value


def attributes_of(run: Run, thing: Any) -> Note | None:
    """The note on an object's `__dict__`, which is as new as the object."""
    if isinstance(thing, threading.local):
        table = thing.__dict__
    elif type(thing).__dictoffset__:
        table = object.__getattribute__(thing, "__dict__")
    else:
        return None
    note = run.notes.get(id(table))
    if note is None and run.shadow.is_fresh(thing):
        run.shadow.fresh(table)
        note, own = run.notes[id(table)], run.notes[id(thing)]
        note.born, note.written_in = own.born, own.written_in
    return note or run.shadow.note(table)


def is_written(run: Run, holder: Any, name: str) -> bool:
    """Whether the step has assigned to a global variable, or to a cell."""
    if type(holder) is not dict:
        return (id(holder), name) in run.shadow.places
    note = run.notes.get(id(holder))
    return note is not None and items.find(run, note, name) is not holder[name]


def written_names(run: Run) -> set[Any]:
    """The names of all attributes, variables and items from outside that the step has set."""
    names: set[Any] = {name for _, name in run.shadow.places}
    for draft in run.shadow.drafts:
        if isinstance(draft.view, dict) and draft.base is not None:
            names.update(k for k, v in draft.view.items() if draft.base.get(k, NOWHERE) is not v)
    return names


def has_changed(run: Run, thing: Any) -> bool:
    """Whether native code would find other attributes in an object than the step has set."""
    note = run.notes.get(id(getattr(thing, "__dict__", None)))
    if isinstance(note, Draft) and note.is_written():
        return True
    return any(holder == id(thing) for holder, _ in run.shadow.places)


@hook
def match_class(run: Run, subject: Any) -> None:
    """A class pattern reads the subject's attributes natively."""
    if has_changed(run, subject):
        run.recorder.stop(MATCHES_CHANGED)


def with_changes(run: Run, thing: Any, reduced: Any) -> Any:
    """What `copy` and `pickle` learn of an object, with the attributes that the step has set."""
    if not has_changed(run, thing):
        return reduced
    note, is_state = attributes_of(run, thing), type(reduced) is dict
    state = reduced if is_state else (*reduced, None)[2]
    if note is None or type(state) is not dict or state.keys() != note.thing.keys():
        run.recorder.stop(COPIES_CHANGED.naming(type(thing).__name__))
    state = run.shadow.fresh(dict(note.read()))
    return state if is_state else (*reduced[:2], state, *reduced[3:])


@hook
def get_attribute(run: Run, name: str, thing: Any) -> Any:
    kind = type(thing)
    if kind in PLAIN_TYPES:
        if run.early is not None and not hasattr(kind, name):
            run.early += [(t, name, getattr(t, name, MISSING)) for t in _real_tensors(run, thing)]
        try:
            return getattr(thing, name) if name != "__dict__" else _of_tensor(run, thing)
        except AttributeError:
            _of_tensor(run, thing)
            raise
    if kind is LaterFile and not hasattr(kind, name):
        effects.outside_call(run, open, (), {}, False)
    if kind is np.ndarray and name == "flat":
        return lending.current_array(run, thing).flat
    if kind in NATIVE or is_ours(kind):
        return getattr(thing, name)
    if kind is types.ModuleType:
        value = _in_namespace(run, thing.__dict__, name)
        try:
            return getattr(thing, name) if value is MISSING else value
        except AttributeError:
            _note_absent(run, thing.__dict__, name)
            raise
    if kind is super:
        return get_from_super(run, name, super, thing.__thisclass__, thing.__self__)
    if kind in weakref.ProxyTypes:
        return get_attribute(run, name, thing.__repr__.__self__)
    try:
        if method := python_method(run, thing, "__getattribute__"):
            return run.invoke(method, (thing, name))
        return get_plainly(run, thing, name)
    except AttributeError:
        if not (method := python_method(run, thing, "__getattr__")):
            raise
    return run.invoke(method, (thing, name))


def _real_tensors(run: Run, tensor: torch.Tensor) -> list[torch.Tensor]:
    """The parameters that a stand-in stands for, or else the tensor itself."""
    symbol = run.recorder.known.get(id(tensor))
    is_parameter = symbol and symbol.owner.parameter_id == id(tensor)
    return symbol.owner.member.bucket.parameters if symbol and is_parameter else [tensor]


def _of_tensor(run: Run, tensor: torch.Tensor) -> Any:
    """A tensor's `__dict__`. Of the stand-ins, only a parameter's has its tensor's attributes."""
    symbol = run.recorder.known.get(id(tensor))
    if symbol and symbol.owner.parameter_id != id(tensor) and run.surroundings.has_attributes():
        run.loops.pay(ATTRIBUTES)
    return types.MappingProxyType(vars(tensor))


def get_plainly(run: Run, thing: Any, name: str) -> Any:
    """As `object.__getattribute__`, or that of `type`."""
    kind = type(thing)
    member = look_up(run, kind, name)
    if not hasattr(type(member), "__set__"):
        if issubclass(kind, type):
            if (own := look_up(run, thing, name)) is not NOWHERE:
                return bound(run, own, None, thing, name)
            _note_absent(run, thing.__mro__, name)
        elif note := attributes_of(run, thing):
            if (value := items.find(run, note, name)) is not MISSING:
                return _met(run, thing, name, value)
        elif member is NOWHERE and not hasattr(kind, "__getattr__"):
            _note_absent(run, kind.__mro__, name)
            return getattr(thing, name)
        if member is NOWHERE:
            _note_absent(run, kind.__mro__, name)
    return _met(run, thing, name, bound(run, _present(member, thing, name), thing, kind, name))


def _met(run: Run, thing: Any, name: str, value: Any) -> Any:
    if name == "state" and isinstance(thing, torch.optim.Optimizer):
        run.surroundings.meet(thing, value)
    elif name == "param_groups" and isinstance(thing, torch.optim.Optimizer):
        run.surroundings.meet_groups(value)
    return value


@hook
def set_attribute(run: Run, name: str, value: Any, thing: Any) -> None:
    if type(thing) in weakref.ProxyTypes:
        thing = thing.__repr__.__self__
    if value is MISSING and (method := python_method(run, thing, "__delattr__")):
        run.invoke(method, (thing, name))
    elif value is not MISSING and (method := python_method(run, thing, "__setattr__")):
        run.invoke(method, (thing, name, value))
    else:
        set_plainly(run, thing, name, value)


@hook
def delete_attribute(run: Run, name: str, thing: Any) -> None:
    set_attribute(run, name, MISSING, thing)


def set_plainly(run: Run, thing: Any, name: str, value: Any = NOWHERE) -> None:
    """As `object.__setattr__`, or without a value `__delattr__`."""
    deletes = value is NOWHERE or value is MISSING
    function: Any = delattr if deletes else setattr
    value, operands = (MISSING, (thing,)) if deletes else (value, (thing, value))
    member = look_up(run, type(thing), name)
    is_data = hasattr(type(member), "__set__")
    if isinstance(thing, torch.Tensor):
        if not is_data:
            run.recorder.stop(TENSOR_ATTRIBUTE)
        function(thing, name, *operands[1:])
    elif method := python_method(run, member, "__delete__" if deletes else "__set__"):
        run.invoke(method, (member, *operands))
    elif isinstance(member, property) and (method := member.fdel if deletes else member.fset):
        run.invoke(method, operands)
    elif type(member) is types.MemberDescriptorType or (isinstance(thing, type) and not is_data):
        run.shadow.has_changed_classes |= isinstance(thing, type)
        _set_place(run, thing, name, value)
    elif not is_data and (note := attributes_of(run, thing)):
        if deletes:
            _present(items.find(run, note, name), thing, name)
        items.put(run, note, name, value, is_attribute=True)
    elif not is_data or isinstance(member, property) or run.shadow.is_fresh(thing):
        function(thing, name, *operands[1:])  # raises, but for a new object
    else:
        effects.outside_call(run, function, (thing, name, *operands[1:]), {}, False)


def _set_place(run: Run, thing: Any, name: str, value: Any) -> None:
    place = run.shadow.places.get((id(thing), name))
    changes = run.loops.differs(place[1] if place else getattr(thing, name, MISSING), value)
    if run.shadow.is_fresh(thing):
        run.notes[id(thing)].write(changes, value)
        store(thing, name, value)
        return
    run.shadow.places[id(thing), name] = thing, value
    run.shadow.note_stored(value)
    if changes:
        run.loops.changed(run.loops.turn, value)
        run.loops.note_computing()


def store(thing: Any, name: str, value: Any) -> None:
    """Really set or delete an attribute, without calling any `__setattr__`."""
    base: Any = type if isinstance(thing, type) else object
    if value is MISSING:
        base.__delattr__(thing, name)
    else:
        base.__setattr__(thing, name, value)


class Super:
    """`super` in a method, which cannot find that method's frame from inside a hook."""

    def __init__(self, kind: type, thing: Any) -> None:
        self._arguments = kind, thing

    def __call__(self, *args: Any) -> Any:
        return super(*(args or self._arguments))


@hook
def get_super(run: Run, kind: type, thing: Any) -> Super:
    return Super(kind, thing)


@hook
def get_from_super(run: Run, name: str, _: Any, after: type, thing: Any) -> Any:
    is_class = isinstance(thing, type) and issubclass(thing, after)
    kind = thing if is_class else type(thing)
    member = _present(look_up(run, kind, name, after), thing, name)
    return bound(run, member, None if is_class else thing, kind, name)


# Variables. A hook's caller is the step's own code.


@hook
def get_global(run: Run, name: str) -> Any:
    return _global(run, sys._getframe(1).f_globals, name)


@hook
def get_name(run: Run, name: str) -> Any:
    frame = sys._getframe(1)
    value = items.find(run, run.shadow.note(frame.f_locals), name)
    return _global(run, frame.f_globals, name) if value is MISSING else value


def _in_namespace(run: Run, namespace: dict[str, Any], name: str) -> Any:
    """A module's dict is not copied until the step writes to it."""
    if note := run.notes.get(id(namespace)):
        return items.find(run, note, name)
    value = namespace.get(name, MISSING)
    if run.early is not None and value is not MISSING and not callable(value):
        run.early.append((namespace, name, value))
    return value


def _global(run: Run, namespace: dict[str, Any], name: str) -> Any:
    value = _in_namespace(run, namespace, name)
    if value is MISSING and (value := vars(builtins).get(name, value)) is MISSING:
        _note_absent(run, namespace, name)
        raise NameError(f"name {name!r} is not defined")
    return value


@hook
def set_global(run: Run, name: str, value: Any) -> None:
    items.put(run, run.shadow.note(sys._getframe(1).f_globals), name, value, is_attribute=True)


@hook
def delete_global(run: Run, name: str) -> None:
    items.put(run, run.shadow.note(sys._getframe(1).f_globals), name, MISSING)


def _variable(run: Run, name: str, cell: Any) -> Variable:
    return (run.cells.get(id(cell)) or run.cells.setdefault(id(cell), (cell, Variable(name))))[1]


@hook
def get_cell(run: Run, name: str, cell: Any) -> Any:
    try:
        place = run.shadow.places.get((id(cell), "cell_contents"))
        value = cell.cell_contents if place is None else place[1]
    except ValueError:
        raise NameError(f"variable {name!r} is not associated with a value") from None
    if run.early is not None and id(cell) in run.outside_cells:
        run.early.append((cell, name, value))
    if run.loops.is_sample and id(cell) not in run.outside_cells:
        run.loops.read(_variable(run, name, cell), value)
    return value


@hook
def set_cell(run: Run, name: str, value: Any, cell: Any) -> None:
    if id(cell) in run.outside_cells:
        _set_place(run, cell, "cell_contents", value)
        return
    cell.cell_contents = value
    if run.loops.is_sample:
        run.loops.wrote(_variable(run, name, cell), value)


@hook
def read_local(run: Run, name: str, value: Any, variables: dict[str, Variable]) -> None:
    if run.loops.is_sample:
        run.loops.read(variables.get(name) or variables.setdefault(name, Variable(name)), value)


@hook
def wrote_local(run: Run, name: str, value: Any, variables: dict[str, Variable]) -> None:
    if run.loops.is_sample:
        run.loops.wrote(variables.get(name) or variables.setdefault(name, Variable(name)), value)
