"""mmengine's `.pth`. `EMAHook` swaps as it saves: the average is in `state_dict`, and the live
weights are in `ema_state_dict`, beside the average's count of `steps`."""

from typing import Any


def recognises(entries: dict[str, Any]) -> bool:
    return _is_swapped(entries) or {"meta", "message_hub"} <= entries.keys()


def arranged(entries: dict[str, Any]) -> dict[str, Any]:
    if _is_swapped(entries):
        live, average = dict(entries["state_dict"]), dict(entries["ema_state_dict"])
        for name in average:
            if name.startswith("module.") and (own := name.removeprefix("module.")) in live:
                live[own], average[name] = average[name], live[own]
        average["n_averaged"] = average.pop("steps")
        entries |= {"state_dict": live, "ema_state_dict": average}
    return entries


def _is_swapped(entries: dict[str, Any]) -> bool:
    weights, other = entries.get("state_dict"), entries.get("ema_state_dict")
    if not (isinstance(weights, dict) and isinstance(other, dict) and "steps" in other):
        return False
    has_own_keys = "meta" in entries or "message_hub" in entries
    return has_own_keys and all(
        name == "steps" or str(name).startswith("module.") for name in other
    )
