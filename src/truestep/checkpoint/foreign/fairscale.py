"""The state dict of fairscale's OSS from 0.0.3 to 0.1.4, which is still split by rank.

It does not record which parameter went where, so the split is repeated: each parameter in
turn goes to the rank that holds the fewest elements so far.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from truestep.checkpoint.state_dicts import has_groups
from truestep.checkpoint.storage.stored import StoredTensor

Shares = list[list[list[str]]]
"""For each rank and each group, the names of the parameters that the rank holds."""

# From 0.1.2 a frozen parameter weighs 1. The file does not say which version wrote it.
_WEIGHTS: list[Callable[[Tensor], int]] = [
    lambda p: p.numel() if p.requires_grad else 1,
    lambda p: p.numel(),
]


class PartitionError(Exception):
    """The state cannot be put together."""


def is_partitioned(raw: dict[str, Any]) -> bool:
    return bool(raw.get("local_state_dict")) or (
        "partition" in raw and type(raw.get("state")) is list
    )


def group_sizes(raw: dict[str, Any]) -> list[int]:
    return [sum(len(group["params"]) for group in parts) for parts in zip(*_groups_by_rank(raw))]


def consolidate(
    raw: dict[str, Any], groups: list[list[str]], by_name: dict[str, Tensor]
) -> dict[str, Any]:
    """The state dict of the plain optimizer, keyed by the names in `groups`."""
    if unknown := [name for members in groups for name in members if name not in by_name]:
        raise PartitionError(
            f"fairscale split by size, and the size of {unknown} is not known; "
            "correct order= or rename="
        )
    ranks = _groups_by_rank(raw)
    counts = [[len(group["params"]) for group in rank] for rank in ranks]
    readings = []
    for weigh in _WEIGHTS:
        shares = _split(groups, len(ranks), {name: weigh(p) for name, p in by_name.items()})
        if [[len(share) for share in rank] for rank in shares] == counts:
            readings.append(_state_by_name(shares, ranks, raw["state"]))
    if not readings:
        raise PartitionError(
            f"fairscale would not have split these parameters into {counts} (by rank and group); "
            "pass order=[...] if it had them in another order, and freeze those that were frozen"
        )
    fitting = [state for state in readings if _shapes_fit(state, by_name)] or readings[:1]
    if len({tuple(sorted((name, id(s)) for name, s in state.items())) for state in fitting}) > 1:
        raise PartitionError(
            "it fits the ways in which fairscale split frozen parameters both before and after "
            "0.1.2; for a file from before, load it while every parameter requires grad"
        )
    merged = [group | {"params": members} for group, members in zip(ranks[0], groups)]
    return {"state": fitting[0], "param_groups": merged}


def _groups_by_rank(raw: dict[str, Any]) -> list[list[dict[str, Any]]]:
    if raw.get("local_state_dict"):
        raise PartitionError(
            "it is the shard of one rank; fairscale needs consolidate_state_dict() before it saves"
        )
    try:
        ranks = [raw["param_groups"][start:end] for start, end in raw["partition"]]
    except (KeyError, TypeError, ValueError):
        ranks = []
    if (
        not has_groups(raw)
        or len({len(rank) for rank in ranks}) != 1
        or [isinstance(state, dict) for state in raw["state"]] != [True] * len(ranks)
    ):
        raise PartitionError(
            "its partition does not describe its state and its groups; use another copy of the file"
        )
    return ranks


def _split(groups: list[list[str]], world_size: int, weights: dict[str, int]) -> Shares:
    loads = [0] * world_size
    shares: Shares = [[[] for _ in groups] for _ in loads]
    for number, members in enumerate(groups):
        for name in members:
            rank = loads.index(min(loads))
            shares[rank][number].append(name)
            loads[rank] += weights[name]
    return shares


def _state_by_name(
    shares: Shares, ranks: list[list[dict[str, Any]]], states: list[dict[Any, Any]]
) -> dict[str, Any]:
    return {
        name: state[local_id]
        for rank_shares, rank_groups, state in zip(shares, ranks, states)
        for share, group in zip(rank_shares, rank_groups)
        for name, local_id in zip(share, group["params"])
        if local_id in state
    }


def _shapes_fit(state: dict[str, Any], by_name: dict[str, Tensor]) -> bool:
    return all(
        by_name[name].requires_grad and (not value.shape or value.shape == by_name[name].shape)
        for name, values in state.items()
        for value in values.values()
        if isinstance(value, StoredTensor)
    )
