"""Entries as the plain state dicts that torch and other tools expect."""

from typing import Any

import torch

from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.stored import InMemory


def state_dict_of(entry: Entry) -> Any:
    """What the object's own `state_dict()` would give, with names added to an optimizer's groups.

    An average comes out as that of torch's AveragedModel does, which has room for its count.
    """
    state = entry.state
    if entry.kind == "average":
        result = {f"module.{name}": tensor for name, tensor in state["averages"][0].items()}
        if "updates" in state["values"]:
            result["n_averaged"] = InMemory(torch.tensor(state["values"]["updates"]))
        return result
    if entry.kind != "optimizer":
        return state
    if "opaque" in state:
        return state["opaque"]
    position = {label: number for number, label in enumerate(state["parameters"])}
    groups = [
        group["options"]
        | {"params": [position[label] for label in group["parameters"]]}
        | {"param_names": list(group["parameters"])}
        for group in state["groups"]
    ]
    by_position = {position[label]: value for label, value in state["state"].items()}
    return {"state": by_position | state["shared"], "param_groups": groups, **state["extra"]}
