"""Finding the members of a class, as the step's own writes have left it."""

import types
from typing import Any

import numpy as np
import torch

from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch.loops import Position
from truestep.fuse.watch.notes import BASES, MISSING
from truestep.fuse.watch.run import Run

# Objects whose attributes and operators are native code, or our own.
NATIVE = frozenset(
    {*PLAIN, *BASES, tuple, frozenset, range, slice, np.ndarray, Number, Position}
    | {types.GeneratorType, types.MethodType, types.BuiltinFunctionType}
)
NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
NOWHERE: Any = object()


def is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith(__package__)


def is_hook(frame: types.FrameType) -> bool:
    """Whether a frame is of this package, and not of the step."""
    return str(frame.f_globals.get("__name__")).startswith(__package__)


def look_up(run: Run, kind: type, name: str, after: type | None = None) -> Any:
    """In a class and its bases, or in those that follow `after`."""
    bases, shadow = kind.__mro__, run.shadow
    if after is not None:
        bases = bases[bases.index(after) + 1 :]
    for base in bases:
        value = base.__dict__.get(name, NOWHERE)
        if shadow.has_changed_classes and (id(base), name) in shadow.places:
            value = shadow.places[id(base), name][1]
        if value is not NOWHERE and value is not MISSING:
            if run.early is not None and not callable(value):  # torch patches methods as it goes
                run.early.append((bases, name, value))
            return value
    return NOWHERE


def python_method(run: Run, thing: Any, name: str) -> Any:
    """The method of that name, if it is written in Python, or is a native one renamed."""
    kind = type(thing)
    if kind in NATIVE or issubclass(kind, torch.Tensor) or is_ours(kind):
        return None
    method = getattr(kind, name, None)
    is_alias = type(method) in NATIVE_METHODS and method.__name__ != name  # type: ignore[union-attr]
    return method if is_alias or type(method) is types.FunctionType else None
