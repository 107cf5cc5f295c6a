"""Other tools' weights and averages: AveragedModel, timm, diffusers, Lightning and peft."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truestep import names
from truestep.average import unpack
from truestep.checkpoint.foreign.imported import is_weights
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.stored import InMemory, StoredTensor


def as_weights(plan: LoadPlan, key: str, entry: Entry) -> dict[str, Any] | None:
    """The named tensors in an entry of any kind that has some."""
    state = entry.state
    if entry.kind == "average":
        return state["averages"][0]
    is_named = isinstance(state, dict) and all(type(name) is str for name in state)
    if entry.kind == "module" or (entry.is_imported and is_named):
        return state
    plan.mismatch(f"{key}: the checkpoint has {describe(entry)} here, not the weights of a model")
    return None


def as_average(
    plan: LoadPlan, key: str, entry: Entry, live: dict[str, Any]
) -> dict[str, Any] | None:
    """One average and its count of updates, from an entry that no truestep average has written."""
    if isinstance(entry.state, dict) and "shadow_params" in entry.state:
        return _from_diffusers(plan, key, entry.state, live)
    if (weights := as_weights(plan, key, entry)) is None:
        return None
    try:
        if packed := unpack(weights):
            return {"averages": list(map(_tensors, packed[0])), "values": packed[1]}
    except (AttributeError, KeyError, TypeError):
        plan.refuse(
            f"{key}: the metadata of its state dict is not as ts.EMA writes it",
            "To load just the weights, pass ts.load a plain dict of them.",
        )
        return None
    count = weights.get("n_averaged")
    if isinstance(count, StoredTensor) and count.numel() == 1:
        return {"averages": [_tensors(weights)], "values": {"updates": int(count.read())}}
    plan.report.notes.append(f"{key}: the checkpoint does not say how many updates it has had")
    return {"averages": [weights], "values": {}}


def place_adapter(
    plan: LoadPlan, key: str, saved: dict[str, Any], target: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """peft saves only the adapter, and drops its name. Returns it, and the names it may lack."""
    name_of = {short: name for name in target if (short := adapter_name(name))}
    plan.report.notes.append(f"{key}: the checkpoint holds an adapter, not the base model")
    placed = {name_of.get(name, name): value for name, value in saved.items()}
    return placed, target.keys() - name_of.values()


def adapter_name(name: str) -> str | None:
    """What peft calls a tensor of the default adapter in its files; None for any other tensor."""
    head, found, tail = f"{name}.".replace(".modules_to_save.", ".").rpartition(".default.")
    return f"{head}.{tail}".rstrip(".") if found else None


def describe(entry: Entry) -> str:
    if entry.is_imported:
        return "named tensors" if is_weights(entry.state) else f"a {type(entry.state).__name__}"
    return f"the state of a {entry.type.rpartition('.')[2]}"


def _tensors(average: Mapping[str, Any]) -> dict[str, Any]:
    """Those in a state dict's metadata are still torch's."""
    return {
        name: InMemory(value) if isinstance(value, Tensor) else value
        for name, value in average.items()
        if name != "n_averaged"
    }


def _from_diffusers(
    plan: LoadPlan, key: str, state: dict[str, Any], live: dict[str, Any]
) -> dict[str, Any] | None:
    """EMAModel keeps a bare list, in the order of `model.parameters()` or of the trainable ones."""
    shadows = state["shadow_params"]
    every = names.distinct(names.named_tensors(live["model"], buffers=False))
    trainable = [(group, p) for group, p in every if p.requires_grad]
    count = len(shadows) if isinstance(shadows, list) else 0
    if count not in (len(every), len(trainable)):
        plan.mismatch(
            f"{key}: the checkpoint has {count} tensors without names, but the model has "
            f"{len(every)} parameters, {len(trainable)} of them trainable, so the order is unknown"
        )
        return None
    listed = every if count == len(every) else trainable
    target = live["averages"][0]
    tensors = {
        group[0]: shadow
        for (group, p), shadow in zip(listed, shadows)
        if p.requires_grad or group[0] in target
    }
    optional = target.keys() - {name for group, _ in listed for name in group}
    plan.report.notes.append(f"{key}: it has no names, so it follows the order of the parameters")
    if optional:
        plan.report.notes.append(f"{key}: diffusers does not save {', '.join(sorted(optional))}")
    updates = materialize(state.get("optimization_step"))
    values = {} if updates is None else {"updates": int(updates)}
    return {"averages": [tensors], "values": values, "optional": optional}
