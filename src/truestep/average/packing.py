"""An EMA's state dict: flat weights, whose metadata carries the counts and the other decays."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep import names
from truestep.average.store import Store
from truestep.errors import TruestepError
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.state_dicts import module_versions, set_module_versions

_KEY = "truestep.EMA"
_COUNTS = ("steps", "updates")


def pack(
    averages: Sequence[Mapping[str, Any]], index: int, counts: Mapping[str, int]
) -> "OrderedDict[str, Any]":
    state = OrderedDict(averages[index])
    others = {number: named for number, named in enumerate(averages) if number != index}
    set_module_versions(state, {_KEY: {"version": 1, "index": index, "others": others, **counts}})
    return state


def unpack(state: Mapping[str, Any]) -> tuple[list[Mapping[str, Any]], dict[str, int]] | None:
    """The averages and the counts, or None for a plain dict of weights."""
    saved = (module_versions(state) or {}).get(_KEY)
    if saved is None:
        return None
    found = {saved["index"]: state, **saved["others"]}
    counts = {key: saved[key] for key in _COUNTS if key in saved}
    return [found[index] for index in range(len(found))], counts


def values_by_entry(store: Store, weights: Mapping[str, Tensor]) -> list[Tensor]:
    """The value for each of the store's entries. Raises unless all fit."""
    named = _under_own_names(store, weights)
    require_fit(store, named)
    for first, second in names.conflicts((entry.names for entry in store.entries), named):
        raise TruestepError(
            f"The dict holds different values under {first} and {second}, which are tied in the "
            "model. Leave one of them out, or untie them first."
        )
    for entry in store.entries:
        if given := [name for name in entry.names if name in named]:
            named.update(dict.fromkeys(entry.names, named[given[0]]))
    names.require_match(store.shapes, named, ("the average", "the dict"))
    return [named[entry.names[0]] for entry in store.entries]


def require_fit(store: Store, named: Mapping[str, object]) -> None:
    """Raise unless each value is of a kind that can be copied into the average of its name."""
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} should be a tensor, but is a {type(value).__name__}")
        if name not in store.by_name:
            continue
        live = store.by_name[name].live
        if (
            value.is_meta
            or is_dtensor(value) != is_dtensor(live)
            or not torch.can_cast(value.dtype, live.dtype)
        ):
            raise TruestepError(
                f"{name} is a {live.dtype} {type(live).__name__} in the model, whose average "
                f"cannot take a {value.dtype} {type(value).__name__} on {value.device}. Pass a "
                "tensor of the model's kind, with values."
            )


def _under_own_names(store: Store, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model's own state dict has its wrappers' prefixes, and tensors with no average."""
    if named.keys() <= store.by_name.keys():
        return dict(named)
    live = names.named_tensors(store.model)
    name_of = names.state_dict_names(store.model, named)
    if not named.keys() <= live.keys() and len(set(name_of.values())) == len(named):
        named = {name_of[key]: value for key, value in named.items()}
    return {
        name: value
        for name, value in named.items()
        if name in store.by_name
        or not (name in live and isinstance(value, Tensor))
        or not names.same_values(live[name], value)
    }
