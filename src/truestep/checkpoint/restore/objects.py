"""Restoring anything else that has state: schedulers, scalers, generators, data loaders."""

import copy
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from truestep.checkpoint.foreign.files import pickled
from truestep.checkpoint.instances import first_class_in, shaped_like
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.run import accessors, type_name
from truestep.checkpoint.state_dicts import state_dict_of
from truestep.checkpoint.storage.nested import (
    children,
    identical,
    map_tensors,
    materialize,
    tensors_in,
)
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.torch_internals.optimizers import (
    SCHEDULER_CHILDREN,
    SCHEDULER_GROUP_LISTS,
    SCHEDULER_LAST_LR,
    SCHEDULER_OTHER_LISTS,
)


def restore_object(plan: LoadPlan, key: str, obj: Any, entry: Entry) -> bool:
    get_state, set_state = accessors(obj)
    if not callable(set_state):
        plan.refuse(f"{key}: a {type(obj).__name__} has no load_state_dict method; leave it out")
        return False
    saved = state_dict_of(entry)
    current = get_state()
    groups = getattr(getattr(obj, "optimizer", None), "param_groups", None)
    is_scheduler = isinstance(groups, list)
    if kind := first_class_in(saved):
        plan.mismatch(f"{key}: it {pickled(kind)}")
        return False
    # Of a schedule, torchtitan saves only the count of steps.
    is_count = entry.is_imported and isinstance(saved, dict) and saved.keys() == {"last_epoch"}
    if is_count and isinstance(obj, LRScheduler) and SCHEDULER_CHILDREN not in current:
        plan.report.notes.append(f"{key}: the checkpoint has only its count of steps")
        plan.action(key, partial(_set_count, obj, current, saved), saved)
        return True
    if reason := _other_class(obj, entry, saved, current, is_scheduler):
        plan.mismatch(f"{key}: {reason}")
        return False
    if isinstance(groups, list) and isinstance(saved, dict):
        try:
            saved = _for_groups(plan, key, saved, current, groups)
        except _CannotRegroup as reason:
            plan.mismatch(f"{key}: {reason}")
            return False

    def load(undo: ExitStack) -> None:
        with suppress(TypeError, RuntimeError):  # State that cannot be copied cannot be put back.
            undo.callback(set_state, copy.deepcopy(current))
        set_state(shaped_like(_on_devices(saved, current), current))

    plan.needs_weights |= _holds_weights(obj)
    plan.action(key, load, saved)
    return True


def _set_count(scheduler: Any, before: Any, saved: Any, undo: ExitStack) -> None:
    undo.callback(scheduler.load_state_dict, copy.deepcopy(before))
    rates = [copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups]
    scheduler.load_state_dict(
        copy.deepcopy(before) | materialize(saved) | {SCHEDULER_LAST_LR: rates}
    )


def _holds_weights(obj: Any) -> bool:
    """Whether a module or a parameter is one of its attributes, or in a container that is."""
    return any(
        isinstance(item, nn.Module | nn.Parameter)
        for value in getattr(obj, "__dict__", {}).values()
        for item in (value, *(child for _, child in islice(children(value), 100)))
    )


def _other_class(
    obj: Any, entry: Entry, saved: Any, current: Any, is_scheduler: bool
) -> str | None:
    """Why the state is plainly another class's, if it is. Many loaders take any dict at all."""
    if not isinstance(current, dict):
        return None
    if not isinstance(saved, dict):
        return f"a {type(saved).__name__} in the checkpoint, but its state is a dict"
    missing = [str(name) for name in current if name not in saved and str(name)[:1] != "_"]
    saved_class = entry.type.rpartition(".")[2]
    if entry.is_imported:  # Older versions of torch's schedulers lack some flags.
        is_other = is_scheduler and any(type(current[name]) is not bool for name in missing)
    else:
        is_other = bool(missing) and saved_class != type_name(obj).rpartition(".")[2]
    if not is_other:
        return None
    owner = f"a {saved_class}" if saved_class else "something else"
    return (
        f"saved from {owner}, without the {', '.join(missing)} that this {type(obj).__name__} needs"
    )


class _CannotRegroup(Exception):
    """A scheduler's lists, one item a group, cannot be laid over the optimizer's groups."""


def _for_groups(
    plan: LoadPlan, key: str, saved: dict[str, Any], current: Any, groups: list[dict[str, Any]]
) -> dict[str, Any]:
    """A scheduler's state, with its lists in the order of the live optimizer's groups."""
    if id(groups) in plan.regrouped:
        count, origins = plan.regrouped[id(groups)]
        if count == len(groups) and origins == [[number] for number in range(count)]:
            return saved
        result = _regroup(saved, current, count, origins)
        for number in (number for number, sources in enumerate(origins) if not sources):
            plan.report.notes.append(f"{key}: group {number} is new, and joins the schedule")
        return result
    rates = saved.get("base_lrs", saved.get(SCHEDULER_LAST_LR))
    if isinstance(rates, list):
        if len(rates) != len(groups):
            raise _CannotRegroup(f"saved for {len(rates)} groups, but there are {len(groups)} here")
        if "base_lrs" in saved and all("initial_lr" in group for group in groups):
            theirs = [float(rate) for rate in materialize(rates)]
            ours = [float(group["initial_lr"]) for group in groups]
            if theirs != ours and sorted(theirs) == sorted(ours):
                raise _CannotRegroup("its groups were in another order; load it with its optimizer")
    return saved


def _regroup(
    saved: dict[str, Any], current: Any, count: int, origins: list[list[int]]
) -> dict[str, Any]:
    """A group that is new keeps the items that the live scheduler has for it."""
    result = dict(saved)
    for name, items in saved.items():
        own = current.get(name) if isinstance(current, dict) else None
        own = own if type(own) is list else []
        if name == SCHEDULER_CHILDREN:
            pairs = zip_longest(items, own[: len(items)])
            result[name] = [_regroup(inner, live, count, origins) for inner, live in pairs]
        elif type(items) is list and len(items) == count and name not in SCHEDULER_OTHER_LISTS:
            # Where the number of groups has changed, the live list shows whether it follows them.
            if name not in SCHEDULER_GROUP_LISTS and len(own) == count != len(origins):
                continue
            if name not in SCHEDULER_GROUP_LISTS and not len(own) == len(origins) != count:
                raise _CannotRegroup(
                    f"the groups have changed, and {name} may have one item for each"
                )
            for number, sources in enumerate(origins):
                is_single = all(identical(items[sources[0]], items[s]) for s in sources)
                if not is_single or not (sources or len(own) == len(origins)):
                    raise _CannotRegroup(f"it has no single {name} for what is now group {number}")
            result[name] = [items[s[0]] if s else own[n] for n, s in enumerate(origins)]
    return result


def _on_devices(saved: Any, current: Any) -> Any:
    """Real tensors, each on the device of the one that it replaces."""
    devices = {path: tensor.device for path, tensor in tensors_in(current)}
    made: dict[int, Tensor] = {}
    for path, stored in tensors_in(saved):
        if isinstance(stored, StoredTensor) and id(stored) not in made:
            made[id(stored)] = stored.read(devices.get(path, "cpu"))
    return map_tensors(saved, lambda tensor: made.get(id(tensor), tensor))
