"""Other tools' optimizer state, given the names that the file has or that its order implies."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep import names
from truestep.checkpoint.foreign import fairscale
from truestep.checkpoint.foreign.roles import MASTERS
from truestep.checkpoint.foreign.weights import describe, masters_in
from truestep.checkpoint.naming import Named, labels, spans_modules, unprefixed
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.run import is_first_party
from truestep.checkpoint.state_dicts import (
    INNER,
    has_groups,
    has_standard_layout,
    options_of,
    split_state,
)
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.source import TRAINER, Entry
from truestep.optim import RuleOptimizer
from truestep.precision import MASTER

Order = Sequence[str] | None
Groups = list[list[str]]
"""The names of the parameters in each group."""

_ASK = (
    "Pass order=[...]: the parameters' names as the saving optimizer had them, group after group."
)
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")


def is_positional(entry: Entry, order: Order) -> bool:
    """Whether nothing but the order of the live optimizer could place this state."""
    if entry.kind == "optimizer" or entry.type == TRAINER or order is not None:
        return False
    groups = entry.state["param_groups"] if has_groups(entry.state) else []
    return not any("param_names" in g or str in map(type, g["params"]) for g in groups)


def as_optimizer(
    plan: LoadPlan, key: str, optimizer: Any, named: dict[Tensor, Named], entry: Entry, order: Order
) -> dict[str, Any] | None:
    """A plain state dict in the layout of an optimizer entry. None after reporting why not."""
    raw = entry.state
    if not entry.is_imported or not isinstance(raw, dict) or entry.kind == "module":
        plan.mismatch(f"{key}: the checkpoint has {describe(entry)} here, not an optimizer's state")
        return None
    own = replace(entry, state={name: part for name, part in raw.items() if name != INNER})
    found = _named(plan, key, optimizer, named, own, order)
    if found is None:
        return None
    _add_masters(plan, optimizer, named, found)
    return found | ({"inner": raw[INNER]} if INNER in raw else {})


def with_own_steps(
    plan: LoadPlan, key: str, optimizer: Any, saved: dict[str, Any]
) -> dict[str, Any]:
    """apex and others count steps for a group, where torch's and ours count for each parameter."""
    kinds = set(type(optimizer).__mro__) - {Optimizer}
    is_ours = any(is_first_party(f"{kind.__module__}.{kind.__name__}") for kind in kinds)
    if not is_ours or "state" not in saved:
        return saved
    states, groups = dict(saved["state"]), []
    for group in saved["groups"]:
        options = dict(group["options"])
        if options.get("bias_correction") is False and "bias_correction" not in optimizer.defaults:
            plan.mismatch(
                f"{key}: saved with bias_correction=False, an option that this optimizer lacks"
            )
        held = {n: states[n] for n in group["parameters"] if isinstance(states.get(n), dict)}
        uncounted = [
            n for n, state in held.items() if "exp_avg_sq" in state and "step" not in state
        ]
        if uncounted and "step" in options:
            step = int(materialize(options.pop("step")))
            states |= {label: held[label] | {"step": step} for label in uncounted}
        groups.append(group | {"options": options})
    return saved | {"state": states, "groups": groups}


def _add_masters(
    plan: LoadPlan, optimizer: Any, named: dict[Tensor, Named], saved: dict[str, Any]
) -> None:
    """A built-in optimizer with `master_weights` takes those that a trainer has kept."""
    if not isinstance(optimizer, RuleOptimizer) or plan.models.get("model") is None:
        return
    masters = {plan.rename(name): tensor for name, tensor in masters_in(plan.source).items()}
    for group in optimizer.param_groups:
        for p in group["params"] if masters and group.get("master_weights") else ():
            module, aliases = named[p]
            label = next((name for name in aliases if saved["state"].get(name)), None)
            if label in masters and module == plan.models["model"] and p.itemsize < 4:
                plan.source.find(MASTERS)
                saved["state"][label] = saved["state"][label] | {MASTER: masters[label]}


def _named(
    plan: LoadPlan, key: str, optimizer: Any, named: dict[Tensor, Named], entry: Entry, order: Order
) -> dict[str, Any] | None:
    raw = entry.state
    names_of = labels(named, spans_modules(named))
    by_name = {name: p for p, group in names_of.items() for name in group}
    live = [[names_of[p][0] for p in group["params"]] for group in optimizer.param_groups]
    given = None if order is None else [plan.rename(name) for name in _checked(order)]

    if fairscale.is_partitioned(raw):
        try:
            groups = _in_order(plan, key, fairscale.group_sizes(raw), live, given)
            if groups:
                raw = fairscale.consolidate(raw, groups, by_name)
        except fairscale.PartitionError as reason:
            plan.refuse(f"{key}: {reason}")
            return None
    elif has_groups(raw) and (has_standard_layout(raw) or len(raw) == 1):
        sizes = [len(group["params"]) for group in raw["param_groups"]]
        groups = None if given else _own_names(plan, raw, by_name)
        if groups is None and given is None and entry.type == TRAINER:
            groups = _trainer_order(plan, names_of, sizes)
            if groups and groups != live and [set(g) for g in groups] == [set(g) for g in live]:
                plan.refuse(f"{key}: it may be in Trainer's order or in this optimizer's", _ASK)
                return None
            if groups:
                plan.report.notes.append(f"{key}: it has no names, so it follows Trainer's order")
        groups = groups or _in_order(plan, key, sizes, live, given)
    else:
        return _opaque(plan, key, optimizer, raw, live, by_name)
    return _by_name(plan, key, raw, groups, by_name) if groups is not None else None


