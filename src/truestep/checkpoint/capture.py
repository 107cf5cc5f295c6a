"""Live objects as entries. Tensors are referred to, never copied, and nothing is changed."""

import enum
import inspect
import json
from collections import Counter
from typing import Any

from torch import Tensor, nn

from truestep import names
from truestep.checkpoint.collective import share_of
from truestep.checkpoint.naming import Naming, labels, spans_modules
from truestep.checkpoint.run import accessors, kind_of, type_name
from truestep.checkpoint.state_dicts import has_standard_layout, options_of, split_state
from truestep.checkpoint.storage.memory import DTYPE_NAMES, memory_order
from truestep.checkpoint.storage.source import Entry
from truestep.errors import TruestepError


def capture(key: str, obj: Any, naming: Naming) -> Entry:
    kind = kind_of(obj)
    if kind == "value":
        return Entry(kind, obj)
    if kind == "module":
        state = live_state(obj)
        name_of = names.state_dict_names(obj, state)
        inner = names.unwrap(obj)
        named = {name_of[name]: value for name, value in state.items()}
        return Entry(kind, named, type_name(inner), _configuration(inner))
    if kind == "average":
        state = obj._checkpoint_state()
        averages = [dict(average) for average in state["averages"]]
        content = {"averages": averages, "values": dict(state["values"])}
        return Entry(kind, content, type_name(obj), _configuration(names.unwrap(state["model"])))
    if kind == "optimizer" and (share := share_of(obj)):
        state = _by_name(key, share.optimizer, share.state_dict_for_save(), naming)
        return Entry(kind, state, type_name(share.optimizer))
    if kind == "optimizer":
        return Entry(kind, _by_name(key, obj, obj.state_dict(), naming), type_name(obj))
    return Entry(kind, accessors(obj)[0](), type_name(obj))


def live_state(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, with its very own tensors if it lets us ask for them."""
    options = inspect.signature(module.state_dict).parameters.values()
    if any(option.name == "keep_vars" or option.kind is option.VAR_KEYWORD for option in options):
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def _by_name(key: str, optimizer: Any, state_dict: Any, naming: Naming) -> dict[str, Any]:
    """An optimizer's state dict, with names in the place of positions."""
    live = optimizer.param_groups
    named = naming.of(key, live)
    label_of = {p: group[0] for p, group in labels(named, spans_modules(named)).items()}
    if repeated := [label for label, count in Counter(label_of.values()).items() if count > 1]:
        raise TruestepError(
            f"Several parameters of {key!r} are called {', '.join(repeated)}. "
            "Give each its own name with names=."
        )
    is_standard = has_standard_layout(state_dict) and (
        [len(group["params"]) for group in state_dict["param_groups"]]
        == [len(group["params"]) for group in live]
    )
    groups = state_dict["param_groups"] if is_standard else live
    result: dict[str, Any] = {
        "parameters": {
            label_of[p]: {"module": module, "names": list(group), **_describe(p)}
            for p, (module, group) in named.items()
        },
        "groups": [
            {"parameters": [label_of[p] for p in members["params"]], "options": _storable(group)}
            for members, group in zip(live, groups)
        ],
        "hyperparameters": hyperparameters(optimizer),
    }
    if not is_standard:
        return result | {"opaque": state_dict}
    label_at = {
        position: label_of[p]
        for members, group in zip(live, groups)
        for p, position in zip(members["params"], group["params"])
    }
    return result | split_state(state_dict, label_at)


def hyperparameters(optimizer: Any) -> list[str]:
    """The names of the numbers that the algorithm takes. They tell one algorithm from another."""
    return [
        name
        for name, value in getattr(optimizer, "defaults", {}).items()
        if isinstance(value, int | float | tuple | Tensor)
        and not isinstance(value, bool)
        and name != "clip_grad_norm"
    ]


def _storable(group: dict[str, Any]) -> dict[str, Any]:
    """An enum is saved as its value. The optimizer that loads it knows the class."""
    return {n: v.value if isinstance(v, enum.Enum) else v for n, v in options_of(group).items()}


def _describe(parameter: Tensor) -> dict[str, Any]:
    record = {"shape": list(parameter.shape), "dtype": DTYPE_NAMES[parameter.dtype]}
    order = memory_order(parameter)
    return record | ({"order": list(order)} if order else {})


def _configuration(module: nn.Module) -> dict[str, str] | None:
    """What `from_pretrained` needs beside the weights, for models of transformers and peft."""
    adapters = getattr(module, "peft_config", None)
    if isinstance(adapters, dict) and hasattr(adapters.get("default"), "to_dict"):
        fields = adapters["default"].to_dict() | {"inference_mode": True}
        text = json.dumps(
            fields, indent=2, default=lambda v: sorted(v) if type(v) is set else str(v)
        )
        return {"adapter_config.json": text}
    config: Any = getattr(module, "config", None)
    if hasattr(module, "save_pretrained") and hasattr(config, "to_json_string"):
        fields = json.loads(config.to_json_string())
        fields["architectures"] = fields.get("architectures") or [type(module).__name__]
        return {"config.json": json.dumps(fields, indent=2)}
    return None
