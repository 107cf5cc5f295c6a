"""Whether saved optimizer state can be a parameter's, by its shapes and its dtypes."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.declared import declared_slots, group_after_load
from truestep.checkpoint.instances import TENSOR, records_in
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.restore.loaders import has_built_in_loader
from truestep.checkpoint.restore.pairing import Pairing, group_holder
from truestep.checkpoint.restore.widths import storage_options
from truestep.checkpoint.run import is_first_party, type_name
from truestep.checkpoint.storage.memory import DTYPES
from truestep.checkpoint.storage.nested import children, path_text, tensors_in
from truestep.checkpoint.storage.regions import Shape
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.optim import RuleOptimizer
from truestep.precision.keys import MASTER, REMAINDER
from truestep.program import Slot
from truestep.torch_internals.optimizers import COUNTERS

_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum", "square_avg"}
_ELEMENTWISE |= {"acc_delta", "exp_inf", "ax", "prev", "step_size", "grad_avg"}


def check_shapes(
    plan: LoadPlan,
    key: str,
    optimizer: Any,
    saved: dict[str, Any],
    pairing: Pairing,
    is_native: bool,
) -> None:
    """Drop parameters whose state cannot be theirs. Factored state has other shapes."""
    states = {
        p: {name: v for name, v in state.items() if isinstance(v, StoredTensor)}
        for p, label in pairing.label_of.items()
        if isinstance(state := saved["state"].get(label), dict)
    }
    stacked = {group_holder(group["parameters"], saved) for group in saved["groups"]}
    suspects = {p for p in states if not is_native and pairing.label_of[p] not in stacked}
    for p in list(suspects):
        label = pairing.label_of[p]
        if any(records_in(state := saved["state"][label])):
            suspects.remove(p)  # Beside a projector, a moment may have any shape.
            if not _objects_fit(state, tuple(p.shape)):
                del pairing.label_of[p], states[p]
                plan.mismatch(
                    f"{key}/{label}: its saved state is not for the shape {tuple(p.shape)}"
                )
    groups = [
        group_after_load(group, saved["groups"][origins[0]]["options"] if origins else {})
        for group, origins in zip(optimizer.param_groups, pairing.origins)
    ]
    for p, wrong in wrong_shapes(optimizer, groups, states, suspects).items():
        label = pairing.label_of.pop(p)
        for name, expectation in wrong.items():
            plan.mismatch(
                f"{key}/{label}/{name}: shape {states[p][name].shape} in the checkpoint, "
                f"but {expectation}"
            )


def _objects_fit(state: Any, shape: Shape) -> bool:
    """Whether the objects in a state can belong to a parameter of this shape.

    A quantized tensor must have that shape, and a projector must have one of its sizes.
    """
    if hollow := [record[TENSOR] for _, record in records_in(state) if TENSOR in record]:
        return all(tuple(each["shape"]) == shape for each in hollow)
    sizes = {size for _, t in tensors_in(state) if t.numel() > 1 for size in t.shape}
    return not sizes or not sizes.isdisjoint({*shape, math.prod(shape)})


def check_dtypes(
    plan: LoadPlan,
    key: str,
    optimizer: Any,
    saved: dict[str, Any],
    pairing: Pairing,
    saved_type: str,
) -> dict[int, torch.dtype]:
    """By id, the saved tensors that are cast to their parameter's dtype. Others keep their own."""
    if isinstance(optimizer, RuleOptimizer):
        return {}  # Its loader knows what its rule needs, which may be more than the weights have.
    if not all(options.is_plain for options in storage_options(optimizer)):
        return {}  # Its next step converts the state.
    # torch's own algorithms cannot step with moments of another dtype than the parameter's.
    is_torch = type_name(optimizer).startswith("torch.optim.")
    is_foreign = not saved_type.startswith("torch.optim.")
    may_cast = plan.cast and not any(group.get("fused") for group in optimizer.param_groups)
    casts = {}
    for p, label in list(pairing.label_of.items()):
        saved_dtype = DTYPES.get(saved["parameters"][label].get("dtype"))
        # Under `ts.fuse`, torch's own class may have saved float32 moments beside 16-bit weights.
        keys = {key for key, _ in children(saved["state"].get(label))}
        is_suspect = is_foreign or may_cast or not keys.isdisjoint((MASTER, REMAINDER))
        required = _ELEMENTWISE if is_torch and is_suspect else ()
        objects = [path for path, _ in records_in(saved["state"].get(label), (key, label))]
        for path, stored in tensors_in(saved["state"].get(label), (key, label)):
            if any(path[: len(start)] == start for start in objects):
                continue  # An object knows best what it keeps.
            is_counter = not stored.shape and path[-1] in COUNTERS
            is_like = stored.shape == p.shape or (is_torch and bool(stored.shape))
            is_float = stored.dtype.is_complex if p.is_complex() else stored.dtype.is_floating_point
            if stored.dtype == p.dtype or is_counter or not (is_like and is_float):
                continue
            if stored.dtype == saved_dtype:  # The parameter itself is cast.
                casts[id(stored)] = p.dtype
            elif path[-1] in required or (plan.cast and saved_dtype is None):
                if plan.accepts_dtype(path_text(path), stored.dtype, p.dtype):
                    casts[id(stored)] = p.dtype
                else:
                    pairing.label_of.pop(p, None)
    return casts


