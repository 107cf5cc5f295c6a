"""Objects as plain dicts, and back, without ever letting a file choose code to run.

An object becomes a *record*: a dict of its attributes, with its class's name under `CLASS`. That
is how the objects in an optimizer's state are saved, and how a pickle's unknown classes are read.
"""

import copy
import dataclasses
import enum
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from truestep.checkpoint.run import type_name
from truestep.checkpoint.storage.nested import KeyPath, children, find_in, path_text, tensors_in
from truestep.checkpoint.storage.pieces import is_sharded
from truestep.checkpoint.storage.values import fields_of, unstorable
from truestep.torch_internals.subclasses import hollow_tensor

CLASS = "<class>"
TENSOR = "<tensor>"
"""The shape and the dtype, where the class derives from Tensor."""
ARGUMENTS = "<arguments>"
"""What a pickle calls the class with. An enum is called with its value."""
OTHER = "<other>"
"""What a pickle has for the object that is neither arguments nor attributes."""

# No object of these packages is ever made from a file, whichever optimizer asks for it.
_NOBODYS_OWN = {"torch", "truestep", *sys.stdlib_module_names}
_ATOMS = (str, int, float, bool, type(None), Tensor)


def is_record(value: Any) -> bool:
    return type(value) is dict and type(value.get(CLASS)) is str


