"""`ts.load`."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn

from truestep import signals
from truestep.checkpoint import collective, moment
from truestep.checkpoint.background import finish_pending
from truestep.checkpoint.foreign.optimizers import Order
from truestep.checkpoint.naming import Names, Naming, Rename, renamer
from truestep.checkpoint.opening import open_source
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.report import Loaded
from truestep.checkpoint.restore.keys import locate
from truestep.checkpoint.restore.objects import restore_object
from truestep.checkpoint.restore.optimizers import restore_optimizer
from truestep.checkpoint.restore.weights import (
    is_filled_in_place,
    restore_average,
    restore_module,
    restore_tensors,
)
from truestep.checkpoint.run import flatten, kind_of
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.places import StrPath
from truestep.checkpoint.storage.source import Found, Source
from truestep.errors import DamagedCheckpointError, TruestepError
from truestep.torch_internals.profiler import named_range

_ATTEMPTS = 5


def load(
    source: StrPath | Mapping[str, Any] | nn.Module,
    run: Mapping[str, Any] | None = None,
    *,
    names: Names | None = None,
    rename: Rename | None = None,
    partial: bool = False,
    cast: bool = False,
    grow: bool = False,
    keys: Mapping[str, str] | None = None,
    order: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Loaded:
    """Restore the objects in `run` in place, by name, or raise and change nothing.

    If any of them is sharded, all ranks must call this, and each reads only its part.

    Args:
        source: The path or fsspec URL of a checkpoint, truestep's or another tool's, or what
            `torch.load` has given.
        run: The objects to restore, under the keys that they were saved with. Saved entries that
            are not passed are left alone.
        names: Names for the optimizers' parameters that no model in `run` has, as in `save`.
        rename: From saved names to new ones: a dict of names and dotted prefixes, or a function.
        partial: Load what matches, and list the rest in `.report.left` instead of raising.
        cast: Convert tensors whose dtype differs instead of raising.
        grow: Give a tensor that has grown, such as an embedding, the saved values at its start.
        keys: From keys of `run` to keys of the checkpoint, where they differ. "a/b" is nested.
        order: For another tool's optimizer state that has no names: the parameters' names in the
            order that the saving optimizer had them. A dict gives one order for each key.
        storage_options: Arguments for the URL's file system, such as credentials.

    Returns:
        A dict of the checkpoint's plain values, with a `.report`.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> run = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        >>> ts.save("run", run | {"step": 7})
        >>> loaded = ts.load("run", run)
        >>> loaded["step"], loaded.report.restored
        (7, ['model', 'optimizer'])
    """
    objects = flatten({} if run is None else run)
    # A handler that saved meanwhile would put half-restored state in the checkpoint's place.
    with (
        signals.held(),
        collective.rendezvous_for("ts.load", objects) or nullcontext() as rendezvous,
        moment.loading(),
        named_range("truestep::load"),
    ):
        _check_keys("keys", keys, objects)
        _check_keys("order", order, objects)
        finish_pending()

        def prepare(opened: Source) -> tuple[LoadPlan, Loaded]:
            plan = LoadPlan(opened, Naming(objects, names), renamer(rename), partial, cast, grow)
            plan.rank, plan.ranks = collective.rank_and_size(rendezvous)
            found = locate(plan, objects, keys or {})
            _plan_restoring(plan, objects, found, order)
            values = _plain_values(plan, objects, found)
            plan.check()
            loaded = Loaded(materialize(values))
            loaded.report = plan.report
            return plan, loaded

        for _ in range(1 if rendezvous else _ATTEMPTS):
            with open_source(source, storage_options) as opened:
                try:
                    plan, loaded = prepare(opened)
                except DamagedCheckpointError:
                    if opened.has_changed():  # A save has replaced it, and deleted the old files.
                        continue
                    raise
                if rendezvous:
                    saved_at = opened.created or opened.format
                    facts = {"the checkpoint's time": saved_at, "its steps": plan.action_keys}
                    rendezvous.require_same(facts)
                plan.execute(rendezvous.exchange if rendezvous else lambda: None)
                return loaded
        raise TruestepError(
            f"Nothing was loaded, because another process replaced or deleted {opened.name} while "
            "it was being read. Load again, or have that process save to a new folder each time."
        )


def _check_keys(option: str, given: object, objects: Mapping[str, Any]) -> None:
    if isinstance(given, Mapping) and (unknown := [key for key in given if key not in objects]):
        raise ValueError(
            f"{option}= maps {unknown}, but the objects to restore are {list(objects)}"
        )


def _plan_restoring(
    plan: LoadPlan,
    objects: Mapping[str, Any],
    found: Mapping[str, Found],
    order: Order | Mapping[str, Order],
) -> None:
    kinds = {key: kind_of(objects[key]) for key in found}
    models = [key for key in found if kinds[key] == "module"]
    # Of several models that take one saved entry, that with its key counts as the saved one.
    plan.models = {found[key].key: key for key in models}
    plan.models |= {key: key for key in models if found[key].key == key}
    # Models come first, as in a plain script, and objects last, as a scheduler needs to know how
    # its optimizer's groups were paired.
    for key in sorted(found, key=lambda key: (kinds[key] != "module", kinds[key] == "object")):
        obj, entry = objects[key], found[key].entry
        match kinds[key]:
            case "module":
                is_restored = restore_module(plan, key, obj, entry)
                plan.mark_weights()
            case "optimizer":
                own_order = order.get(key) if isinstance(order, Mapping) else order
                is_restored = restore_optimizer(plan, key, obj, entry, own_order)
            case "average":
                is_restored = restore_average(plan, key, obj, entry)
            case "object":
                is_restored = restore_object(plan, key, obj, entry)
            case "value":
                is_restored = is_filled_in_place(obj) and restore_tensors(plan, key, obj, entry)
        if is_restored:
            plan.report.restored.append(key)


def _plain_values(
    plan: LoadPlan, objects: Mapping[str, Any], found: Mapping[str, Found]
) -> dict[str, Any]:
    """What the load returns: the saved values, and the entries that a mere value was passed for."""
    source = plan.source
    passed = {key for key in found if kind_of(objects[key]) == "value"}
    taken = {found[key].key for key in found.keys() - passed}
    values = {
        key: source.entry(key, plan.rank).state
        for key, kind in source.kinds().items()
        if kind == "value" and key not in taken and source.ranks(key) in (None, plan.ranks)
    }
    for key in found:
        if key in passed and not is_filled_in_place(objects[key]):
            values[key] = found[key].entry.state
    used = {hit.key for hit in found.values()} | values.keys()
    plan.report.unused = [key for key in source.kinds() if key not in used]
    plan.expect(values)
    return values
