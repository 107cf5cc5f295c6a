"""`ts.load`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from truestep.checkpoint import background, collective
from truestep.checkpoint.foreign.keys import locate
from truestep.checkpoint.naming import Names, Naming, Rename, renamer
from truestep.checkpoint.opening import open_source
from truestep.checkpoint.plan import LoadPlan, LoadReport
from truestep.checkpoint.restore.objects import restore_object
from truestep.checkpoint.restore.optimizers import restore_optimizer
from truestep.checkpoint.restore.weights import restore_average, restore_module, restore_tensors
from truestep.checkpoint.run import flatten, kind_of
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.source import Entry, Source
from truestep.torch_internals.profiler import named_range

_TURNS = {"module": 0, "object": 2}


class Loaded(dict[str, Any]):
    """The plain values of a checkpoint, with a `report` of what the load did."""

    report: LoadReport

    def __missing__(self, key: str) -> Any:
        if key in self.report.restored or key in self.report.unused:
            raise KeyError(f"{key!r} is not a plain value: pass its object to ts.load")
        raise KeyError(f"{key!r} is not in {self.report.source}, whose values are {list(self)}")


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    run: Mapping[str, Any] | None = None,
    *,
    names: Names | None = None,
    rename: Rename | None = None,
    partial: bool = False,
    cast: bool = False,
    keys: Mapping[str, str] | None = None,
    order: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
) -> Loaded:
    """Restore the objects in `run` in place, by name, or raise and change nothing.

    If any of them is sharded, all ranks must call this, and each reads only its part.

    Args:
        source: A checkpoint of truestep or of another tool, or a dict that is already loaded.
        run: The objects to restore, under the keys that they were saved with. Saved entries that
            are not passed are left alone.
        names: Names for the optimizers' parameters that no model in `run` has, as in `save`.
        rename: From saved names to new ones: a dict of names and dotted prefixes, or a function.
        partial: Load what matches, and list the rest in `.report.left` instead of raising.
        cast: Convert tensors whose dtype differs instead of raising.
        keys: From keys of `run` to keys of the checkpoint, where they differ. "a/b" is nested.
        order: For another tool's optimizer state that has no names: the parameters' names in the
            order that the saving optimizer had them. A dict gives one order for each key.

    Returns:
        A dict of the checkpoint's plain values, with a `.report`.
    """
    objects = flatten({} if run is None else run)
    rendezvous = collective.meet("ts.load", objects)
    with named_range("truestep::load"), rendezvous or nullcontext(), _opened(source) as opened:
        plan = LoadPlan(opened, Naming(objects, names), renamer(rename), partial, cast)
        plan.rank, plan.ranks = collective.place(rendezvous)
        found = locate(plan, objects, keys or {})
        models = [key for key in found if kind_of(objects[key]) == "module"]
        plan.models = {found[key][0]: key for key in models}
        plan.models |= {key: key for key in models if found[key][0] == key}
        # Models come first, as in a plain script, and a scheduler needs to know how its
        # optimizer's groups were paired.
        for key in sorted(found, key=lambda key: _TURNS.get(kind_of(objects[key]), 1)):
            own_order = order.get(key) if isinstance(order, Mapping) else order
            if _restore(plan, key, objects[key], found[key][1], own_order):
                plan.report.restored.append(key)
            if kind_of(objects[key]) == "module":
                plan.mark_weights()

        used = {origin for origin, _ in found.values()}
        kinds = opened.kinds()
        restored = {found[key][0] for key in found if kind_of(objects[key]) != "value"}
        plain = [k for k in kinds if kinds[k] == "value" and opened.ranks(k) in (None, plan.ranks)]
        values = {key: opened.entry(key, plan.rank).state for key in plain if key not in restored}
        values |= {key: found[key][1].state for key in found if _is_plain(objects[key])}
        plan.report.unused = [key for key in kinds if key not in used and key not in values]
        plan.expect(values)
        plan.check()
        loaded = Loaded(materialize(values))
        if rendezvous:
            saved_at = getattr(opened, "created", opened.format)
            rendezvous.require_same(
                {"the checkpoint's time": saved_at, "its steps": plan.step_keys}
            )
        plan.execute(rendezvous.exchange if rendezvous else None)
    loaded.report = plan.report
    return loaded


def _opened(source: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    background.finish()
    return open_source(source)


def _restore(plan: LoadPlan, key: str, obj: Any, entry: Entry, order: Sequence[str] | None) -> bool:
    match kind_of(obj):
        case "module":
            return restore_module(plan, key, obj, entry)
        case "optimizer":
            return restore_optimizer(plan, key, obj, entry, order)
        case "average":
            return restore_average(plan, key, obj, entry)
        case "object":
            return restore_object(plan, key, obj, entry)
    return not _is_plain(obj) and restore_tensors(plan, key, obj, entry)


def _is_plain(obj: Any) -> bool:
    """Whether a obj only stands for a value that is returned, and is not restored in place."""
    if isinstance(obj, dict) and obj:
        return not all(type(k) is str and isinstance(v, Tensor) for k, v in obj.items())
    return kind_of(obj) == "value" and not isinstance(obj, Tensor)
