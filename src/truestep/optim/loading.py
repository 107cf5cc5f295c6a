"""Fitting a state dict to an optimizer, before any of it is taken."""

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from truestep.errors import TruestepError
from truestep.optim.planner import Planner
from truestep.optim.state import Entries, counter
from truestep.parts import parts_for
from truestep.precision import eager, encoded, is_bits
from truestep.precision.keeper import apply
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.optimizers import FORM_OPTIONS

Groups = Sequence[Mapping[str, Any]]


def refuse_other_order(own_groups: Groups, saved_groups: Groups) -> None:
    """Where both sides have the same names, they show whether the positions match."""
    own, saved = _names(own_groups), _names(saved_groups)
    if sorted(_without_prefix(own)) == sorted(_without_prefix(saved)):
        pairs = zip(own, saved, _without_prefix(own), _without_prefix(saved))
        refuse([f"{to}: it would get the state of {of}" for to, of, a, b in pairs if a != b])


def _names(groups: Groups) -> list[str]:
    """Names in the place of ids come first: torch.distributed.checkpoint reorders only those."""
    names: list[str] = []
    for group in groups:
        ids_are_names = all(isinstance(each, str) for each in group["params"])
        names += map(str, group["params"] if ids_are_names else group.get("param_names", ()))
    return names


def _without_prefix(names: list[str]) -> list[str]:
    """Without what all have in common, such as the "module." of a wrapper."""
    start = os.path.commonprefix(names).rfind(".") + 1  # noqa: RUF071 (these are not paths)
    return [name[start:] for name in names]


