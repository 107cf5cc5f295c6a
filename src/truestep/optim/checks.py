"""What a step refuses before the engine sees it, and how the loop refuses what the kernels do."""

from collections.abc import Container
from typing import Any

import torch

from truestep.engine import Job, Refused
from truestep.optim.draft import Draft
from truestep.optim.settings import Setting
from truestep.optim.sorting import Keys, Tensors
from truestep.optim.state import Group
from truestep.optim.traced import FLOATS, NEEDS_FLOATS, check_dtypes
from truestep.precision import Keeper, encoded, slot_of, stored
from truestep.precision.keys import codes_key
from truestep.program import CELL, ELEMENTS, SHARED, Builder, Built, Program


def require_state(draft: Draft, setting: Setting, keys: Keys, param: torch.Tensor) -> None:
    if (param.dtype.to_real() if param.is_complex() else param.dtype) not in FLOATS:
        raise Refused(f"the data of {draft.name(param)} is {param.dtype}; {NEEDS_FLOATS}.")
    for key in () if setting.call.keeper.precision.state_dtype else encoded(keys):
        raise Refused(
            f"{slot_of(key)} of {draft.name(param)} is in 8 bits, but its group has no "
            "state_dtype. Give it state_dtype='int8', or 'float32' to decode the state."
        )
    plain = setting.call.keeper.plain_keys(keys)
    if lacking := [key for key in setting.required if key not in plain]:
        raise Refused(
            f"The state of {draft.name(param)} lacks {lacking}; load the whole state, or clear it "
            "to start afresh."
        )


def require_callable(draft: Draft, group: Group, param: torch.Tensor, grad: torch.Tensor) -> None:
    """For a direct call of the rule: what the engine's checks do not cover."""
    if group.get("differentiable") and param.is_leaf and param.requires_grad:
        raise RuntimeError(
            f"{draft.name(param)} is a leaf that requires grad, and a differentiable step "
            "changes it in place; give the optimizer its clone()."
        )
    if grad.is_sparse and (grad.shape, grad.device) != (param.shape, param.device):
        raise Refused(
            f"The gradient of {draft.name(param)} has shape {tuple(grad.shape)} on "
            f"{grad.device}, but the parameter has {tuple(param.shape)} on {param.device}; "
            "compute it again."
        )


def job_for(
    draft: Draft, setting: Setting, keys: Keys, tensors: Tensors, unused: Container[str]
) -> Job:
    """A job on the tensors of direct calls, which the engine checks and never runs.

    State with a shape of its own is checked here, and taken out of `tensors` with the `unused`.
    """
    call = setting.call
    for key, own in call.own_shapes.items():
        is_encoded = slot_of(key) not in tensors
        values = tensors.pop(slot_of(codes_key(key) if is_encoded else key))
        for param, tensor in zip(tensors["param"], values):
            dtype = call.state_dtype(param.dtype).to_real()
            found = getattr(tensor, "dtype", dtype)
            dtype = found if is_encoded else call.keeper.accepted(found, dtype)
            _require_own_shape(draft, key, param, tensor, own.beside(param), dtype)
    plain = call.keeper.plain_keys(keys)
    for key in set(keys).intersection(plain).difference(setting.required):
        if key in unused or not isinstance(tensors[slot_of(key)][0], torch.Tensor):
            del tensors[slot_of(key)]
    checked = tuple(k for k in plain if slot_of(k) in tensors or slot_of(codes_key(k)) in tensors)
    options = tuple(tensors), checked, call.counters, call.keeper
    return Job(Built(_checking_program, tuple(tensors), options), tensors, backend="loop")


def _require_own_shape(
    draft: Draft,
    key: str,
    param: torch.Tensor,
    value: Any,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> None:
    found = f"is {type(value).__name__!r}, not a tensor"
    if isinstance(value, torch.Tensor):
        if (value.shape, value.dtype, value.device) == (shape, dtype, param.device):
            return
        found = f"has shape {tuple(value.shape)} and is {value.dtype} on {value.device}"
    raise Refused(
        f"{slot_of(key)} of {draft.name(param)} {found}, but the update needs shape {shape} and "
        f"{dtype} on {param.device}; load or make it for this parameter."
    )


def _checking_program(
    slots: tuple[str, ...],
    keys: tuple[str, ...],
    counters: frozenset[str],
    keeper: Keeper,
    *found: torch.dtype,
) -> Program:
    dtypes = dict(zip(slots, found))
    check_dtypes(dtypes["param"], dtypes.get("grad", dtypes["param"]))
    wide = keeper.precision.plain_dtype(dtypes["param"])
    builder = Builder()
    stores = {"param": builder.apply("neg", builder.load("param", dtypes["param"]))}
    for key in keys:
        is_count = key in counters
        dtype = dtypes[slot_of(key)] if is_count else wide
        builder.declare(slot_of(key), dtype, CELL if is_count else ELEMENTS)
        stores[slot_of(key)] = builder.constant(0)
    results = [
        builder.reduce("sum", builder.load(name, dtype))
        if name == "grad"
        else builder.convert(builder.load(name, dtype, SHARED), torch.float64)
        for name, dtype in dtypes.items()
        if name != "param" and not name.startswith("state[")
    ]
    plain = {key: wide for key in keys if key not in counters}
    return stored(builder.finish(stores, results), keeper.storage(plain, dtypes))
