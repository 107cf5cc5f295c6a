"""The state that each kind of entry must have, checked once so that its readers may rely on it."""

from typing import Any

from truestep.checkpoint.storage.memory import DTYPES
from truestep.checkpoint.storage.regions import checked_sizes
from truestep.checkpoint.storage.source import Entry

EXPORTED_FILES = ("config.json", "adapter_config.json")


def check_layout(entry: Entry) -> None:
    """Raise ValueError, KeyError or TypeError unless the entry is as docs/format.md says."""
    state = entry.state
    _require(type(entry.type) is str)
    for name, text in (entry.files or {}).items():
        _require(name in EXPORTED_FILES and type(text) is str)
    if entry.kind == "module":
        _require(_is_named(state))
    elif entry.kind == "average":
        averages = state["averages"]
        _require(type(averages) is list and bool(averages) and all(map(_is_named, averages)))
        _require(_is_named(state["values"]))
    elif entry.kind == "optimizer":
        _check_optimizer(state)


def _check_optimizer(state: Any) -> None:
    parameters = state["parameters"]
    _require(_is_named(parameters) and type(state["groups"]) is list)
    for record in parameters.values():
        _require(type(record["names"]) is list and bool(record["names"]))
        _require(all(type(name) is str for name in [*record["names"], record["module"]]))
        _require(record["dtype"] in DTYPES and type(record["shape"]) is list)
        checked_sizes([*record["shape"], *record.get("order", ())])
    members = [label for group in state["groups"] for label in group["parameters"]]
    _require(set(members) == parameters.keys())
    _require(all(isinstance(group["options"], dict) for group in state["groups"]))
    _require(all(type(name) is str for name in state["hyperparameters"]))
    if "opaque" not in state:
        _require(_is_named(state["state"]) and state["state"].keys() <= parameters.keys())
        _require(isinstance(state["shared"], dict) and isinstance(state["extra"], dict))


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and all(type(key) is str for key in value)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("an entry does not have the layout of its kind")
