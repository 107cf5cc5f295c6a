"""Lightning's `.ckpt`. `WeightAveraging` puts the average where the weights usually are."""

from typing import Any

from truestep.checkpoint.foreign.roles import is_weights


def recognises(entries: dict[str, Any]) -> bool:
    return "pytorch-lightning_version" in entries or _is_averaged(entries)


def arranged(entries: dict[str, Any]) -> dict[str, Any]:
    if _is_averaged(entries):
        average = {f"module.{name}": value for name, value in entries["state_dict"].items()}
        entries["ema"] = average | entries.pop("averaging_state", {})
        entries["state_dict"] = entries.pop("current_model_state")
    return entries


def _is_averaged(entries: dict[str, Any]) -> bool:
    return "current_model_state" in entries and is_weights(entries.get("state_dict"))
