"""Dividing an optimizer's parameters among the ranks.

Only those that have state or a gradient count, so frozen and idle ones unbalance nothing. Even
shares depend on nothing else, which makes a resumed run add up its norms as the first one did.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from truestep.engine.layout import PLAIN_TYPES
from truestep.ranks import Cut, assign_owners, cut_evenly

Groups = Sequence[Mapping[str, Any]]

# A group with less than this part of all elements is not worth a piece on every rank.
_MINOR = 0.01


def can_cut(parameter: Tensor) -> bool:
    """Every rank updates the others itself: single numbers, and tensors of special kinds."""
    return parameter.numel() > 1 and type(parameter) in PLAIN_TYPES and not parameter.is_sparse


def even_shares(groups: Groups, active: Container[Tensor], ranks: int) -> dict[Tensor, Cut]:
    """Each group and dtype is cut by itself, for they may differ in state for each element."""
    kinds = {
        p: (number, p.dtype)
        for number, group in enumerate(groups)
        for p in group["params"]
        if p in active and can_cut(p)
    }
    sizes: Counter[object] = Counter()
    for p, kind in kinds.items():
        sizes[kind] += p.numel()
    minor = sizes.total() * _MINOR
    streams: dict[object, list[Tensor]] = {}
    for p, kind in kinds.items():
        streams.setdefault(kind if sizes[kind] >= minor else p.dtype, []).append(p)
    return {p: cut for row in streams.values() for p, cut in zip(row, cut_evenly(row, ranks))}


def whole_shares(
    groups: Groups, active: Container[Tensor], ranks: int, known: Mapping[Tensor, int]
) -> dict[Tensor, int]:
    """An owner for each tensor. Those that are `known` keep theirs."""
    members = dict.fromkeys(p for group in groups for p in group["params"] if p in active)
    owners = {p: known[p] for p in members if p in known}
    loads = [0] * ranks
    for p, owner in owners.items():
        loads[owner] += p.numel() * p.element_size()
    new = [p for p in members if p not in known and can_cut(p)]
    return owners | dict(
        zip(new, assign_owners([p.numel() * p.element_size() for p in new], loads))
    )
