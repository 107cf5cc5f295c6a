"""Which saved entry goes to which of the caller's objects."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from truestep.checkpoint.foreign.imported import Imported, is_weights, role_of_key
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.run import kind_of
from truestep.checkpoint.storage.source import Entry, Found, Source

_KEYS = 'To say which saved entry is meant, pass keys={"your key": "saved key"}.'


def locate(plan: LoadPlan, objects: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Found]:
    """A key is looked up as it is. Only another tool's entries are also found by their spelling."""
    found = {}
    for key, obj in objects.items():
        if hit := plan.source.find(keys.get(key, key), plan.rank):
            # Scripts keep a model's name or an optimizer's settings under such keys too.
            is_setting = hit.entry.is_imported and not isinstance(hit.entry.state, dict)
            if key in keys or not (is_setting and kind_of(obj) in ("module", "optimizer")):
                found[key] = hit
    found |= _by_role(plan, objects, keys, found)
    for key, hit in list(found.items()):
        if (count := plan.source.ranks(hit.key)) not in (None, plan.ranks):
            here = "this is one process" if plan.ranks == 1 else f"there are {plan.ranks} now"
            plan.mismatch(f"{key}: each of {count} ranks saved its own, but {here}")
            del found[key]
    return found


def _by_role(
    plan: LoadPlan, objects: Mapping[str, Any], keys: Mapping[str, str], found: Collection[str]
) -> dict[str, Found]:
    """An entry for each object that is not `found`, where only one can be meant."""
    source, guessed = plan.source, {}
    taken = {keys.get(key, key) for key in found}
    missing = [key for key in objects if key not in found]
    roles = {key: _role(key, objects[key]) for key in missing if key not in keys}
    for key in missing:
        role = roles.get(key)
        options = [path for path in _paths_with_role(source, role) if path not in taken]
        has_rivals = list(roles.values()).count(role) > 1
        if has_rivals and len(options) > 1:  # "optimizers/1" takes "optimizer_states/1".
            index, has_rivals = key.partition("/")[2], False
            options = [path for path in options if index and path.partition("/")[2] == index]
        if len(options) == 1 and not has_rivals and (hit := source.find(options[0])):
            plan.report.notes.append(f"{key}: taken from {options[0]!r}")
            guessed[key] = hit
        elif isinstance(source, Imported) and _is_bare_for(source, objects, keys, role):
            guessed[key] = Found(source.bare_key or "", Entry("value", source.whole))
        else:
            held = ", ".join(options or source.kinds()) or "nothing"
            line = "could be any of" if options else "not in the checkpoint, which has"
            plan.mismatch(f"{keys.get(key, key)}: {line} {held}", _KEYS)
    return guessed


def _role(key: str, obj: Any) -> str | None:
    """The role of a live object, in the terms of `role_of_key`."""
    kind = kind_of(obj)
    if kind == "module":
        is_average = role_of_key(key) == "ema" or hasattr(obj, "n_averaged")
        return "ema" if is_average else "model"
    if kind == "object":
        if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
            return "scheduler"
        return "scaler" if isinstance(obj, torch.amp.GradScaler) else role_of_key(key)
    return {"optimizer": "optimizer", "average": "ema"}.get(kind)


def _paths_with_role(source: Source, role: str | None) -> list[str]:
    paths = []
    for key in source.kinds():
        if role and role_of_key(key) == role and (entry := source.entry(key)).is_imported:
            if isinstance(entry.state, list):
                paths += [f"{key}/{n}" for n, item in enumerate(entry.state) if type(item) is dict]
            elif is_weights(entry.state) if role == "model" else isinstance(entry.state, dict):
                paths.append(key)
    return paths


def _is_bare_for(
    source: Imported, objects: Mapping[str, Any], keys: Mapping[str, str], role: str | None
) -> bool:
    """Whether the whole file is the state of the one object that was passed."""
    if len(objects) != 1 or keys or kind_of(*objects.values()) == "value":
        return False
    if source.bare_key:
        return source.bare_key in ("model", "ema") and role in ("model", "ema")
    has_parts = any(kind != "value" and role_of_key(key) for key, kind in source.kinds().items())
    return not has_parts and role not in ("model", "ema")
