"""Which saved entry goes to which of the caller's objects."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.foreign.roles import (
    MASTERS,
    is_average,
    is_weights,
    role_of_key,
    serves_as_average,
)
from truestep.checkpoint.instances import first_class_in
from truestep.checkpoint.naming import bare_names
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.run import kind_of
from truestep.checkpoint.state_dicts import has_groups
from truestep.checkpoint.storage.source import Entry, Found, Source

_KEYS = 'To say which saved entry is meant, pass keys={"your key": "saved key"}.'
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)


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
    _note_records(plan)
    return found


def _by_role(
    plan: LoadPlan, objects: Mapping[str, Any], keys: Mapping[str, str], found: Collection[str]
) -> dict[str, Found]:
    """Guess the entry of each object whose key is missing, if there is exactly one candidate."""
    source, guessed = plan.source, {}
    taken = {keys.get(key, key) for key in found}
    missing = [key for key in objects if key not in found]
    roles = {key: _role(key, objects[key]) for key in missing if key not in keys}
    for key in missing:
        role = roles.get(key)
        has_rivals = list(roles.values()).count(role) > 1
        options, meant = _candidates(source, key, role, taken, has_rivals)
        wanted = keys.get(key, key).partition("/")[0]
        if wanted not in source.unread and meant and (hit := source.find(meant)):
            plan.report.notes.append(f"{key}: taken from {meant!r}")
            guessed[key] = hit
        elif reason := source.unread.get(wanted) or source.unread.get(meant or ""):
            plan.mismatch(f"{key}: {reason}")
        elif isinstance(source, Imported) and _is_bare_for(source, objects, keys, role):
            for part in source.kinds():
                source.find(part)  # so that its files are verified
            whole = source.with_stored_tensors(source.whole, key)
            guessed[key] = Found(source.bare_key or "", Entry("value", whole))
        else:
            held = ", ".join(options or source.kinds()) or "nothing"
            line = "could be any of" if options else "not in the checkpoint, which has"
            plan.mismatch(f"{keys.get(key, key)}: {line} {held}", _KEYS)
    return guessed


def _candidates(
    source: Source, key: str, role: str | None, taken: Collection[str], has_rivals: bool
) -> tuple[list[str], str | None]:
    """The entries that a key may stand for, and the one that it does, if that is beyond doubt.

    Its rivals are the caller's other objects of the same role that have no entry yet.
    """
    options = [path for path in _paths_with_role(source, role) if path not in taken]
    if role_of_key(key) != role:  # "model" is "state_dict", but "critic" may be any entry.
        options += [each for each in _lookalikes(source, role, options) if each not in taken]
    if has_rivals and len(options) > 1:  # "optimizers/1" takes "optimizer_states/1".
        index, has_rivals = key.partition("/")[2], False
        options = [path for path in options if index and path.partition("/")[2] == index]
    if len(options) != 1:
        return options, None
    if role_of_key(key) and _number(key) not in (None, _number(options[0])):
        return [], None  # "model_2" is not "model_1", even if no other is left.
    return options, None if has_rivals else options[0]


def _role(key: str, obj: Any) -> str | None:
    """The role of a live object, in the terms of `role_of_key`."""
    kind = kind_of(obj)
    if kind == "module":
        return "ema" if serves_as_average(key, obj) else "model"
    if kind == "object":
        if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
            return "scheduler"
        return "scaler" if isinstance(obj, torch.amp.GradScaler) else role_of_key(key)
    return {"optimizer": "optimizer", "average": "ema"}.get(kind)


def _paths_with_role(source: Source, role: str | None) -> list[str]:
    """The entries whose keys suggest this role, including those that could not be read."""
    paths = [key for key in source.unread if role and role_of_key(key) == role]
    for key, kind in source.kinds().items():
        if not role or (role_of_key(key) != role and (role != "ema" or kind == "optimizer")):
            continue
        entry = source.entry(key)
        if entry.is_imported and (role_of_key(key) == role or is_average(entry.state)):
            if isinstance(entry.state, list):
                paths += [f"{key}/{n}" for n, item in enumerate(entry.state) if type(item) is dict]
            elif is_weights(entry.state) if role == "model" else isinstance(entry.state, dict):
                paths.append(key)
    return paths


def _lookalikes(source: Source, role: str | None, options: list[str]) -> list[str]:
    """Other entries that would load as well as the only candidate, whatever their keys."""
    if len(options) != 1 or options[0] not in source.kinds():
        return []
    state = source.entry(options[0]).state

    def is_alike(key: str, other: Any) -> bool:
        if role in ("model", "ema"):
            seems_average = is_average(other) or bool(_AVERAGE.search(key))
            if seems_average != (role == "ema") or not (is_weights(state) and is_weights(other)):
                return False
            return {*bare_names(other).values()} == {*bare_names(state).values()}
        if role == "optimizer" and has_groups(state):
            return has_groups(other)
        return isinstance(other, dict) and isinstance(state, dict) and other.keys() == state.keys()

    others = [k for k in source.kinds() if k not in (options[0], MASTERS) and not role_of_key(k)]
    return [k for k in others if (e := source.entry(k)).is_imported and is_alike(k, e.state)]


def _number(key: str) -> int | None:
    found = re.search(r"(?<![\d/])\d{1,9}$", key)
    return int(found[0]) or None if found else None


def _note_records(plan: LoadPlan) -> None:
    """Say which of the values that the load returns have dicts in the place of objects."""
    source = plan.source
    for key, kind in source.kinds().items() if isinstance(source, Imported) else ():
        if kind == "value" and (name := first_class_in(source.entry(key).state)):
            plan.report.notes.append(
                f"{key}: its objects, such as a {name}, are dicts of their attributes"
            )


def _is_bare_for(
    source: Imported, objects: Mapping[str, Any], keys: Mapping[str, str], role: str | None
) -> bool:
    """Whether the whole file is the state of the one object that was passed."""
    if len(objects) != 1 or keys or kind_of(*objects.values()) == "value":
        return False
    if source.whole is None or source.errors:
        return False
    if source.bare_key:
        return source.bare_key in ("model", "ema") and role in ("model", "ema")
    has_parts = any(kind != "value" and role_of_key(key) for key, kind in source.kinds().items())
    return not has_parts and role not in ("model", "ema")
