"""Pairing a saved optimizer with a live one: parameters by name, and groups by their parameters."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from truestep.checkpoint.capture import hyperparameters
from truestep.checkpoint.naming import Named, labels, spans_modules
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.restore.growth import accepts_shape
from truestep.checkpoint.restore.weights import RENAME
from truestep.checkpoint.run import is_first_party, type_name
from truestep.checkpoint.storage.memory import DTYPES
from truestep.checkpoint.storage.nested import children, identical, tensors_in
from truestep.torch_internals.optimizers import FORM_OPTIONS


@dataclass
class Pairing:
    label_of: dict[Tensor, str]
    """The saved label of each live parameter that matches."""
    origins: list[list[int]]
    """For each live group, the saved groups that its parameters come from."""


def pair(
    plan: LoadPlan,
    key: str,
    optimizer: Any,
    named: dict[Tensor, Named],
    saved: dict[str, Any],
    saved_type: str,
) -> Pairing | None:
    """Report every difference, and return what matches. None if nothing can be loaded."""
    if reason := _other_model(plan, named, saved["parameters"]):
        plan.mismatch(f"{key}: {reason}")
        return None
    label_of = _pair_parameters(plan, key, named, saved["parameters"])
    if reason := _other_algorithm(optimizer, saved, saved_type):
        plan.mismatch(f"{key}: {reason}")
        return None
    live_type = type_name(optimizer)
    if saved_type not in ("", live_type) and not all(map(is_first_party, (saved_type, live_type))):
        plan.report.notes.append(f"{key}: saved from {saved_type}, and loaded into {live_type}")

    live = [[label_of.get(p) for p in group["params"]] for group in optimizer.param_groups]
    if live == [group["parameters"] for group in saved["groups"]]:
        return Pairing(label_of, [[number] for number in range(len(live))])
    if reason := _depends_on_order(optimizer, saved):
        order = " | ".join(", ".join(group["parameters"]) for group in saved["groups"])
        plan.mismatch(
            f"{key}: {reason}, so it loads only into the same groups in the saved order: {order}"
        )
        return None
    return Pairing(label_of, _pair_groups(plan, key, live, saved["groups"]))


def _pair_parameters(
    plan: LoadPlan, key: str, named: dict[Tensor, Named], records: dict[str, Any]
) -> dict[Tensor, str]:
    theirs = {
        label: Named(
            plan.models.get(record["module"], record["module"]),
            tuple(record["names"] if "renamed" in record else map(plan.rename, record["names"])),
        )
        for label, record in records.items()
    }
    qualified = spans_modules(named) or spans_modules(theirs)
    saved_as = defaultdict(list)
    for label, group in labels(theirs, qualified).items():
        for name in group:
            saved_as[name].append(label)

    label_of: dict[Tensor, str] = {}
    taken: dict[str, str] = {}
    for p, group in labels(named, qualified).items():
        where, shape = f"{key}/{group[0]}", tuple(p.shape)
        found = list(dict.fromkeys(label for name in group for label in saved_as.get(name, ())))
        if not found:
            plan.mismatch(f"{where}: not in the checkpoint, shape {shape}", RENAME)
            continue
        record = records[found[0]]
        if len(found) > 1:
            plan.mismatch(f"{where}: one parameter here, but saved apart as {' and '.join(found)}")
        elif found[0] in taken:
            plan.mismatch(f"{where}: saved as one parameter with {taken[found[0]]}, but apart here")
        elif accepts_shape(plan, where, record.get("shape", shape), shape) and (
            "dtype" not in record or plan.accepts_dtype(where, DTYPES[record["dtype"]], p.dtype)
        ):
            label_of[p] = found[0]
        taken.update(dict.fromkeys(found, group[0]))
    for label, record in records.items():
        if label not in taken:
            shape_text = f", shape {tuple(record['shape'])}" if "shape" in record else ""
            plan.mismatch(f"{key}/{label}: only in the checkpoint{shape_text}", RENAME)
    return label_of


def _pair_groups(
    plan: LoadPlan, key: str, live: list[list[str | None]], saved: list[dict[str, Any]]
) -> list[list[int]]:
    """`Pairing.origins`. Saved groups that become one must have the same hyperparameters."""
    group_of = {label: n for n, group in enumerate(saved) for label in group["parameters"]}
    origins = []
    for number, members in enumerate(live):
        examples = {group_of[label]: label for label in reversed(members) if label is not None}
        origins.append(sorted(examples))
        for other in origins[-1][1:]:
            first = origins[-1][0]
            one, two = saved[first]["options"], saved[other]["options"]
            names = [name for name in one | two if name not in FORM_OPTIONS]
            if unlike := [n for n in names if not _is_same_option(one.get(n), two.get(n))]:
                plan.refuse(
                    f"{key}: {examples[first]} and {examples[other]} share group {number} here, "
                    "but were saved with different "
                    + ", ".join(f"{n} ({one.get(n)} and {two.get(n)})" for n in unlike),
                    "Build the optimizer with groups that keep such parameters apart.",
                )
    return origins


def _is_same_option(one: Any, other: Any) -> bool:
    """Whether two hyperparameters are equal. The integer 0 equals the float 0.0."""
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return identical(one, other) or (are_numbers and one == other)


def _other_model(plan: LoadPlan, named: dict[Tensor, Named], records: dict[str, Any]) -> str | None:
    """An error message if the state was saved for a different model in the run.

    Names cannot show that for twin models, such as two critics or a teacher and its student.
    """
    theirs = {record["module"] for record in records.values()}
    ours = {item.module for item in named.values()}
    if len(theirs) != 1 or len(ours) != 1 or "" in ours:
        return None
    (saved,), (live,) = theirs, ours
    if saved not in plan.models or plan.naming.holds_any(plan.models[saved], named):
        return None
    return f"saved for the model that goes to {plan.models[saved]!r}, but steps {live!r} here"


def _other_algorithm(optimizer: Any, saved: dict[str, Any], saved_type: str) -> str | None:
    """Why the state is that of another algorithm, if its class or hyperparameters show it."""
    ours, theirs = type(optimizer).__name__, saved_type.rpartition(".")[2]
    if ours == theirs:
        return None
    origin = f"saved from {theirs or 'another kind of optimizer'}, but this is {ours}"
    if is_first_party(saved_type) and is_first_party(type_name(optimizer)):
        return origin
    saved_options = {name for group in saved["groups"] for name in group["options"]}
    live_options = {name for group in optimizer.param_groups for name in group}
    missing = [n for n in hyperparameters(optimizer) if n in live_options - saved_options]
    unknown = [n for n in saved["hyperparameters"] if n in saved_options - live_options]
    if saved_options and (missing or unknown):
        return f"{origin}: only one of them has {', '.join(missing + unknown)}"
    return None


def _depends_on_order(optimizer: Any, saved: dict[str, Any]) -> str | None:
    """Why the state may span a group, or refer to parameters by position, if it may."""
    if "opaque" in saved:
        return "its state dict has a layout of its own"
    for name, value in (saved["shared"] | saved["extra"]).items():
        if type(name) is not str or _has_parts(value):
            return f"its state holds {name!r}, which belongs to no single parameter"
    known = getattr(optimizer, "defaults", {})
    for group in saved["groups"]:
        for name, value in group["options"].items():
            is_setting = isinstance(known.get(name), tuple | list) and len(known[name]) > 0
            if not is_setting and _has_parts(value):
                return f"a group holds {name!r}, which may have a part for each parameter"
        if holder := group_holder(group["parameters"], saved):
            return f"the state under {holder} may belong to its whole group"
    return None


def group_holder(members: list[str], saved: dict[str, Any]) -> str | None:
    """The parameter that holds a whole group's stacked state, if there seems to be one.

    It is the only one in its group that has state, and that state does not have its shape.
    """
    holders = [label for label in members if saved["state"].get(label)]
    if len(members) < 2 or len(holders) != 1:
        return None
    shape = tuple(saved["parameters"][holders[0]].get("shape", ()))
    shapes = {tuple(t.shape) for _, t in tensors_in(saved["state"][holders[0]]) if t.numel() > 1}
    return holders[0] if shapes - {shape} else None


def _has_parts(value: Any) -> bool:
    return any(children(value)) or any(tensor.numel() > 1 for _, tensor in tensors_in(value))
