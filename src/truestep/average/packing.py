"""An EMA as one flat dict of weights, whose metadata carries the counts and the other decays."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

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
