"""Choosing a partition. Every rank comes to the same one, without communicating.

Only the active parameters count, those that have state or a gradient, so frozen and idle ones
unbalance nothing. Even shares depend on nothing else, which makes a resumed run add up its norms as
the first one did.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.checkpoint import declared_slots, tensors_in
from truestep.engine import Refused, cost_of_call, name_in
from truestep.optim import RuleOptimizer
from truestep.ranks import Cut, assign_owners, divide
from truestep.shard import entries
from truestep.shard.declared import Declared
from truestep.shard.entries import Path
from truestep.shard.partition import Partition, can_cut
from truestep.shard.state import ShardedState

Order = Callable[[Any, Tensor], Sequence[int] | None]
"""The order of a stored tensor's dimensions in memory. It affects how matrix products round."""
_WholeEntries = Mapping[Tensor, dict[Path, Any]]
"""For each parameter, the tensors of its state that are not cut yet, real or stored."""

# A group with less than this part of all elements is not worth a piece on every rank.
_MINOR = 0.01


class IncomingState(NamedTuple):
    """How state that is being loaded will be divided."""

    partition: Partition
    cuts: dict[tuple[Tensor, int], Cut]  # by parameter and the tensor's `id`; others load whole


def for_step(state: ShardedState, active: Collection[Tensor], whole_because: str = "") -> Partition:
    """The partition for these parameters, given the state that is here."""
    now, tables = state.partition, entries.tables(state.optimizer)
    whole = {p: dict(entries.entries_of(tables, p)) for p in active if not now.divides(p)}
    partition = _choose(state, active, whole, whole_because)
    for p, owner in partition.owners.items():
        if p in now.kept:
            partition.kept[p] = now.kept[p]
        elif p in now.cuts:
            partition.kept[p] = {
                path: Cut.whole(cut.empty(cut.shape, tensor.dtype, "meta"), owner)
                for path, tensor in entries.entries_of(tables, p)
                if (cut := state.cut_of(p, path, tensor))
            }
    return partition


def back_to_even_shares(state: ShardedState, active: Collection[Tensor]) -> Partition:
    """For a step that had needed whole tensors, and is a program again."""
    whole = [(p, path, tensor) for p, path, tensor, cut in state.walk() if not cut]
    aliased = entries.aliased((t for *_, t in whole), entries.beside_state(state.optimizer))
    for p, path, tensor in whole:
        if id(tensor) in aliased:
            raise Refused(
                f"The entry {path[-1]!r} in the state of {name_in(state.optimizer, p)} is another "
                "tensor as well, so it cannot be cut."
            )
    return _even_shares(state, active, {})


def for_load(
    state: ShardedState,
    incoming: Mapping[Tensor, Any],
    staying: Collection[Tensor],
    order: Order | None,
) -> IncomingState:
    """The partition after a load of these whole states. Those of `staying` remain as they are."""
    whole = {p: dict(tensors_in(found, (0,))) for p, found in incoming.items() if found}
    new, old = _choose(state, {*whole, *staying}, whole, "", order), state.partition
    for name in ("cuts", "declared", "owners", "kept"):
        chosen, present = getattr(new, name), getattr(old, name)
        for p in staying:
            chosen.pop(p, None)
        chosen.update((p, present[p]) for p in staying if p in present)
    cuts = {
        (p, id(leaf)): cut
        for p, found in whole.items()
        for path, leaf in found.items()
        if (cut := new.cut_of_whole(p, path, leaf.shape))
    }
    return IncomingState(new, cuts)


def choose_owners(state: ShardedState, active: Container[Tensor]) -> dict[Tensor, int]:
    """An owner for each whole tensor. One that has an owner keeps it."""
    known = state.partition.owners
    members = [p for p in state.parameters if p in active]
    owners = {p: known[p] for p in members if p in known}
    loads = [0] * state.comm.size
    for p, owner in owners.items():
        loads[owner] += p.nbytes
    new = [p for p in members if p not in known and can_cut(p)]
    return owners | dict(zip(new, assign_owners([p.nbytes for p in new], loads)))


