"""The things that a caller passes to `save` and `load`, and what kind of entry each one is."""

import random
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from truestep.checkpoint.storage.source import Kind
from truestep.checkpoint.storage.values import MAX_NESTING
from truestep.engine.proxies import behind_proxies

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def kind_of(thing: Any) -> Kind:
    if isinstance(thing, type):
        return "value"
    if hasattr(type(thing), "_checkpoint_state"):
        return "average"
    if isinstance(thing, nn.Module):
        return "module"
    if _generator_accessors(thing):
        return "object"
    if callable(getattr(type(thing), "state_dict", None) or _instance_state_dict(thing)):
        return "optimizer" if isinstance(getattr(thing, "param_groups", None), list) else "object"
    return "value"


def accessors(thing: Any) -> Accessors:
    """The functions that get and set the state of a thing of the kind "object"."""
    return _generator_accessors(thing) or (
        thing.state_dict,
        getattr(thing, "load_state_dict", None),
    )  # type: ignore[return-value]


def type_name(thing: Any) -> str:
    if isinstance(thing, ModuleType):
        return str(thing.__name__)
    return f"{type(thing).__module__}.{type(thing).__qualname__}"


def flatten(run: Mapping[str, Any]) -> dict[str, Any]:
    """One thing a key. Containers of models and the like are opened: "optimizers/0"."""
    if not isinstance(run, Mapping):
        raise TypeError(f'expected a dict such as {{"model": model}}, but got {type(run).__name__}')
    flat: dict[str, Any] = {}

    def add(key: str, thing: Any) -> None:
        if kind_of(thing) == "value" and _holds_state(thing):
            for name, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
                add(f"{key}/{name}", item)
        elif key in flat:
            raise ValueError(f"two entries have the key {key!r}")
        else:
            flat[key] = behind_proxies(thing)

    for key, thing in run.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of a checkpoint are strings, but got {key!r}")
        add(str.__str__(key), thing)
    return flat


class _Cycle(Exception):
    pass


def _holds_state(value: Any) -> bool:
    """Whether a container has a stateful thing in it. One that cannot be stored is left whole."""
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


def _instance_state_dict(thing: Any) -> Any:
    """`state_dict` by delegation. Dicts and namespaces can have that name as mere data."""
    return None if isinstance(thing, Mapping) else getattr(thing, "state_dict", None)


def _generator_accessors(thing: Any) -> Accessors | None:
    if thing is torch.random:
        thing = torch.default_generator
    if isinstance(thing, torch.Generator | np.random.RandomState) or thing is np.random:
        return thing.get_state, thing.set_state
    if isinstance(thing, random.Random) or thing is random:
        return thing.getstate, thing.setstate
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
