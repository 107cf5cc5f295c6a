"""mmengine's `.pth`. `EMAHook` swaps as it saves: the average is in `state_dict`, and the live
weights are in `ema_state_dict`, beside the average's count of `steps`."""

from typing import Any

from truestep.checkpoint.state_dicts import has_groups
from truestep.errors import warn

_OF_THE_WRAPPER = ("base_param_settings", "loss_scaler")


def recognises(entries: dict[str, Any]) -> bool:
    return _is_swapped(entries) or {"meta", "message_hub"} <= entries.keys()


def arranged(entries: dict[str, Any]) -> dict[str, Any]:
    if _is_swapped(entries):
        if not ("meta" in entries or "message_hub" in entries):
            warn(
                "This checkpoint has the layout of mmengine's EMAHook, but not its 'meta'. It is "
                "read as that hook writes it: 'state_dict' is the average, and 'ema_state_dict' "
                "the live weights. If they are not swapped, give 'ema_state_dict' another key."
            )
        live, average = dict(entries["state_dict"]), dict(entries["ema_state_dict"])
        for name in average:
            if name.startswith("module.") and (own := name.removeprefix("module.")) in live:
                live[own], average[name] = average[name], live[own]
        average["n_averaged"] = average.pop("steps")
        entries |= {"state_dict": live, "ema_state_dict": average}
    optimizer: Any = entries.get("optimizer")
    if has_groups(optimizer):  # Its wrapper adds state of its own.
        added = {k: optimizer[k] for k in _OF_THE_WRAPPER if k in optimizer and k not in entries}
        entries |= {"optimizer": {k: v for k, v in optimizer.items() if k not in added}} | added
    return entries


def _is_swapped(entries: dict[str, Any]) -> bool:
    weights, other = entries.get("state_dict"), entries.get("ema_state_dict")
    if not (isinstance(weights, dict) and isinstance(other, dict) and "steps" in other):
        return False
    return all(name == "steps" or str(name).startswith("module.") for name in other)
