"""Sorting a group's parameters into those that one job can serve."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch

from truestep.engine.survey import native_layouts
from truestep.optim.state import Entries
from truestep.precision import is_bits, slot_of

Tensors = dict[str, list[torch.Tensor]]
Keys = tuple[str, ...]

kind_of = attrgetter("shape", "dtype")


def by_kind(params: list[torch.Tensor], *others: list[Any]) -> list[list[list[Any]]]:
    """These lists, cut into one part for each shape and dtype of the parameters."""
    layouts = native_layouts(params)
    places = _places_of_kinds(layouts) if layouts else {}
    if not places:
        found = defaultdict(list)
        for place, kind in enumerate(map(kind_of, params)):
            found[kind].append(place)
        places.update(found)
    lists = (params, *others)
    return [[[each[place] for place in part] for each in lists] for part in places.values()]


@lru_cache(maxsize=64)
def _places_of_kinds(layouts: bytes) -> dict[object, list[int]]:
    """Where `by_kind` keeps its answer: reading a thousand shapes takes half a millisecond."""
    return {}


def by_keys(
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    states: Sequence[Entries],
    required: Keys,
    sparse: bool,
) -> list[tuple[Keys, Tensors]]:
    """The tensors of each set of parameters that have the same state keys. None is no entry."""
    lengths = list(map(len, states))
    if not sparse and len(distinct := dict.fromkeys(lengths)) > 1:
        masks = [list(map(length.__eq__, lengths)) for length in distinct]
        lists: list[Sequence[Any]] = [params, grads, states]
        parts = ([list(compress(each, mask)) for each in lists] for mask in masks)
        return [found for a, b, c in parts for found in by_keys(a, b, c, required, sparse)]
    if not sparse:
        keys, tensors = tuple(states[0]), {"param": params, "grad": grads}
        try:
            for key in keys:
                each = tensors[slot_of(key)] = list(map(itemgetter(key), states))
                if key not in required and not is_bits(key) and any(map(is_, each, repeat(None))):
                    break
            else:
                return [(keys, tensors)]
        except KeyError:
            pass
    found: dict[tuple[bool, Keys], Tensors] = {}
    for param, grad, entries in zip(params, grads, states):
        keys = tuple([key for key, value in entries.items() if value is not None])
        tensors = found.setdefault((sparse and grad.is_sparse, keys), {"param": [], "grad": []})
        tensors["param"].append(param)
        tensors["grad"].append(grad)
        for key in keys:
            tensors.setdefault(slot_of(key), []).append(entries[key])
    return [(keys, tensors) for (_, keys), tensors in found.items()]
