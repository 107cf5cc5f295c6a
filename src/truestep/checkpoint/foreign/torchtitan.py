"""torchtitan's layout: the model's names at the top, and flat dicts for optimizers and averages.

A flat dict has "state.<name>.<key>" and "param_groups.<name>.<option>". torch's
`flatten_optimizer_state_dict=True` writes the same.
"""

from typing import Any

from torch import Tensor

_STATE, _GROUPS, _AVERAGES = "state.", "param_groups.", ".ema_params."


def recognises(entries: dict[str, Any]) -> bool:
    return any(map(_is_flat, entries.values())) or (
        "train_state" in entries and any("." in name for name in _loose(entries))
    )


def arranged(entries: dict[str, Any]) -> dict[str, Any]:
    weights = {} if "model" in entries else _loose(entries)
    weights = weights if "train_state" in entries or any("." in n for n in weights) else {}
    result: dict[str, Any] = {"model": weights} if weights else {}
    for key, value in entries.items():
        if not _is_flat(value):
            result |= {} if key in weights else {key: value}
        elif all(_AVERAGES in name for name in value if name.startswith(_STATE)) and key == "ema":
            result |= _averages(value)
        else:
            result[key] = _optimizer(value)
    return result


def _loose(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in entries.items()
        if isinstance(value, Tensor) or name.endswith("_extra_state")
    }


def _is_flat(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(type(name) is str and name.startswith((_STATE, _GROUPS)) for name in value)
        and any(name.startswith(_GROUPS) or _AVERAGES in name for name in value)
    )


def _optimizer(flat: dict[str, Any]) -> dict[str, Any]:
    """The usual state dict, with names in the place of ids. Equal options make one group."""
    options: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith(_GROUPS):
            name, _, option = key.removeprefix(_GROUPS).rpartition(".")
            options.setdefault(name, {}).update({} if option == "param_names" else {option: value})
    groups: dict[str, dict[str, Any]] = {}
    for name, own in options.items():
        mark = repr(sorted((k, v.tolist() if isinstance(v, Tensor) else v) for k, v in own.items()))
        groups.setdefault(mark, own | {"params": []})["params"].append(name)

    state: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith(_STATE):
            # Names have dots, and so have the keys of state that is nested.
            parts = key.removeprefix(_STATE).split(".")
            lengths = (n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in options)
            length = next(lengths, len(parts) - 1)
            node = state.setdefault(".".join(parts[:length]), {})
            for part in parts[length:-1]:
                node = node.setdefault(part, {})
            node[parts[-1]] = value
    return {"state": state, "param_groups": list(groups.values())}


def _averages(flat: dict[str, Any]) -> dict[str, Any]:
    """The averages by key: "ema" if there is one, or else labels such as "ema_decay_0p999"."""
    by_decay: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith(_STATE):
            name, _, decay = key.removeprefix(_STATE).rpartition(_AVERAGES)
            by_decay.setdefault(decay, {})[name] = value
    return {"ema" if len(by_decay) == 1 else f"ema_{d}": each for d, each in by_decay.items()}
