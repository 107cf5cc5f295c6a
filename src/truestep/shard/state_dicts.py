"""The plain optimizer's state dict, out of a sharded optimizer and into one."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint import has_plain_loader, has_standard_layout, wrong_shapes
from truestep.engine import name_in
from truestep.errors import TruestepError
from truestep.ranks import Rendezvous
from truestep.shard import entries, facts
from truestep.shard.sharing import Arrival, Sharing
from truestep.torch_internals.distributed import (
    is_prepared_by_accelerate,
    is_read_by_distributed_checkpoint,
)
from truestep.torch_internals.memory_layout import version_of


def consolidate(sharing: Sharing, to: int | None) -> None:
    comm, holdings = sharing.comm, sharing.holdings
    with Rendezvous(comm.group, "consolidate_state_dict()") as rendezvous:
        if to is not None and not (isinstance(to, int) and 0 <= to < comm.size):
            raise ValueError(f"to must be None or a rank from 0 to {comm.size - 1}, but is {to!r}.")
        sharing.require_intact()
        holdings.cut_strays()
        pieces = sharing.last_load | holdings.describe_pieces()
        rendezvous.require_same({"to": to} | facts.of_parameters(sharing.optimizer) | pieces)
    sharing.consolidated = None
    gathered = holdings.gathered(to)
    if to in (None, comm.rank):
        # The entries are kept too, so that their ids stay theirs.
        sharing.consolidated = {
            id(t): (t, _edition(t), gathered[id(t)]) for _, _, t, _ in holdings.walk()
        }


def consolidated(sharing: Sharing) -> dict[str, Any]:
    state_dict: Callable[[], dict[str, Any]] = _unsharded(sharing, "state_dict")
    if not sharing.is_raw and is_read_by_distributed_checkpoint():
        consolidate(sharing, to=None)
    holdings, known = sharing.holdings, sharing.consolidated
    if sharing.is_raw or not holdings.has_pieces():
        return state_dict()
    if is_prepared_by_accelerate():
        return _Share(state_dict())
    tensors = (t for _, _, t, _ in holdings.walk())
    if known is None or any(id(t) not in known or known[id(t)][1] != _edition(t) for t in tensors):
        raise TruestepError(
            f"Rank {sharing.comm.rank} holds only its share of this optimizer's state. After the "
            "last step, call consolidate_state_dict(to=rank) on all ranks, and then state_dict() "
            "on that rank (on any, for to=None); or use ts.save, which gathers nothing. Under "
            "transformers' Trainer, add truestep.integrations.transformers.ShardCallback."
        )
    with sharing.raw(), holdings.showing(lambda tensor, _: known[id(tensor)][2]):
        return state_dict()


def _edition(tensor: Tensor) -> int:
    """It changes when the tensor is written in place."""
    return 0 if tensor.is_inference() else version_of(tensor)


class _Share(dict[str, Any]):
    """What accelerate gets when it moves an optimizer's state by a save and a load."""


def load(sharing: Sharing, state_dict: Any) -> None:
    optimizer = sharing.optimizer
    load_state_dict: Callable[[Any], None] = _unsharded(sharing, "load_state_dict")
    if sharing.is_raw:
        return load_state_dict(state_dict)
    if isinstance(state_dict, _Share):
        return None
    groups, division = optimizer.param_groups, None
    is_simple = sharing.takes_pieces and has_plain_loader(optimizer)
    if is_simple and has_standard_layout(state_dict):
        saved, saved_groups = state_dict["state"], state_dict["param_groups"]
        if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in groups]:
            with sharing.raw():
                return load_state_dict(state_dict)  # for it to refuse
        position_of = {
            p: position
            for own, other in zip(groups, saved_groups)
            for p, position in zip(own["params"], other["params"])
            if position in saved
        }
        states = {p: saved[position] for p, position in position_of.items()}
        _check_shapes(sharing, states)
        arrival = sharing.arrival(states, staying=())
        own = {
            position: entries.replaced(saved[position], (0,), partial(_own, sharing, arrival, p))
            for p, position in position_of.items()
        }
        state_dict, division = state_dict | {"state": saved | own}, arrival.division
    with ExitStack() as undo:
        sharing.load(undo, division, lambda _: load_state_dict(state_dict))
        undo.pop_all()
    return None


def _unsharded(sharing: Sharing, method: str) -> Any:
    optimizer: Any = sharing.optimizer
    return partial(getattr(optimizer._unsharded, method), optimizer)


def _own(sharing: Sharing, arrival: Arrival, p: Tensor, _: object, tensor: Tensor) -> Tensor:
    """A copy: torch keeps the tensors that it is given, and the caller's must stay as they are."""
    cut = arrival.cuts.get((p, id(tensor)))
    with torch.inference_mode(False), torch.no_grad():
        return cut.copy_of_piece(tensor, sharing.comm.rank) if cut else tensor.clone()


def _check_shapes(sharing: Sharing, states: dict[Tensor, Any]) -> None:
    optimizer = sharing.optimizer
    tensors = {
        p: {key: value for key, value in state.items() if isinstance(value, Tensor)}
        for p, state in states.items()
        if isinstance(state, dict)
    }
    holders = [[p for p in g["params"] if tensors.get(p)] for g in optimizer.param_groups]
    stacked = {found[0] for found in holders if len(found) == 1}
    problems = [
        f"{name_in(optimizer, p)}: {key!r} has shape {tuple(tensors[p][key].shape)}, "
        f"but the parameter has {tuple(p.shape)}"
        for p, keys in wrong_shapes(optimizer, tensors, suspects=tensors.keys() - stacked).items()
        for key in keys
    ]
    if problems:
        headline = "This state does not fit the optimizer, and none of it was loaded:"
        raise TruestepError("\n  ".join([headline, *problems]))
