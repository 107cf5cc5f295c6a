"""bitsandbytes' 4-bit weights, whose scales are in a module's state dict but not in its loader."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from truestep import names
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.storage.nested import materialize, tensors_in


def scales_of(module: nn.Module, target: Mapping[str, Any]) -> dict[str, names.Registration]:
    """By name, the items of the state that make up a `quant_state`, each with its weight."""
    weights = {
        slot.name: slot
        for slot in names.slots(module)
        if hasattr(getattr(slot.tensor, "quant_state", None), "from_dict")
    }
    return {
        name: weights[owner]
        for name in (target if weights else ())
        for owner in (name.rsplit(".", 1)[0], name.rsplit(".", 2)[0])
        if owner in weights and name not in weights
    }


def restore_scales(
    plan: LoadPlan, key: str, saved: Mapping[str, Any], scales: Mapping[str, names.Registration]
) -> set[str]:
    """Give each weight its saved `quant_state`. Returns the weights that must not be loaded."""
    by_weight: dict[str, tuple[names.Registration, dict[str, Any]]] = {}
    for name, slot in scales.items():
        parts = by_weight.setdefault(slot.name, (slot, {}))[1]
        parts[name.removeprefix(f"{slot.name}.")] = saved.get(name)
    unusable = set()
    for name, (slot, parts) in by_weight.items():
        if len(list(tensors_in(parts))) < len(parts) or name not in saved:
            unusable.add(name)  # The codes mean nothing under other scales.
        else:
            plan.action(key, partial(_load, slot, parts), parts)
    return unusable


def _load(slot: names.Registration, parts: dict[str, Any], undo: ExitStack) -> None:
    weight: Any = slot.tensor
    old = weight.quant_state
    new = type(old).from_dict(materialize(parts), device=weight.device)
    if new.shape != old.shape:
        raise ValueError(f"{slot.name} is {tuple(new.shape)} there, but {tuple(old.shape)} here")
    for holder in (weight, slot.owner):
        if getattr(holder, "quant_state", None) is not None:
            undo.callback(setattr, holder, "quant_state", holder.quant_state)
            holder.quant_state = new