def wrong_shapes(
    optimizer: Any,
    groups: Sequence[Mapping[str, Any]],
    states: Mapping[Tensor, Mapping[str, Any]],
    suspects: Container[Tensor],
) -> dict[Tensor, dict[str, str]]:
    """The keys of the state that cannot be its parameter's, each with what was expected.

    Rules and 8-bit state declare their shapes, given the `groups` as they will be, and torch's
    moments are known. Any other optimizer may keep factors or the like, so only `suspects`, whose
    state was placed by position, are judged, by what is plausible.
    """
    group_of = {p: group for group in groups for p in group["params"]}
    votes: dict[str, int] = {}  # above 0 for a key that mostly has its parameter's shape
    for p, state in states.items():
        for name, stored in state.items():
            votes[name] = votes.get(name, 0) + (1 if stored.shape == p.shape else -1)
    known = _ELEMENTWISE if is_first_party(type_name(optimizer)) else ()
    is_built_in = has_built_in_loader(optimizer)
    found = {}
    for p, state in states.items():
        slots = declared_slots(optimizer, group := group_of[p], p, state)
        odd = {name: s for name, s in state.items() if s.shape != p.shape and name not in slots}
        if known or is_built_in:
            wrong = [
                name
                for name, stored in odd.items()
                if name in known or (is_built_in and _is_stray(optimizer, group, p, name, stored))
            ]
        else:
            wrong = _implausible(odd, state, tuple(p.shape), votes) if p in suspects else []
        expected = dict.fromkeys(wrong, f"the parameter has {tuple(p.shape)}")
        for name in filter(slots.__contains__, state):
            if not _fits_slot(state[name], slot := slots[name], p):
                needs = f", and needs {slot.shape(p.shape)}" if slot.has_own_shape else ""
                expected[name] = f"the parameter has {tuple(p.shape)}{needs}"
        if expected:
            found[p] = expected
    return found


def _fits_slot(stored: Any, slot: Slot, p: Tensor) -> bool:
    if slot.axes.is_scalar and stored.numel() == 1:
        return True
    # A loader may take one number for a tensor, as Prodigy's does for a `p0` of zeros.
    is_number = slot.has_own_shape and not stored.shape
    return is_number or tuple(stored.shape) == slot.shape(p.shape)


def _is_stray(optimizer: RuleOptimizer, group: Any, p: Tensor, name: str, stored: Any) -> bool:
    """Whether a rule has no use for a tensor that has neither a slot nor its parameter's shape.

    A rule may give a key a shape that no program can have. Its step checks those.
    """
    if stored.numel() <= 1:
        return False
    setting = optimizer._planner_of(group).setting(optimizer._rule_group(group), p)
    return name not in setting.call.own_shapes


def _implausible(
    odd: Mapping[str, Any], state: Mapping[str, Any], shape: Shape, votes: Mapping[str, int]
) -> list[str]:
    """Of the `odd` keys, which lack the parameter's shape, those that seem to be another's."""
    is_related = any(_derives(s.shape, shape) and s.numel() > 1 for s in state.values())
    return [
        name
        for name, stored in odd.items()
        if not _derives(stored.shape, shape, elementwise=name in _ELEMENTWISE)
        and (votes[name] > 0 or not (is_related or set(stored.shape) & set(shape)))
    ]


def _derives(shape: Shape, parameter: Shape, elementwise: bool = False) -> bool:
    """Whether a shape is the parameter's own, or a flattened, reduced or factored form of it."""
    if math.prod(shape) == 1 or shape in (parameter, (math.prod(parameter),)):
        return True
    if elementwise and len(shape) == len(parameter):
        return all(size in (1, whole) for size, whole in zip(shape, parameter))
    return set(shape) <= {1, *parameter} and shape != parameter[::-1]
