"""The plain optimizer's state dict, out of a sharded optimizer and into one."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint import (
    group_after_load,
    has_plain_loader,
    has_standard_layout,
    map_tensors,
    wrong_shapes,
)
from truestep.engine import name_in
from truestep.errors import TruestepError
from truestep.ranks import Rendezvous
from truestep.shard import facts
from truestep.shard.planning import IncomingState
from truestep.shard.sharding import Sharding
from truestep.torch_internals.distributed import (
    is_prepared_by_accelerate,
    is_read_by_distributed_checkpoint,
)
from truestep.torch_internals.memory_layout import version_or_zero


class _OwnShare(dict[str, Any]):
    """What accelerate gets when it moves an optimizer's state by a save and a load."""


def consolidate(sharding: Sharding, to: int | None) -> None:
    comm, state = sharding.comm, sharding.state
    with Rendezvous(comm.group, "consolidate_state_dict()") as ranks:
        if to is not None and not (isinstance(to, int) and 0 <= to < comm.size):
            raise ValueError(f"to must be None or a rank from 0 to {comm.size - 1}, but is {to!r}.")
        comm.require_idle("consolidate_state_dict()")
        sharding.prepare_to_read()
        pieces = sharding.votes.last_load() | state.describe_pieces()
        ranks.require_same({"to": to} | facts.of_parameters(sharding.optimizer) | pieces)
    sharding.consolidated = None
    gathered = state.gathered(to)
    if to in (None, comm.rank):
        # The entries are kept too, so that their ids stay theirs.
        sharding.consolidated = {
            id(t): (t, version_or_zero(t), gathered[id(t)]) for _, _, t, _ in state.walk()
        }


def consolidated(sharding: Sharding) -> dict[str, Any]:
    state_dict: Callable[[], dict[str, Any]] = _unsharded(sharding, "state_dict")
    if sharding.is_raw:
        return state_dict()
    if is_read_by_distributed_checkpoint():
        consolidate(sharding, to=None)
    state, known = sharding.state, sharding.consolidated
    state.refuse_reassigned_pieces()
    if not state.has_pieces():
        return state_dict()
    if is_prepared_by_accelerate():
        return _OwnShare(state_dict())
    tensors = (t for _, _, t, _ in state.walk())
    if known is None or any(
        id(t) not in known or known[id(t)][1] != version_or_zero(t) for t in tensors
    ):
        raise TruestepError(
            f"Rank {sharding.comm.rank} holds only its share of this optimizer's state. After the "
            "last step, call consolidate_state_dict(to=rank) on all ranks, and then state_dict() "
            "on that rank (on any, for to=None); or use ts.save, which gathers nothing. Under "
            "transformers' Trainer, add truestep.integrations.transformers.ShardCallback."
        )
    with sharding.raw(), state.showing(lambda tensor, _: known[id(tensor)][2]):
        return state_dict()


def load(sharding: Sharding, state_dict: Any) -> None:
    load_state_dict: Callable[[Any], None] = _unsharded(sharding, "load_state_dict")
    if sharding.is_raw:
        load_state_dict(state_dict)
    elif not isinstance(state_dict, _OwnShare):
        own, plan = _own_share(sharding, state_dict)
        if plan is None and sharding.state.has_pieces():
            advice = "This optimizer's loader needs the whole state."
            with Rendezvous(sharding.comm.group, "load_state_dict()", advice) as ranks:
                ranks.require_same({})
        with ExitStack() as undo:
            sharding.load(undo, plan, lambda _: load_state_dict(own))
            undo.pop_all()


def _own_share(sharding: Sharding, state_dict: Any) -> tuple[Any, IncomingState | None]:
    """The dict with this rank's pieces; or as it is, for a loader that needs whole tensors."""
    optimizer = sharding.optimizer
    if not (has_plain_loader(optimizer) and has_standard_layout(state_dict)):
        return state_dict, None
    groups, saved_groups = optimizer.param_groups, state_dict["param_groups"]
    if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
        return state_dict, sharding.plan_load({}, replaced=())  # for torch to refuse
    saved = state_dict["state"]
    position_of = {
        p: position
        for group, saved_group in zip(groups, saved_groups)
        for p, position in zip(group["params"], saved_group["params"])
        if position in saved
    }
    states = {p: saved[position] for p, position in position_of.items()}
    plan = sharding.plan_load(states, replaced=set(sharding.state.parameters))
    if plan is None:
        return state_dict, None
    _check_shapes(optimizer, list(map(group_after_load, groups, saved_groups)), states)

    def own(p: Tensor, tensor: Tensor) -> Tensor:
        """A copy: torch keeps the tensors that it is given, and the caller's must not change."""
        cut = plan.cuts.get((p, id(tensor)))
        return cut.copy_of_piece(tensor, sharding.comm.rank) if cut else tensor.clone()

    with torch.inference_mode(False), torch.no_grad():
        pieces = {position_of[p]: map_tensors(states[p], partial(own, p)) for p in states}
    return state_dict | {"state": saved | pieces}, plan


def _check_shapes(optimizer: Optimizer, groups: list[Any], states: dict[Tensor, Any]) -> None:
    tensors = {
        p: {key: value for key, value in state.items() if isinstance(value, Tensor)}
        for p, state in states.items()
        if isinstance(state, dict)
    }
    # Some optimizers keep the state of a whole group, stacked, under one of its parameters.
    holders = [[p for p in g["params"] if tensors.get(p)] for g in optimizer.param_groups]
    stacked = {found[0] for found in holders if len(found) == 1}
    problems = [
        f"  {name_in(optimizer, p)}: {key!r} has shape {tuple(tensors[p][key].shape)}, but {needs}"
        for p, wrong in wrong_shapes(optimizer, groups, tensors, tensors.keys() - stacked).items()
        for key, needs in wrong.items()
    ]
    if problems:
        headline = "This state does not fit the optimizer, and none of it was loaded:"
        advice = "A state dict is matched by position; ts.save and ts.load match by name."
        raise TruestepError("\n".join([headline, *problems, advice]))


def _unsharded(sharding: Sharding, method: str) -> Any:
    optimizer: Any = sharding.optimizer
    return partial(getattr(optimizer._unsharded, method), optimizer)
