"""`grow=True`: a tensor that has grown takes the saved values at its start."""

import math
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.declared import group_after_load
from truestep.checkpoint.instances import records_in
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.restore.probing import starts
from truestep.checkpoint.state_dicts import common_state, options_of
from truestep.checkpoint.storage.memory import writing_to
from truestep.checkpoint.storage.nested import (
    KeyPath,
    children,
    map_with_path,
    materialize,
    path_text,
    tensors_in,
)
from truestep.checkpoint.storage.pieces import is_sharded, local_piece
from truestep.checkpoint.storage.regions import Box, Region, Shape, views
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.optim import RuleOptimizer
from truestep.optim.state import first_state
from truestep.precision.keys import MASTER, REMAINDER
from truestep.program import HALF_DTYPES, Slot

_GROW = "To keep the saved values at the start of a tensor that has grown, pass grow=True."


def accepts_shape(plan: LoadPlan, label: str, saved: Any, live: Any) -> bool:
    """Whether the shapes are equal, or the live one may have grown. A mismatch is recorded."""
    saved, live = tuple(saved), tuple(live)
    has_grown = len(saved) == len(live) and all(old <= new for old, new in zip(saved, live))
    if saved != live and not (has_grown and plan.grow):
        line = f"{label}: shape {saved} in the checkpoint, but {live} here"
        plan.mismatch(line, _GROW if has_grown else "")
        return False
    return True


class Grown(StoredTensor):
    """A stored tensor at the start of a larger one, whose `rest` is a number or a live tensor's."""

    def __init__(self, stored: StoredTensor, shape: Any, dtype: torch.dtype, rest: Any) -> None:
        super().__init__(tuple(shape), dtype, stored.order)
        self._stored, self._rest = stored, rest

    def expect(self, region: Region | None = None) -> None:
        self._stored.expect()

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        with writing_to(out):
            self._fill_rest(out, region)
            for box, part in views(out, region, self.shape):
                if (common := box.overlap(Box.whole(self._stored.shape))) is not None:
                    self._stored.read_into(part[common.within(box)], common)

    def _fill_rest(self, out: Tensor, region: Region | None) -> None:
        rest = self._rest
        if is_sharded(rest):  # A read of more than this rank's part only compares tied tensors.
            piece = local_piece(rest)
            rest, region = piece.data if piece and piece.data.shape == out.shape else 0, None
        if isinstance(rest, Tensor):
            InMemory(rest).read_into(out, region)
        else:
            out.fill_(rest)


def grow_state(
    plan: LoadPlan, key: str, optimizer: Any, saved: dict[str, Any], label_of: dict[Tensor, str]
) -> dict[str, Any] | None:
    """The saved optimizer, with state for the grown parameters' new shapes. None if it has none.

    A parameter whose state cannot grow is taken out of `label_of`.
    """
    states = dict(saved.get("state", {}))
    beside = common_state(saved)
    for group in optimizer.param_groups:
        for p in filter(label_of.__contains__, group["params"]):
            label, record = label_of[p], saved["parameters"][label_of[p]]
            old = tuple(record["shape"] if "dtype" in record else plan.grown.get(id(p), p.shape))
            if old == p.shape:
                continue
            if "opaque" in saved or any(t.shape == old for _, t in tensors_in(beside)):
                plan.mismatch(f"{key}: {label} has grown, but its state has a layout of its own")
                return None
            if label not in states:
                continue
            options = next(g["options"] for g in saved["groups"] if label in g["parameters"])
            unknown = [path for path, _ in records_in(states[label])]
            if not unknown:
                states[label], unknown = _grown(optimizer, group, options, p, old, states[label])
            if unknown:
                del label_of[p]
                plan.mismatch(
                    f"{key}/{label}: it has grown from {old} to {tuple(p.shape)}, but what its "
                    f"{', '.join(map(path_text, unknown))} should hold there is not known"
                )
    return saved | {"state": states} if "state" in saved else saved


def _grown(
    optimizer: Any, group: dict[str, Any], options: Any, p: Tensor, old: Shape, state: Any
) -> tuple[Any, list[KeyPath]]:
    """A parameter's saved state in its new shapes, and the paths of what cannot be given those."""
    numbers, unknown = _numbers(options), []
    numbers.pop("weight_decay", None)
    settings = {n: v for n, v in numbers.items() if type(v) is float and n in group}
    found = starts(optimizer, options_of(group) | settings, p, (numbers, _numbers(state)))
    is_rule = isinstance(optimizer, RuleOptimizer)
    declared: dict[Any, Any] = {}
    slots: dict[Any, Slot] = {}
    if is_rule:
        later = group_after_load(group, options) | settings
        initial_state = optimizer._planner_of(later)._initial_state
        declared = first_state(initial_state, p, optimizer._rule_group(later))
        slots = {} if is_sharded(p) else optimizer._declared(later, p)

    def grow(path: KeyPath, stored: Any) -> Any:
        slot = slots.get(path[0]) if len(path) == 1 and isinstance(stored, StoredTensor) else None
        if slot and _extends(slot, old, tuple(p.shape)) and stored.shape == slot.shape(old):
            if stored.shape == slot.shape(p.shape):
                return stored
            return Grown(stored, slot.shape(p.shape), stored.dtype, declared[path[0]])
        start, shape, rest = found.get(path), tuple(p.shape), None
        if stored.shape != old and math.prod(stored.shape) == 1 and not (start and start.axes):
            return stored
        if start and start.shape_for(old) == stored.shape:
            shape, rest = start.shape_for(shape), p if start.is_weights else start.value
            if shape == stored.shape:
                return stored
        if not (stored.dtype.is_floating_point or stored.dtype.is_complex):
            rest = None  # Integers may be codes, whose meaning is kept elsewhere.
        if rest is not p and stored.shape == old and len(path) == 1:
            rest = declared.get(path[0], rest)
        if stored.shape == old and path == (REMAINDER,) and stored.dtype == torch.int16:
            rest = 0
        elif stored.shape == old and path == (MASTER,) and not start and p.dtype in HALF_DTYPES:
            rest = p  # It is that of `ts.fuse`, which probing leaves out.
        if rest is not None and isinstance(stored, StoredTensor):
            return Grown(stored, shape, stored.dtype, rest)
        unknown.append(path)
        return stored

    return map_with_path(state, grow), unknown


def _extends(slot: Slot, old: Shape, new: Shape) -> bool:
    """Whether state with a shape of its own keeps each saved value at the same index."""
    merged = [tuple(range(len(new)))] if slot.axes.step > 1 else slot.merged(len(new))
    inner = (d for dims in merged for d in dims[1:] if slot.axes.has(d))
    return slot.has_own_shape and all(old[d] == new[d] for d in inner)


def _numbers(saved: Any) -> dict[Any, Any]:
    return {
        key: materialize(value).item() if isinstance(value, StoredTensor) else value
        for key, value in children(saved)
        if type(value) in (int, float) or (isinstance(value, StoredTensor) and not value.shape)
    }
