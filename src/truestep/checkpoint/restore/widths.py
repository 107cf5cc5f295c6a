"""Optimizer state that was saved under another `state_dtype` than the live optimizer has.

The live optimizer keeps its own `state_dtype`. Tensors are converted one at a time, as read.
"""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from truestep import precision
from truestep.checkpoint.declared import group_after_load
from truestep.checkpoint.plan import CAST, LoadPlan
from truestep.checkpoint.restore.pairing import Pairing
from truestep.checkpoint.storage.regions import Region
from truestep.checkpoint.storage.stored import Derived, StoredTensor
from truestep.engine import stepper_of
from truestep.optim import RuleOptimizer
from truestep.precision import Keeper, Precision
from truestep.precision.eager import SCALES
from truestep.precision.keys import STREAM, codes_key, dtype_key, scales_key
from truestep.precision.options import SMALLEST, dtype_name

State = dict[Any, Any]


class _Cast(StoredTensor):
    def __init__(self, values: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__(values.shape, dtype, values.order)
        self._values = values

    def expect(self, region: Region | None = None) -> None:
        self._values.expect(region)

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        self._values.read_into(out, region)


def with_own_widths(
    plan: LoadPlan, key: str, optimizer: Any, saved: dict[str, Any], pairing: Pairing
) -> dict[str, Any]:
    """The saved optimizer with its state in the live dtypes. A conversion needs `cast=True`."""
    if "state" not in saved:
        return saved
    states, groups = dict(saved["state"]), list(saved["groups"])
    converted: dict[str, list[str]] = {}
    for group, origins, own in zip(
        optimizer.param_groups, pairing.origins, storage_options(optimizer)
    ):
        options = saved["groups"][origins[0]]["options"] if origins else {}
        was = None if _is_own_option(optimizer) else options.get("state_dtype")
        for number in origins if was and dtype_name(was) != dtype_name(own.state_dtype) else ():
            kept = {n: v for n, v in groups[number]["options"].items() if n != "state_dtype"}
            groups[number] = groups[number] | {"options": kept}
        for p in group["params"]:
            label = pairing.label_of.get(p, "")
            if not isinstance(state := states.get(label), dict) or not (
                was or _is_ours(state, own)
            ):
                continue
            if change := _change(state, p, own, was):
                converted.setdefault(change, []).append(label)
                if not plan.cast:
                    del pairing.label_of[p]
                    continue
                state = _as_values(state, p, own)
            has_grown = plan.grow and tuple(saved["parameters"][label].get("shape", ())) != p.shape
            if has_grown:  # The optimizer encodes it again, in the new blocks.
                state = _as_values(state, p, own)
            elif isinstance(optimizer, RuleOptimizer) and own.state_dtype == torch.int8:
                loaded = group_after_load(group, options) | {"state_dtype": torch.int8}
                state = _as_codes(state, p, optimizer, loaded)
            states[label] = state
    for change, (first, *others) in converted.items():
        subject = f"{key}/{first}" + f" and {len(others)} more" * bool(others)
        if plan.cast:
            plan.report.notes.append(f"{subject}: the state was converted from {change}")
        else:
            line = f"{subject}: the state would have to be converted from {change}"
            plan.mismatch(line, CAST)
    return saved | {"state": states, "groups": groups}


def storage_options(optimizer: Any) -> list[Precision]:
    """For each group, the dtypes in which the live optimizer keeps its state."""
    groups = optimizer.param_groups
    if isinstance(optimizer, RuleOptimizer):
        return [Precision.of(optimizer._options_of(group)) for group in groups]
    storage = getattr(stepper_of(optimizer), "storage", None)
    keepers = storage.keepers(optimizer) if storage else None
    return [keeper.precision for keeper in keepers] if keepers else [Precision()] * len(groups)


def _is_own_option(optimizer: Any) -> bool:
    """Whether `state_dtype` in a group is a hyperparameter of the class, and none of ours."""
    if isinstance(optimizer, RuleOptimizer):
        return "state_dtype" in optimizer._reserved
    return "state_dtype" in getattr(optimizer, "defaults", ())


def _is_ours(state: State, own: Precision) -> bool:
    return bool(own.state_dtype or STREAM in state or precision.encoded(state))


def _full_size(state: State, p: Tensor) -> dict[Any, StoredTensor]:
    tensors = ((key, value) for key, value in state.items() if isinstance(value, StoredTensor))
    return {
        key: value
        for key, value in tensors
        if value.shape and value.numel() == p.numel() and value.dtype.is_floating_point
        if key != precision.MASTER
    }


def _change(state: State, p: Tensor, own: Precision, was: object) -> str:
    """From which dtype to which the state has to go; "" if it can stay."""
    dtypes = [value.dtype for value in _full_size(state, p).values()]
    is_encoded = bool(precision.encoded(state))
    found = torch.int8 if is_encoded else min(dtypes, key=attrgetter("itemsize"), default=None)
    wanted = own.state_dtype or own.plain_dtype(p.dtype)
    is_dithered = found == torch.bfloat16 and p.itemsize > 2
    # A run with the live options has stepped this state already, and has left it as it is.
    is_same_run = dtype_name(was) == dtype_name(wanted)
    is_same_run |= STREAM in state and not (was or is_dithered)
    if own.is_narrow and not is_encoded:
        is_small = wanted == torch.int8 and p.numel() < SMALLEST
        found = None if is_small or is_same_run or p.is_complex() else found
    elif not (is_encoded or was or own.state_dtype):
        found = found if is_dithered else None
    elif not is_encoded and dtype_name(was) == dtype_name(own.state_dtype):
        found = None
    return "" if found in (None, wanted) else f"{dtype_name(found)} to {dtype_name(wanted)}"


def _as_values(state: State, p: Tensor, own: Precision) -> State:
    state = dict(state)
    for key, value in _full_size(state, p).items() if not own.state_dtype else ():
        state[key] = _Cast(value, state.get(dtype_key(key), own.plain_dtype(p.dtype)))
    for key, pair in precision.encoded(state).items():
        codes, scales = map(state.get, pair)
        if isinstance(codes, StoredTensor) and isinstance(scales, StoredTensor):
            dtype = state.get(dtype_key(key), own.plain_dtype(p.dtype))
            state[key] = _decoded(codes, scales, torch.float32 if own.state_dtype else dtype)
            del state[pair[0]], state[pair[1]]
    unused = {*map(dtype_key, state)} if own.is_plain else set()
    unused |= set() if Keeper.of(own).needs_stream(p) else {STREAM}
    return {key: value for key, value in state.items() if key not in unused}


def _as_codes(state: State, p: Tensor, optimizer: RuleOptimizer, group: Mapping[str, Any]) -> State:
    """A rule's planner says what to encode, when it is shown tensors without data."""
    values = _full_size(state, p)
    if not values or p.numel() < SMALLEST:
        return state
    empty = {
        key: torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, StoredTensor)
        else value
        for key, value in state.items()
    }
    planner, group = optimizer._planner_of(group), optimizer._rule_group(dict(group))
    changes = planner.conversions(planner.setting(group, p), group, p, empty)
    state = dict(state)
    for key in values.keys() & precision.encoded(changes):
        encoded = _encoded(state.pop(key), changes[codes_key(key)].dtype)
        state[codes_key(key)], state[scales_key(key)] = encoded
    return state


def _decoded(codes: StoredTensor, scales: StoredTensor, dtype: torch.dtype) -> Derived:
    def compute() -> Tensor:
        return precision.decode(codes.read(), scales.read(), dtype)

    return Derived(codes.shape, dtype, compute, codes, scales)


def _encoded(values: StoredTensor, dtype: torch.dtype) -> tuple[Derived, Derived]:
    """The codes and the scales. Reading the codes keeps the scales, which are small."""
    kept: list[Tensor] = []

    def codes() -> Tensor:
        made, scales = precision.encode(values.read(), dtype.is_signed)
        kept[:] = [scales]
        return made

    def scales() -> Tensor:
        if not kept:
            codes()
        return kept[0]

    return (
        Derived(values.shape, dtype, codes, values),
        Derived(SCALES.shape(values.shape), SCALES.dtype, scales, values),
    )