def _choose(
    state: ShardedState,
    active: Collection[Tensor],
    whole: _WholeEntries,
    whole_because: str,
    order: Order | None = None,
) -> Partition:
    now = state.partition
    if now.replicated_because:
        return now.without_state()
    tensors = [leaf for found in whole.values() for leaf in found.values()]
    aliased = entries.aliased(tensors, entries.beside_state(state.optimizer) if tensors else ())
    reason = now.whole_because or whole_because or _why_not_even(state, whole, aliased)
    if not reason:
        return _even_shares(state, active, whole)
    owners = choose_owners(state, active)
    kept = {
        p: {
            path: _uncut(leaf, p, owners[p], order)
            for path, leaf in found.items()
            if _can_cut(leaf) and id(leaf) not in aliased
        }
        for p, found in whole.items()
        if p in owners
    }
    return Partition(reason, owners=owners, kept=kept)


def _even_shares(state: ShardedState, active: Container[Tensor], whole: _WholeEntries) -> Partition:
    """Cuts that give every rank about the same number of bytes.

    The bytes for an element may differ by group, by dtype and by kind of state (Adafactor's for
    matrices or for vectors), so each of those is divided among the ranks by itself. A matrix that a
    call needs goes whole to one rank, which saves sending it there.
    """
    kinds, declared, tables = {}, {}, entries.tables(state.optimizer)
    for number, group in enumerate(state.optimizer.param_groups):
        for p in group["params"]:
            if p in active and can_cut(p):
                paths = whole[p] if p in whole else dict(entries.entries_of(tables, p))
                kinds[p], declared[p] = (number, p.dtype), _declared(state, group, p, paths)
    matrices = [p for p in kinds if declared[p].has_calls]
    owners = assign_owners([cost_of_call(p.shape) for p in matrices], [0] * state.comm.size)
    cuts = {p: declared[p].whole(p)[0]._replace(first=owner) for p, owner in zip(matrices, owners)}

    kinds = {p: kind for p, kind in kinds.items() if p not in cuts}
    sizes: Counter[object] = Counter()
    for p, kind in kinds.items():
        sizes[kind] += p.numel()
    minor = sizes.total() * _MINOR
    runs: dict[object, list[Tensor]] = {}
    for p, kind in kinds.items():
        shaped = frozenset(slot.name for slot in declared[p].slots)
        runs.setdefault((kind if sizes[kind] >= minor else p.dtype, shaped), []).append(p)
    for run in runs.values():
        cuts.update(zip(run, divide([declared[p].whole(p) for p in run], state.comm.size)))
    return Partition(cuts=cuts, declared={p: each for p, each in declared.items() if each.slots})


def _declared(
    state: ShardedState, group: Any, parameter: Tensor, paths: Iterable[Path]
) -> Declared:
    """With what is known before any step, so that a load cuts the state as the steps will."""
    known = state.declared.get(parameter, Declared())
    keys = [path[1] for path in paths if len(path) == 2]
    ahead = declared_slots(state.optimizer, group, parameter, keys).values()
    slots = {slot.name: slot for slot in (*known.slots, *ahead)}
    return known._replace(slots=Declared.of_slots(list(slots.values())).slots)


def _why_not_even(state: ShardedState, whole: _WholeEntries, aliased: set[int]) -> str:
    """Why this state cannot be cut through, at least until a step has declared it."""
    if isinstance(state.optimizer, RuleOptimizer):
        return ""
    for p in filter(can_cut, whole):
        declared = _declared(state, {}, p, whole[p])
        for path, leaf in whole[p].items():
            slot = declared.slot_at(path)
            shape = slot.shape(p.shape) if slot else p.shape
            is_odd = tuple(leaf.shape) != shape or not _can_cut(leaf)
            if leaf.numel() > 1 and (is_odd or id(leaf) in aliased):
                fault = "is not shaped like it" if is_odd else "is another tensor as well"
                return f"{path[-1]!r} in the state of {name_in(state.optimizer, p)} {fault}"
    return ""


def _uncut(leaf: Any, parameter: Tensor, owner: int, order: Order | None) -> Cut:
    """The cut that gives all of a real or stored tensor to one rank."""
    if not isinstance(leaf, Tensor):
        dimensions = (order and order(leaf, parameter)) or range(len(leaf.shape))
        leaf = torch.empty_permuted(leaf.shape, tuple(dimensions), device="meta")
    return Cut.whole(leaf, owner)


def _can_cut(leaf: Any) -> bool:
    return can_cut(leaf) if isinstance(leaf, Tensor) else bool(leaf.numel() > 1)