def records_in(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    return find_in(value, is_record, path)


def first_class_in(value: Any) -> str | None:
    """The name of the class of the first record in a value, if it has one."""
    return next((record[CLASS] or "object" for _, record in records_in(value)), None)


def made_plain(value: Any) -> list[KeyPath]:
    """The paths of the enums and dataclasses in a value, which a save turns into plain values."""

    def is_made_plain(part: Any) -> bool:
        return isinstance(part, enum.Enum) or (fields_of(part) is not None and not is_sharded(part))

    return [path for path, _ in find_in(value, is_made_plain)]


def is_hollow(value: Any) -> bool:
    """Whether it is a tensor whose values are in its attributes, as torchao's quantized ones."""
    return (
        isinstance(value, Tensor)
        and hasattr(value, "__tensor_flatten__")
        and not (is_sharded(value) or value.is_nested)
    )


def record_of(obj: Any, name: str | None = None) -> dict[str, Any]:
    """The record of one object. Objects among its attributes are not converted."""
    record: dict[str, Any] = {CLASS: name or type_name(obj)}
    if isinstance(obj, enum.Enum):
        return record | {ARGUMENTS: (obj.value,)}
    if isinstance(obj, Tensor):
        record[TENSOR] = {"shape": list(obj.shape), "dtype": obj.dtype}
    return record | attributes_of(obj)


def attributes_of(obj: Any) -> dict[str, Any]:
    slots = {name: getattr(obj, name) for name in _slots(type(obj)) if hasattr(obj, name)}
    return slots | dict(getattr(obj, "__dict__", {}))


def rewritten(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """The value with `change(path, part)` for each part, outermost first. Nothing is written to."""
    if type(value) in _ATOMS:
        return value
    return _with_items(change(path, value), lambda key, item: rewritten(item, change, (*path, key)))


def take_apart(key: str, state: Any, optimizer: Any) -> Any:
    """An optimizer's state, with a record for each object that `rebuild` can make again."""
    packages, seen = packages_of(optimizer), set[int]()
    problems = []

    def change(path: KeyPath, part: Any) -> Any:
        is_enum = isinstance(part, enum.Enum)
        if (isinstance(part, dict | list | tuple) and not is_enum) or is_sharded(part):
            return part
        if _find(type_name(part), packages) is not type(part):
            if not is_enum and fields_of(part) is None:
                return part  # It is a plain value, or the writer refuses it.
            reason = "its class is not at the top level of the optimizer's own package"
        elif id(part) in seen and not is_enum:
            reason = "it is in several places, which would come back as several objects"
        elif any(isinstance(t, nn.Parameter) for _, t in tensors_in(record_of(part))):
            reason = "it holds a parameter, and would come back with a copy"
        else:
            seen.add(id(part))
            return record_of(part)
        problems.append(f"{path_text(path)}: a {type_name(part)}; {reason}")
        return None

    try:
        state = rewritten(state, change, (key,))
    except RecursionError:
        return state  # The writer names the container that contains itself.
    if problems:
        raise unstorable(problems)
    return state


def obstacles(state: Any, optimizer: Any) -> Iterator[tuple[KeyPath, str]]:
    """The records that `rebuild` must not be given, each with the reason."""
    packages = packages_of(optimizer)
    for path, record in records_in(state):
        kind = _find(record[CLASS], packages)
        if kind is None:
            reason = f"not an imported plain class of {type(optimizer).__name__}'s own package"
            yield path, f"a {record[CLASS]}, which is {reason}"
        elif not _fits(kind, record):
            yield path, f"a {record[CLASS]}, which cannot be made from attributes such as these"


def rebuild(state: Any, optimizer: Any) -> Any:
    """The state, whose tensors are real ones by now, with an object for each record."""
    packages = packages_of(optimizer)

    def change(_: KeyPath, part: Any) -> Any:
        if not is_record(part):
            return part
        kind: Any = _find(part[CLASS], packages)
        if issubclass(kind, enum.Enum):
            return _member(kind, part[ARGUMENTS][0])
        attributes = rewritten(_attributes(part), change)
        if issubclass(kind, Tensor):
            device = next((t.device for _, t in tensors_in(attributes)), torch.device("cpu"))
            obj = hollow_tensor(kind, part[TENSOR]["shape"], part[TENSOR]["dtype"], device)
        else:
            obj = object.__new__(kind)
        slots = _slots(kind)
        for name, value in attributes.items():
            if name in slots:
                slots[name].__set__(obj, value)
            else:
                vars(obj)[name] = value
        return obj

    return rewritten(state, change)


def shaped_like(saved: Any, live: Any) -> Any:
    """A saved value with enums and dataclasses again, where the value that it replaces has them."""
    if isinstance(live, enum.Enum):
        return _member(type(live), saved, default=saved)
    if (fields := fields_of(live)) is not None and type(saved) is dict:
        result = copy.copy(live)
        for name in fields.keys() & saved.keys():
            object.__setattr__(result, name, shaped_like(saved[name], fields[name]))
        return result
    others = dict(children(live))
    if not others:
        return saved
    return _with_items(saved, lambda key, item: shaped_like(item, others.get(key)))


def _with_items(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """The container with `change(key, item)` for each item; a copy only if one has changed."""
    old = dict(children(container))
    new = {key: change(key, item) for key, item in old.items()}
    if all(map(operator.is_, new.values(), old.values())):
        return container
    if isinstance(container, tuple):
        return getattr(type(container), "_make", type(container))(new.values())
    result = copy.copy(container)
    places: Any = result if isinstance(result, dict | list | deque) else vars(result)
    for key, item in new.items():
        places[key] = item
    return result


def _member(kind: type[enum.Enum], value: Any, default: Any = None) -> Any:
    if issubclass(kind, enum.Flag) and type(value) is int:
        return kind(value)
    return next((member for member in kind if member.value == value), default)


def packages_of(optimizer: Any) -> set[str]:
    """The top-level packages of the optimizer's class and of its base classes."""
    return {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__} - _NOBODYS_OWN


def _find(name: str, packages: set[str]) -> type | None:
    """The class of that name, if it is imported, in one of the packages, and only holds data."""
    parts = name.split(".")
    if parts[0] not in packages:
        return None
    length = max((n for n in range(len(parts)) if ".".join(parts[:n]) in sys.modules), default=0)
    found: Any = sys.modules.get(".".join(parts[:length]))
    for part in parts[length:]:  # Not getattr, which a package may answer by importing.
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or found.__module__.partition(".")[0] not in packages:
        return None
    if issubclass(found, enum.Enum):
        return found
    base = Tensor if issubclass(found, Tensor) else object
    own = [kind for kind in found.__mro__ if kind not in base.__mro__]
    if base is Tensor and not hasattr(found, "__tensor_flatten__"):
        return None
    # These would run on what the file holds, or keep data where attributes do not show it.
    special = {"__del__", "__get__"} | ({"__new__"} if base is object else set())
    if any(special & vars(kind).keys() for kind in own) or issubclass(found, nn.Module):
        return None
    is_data = dataclasses.is_dataclass(found)  # One with slots has a __setstate__ that is plain.
    return found if is_data or not any("__setstate__" in vars(kind) for kind in own) else None


def _fits(kind: type, record: dict[str, Any]) -> bool:
    if issubclass(kind, enum.Enum):
        arguments = record.get(ARGUMENTS)
        return (
            type(arguments) is tuple
            and len(arguments) == 1
            and (_member(kind, arguments[0]) is not None)
        )
    if ARGUMENTS in record or OTHER in record or (TENSOR in record) != issubclass(kind, Tensor):
        return False
    return not any(
        type(name) is not str or name.startswith("__") or callable(getattr(kind, name, None))
        for name in _attributes(record)
    )


def _attributes(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in (CLASS, TENSOR)}


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, MemberDescriptorType)
    }
