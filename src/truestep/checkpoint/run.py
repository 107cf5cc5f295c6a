"""The objects that a caller passes to `save` and `load`, and what kind of entry each one is."""

import random
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from truestep.average import EMA
from truestep.checkpoint.storage.source import EntryKind
from truestep.checkpoint.storage.values import MAX_NESTING
from truestep.engine import behind_proxies

Accessors = tuple[Callable[[], Any], Any]


def kind_of(obj: Any) -> EntryKind:
    if isinstance(obj, type):
        return "value"
    if isinstance(obj, EMA):
        return "average"
    if isinstance(obj, nn.Module):
        return "module"
    if _generator_accessors(obj):
        return "object"
    # A wrapper may offer the method by delegation, but a dict may have that name as mere data.
    if callable(getattr(type(obj) if isinstance(obj, Mapping) else obj, "state_dict", None)):
        return "optimizer" if isinstance(getattr(obj, "param_groups", None), list) else "object"
    return "value"


def accessors(obj: Any) -> Accessors:
    """The functions that get and set the state of an "object". The second may be None."""
    return _generator_accessors(obj) or (obj.state_dict, getattr(obj, "load_state_dict", None))


def type_name(obj: Any) -> str:
    if isinstance(obj, ModuleType):
        return str(obj.__name__)
    return f"{type(obj).__module__}.{type(obj).__qualname__}"


def is_first_party(name: str) -> bool:
    """Whether a `type_name` is an optimizer's of torch or of ours, whose state's keys are known."""
    return name.startswith(("torch.optim.", "truestep.optim."))


def flatten(run: Mapping[str, Any]) -> dict[str, Any]:
    """One object a key. Containers of models and the like are opened: "optimizers/0"."""
    if not isinstance(run, Mapping):
        raise TypeError(f'expected a dict such as {{"model": model}}, but got {type(run).__name__}')
    flat: dict[str, Any] = {}
    for key, obj in run.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of a checkpoint are strings, but got {key!r}")
        _add(flat, str.__str__(key), obj)  # `str` would give the name of an enum's member
    return flat


def _add(flat: dict[str, Any], key: str, obj: Any) -> None:
    if kind_of(obj) == "value" and _holds_state(obj):
        for name, item in obj.items() if isinstance(obj, dict) else enumerate(obj):
            _add(flat, f"{key}/{name}", item)
    elif key in flat:
        raise ValueError(f"two entries have the key {key!r}; rename one")
    else:
        flat[key] = behind_proxies(obj)


class _Cycle(Exception):
    pass


def _holds_state(value: Any) -> bool:
    """Whether a container has a stateful object in it. One that cannot be stored is left whole."""
    around: set[int] = set()

    def search(value: Any) -> bool:
        if value is None or isinstance(value, str | int | float | torch.Tensor):
            return False
        if not isinstance(value, dict | list | tuple):
            return kind_of(value) != "value"
        if id(value) in around or len(around) > MAX_NESTING:
            raise _Cycle
        around.add(id(value))
        found = [search(item) for item in (value.values() if isinstance(value, dict) else value)]
        around.remove(id(value))
        return any(found)

    try:
        return search(value)
    except _Cycle:
        return False


def _generator_accessors(obj: Any) -> Accessors | None:
    if obj is torch.random:
        obj = torch.default_generator
    if isinstance(obj, torch.Generator | np.random.RandomState) or obj is np.random:
        return obj.get_state, obj.set_state
    if isinstance(obj, random.Random) or obj is random:
        return obj.getstate, obj.setstate
    if isinstance(obj, np.random.Generator):
        bits = obj.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
