"""Restoring named tensors: those of a module, of an average, or of a plain dict."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from truestep import names
from truestep.average import refuse_if_applied
from truestep.checkpoint.capture import live_state
from truestep.checkpoint.foreign import weights as foreign
from truestep.checkpoint.foreign.files import pickled
from truestep.checkpoint.frozen import is_fingerprint
from truestep.checkpoint.instances import CLASS, first_class_in, is_record, shaped_like
from truestep.checkpoint.naming import unprefixed
from truestep.checkpoint.plan import Fill, LoadPlan
from truestep.checkpoint.restore.fingerprints import without_fingerprints
from truestep.checkpoint.restore.growth import Grown, accepts_shape
from truestep.checkpoint.restore.quantized import restore_scales, scales_of
from truestep.checkpoint.storage.nested import materialize, path_text, tensors_in
from truestep.checkpoint.storage.pieces import is_live_tensor, is_sharded
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.torch_internals.state_dicts import (
    has_own_loader,
    module_load_hooks,
    module_versions,
    set_module_versions,
)

RENAME = 'If parameters were renamed, pass rename={"saved.name": "new.name"}.'


def restore_module(plan: LoadPlan, key: str, module: nn.Module, entry: Entry) -> bool:
    """Tensors are filled directly, except those that only the module's own loader can place."""
    current = live_state(module)
    key_of = {name: own for own, name in names.state_dict_names(module, current).items()}
    target = {name: current[own] for name, own in key_of.items()}
    if (found := foreign.for_module(plan, key, entry, module, target)) is None:
        return False
    saved, optional = found
    refuse_if_applied(current.values(), "load the model")
    registered = {id(tensor) for tensor in names.named_tensors(module).values()}
    customised, resizable = _customised(module)
    scales = scales_of(module, target)
    resizable |= {id(target[name]) for name in scales if ".quant_state." in name}

    pairs = _match(plan, key, saved, target, entry.is_imported, resizable, optional)
    pairs = without_fingerprints(plan, key, pairs, target)
    skipped = scales.keys() | restore_scales(plan, key, pairs, scales)
    handed_over = {}
    for name, value in pairs.items():
        if name in skipped:
            continue
        live = target[name]
        is_direct = id(live) in registered and (id(live) not in customised or is_sharded(live))
        if isinstance(value, StoredTensor) and is_direct:
            plan.fill(f"{key}/{name}", live, value)
        else:
            handed_over[key_of[name]] = value
            if isinstance(live, Tensor) and live.is_meta:
                plan.refuse(f"{key}/{name}: is on the meta device; see ts.materialize")
            elif isinstance(value, StoredTensor) and id(live) in registered:
                plan.claim(Fill(f"{key}/{name}", live, value))
    if not handed_over:
        return True

    def through_the_module(values: dict[str, Any]) -> None:
        whole = (
            OrderedDict((own, target[n]) for n, own in key_of.items() if n not in scales) | values
        )
        set_module_versions(whole, module_versions(current))
        module.load_state_dict(whole)

    def load(undo: ExitStack) -> None:
        before = {own: _copy(current[own]) for own in handed_over}
        undo.callback(through_the_module, before)
        through_the_module(shaped_like(materialize(handed_over), current))

    plan.action(key, load, handed_over)
    return True


def restore_average(plan: LoadPlan, key: str, average: Any, entry: Entry) -> bool:
    live = average._checkpoint_state()
    saved = entry.state if entry.kind == "average" else foreign.as_average(plan, key, entry, live)
    if saved is None:
        return False
    values = materialize(saved["values"])
    reasons = list(average._checkpoint_check(values))
    if len(saved["averages"]) != len(live["averages"]):
        counts = len(saved["averages"]), len(live["averages"])
        reasons.append("the checkpoint has {} averages, but there are {} here".format(*counts))
    for reason in reasons:
        plan.mismatch(f"{key}: {reason}")
    if reasons:
        return False
    optional = saved.get("optional", ())
    filled: set[int] = set()
    for number, (stored, target) in enumerate(zip(saved["averages"], live["averages"])):
        label = f"{key}/{number}" if number else key
        imported = entry.kind != "average"
        pairs = _match(plan, label, stored, target, imported, optional=optional, widen=True)
        if frozen := {name for name, value in pairs.items() if is_fingerprint(value)}:
            model = names.named_tensors(live["model"])
            pairs = without_fingerprints(plan, label, pairs, model)
            optional = {*optional, *frozen}
        for name, value in pairs.items():
            _fill(plan, f"{label}/{name}", target[name], value)
            filled.add(id(target[name]))
    # An average that has not started, or that the format has no room for, is the model's tensor:
    # as it is after this load, not before.
    restart = [
        name
        for name, held in live["averages"][0].items()
        if id(held) not in filled and (name in optional or not live["values"]["updates"])
    ]
    plan.afterwards.append(lambda: average._checkpoint_commit(values, restart))
    return True


def is_filled_in_place(value: Any) -> bool:
    """Whether a value that is passed to a load is a target, and not just a key to return."""
    return (
        isinstance(value, Tensor)
        or _is_named_tensors(value)
        or any(t.requires_grad and t.is_leaf for _, t in tensors_in(value))
    )


