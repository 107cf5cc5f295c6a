"""Turning live objects into checkpoint entries, without copying or changing their tensors."""

import inspect
from collections import Counter
from typing import Any

from torch import Tensor, nn

from truestep import names
from truestep.checkpoint import frozen, inner
from truestep.checkpoint.collective import share_of
from truestep.checkpoint.declared import unpacked
from truestep.checkpoint.foreign.exports import describe
from truestep.checkpoint.foreign.roles import serves_as_average
from truestep.checkpoint.instances import take_apart
from truestep.checkpoint.naming import Naming, is_place, labels, spans_modules
from truestep.checkpoint.run import accessors, kind_of, type_name
from truestep.checkpoint.state_dicts import has_standard_layout, options_of, split_state
from truestep.checkpoint.storage.memory import DTYPE_NAMES
from truestep.checkpoint.storage.source import Entry
from truestep.errors import TruestepError
from truestep.strides import memory_order
from truestep.torch_internals.distributed import is_dtensor


def capture(key: str, obj: Any, naming: Naming, trainable_only: bool = False) -> Entry:
    match kind_of(obj):
        case "value":
            return Entry("value", obj)
        case "module":
            return _module(key, obj, trainable_only)
        case "average":
            return _average(obj, trainable_only)
        case "optimizer":
            return _optimizer(key, obj, naming)
    return Entry("object", accessors(obj)[0](), type_name(obj))


def _module(key: str, module: nn.Module, trainable_only: bool) -> Entry:
    state = live_state(module)
    name_of = names.state_dict_names(module, state)
    named = {name_of[name]: value for name, value in state.items()}
    # A copy of the model that serves as its average changes, though it needs no gradient.
    is_average = serves_as_average(key, module)
    if trainable_only and (not is_average or any(p.requires_grad for p in module.parameters())):
        named = frozen.without_frozen(named, module)
    model = names.unwrap(module)
    return Entry("module", named, type_name(model), **describe(model))


def _average(average: Any, trainable_only: bool) -> Entry:
    state = average._checkpoint_state(for_save=True)
    model, averages = state["model"], [dict(each) for each in state["averages"]]
    fields = describe(names.unwrap(model))
    if names.named_tensors(model, buffers=False).keys() - averages[0].keys():
        fields["about"] = (fields.get("about") or {}) | {"partial": True}
    if trainable_only:
        averages = frozen.without_frozen_averages(averages, model)
    content = {"averages": averages, "values": dict(state["values"])}
    return Entry("average", content, type_name(average), **fields)


def _optimizer(key: str, optimizer: Any, naming: Naming) -> Entry:
    if share := share_of(optimizer):
        optimizer = share.optimizer
    own, others = (
        share.state_dict_for_save(inner.state_dicts) if share else inner.state_dicts(optimizer)
    )
    state = _by_name(key, optimizer, own, naming)
    for name, each in inner.inner_optimizers(optimizer).items():
        found = others[name] and _by_name(f"{key}/{name}", each, others[name], naming, False)
        state.setdefault("inner", {})[name] = found and found | {"type": type_name(each)}
    # A schedule-free wrapper's state dict does not say if the weights are in train or eval mode.
    if type(mode := getattr(optimizer, "__dict__", {}).get("train_mode")) is bool:
        state["train_mode"] = mode
    return Entry("optimizer", state, type_name(optimizer))


def live_state(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, holding its own Parameter objects if it supports `keep_vars`."""
    options = inspect.signature(module.state_dict).parameters.values()
    if any(option.name == "keep_vars" or option.kind is option.VAR_KEYWORD for option in options):
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def _by_name(
    key: str, optimizer: Any, state_dict: Any, naming: Naming, needs_names: bool = True
) -> dict[str, Any]:
    """An optimizer's state dict, with names in the place of positions."""
    live = optimizer.param_groups
    named = naming.of(key, live, needs_names)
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
            {"parameters": [label_of[p] for p in members["params"]], "options": options_of(group)}
            for members, group in zip(live, groups)
        ],
        "hyperparameters": hyperparameters(optimizer),
    }
    if copies := {label_of[p]: p for p, item in named.items() if is_place(item)}:
        result["weights"] = copies  # An inner optimizer steps these, and no model would save them.
    if not is_standard:
        return result | take_apart(key, {"opaque": state_dict}, optimizer)
    label_at = {
        position: label_of[p]
        for members, group in zip(live, groups)
        for p, position in zip(members["params"], group["params"])
    }
    content = split_state(state_dict, label_at)
    states = content["state"]
    for group in live:
        for p in group["params"]:
            if is_dtensor(p) and (label := label_of[p]) in states:
                states[label], parts = unpacked(optimizer, group, p, states[label])
                result["parameters"][label] |= {"parts": parts} if parts else {}
    return result | take_apart(key, content, optimizer)


def hyperparameters(optimizer: Any) -> list[str]:
    """The names of the numbers that the algorithm takes. They tell one algorithm from another."""
    return [
        name
        for name, value in getattr(optimizer, "defaults", {}).items()
        if isinstance(value, int | float | tuple | Tensor)
        and not isinstance(value, bool)
        and name not in ("clip_grad_norm", "rounding_seed")
    ]


def _describe(parameter: Tensor) -> dict[str, Any]:
    record = {"shape": list(parameter.shape), "dtype": DTYPE_NAMES[parameter.dtype]}
    order = memory_order(parameter)
    return record | ({"order": list(order)} if order else {})
