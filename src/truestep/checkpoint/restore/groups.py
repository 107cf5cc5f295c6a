"""The hyperparameters of an optimizer's group after a load: the saved ones, in the live form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.checkpoint.instances import shaped_like
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.state_dicts import options_of
from truestep.checkpoint.storage.nested import map_tensors, materialize, tensors_in
from truestep.checkpoint.storage.stored import InMemory
from truestep.torch_internals.optimizers import FORM_OPTIONS

# Options that a caller may hold as a tensor, and change in place from outside.
_TENSOR_OPTIONS = ("lr", "betas", "weight_decay", "eps", "momentum")
_SCHEDULER_OPTIONS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


class Options(NamedTuple):
    saved: dict[str, Any]
    """Those from the checkpoint, whose tensors are yet to be read."""
    kept: dict[str, Any]
    """The live group's own, which are put back after its `load_state_dict`."""


def merge_options(
    plan: LoadPlan, label: str, optimizer: Any, group: dict[str, Any], saved: dict[str, Any] | None
) -> Options:
    """`saved` is None for a group none of whose parameters is loaded."""
    live = options_of(group)
    if saved is None:
        return Options({}, live)
    saved = {name: value for name, value in saved.items() if name not in FORM_OPTIONS}
    # An optimizer that has stepped may have added counters, which an earlier state lacks.
    has_stepped = bool(getattr(optimizer, "state", None))
    lasting = {*FORM_OPTIONS, *_SCHEDULER_OPTIONS, *getattr(optimizer, "defaults", {})}
    kept = {n: v for n, v in live.items() if n not in saved and (n in lasting or not has_stepped)}
    for name in [name for name in live if name in saved]:
        saved[name] = shaped_like(saved[name], live[name])
        if name in _TENSOR_OPTIONS and any(tensors_in(live[name])):
            kept[name] = _filled(plan, f"{label}/{name}", live[name], saved[name])
        elif name in ("lr", "betas"):
            saved[name] = map_tensors(saved[name], _as_number)
    return Options(saved, kept)


def _filled(plan: LoadPlan, label: str, live: Any, saved: Any) -> Any:
    """The saved option in the form of the live one, whose tensors keep their identity."""
    if isinstance(live, tuple | list) and isinstance(saved, tuple | list):
        if len(live) != len(saved):
            plan.refuse(f"{label}: {len(saved)} values in the checkpoint, but {len(live)} here")
        return type(live)(_filled(plan, label, *pair) for pair in zip(live, saved))
    if not (isinstance(live, Tensor) and live.is_floating_point()):
        return map_tensors(saved, _as_number)
    value = materialize(saved)
    if isinstance(value, int | float | Tensor):
        value = torch.as_tensor(value, dtype=live.dtype, device="cpu")
        if value.numel() == live.numel():
            plan.fill(label, live, InMemory(value.reshape(live.shape)))
            return live
    plan.refuse(
        f"{label}: {saved} in the checkpoint, but a tensor {tuple(live.shape)} here",
        "Build the optimizer with such an option as it was saved.",
    )
    return live


def _as_number(stored: Any) -> Any:
    return materialize(stored).tolist()