def merged_group(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved hyperparameters, with the target's own where the saver knew of none.

    The parameters' names, how a step is run, and a form of storage that it has chosen stay the
    target's.
    """
    fixed = [*FORM_OPTIONS, *(own.keys() & {"param_names", "state_dtype"})]
    fixed += ["master_weights"] * all(group.get("master_weights") for group in (own, saved))
    kept = {key: value for key, value in own.items() if key != "initial_lr"}
    return kept | {key: value for key, value in saved.items() if key not in fixed}


def keep_tensors(
    own: Any, loaded: Any, device: torch.device | None, filled: dict[int, float]
) -> Any:
    """A hyperparameter that was a tensor stays that tensor, because a captured graph reads it.

    Groups share a default's tensor, so `filled` has the number that each was given, by `id`.
    """
    if isinstance(own, tuple) and isinstance(loaded, (tuple, list)) and len(own) == len(loaded):
        return tuple(keep_tensors(a, b, device, filled) for a, b in zip(own, loaded))
    is_tensor = torch.is_tensor(loaded)
    is_scalar = isinstance(loaded, Real) or (is_tensor and loaded.numel() == 1)
    fillable = torch.is_tensor(own) and own.is_floating_point() and not own.requires_grad
    if fillable and own.numel() == 1 and is_scalar:
        if is_tensor and loaded.is_meta:
            return own
        number = float(loaded)
        return (own if filled.setdefault(id(own), number) == number else own.clone()).fill_(number)
    if is_tensor and is_scalar:
        return loaded.to(device or "cpu")
    return loaded


def fitted_state(
    planner: Planner,
    group: Mapping[str, Any],
    params: Mapping[Any, torch.Tensor],
    saved: Mapping[Any, Entries],
    live: Mapping[torch.Tensor, Entries],
    name: Callable[[torch.Tensor], str],
    in_pieces: bool = False,
) -> tuple[dict[torch.Tensor, Entries], list[str]]:
    """Copies of the saved entries, where and as a step needs them; and all that does not fit.

    With `in_pieces`, the caller has checked the shapes and then cut the tensors.
    """
    state: dict[torch.Tensor, Entries] = {}
    problems: list[str] = []
    planner.storing.forget()
    for number, param in params.items():
        setting = planner.setting(group, param)
        call, required = setting.call, setting.required
        entries = {key: value for key, value in saved.get(number, {}).items() if value is not None}
        plain, known = call.keeper.plain_keys(entries), len(problems)
        if entries and (lacking := [key for key in required if key not in plain]):
            is_theirs = "state1" in entries or "__bnb_optimizer_quant_state__" in entries
            advice = "; it is from bitsandbytes, which ts.load(..., cast=True) converts" * is_theirs
            problems.append(f"{name(param)}: the state lacks {lacking}{advice}")
        unused = planner.unused_keys(setting, group, tuple(entries), param)
        for key, pair in encoded(entries).items():
            own = call.own_shapes.get(key)
            shape = None if in_pieces else own.beside(param) if own else tuple(param.shape)
            if problem := _misfit(entries.get(pair[0]), entries.get(pair[1]), shape):
                problems.append(f"{name(param)}: {key!r} is in 8 bits, but {problem}")
        for key, value in entries.items():
            is_tensor = isinstance(value, torch.Tensor)
            own = call.own_shapes.get(key)
            shape = own.beside(param) if own else tuple(param.shape)
            dtype = call.state_dtype(param.dtype)
            dtype = call.keeper.accepted(value.dtype, dtype) if is_tensor else dtype
            if is_tensor and is_bits(key):
                entries[key] = _own_bits(key, value, live.get(param, {}).get(key), param)
                if key == call.keeper.remainder and not _is_remainder(value, param, in_pieces):
                    problems.append(f"{name(param)}: {key!r} is not int16 of its shape")
            elif key == call.keeper.stream and (not is_tensor or value.numel() == 1):
                entries[key] = counter(value, param, group, torch.int64)
            elif key in unused and is_tensor and not _like_weights(value, param, in_pieces):
                entries[key] = value.detach().to(param.device if value.ndim else None, copy=True)
            elif key in call.counters and (not is_tensor or value.numel() == 1):
                exact = is_tensor and value.dtype in (torch.float32, torch.float64)
                entries[key] = counter(value, param, group, value.dtype if exact else None)
            elif own and is_tensor and (value.shape == shape or _is_piece(value, param, in_pieces)):
                dtype = dtype.to_real()
                entries[key] = _own(value, live.get(param, {}).get(key), param, dtype)
            elif is_tensor and value.ndim and is_dtensor(param) and not is_dtensor(value):
                problems.append(f"{name(param)}: {key!r} is whole, but the parameter is a DTensor")
            elif (
                is_tensor
                and not own
                and key not in call.counters
                and _fits(value, param, in_pieces)
            ):
                entries[key] = _own(value, live.get(param, {}).get(key), param, dtype)
            elif key in required or (is_tensor and value.ndim):
                found = f"has shape {tuple(value.shape)}" if is_tensor else "is not a tensor"
                needed = "one number" if key in call.counters else shape
                problems.append(f"{name(param)}: {key!r} {found}, where {needed} is needed")
        is_stored = encoded(entries) or not call.keeper.precision.is_plain
        if is_stored and not in_pieces and len(problems) == known:  # before the next is copied
            apply(entries, planner.conversions(setting, group, param, entries))
        if entries:
            state[param] = entries
    return state, problems


def _misfit(codes: Any, scales: Any, shape: tuple[int, ...] | None) -> str:
    if problem := eager.misfit(codes, scales):
        return problem
    fits = shape in (None, codes.shape)
    return "" if fits else f"its codes have shape {tuple(codes.shape)}, where {shape} is needed"


def _is_remainder(value: torch.Tensor, param: torch.Tensor, in_pieces: bool) -> bool:
    return value.dtype == torch.int16 and _fits(value, param, in_pieces)


def _own_bits(key: str, value: torch.Tensor, live: Any, param: torch.Tensor) -> torch.Tensor:
    """Codes and scales are in row-major order, and a remainder is laid out like the weights."""
    own = _own(value, live, param, value.dtype)
    return own.contiguous() if encoded([key]) else own


def _fits(value: torch.Tensor, param: torch.Tensor, in_pieces: bool) -> bool:
    return value.shape == param.shape or (in_pieces and value.numel() != 1)


def _is_piece(value: torch.Tensor, param: torch.Tensor, in_pieces: bool) -> bool:
    """Whether state with a shape of its own may have been cut. The step checks its exact shape."""
    return (in_pieces and value.ndim > 0) or (is_dtensor(param) and parts_for(param).packs(value))


def _like_weights(value: torch.Tensor, param: torch.Tensor, in_pieces: bool) -> bool:
    return _fits(value, param, in_pieces) and (value.is_floating_point() or value.is_complex())


def _own(value: torch.Tensor, live: Any, param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if value is live and value.dtype == dtype and value.device == param.device:
        return value
    value = value.detach().to_dense()
    if type(value) is not torch.Tensor or value.is_meta:
        return value.to(param.device, dtype, copy=True)
    like = param.detach() if value.shape == param.shape and not is_dtensor(param) else value
    return torch.empty_like(like, dtype=dtype, device=param.device).copy_(value)


def refuse(problems: list[str]) -> None:
    if problems:
        raise TruestepError(
            "This state does not fit the optimizer, and none of it was loaded:\n  "
            + "\n  ".join(problems)
            + "\nA state dict is matched by position; ts.save and ts.load match by name."
        )
