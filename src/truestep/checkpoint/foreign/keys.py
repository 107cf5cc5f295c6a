"""Which saved entry goes to which of the caller's objects."""

from collections.abc import Mapping
from typing import Any

import torch

from truestep.checkpoint.foreign.imported import Imported, is_weights
from truestep.checkpoint.foreign.spellings import role_of_key
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.run import kind_of
from truestep.checkpoint.storage.nested import children
from truestep.checkpoint.storage.source import Entry, Source

Found = tuple[str, Entry]
"""The key of a saved entry, and that entry or the part of it that was asked for."""

_KEYS = 'To say which saved entry is meant, pass keys={"your key": "saved key"}.'


def locate(plan: LoadPlan, objects: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Found]:
    """A key is looked up as it is. Only another tool's entries are also found by their spelling."""
    if unknown := [key for key in keys if key not in objects]:
        raise ValueError(f"keys= maps {unknown}, but the objects to restore are {list(objects)}")
    source = plan.source
    found = {key: hit for key in objects if (hit := find(source, keys.get(key, key), plan.rank))}
    for key, (_, entry) in list(found.items()):
        # Scripts keep a model's name or an optimizer's settings under such keys too.
        is_setting = entry.is_imported and not isinstance(entry.state, dict)
        if is_setting and key not in keys and kind_of(objects[key]) in ("module", "optimizer"):
            del found[key]
    taken = {keys.get(key, key) for key in found}
    lost = [key for key in objects if key not in found]
    roles = {key: _role(key, objects[key]) for key in lost if key not in keys}
    for key in lost:
        role = roles.get(key)
        options = [path for path in _spelled(source, role) if path not in taken]
        rivals = [other for other in roles if roles[other] == role]
        if len(rivals) > 1 and len(options) > 1:
            options = [
                path for path in options if path.partition("/")[2] == key.partition("/")[2] != ""
            ]
            rivals = [key]
        if len(options) == 1 and len(rivals) == 1 and (hit := find(source, options[0])):
            plan.report.notes.append(f"{key}: taken from {options[0]!r}")
            found[key] = hit
        elif isinstance(source, Imported) and _is_bare_for(source, objects, keys, role):
            found[key] = source.bare_key or "", Entry("value", source.whole)
        else:
            held = ", ".join(options or source.kinds()) or "nothing"
            line = (
                f"could be any of {held}" if options else f"not in the checkpoint, which has {held}"
            )
            plan.mismatch(f"{keys.get(key, key)}: {line}", _KEYS)
    for key, (origin, _) in list(found.items()):
        if (count := source.ranks(origin)) not in (None, plan.ranks):
            here = "this is one process" if plan.ranks == 1 else f"there are {plan.ranks} now"
            plan.mismatch(f"{key}: each of {count} ranks saved its own, but {here}")
            del found[key]
    return found


def find(source: Source, path: str, rank: int = 0) -> Found | None:
    """The entry with this key, or the value at this path inside an entry of plain dicts."""
    kinds = source.kinds()
    if path in kinds:
        return path, source.entry(path, rank % (source.ranks(path) or 1))
    key, _, rest = path.partition("/")
    if (
        key not in kinds
        or not (entry := source.entry(key, rank % (source.ranks(key) or 1))).is_imported
    ):
        return None
    value = entry.state
    for part in rest.split("/"):
        items = {str(name): item for name, item in children(value)}
        if part not in items:
            return None
        value = items[part]
    return key, Entry("value", value)


def _role(key: str, obj: Any) -> str | None:
    kind = kind_of(obj)
    if kind == "module":
        is_average = role_of_key(key) == "ema" or hasattr(obj, "n_averaged")
        return "ema" if is_average else "model"
    if kind == "object":
        if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
            return "scheduler"
        return "scaler" if isinstance(obj, torch.amp.GradScaler) else role_of_key(key)
    return {"optimizer": "optimizer", "average": "ema"}.get(kind)


def _spelled(source: Source, role: str | None) -> list[str]:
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
