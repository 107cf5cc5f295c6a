"""What `ema.applied()` needs: restoring the live values exactly, and refusing steps till then."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from truestep import names, signals
from truestep.errors import TruestepError
from truestep.torch_internals.modules import reshard

# For each `applied()` that is open, the name of each tensor that it will restore, by the id.
_open: list[dict[int, str]] = []


def refuse_if_applied(tensors: Iterable[Tensor], action: str) -> None:
    if not _open:
        return
    applied = {key: name for block in _open for key, name in block.items()}
    for tensor in tensors:
        if id(tensor) in applied:
            raise TruestepError(
                f"Cannot {action} inside ema.applied(): {applied[id(tensor)]} holds its average "
                "there, and gets its live values back on exit. Do this after the block."
            )


@contextmanager
def restoring(
    model: nn.Module, averaged: Collection[str], device: torch.device | None
) -> Iterator[None]:
    """On exit, restore the `averaged` tensors and all saved buffers. Refuse steps till then.

    The live values wait on `device`, or else beside the model's.
    """
    slots = [
        slot
        for slot in names.slots(model)
        if slot.name in averaged or (slot.persistent and not slot.is_parameter)
    ]
    backups = {
        id(tensor): tensor.detach().to(device, copy=True)
        for _, tensor in names.distinct({slot.name: slot.tensor for slot in slots})
    }
    block = {id(slot.tensor): slot.name for slot in reversed(slots) if slot.name in averaged}
    hook = register_optimizer_step_pre_hook(_refuse_step)
    _open.append(block)
    try:
        yield
    finally:
        with signals.held():
            _open[:] = [other for other in _open if other is not block]
            hook.remove()
            _restore(model, slots, backups)


def _refuse_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    refuse_if_applied(parameters, "step an optimizer")


@torch.no_grad()
def _restore(
    model: nn.Module, slots: list[names.Registration], backups: Mapping[int, Tensor]
) -> None:
    reshard(module for _, module in names.named_modules(model))
    present = names.named_tensors(model)
    restored: set[int] = set()
    for slot in slots:
        tensor, now = slot.tensor, present.get(slot.name, slot.tensor)
        if now is not tensor:
            # A move inside the block replaces objects too, and should outlast it.
            moved = (now.device, now.dtype) != (tensor.device, tensor.dtype)
            tensor = now if moved and now.shape == tensor.shape else tensor
            slot.put(tensor)
        if id(tensor) not in restored:
            restored.add(id(tensor))
            names.write(tensor, backups[id(slot.tensor)])
    torch.clear_autocast_cache()
