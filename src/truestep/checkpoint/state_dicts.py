"""The state dicts that torch and other tools use: their parts, and entries in their form."""

from typing import Any

import torch

from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.stored import InMemory

INNER = "<inner optimizers>"
"""Where a converted state dict keeps its inner optimizers. Only `ts.load` looks there."""


def state_dict_of(entry: Entry, index: int = 0) -> Any:
    """What the object's own `state_dict()` would give, with names added to an optimizer's groups.

    Of an average it is the decay `index`, in AveragedModel's layout, which has room for a count.
    """
    state = entry.state
    if entry.kind == "average":
        result = {f"module.{name}": tensor for name, tensor in state["averages"][index].items()}
        if "updates" in state["values"]:
            result["n_averaged"] = InMemory(torch.tensor(state["values"]["updates"]))
        return result
    if entry.kind != "optimizer":
        return state
    inner = {name: each for name, each in state.get("inner", {}).items() if each}
    beside = {INNER: inner} if inner else {}
    if "opaque" in state:
        opaque = state["opaque"]
        return opaque | beside if beside and type(opaque) is dict else opaque
    position = {label: number for number, label in enumerate(state["parameters"])}
    groups = [
        group["options"]
        | {"params": [position[label] for label in group["parameters"]]}
        | {"param_names": list(group["parameters"])}
        for group in state["groups"]
    ]
    by_position = {position[label]: value for label, value in state["state"].items()}
    return {
        "state": by_position | state["shared"],
        "param_groups": groups,
        **state["extra"],
        **beside,
    }


def has_standard_layout(state_dict: Any) -> bool:
    """Whether it has "state" and "param_groups" as torch.optim writes them."""
    return (
        isinstance(state_dict, dict)
        and isinstance(state_dict.get("state"), dict)
        and has_groups(state_dict)
    )


def has_groups(state_dict: Any) -> bool:
    groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(isinstance(position, int | str) for position in group["params"])
        for group in groups
    )


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def split_state(state_dict: dict[str, Any], label_at: dict[Any, str]) -> dict[str, Any]:
    """What belongs to each parameter, what else is in "state", and what is beside it."""
    state = state_dict.get("state", {})
    return {
        "state": {label: state[at] for at, label in label_at.items() if at in state},
        "shared": {at: value for at, value in state.items() if at not in label_at},
        "extra": {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")},
    }


def common_state(saved: dict[str, Any]) -> list[Any]:
    """The parts of an optimizer entry's state that belong to no single parameter."""
    return [saved.get(part) for part in ("opaque", "shared", "extra")]