def _by_name(
    plan: LoadPlan, key: str, raw: dict[str, Any], groups: Groups, by_name: dict[str, Tensor]
) -> dict[str, Any] | None:
    """`groups` has the name of each id that the state dict's groups list."""
    label_at: dict[Any, str] = {}
    for group, members in zip(raw["param_groups"], groups):
        label_at.update(zip(group["params"], members))
    result = _entry(groups, [options_of(group) for group in raw["param_groups"]], by_name)
    if len(result["parameters"]) != len(label_at):
        plan.refuse(f"{key}: two of its parameters have the same name or the same id", _ASK)
        return None
    state = {}
    for at, value in raw.get("state", {}).items():
        if at not in label_at and isinstance(at, str) and at.isdecimal():
            at = int(at)  # JSON and flat stores turn the ids into text.
        if at in label_at or isinstance(at, str):
            state[at] = value
        else:
            where = "a tensor" if isinstance(at, Tensor) else f"the id {at}"
            plan.mismatch(f"{key}: it has state under {where}, which none of its groups lists")
    return result | split_state(raw | {"state": state}, label_at)


def _entry(
    groups: Groups, options: list[dict[str, Any]], by_name: dict[str, Tensor]
) -> dict[str, Any]:
    """An optimizer entry without state. "renamed" marks that `rename=` is already applied."""
    parameters: dict[str, Any] = {}
    for label in (label for members in groups for label in members):
        parameters[label] = {"module": "", "names": [label], "renamed": True}
        if label in by_name:
            parameters[label]["shape"] = list(by_name[label].shape)
    return {
        "parameters": parameters,
        "groups": [{"parameters": g, "options": o} for g, o in zip(groups, options)],
        "hyperparameters": [],
    }


def _checked(order: Sequence[str]) -> Sequence[str]:
    if isinstance(order, str) or not all(isinstance(name, str) for name in order):
        raise TypeError("order= takes a flat list of parameter names")
    return order


def _own_names(plan: LoadPlan, raw: dict[str, Any], by_name: dict[str, Tensor]) -> Groups | None:
    """The names that the file itself has: `param_names`, or names in the place of ids."""
    groups = [group.get("param_names", group["params"]) for group in raw["param_groups"]]
    for members, group in zip(groups, raw["param_groups"]):
        if not isinstance(members, list | tuple) or len(members) != len(group["params"]):
            return None
        if not all(type(name) is str for name in members):
            return None
    name_of = unprefixed([name for members in groups for name in members], by_name, plan.rename)
    return [[name_of[name] for name in members] for members in groups]


def _in_order(
    plan: LoadPlan, key: str, sizes: list[int], live: Groups, given: list[str] | None
) -> Groups | None:
    """The names for groups of these sizes: in the `given` order, or else in the live one."""
    if given is not None:
        if len(given) == sum(sizes):
            remaining = iter(given)
            return [list(islice(remaining, size)) for size in sizes]
        plan.refuse(
            f"{key}: it has {sum(sizes)} parameters, but order= has {len(given)} names", _ASK
        )
    elif sizes == [len(members) for members in (live[: len(sizes)] if plan.partial else live)]:
        plan.report.notes.append(f"{key}: it has no names, so it follows this optimizer's order")
        return live[: len(sizes)]  # `add_param_group` puts a new group last.
    else:
        plan.mismatch(
            f"{key}: it has no names, and its groups hold {sizes} parameters where this "
            f"optimizer's hold {[len(members) for members in live]}, so its order cannot be known",
            _ASK,
        )
    return None


def _trainer_order(
    plan: LoadPlan, names_of: dict[Tensor, tuple[str, ...]], sizes: list[int]
) -> Groups | None:
    """The groups that Trainer builds by default: with weight decay, then without."""
    for model in plan.naming.modules:
        groups: Groups = [[], []]
        slots = {slot.name: slot for slot in names.slots(model) if slot.is_parameter}
        for (name, *_), p in names.distinct({name: slot.tensor for name, slot in slots.items()}):
            if p.requires_grad:
                is_norm = isinstance(slots[name].owner, nn.LayerNorm)
                exempt = is_norm or _NO_DECAY.search(name.lower())
                groups[bool(exempt)].append(names_of.get(p, (name,))[0])
        if [len(members) for members in groups] == sizes:
            return groups
    return None


def _opaque(
    plan: LoadPlan,
    key: str,
    optimizer: Any,
    raw: dict[str, Any],
    live: Groups,
    by_name: dict[str, Tensor],
) -> dict[str, Any] | None:
    """An entry for state in a wrapper's own layout, which only the same wrapper can load."""
    expected = optimizer.state_dict()
    if has_standard_layout(expected) or not raw.keys() & expected.keys():
        plan.mismatch(f"{key}: the checkpoint has {list(raw)} here, but expected {list(expected)}")
        return None
    plan.report.notes.append(f"{key}: it has no names, so it follows this optimizer's order")
    inner = next((value for value in [raw, *raw.values()] if has_groups(value)), None)
    options = [options_of(group) for group in inner["param_groups"]] if inner else []
    options += [{} for _ in live[len(options) :]]
    return _entry(live, options, by_name) | {"opaque": raw}
