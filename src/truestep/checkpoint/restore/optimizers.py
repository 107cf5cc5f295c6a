"""Checking a saved optimizer against a live one, and converting what has to be converted."""

from functools import partial
from typing import Any

from torch import Tensor

from truestep.checkpoint.collective import share_of
from truestep.checkpoint.foreign.optimizers import (
    Order,
    as_optimizer,
    is_positional,
    with_own_steps,
)
from truestep.checkpoint.foreign.quantized import with_values
from truestep.checkpoint.inner import inner_optimizers
from truestep.checkpoint.instances import obstacles
from truestep.checkpoint.naming import Named
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.restore.blocks import with_own_blocks, with_whole_blocks
from truestep.checkpoint.restore.growth import grow_state
from truestep.checkpoint.restore.installing import OptimizerLoad
from truestep.checkpoint.restore.loaders import has_plain_loader
from truestep.checkpoint.restore.pairing import pair
from truestep.checkpoint.restore.state import check_dtypes, check_shapes
from truestep.checkpoint.restore.weights import restore_tensors
from truestep.checkpoint.restore.widths import with_own_widths
from truestep.checkpoint.run import type_name
from truestep.checkpoint.state_dicts import common_state
from truestep.checkpoint.storage.nested import path_text, tensors_in
from truestep.checkpoint.storage.source import Entry, check_layout


def restore_optimizer(plan: LoadPlan, key: str, optimizer: Any, entry: Entry, order: Order) -> bool:
    optimizer = share.optimizer if (share := share_of(optimizer)) else optimizer
    named = plan.naming.of(key, optimizer.param_groups, required=not is_positional(entry, order))
    is_native = entry.kind == "optimizer"
    saved = entry.state if is_native else as_optimizer(plan, key, optimizer, named, entry, order)
    saved_type = entry.type if is_native else ""
    if saved is None or (load := _checked(plan, key, optimizer, named, saved, saved_type)) is None:
        return False
    plan.needs_weights |= not has_plain_loader(optimizer)
    load.schedule(saved_type, _inner_loads(plan, key, optimizer, saved))
    if "train_mode" in saved and "train_mode" in getattr(optimizer, "__dict__", ()):
        plan.afterwards.append(partial(setattr, optimizer, "train_mode", bool(saved["train_mode"])))
    return True


def _checked(
    plan: LoadPlan,
    key: str,
    optimizer: Any,
    named: dict[Tensor, Named],
    saved: Any,
    saved_type: str,
) -> OptimizerLoad | None:
    """The load of all that matches, once the rest has been reported."""
    if (saved := with_values(plan, key, optimizer, saved)) is None:
        return None
    if (pairing := pair(plan, key, optimizer, named, saved, saved_type)) is None:
        return None
    parts = [saved.get("state"), *common_state(saved), saved["groups"]]
    if found := [each for part in parts for each in obstacles(part, optimizer)]:
        for path, reason in found:
            plan.mismatch(f"{path_text((key, *path))}: {reason}")
        return None
    saved = with_own_widths(plan, key, optimizer, with_whole_blocks(saved), pairing)
    if saved_type != type_name(optimizer):
        saved = with_own_steps(plan, key, optimizer, saved)
    if plan.grow and (saved := grow_state(plan, key, optimizer, saved, pairing.label_of)) is None:
        return None
    plan.regrouped.setdefault(id(optimizer.param_groups), (len(saved["groups"]), pairing.origins))
    casts = {}
    if "opaque" not in saved:
        check_shapes(plan, key, optimizer, saved, pairing, is_native=bool(saved_type))
        casts = check_dtypes(plan, key, optimizer, saved, pairing, saved_type)
        saved = with_own_blocks(plan, key, optimizer, saved, pairing.label_of)
    return OptimizerLoad(plan, key, optimizer, saved, pairing, casts)


def _inner_loads(
    plan: LoadPlan, key: str, optimizer: Any, saved: dict[str, Any]
) -> list[OptimizerLoad]:
    """The loads of the optimizers inside this one, if their state is not in its own state dict."""
    live, loads = inner_optimizers(optimizer), []
    states = saved.get("inner", {})
    for name in [name for name, state in states.items() if state and name not in live]:
        plan.mismatch(f"{key}/{name}: an inner optimizer that is only in the checkpoint")
    is_empty = not any(tensors_in([saved.get("state"), common_state(saved)]))
    for name, inner in live.items():
        label, state = f"{key}/{name}", states.get(name)
        if name not in states and is_empty:
            plan.report.notes.append(f"{label}: the checkpoint has no state for it")
        if state and (load := _inner_load(plan, label, inner, state)):
            loads.append(load)
    return loads


def _inner_load(plan: LoadPlan, key: str, optimizer: Any, saved: Any) -> OptimizerLoad | None:
    try:
        check_layout(Entry("optimizer", saved, saved["type"]))
    except (KeyError, TypeError, ValueError):
        plan.refuse(f"{key}: its state does not follow truestep's format")
        return None
    named = plan.naming.of(key, optimizer.param_groups, required=False)
    if load := _checked(plan, key, optimizer, named, saved, saved["type"]):
        for p, label in load.label_of.items():
            if label in saved.get("weights", ()):
                restore_tensors(plan, f"{key}/{label}", p, Entry("value", saved["weights"][label]))
    return load