def restore_tensors(plan: LoadPlan, key: str, target: Any, entry: Entry) -> bool:
    """A tensor, a dict of tensors or a container of parameters is filled as a module is."""
    if isinstance(target, Tensor):
        if (value := _fitted(plan, key, entry.state, target)) is not None:
            _fill(plan, key, target, value)
        return value is not None
    if _is_named_tensors(target):
        if (saved := foreign.as_weights(plan, key, entry)) is None:
            return False
    else:
        saved, target = (
            {path_text(at): t for at, t in tensors_in(v)} for v in (entry.state, target)
        )
    pairs = _match(plan, key, saved, target, imported=True)
    for name, value in without_fingerprints(plan, key, pairs, target).items():
        _fill(plan, f"{key}/{name}", target[name], value)
    return True


def _is_named_tensors(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(type(name) is str and isinstance(item, Tensor) for name, item in value.items())
    )


def _match(
    plan: LoadPlan,
    key: str,
    saved: Mapping[str, Any],
    target: Mapping[str, Any],
    imported: bool,
    resizable: Collection[int] = (),
    optional: Collection[str] = (),
    widen: bool = False,
) -> dict[str, Any]:
    """The saved values that fit, under the target's names. The rest go to the plan.

    `imported` names may have the prefixes of wrappers. The tensors whose ids are `resizable` may
    change their shape, `optional` names may be absent, and `widen` lets 16 bits go into float32.
    """
    found = _renamed(plan, key, saved, target, imported)
    # One name of a tied tensor is enough, on either side: some tools save only the first.
    common = found.keys() & target.keys()
    covered = {id(target[name]) for name in common if is_live_tensor(target[name])}
    used = {id(found[name]) for name in common if isinstance(found[name], StoredTensor)}
    for name, value in found.items():
        if name not in target and id(value) not in used:
            plan.mismatch(f"{key}/{name}: only in the checkpoint{_shape(value)}", RENAME)
    for name, value in target.items():
        if name not in found and id(value) not in covered and name not in optional:
            plan.mismatch(f"{key}/{name}: not in the checkpoint{_shape(value)}", RENAME)
    pairs = {}
    for name in filter(found.__contains__, target):
        label, value, live = f"{key}/{name}", found[name], target[name]
        if is_live_tensor(live) and not name.endswith("_extra_state"):
            if not is_fingerprint(value):
                value = _fitted(plan, label, value, live, id(live) in resizable, widen)
            if value is None:
                continue
        elif kind := first_class_in(value):
            plan.mismatch(f"{label}: it {pickled(kind)}")
            continue
        pairs[name] = value
    return pairs


def _renamed(
    plan: LoadPlan, key: str, saved: Mapping[str, Any], target: Collection[str], imported: bool
) -> dict[str, Any]:
    name_of = (
        unprefixed(saved, target, plan.rename) if imported else {n: plan.rename(n) for n in saved}
    )
    origin: dict[str, str] = {}
    for old, new in name_of.items():
        if origin.setdefault(new, old) != old:
            plan.refuse(
                f"{key}/{new}: both {origin[new]} and {old} would get this name",
                "Give each its own name with rename=.",
            )
    return {new: saved[old] for new, old in origin.items()}


def _fitted(
    plan: LoadPlan, label: str, value: Any, live: Any, resizable: bool = False, widen: bool = False
) -> Any:
    """What to load into a live tensor. None after reporting why the saved value does not fit."""
    if not isinstance(value, StoredTensor | Tensor):
        kind = value[CLASS] if is_record(value) else type(value).__name__
        plan.mismatch(f"{label}: a {kind} in the checkpoint, but a tensor here")
        return None
    is_fixed = not (resizable or nn.parameter.is_lazy(live))
    if is_fixed and not accepts_shape(plan, label, value.shape, live.shape):
        return None
    is_narrow = value.dtype in (torch.bfloat16, torch.float16) and live.dtype == torch.float32
    if not (widen and is_narrow) and not plan.accepts_dtype(label, value.dtype, live.dtype):
        return None
    if not is_fixed or tuple(value.shape) == live.shape:
        return value
    if not isinstance(value, StoredTensor) or hasattr(live, "quant_state"):
        plan.mismatch(f"{label}: a sparse or quantized tensor cannot grow")
        return None
    plan.grown[id(live)] = value.shape
    plan.report.notes.append(f"{label}: grown from {value.shape} to {tuple(live.shape)}")
    return Grown(value, live.shape, live.dtype, live)


def _fill(plan: LoadPlan, label: str, live: Any, value: Any) -> None:
    if isinstance(value, StoredTensor) and is_live_tensor(live):
        plan.fill(label, live, value)
    else:
        plan.refuse(
            f"{label}: only a dense tensor can be restored in place",
            "Leave it out, and take it from what ts.load returns.",
        )


def _customised(module: nn.Module) -> tuple[set[int], set[int]]:
    """The tensors that must go through `load_state_dict`, and those that it may resize."""
    customised: set[int] = set()
    resizable: set[int] = set()
    for part in module.modules():
        own_loader = has_own_loader(part)
        # The hooks of torch's wrappers only put back the prefixes that names leave out.
        hooks = [h for h in module_load_hooks(part) if not _comes_from(h, "torch.distributed.")]
        overrides = part is module and not _comes_from(type(part).load_state_dict, "torch.")
        if own_loader or hooks or overrides:
            customised.update(map(id, names.named_tensors(part).values()))
        if own_loader:
            resizable.update(map(id, part.buffers(recurse=False)))
    return customised, resizable


def _comes_from(function: Any, package: str) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(package)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if nn.parameter.is_lazy(value) else value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def _shape(value: Any) -> str:
    has_shape = isinstance(value, StoredTensor) or (
        isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    )
    return f", shape {tuple(value.shape)}" if has_shape else ""
