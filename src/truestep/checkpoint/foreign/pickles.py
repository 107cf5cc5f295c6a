"""torch's files, read with `weights_only=True` and with a stand-in for each class that it refuses.

A stand-in takes the class's name and notes what the pickle would have done with it. So the class
is never imported or run, and the tensors beside its objects can still be read.
"""

import argparse
import datetime
import functools
import pathlib
import pickle
import re
import threading
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.instances import ARGUMENTS, CLASS, OTHER, is_hollow, record_of, rewritten
from truestep.checkpoint.storage.nested import KeyPath

_MAX_STAND_INS = 200
_allowing = threading.RLock()  # torch has one list of allowed classes for all threads.
_REFUSED = re.compile(r"Unsupported global: GLOBAL (\S+)")
_NO_CONTAINER = re.compile(r"Can only (\w+) .* but got <class '([^']+)'>")


def load(file: pathlib.Path | IO[bytes], mmap: bool) -> Any:
    """What the file holds. `as_plain` turns the stand-ins in it into records."""
    stand_ins: dict[str, type | None] = {}  # by name, the container that its objects must be
    while True:
        try:
            with _allowing:
                return _load(file, mmap, stand_ins)
        except pickle.UnpicklingError as error:
            refused, filled = _REFUSED.search(str(error)), _NO_CONTAINER.search(str(error))
            name = refused and (refused[1] if "." in refused[1] else f"builtins.{refused[1]}")
            if name and name not in stand_ins and len(stand_ins) < _MAX_STAND_INS:
                stand_ins[name] = None
            elif filled and not stand_ins.get(filled[2]):
                stand_ins[filled[2]] = OrderedDict if "SETITEM" in filled[1] else list
            else:
                raise
        if not isinstance(file, pathlib.Path):
            file.seek(0)


def as_plain(value: Any, deep: bool = True) -> Any:
    """The value with a record for each stand-in, and for each tensor of a hollow subclass."""

    def change(_: KeyPath, part: Any) -> Any:
        if isinstance(part, type) and issubclass(part, _Class):
            return {CLASS: _name(part), OTHER: "itself"}
        if isinstance(part, _Object):
            return {CLASS: _name(type(part))} | vars(part)
        if isinstance(part, _Class):
            return record_of(part, _name(type(part)))
        if isinstance(part, set | frozenset) and any(isinstance(i, _Object) for i in part):
            return list(part)
        if isinstance(part, dict) and any(isinstance(key, _Object) for key in part):
            return {CLASS: "builtins.dict", OTHER: list(part.items())}
        if type(part) is OrderedDict and isinstance(origin := vars(part).get(CLASS), tuple):
            return (
                defaultdict(origin[1], part)
                if origin[0] == "collections.defaultdict"
                else dict(part)
            )
        if type(part) is list and part and isinstance(first := part[0], _Container):
            return deque(part[1:], first.maxlen) if first.is_deque else part[1:]
        return record_of(part) if is_hollow(part) else part

    return rewritten(value, change) if deep else change((), value)


def _load(file: pathlib.Path | IO[bytes], mmap: bool, stand_ins: dict[str, type | None]) -> Any:
    extra = [item for item in _harmless() if _name(item) not in stand_ins]
    for name, container in stand_ins.items():
        extra += _stand_in(name, container)
    already = torch.serialization.get_safe_globals()
    # Leaving the context disallows what it allowed, which must not undo the caller's own choices.
    extra = [item for item in extra if item not in already]
    with torch.serialization.safe_globals(extra), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


class _Class(Tensor):
    """Stands for a class or a function. It is a Tensor because the class may be one."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class _Object:
    """Stands for what calling a `_Class` gives."""

    def __setstate__(self, state: Any) -> None:
        is_pair = type(state) is tuple and len(state) == 2 and isinstance(state[1], dict)
        for part in state if is_pair else [state]:  # A pair has the attributes, then the slots.
            is_named = isinstance(part, dict) and all(type(n) is str and n != CLASS for n in part)
            vars(self).update(part if is_named else {} if part is None else {OTHER: state})


class _Container:
    """The first item of a list that stands for a container of another class."""

    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.is_deque = name == "collections.deque"
        self.maxlen = arguments[1] if self.is_deque and len(arguments) == 2 else None


@functools.lru_cache(_MAX_STAND_INS)
def _stand_in(name: str, container: type | None) -> list[Any]:
    """What to allow, so that torch takes a `_Class` for the name."""
    module, _, short = name.rpartition(".")
    kind = type(short, (_Object,), {"__module__": module})

    def call(_: type, *arguments: Any) -> Any:
        # torch puts items only into containers of exactly these types.
        if container is list:
            return [_Container(name, arguments)]
        made = OrderedDict[Any, Any]() if container else kind()
        if container:
            factory = next((each for each in arguments if each in (dict, list, int, float)), None)
            vars(made)[CLASS] = name, factory
        elif arguments:
            vars(made)[ARGUMENTS] = arguments
        return made

    stand_in = type(short, (_Class,), {"__module__": module, "__new__": call})
    return [(stand_in, name), (kind, f"<object of {name}>")]


def _name(item: Any) -> str:
    return item[1] if type(item) is tuple else f"{item.__module__}.{item.__qualname__}"


def _harmless() -> list[Any]:
    """What scripts commonly keep beside their tensors, and what is built without running code."""
    rebuilders = {
        "scalar": np.float32(0).__reduce__()[0],
        "_reconstruct": np.empty(0).__reduce__()[0],
    }
    return [
        argparse.Namespace,
        types.SimpleNamespace,
        defaultdict,
        dict,
        list,
        int,
        float,
        range,
        bytes,
        frozenset,
        datetime.date,
        datetime.datetime,
        datetime.timedelta,
        datetime.timezone,
        type(torch.__version__),
        type(pathlib.Path()),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
        *(
            (function, f"numpy.{package}.multiarray.{name}")
            for name, function in rebuilders.items()
            for package in ("core", "_core")
        ),
    ]
