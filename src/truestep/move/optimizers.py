"""An optimizer's parameters and state follow a move."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint import map_tensors, tensors_in
from truestep.engine import stepper_of, with_inner
from truestep.fuse.stepper import FusedStepper
from truestep.move.conversion import Conversion
from truestep.optim import RuleOptimizer
from truestep.precision import encoded
from truestep.precision.entries import EncodedEntries
from truestep.precision.keys import STREAM
from truestep.torch_internals.optimizers import COUNTERS, HOST_COUNTERS, counters_on_device

Group = dict[str, Any]
Write = tuple[dict[Any, Any], Any, Any]
"""A dict, a key and the value to store under it."""


def all_of(optimizers: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The optimizers given and those that they wrap, each once."""
    if optimizers is None:
        return []
    given: Sequence[Any] = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    for optimizer in given:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    return list({id(each): each for outer in given for each in with_inner(outer)}.values())


def converted_state(
    optimizers: list[Optimizer], moving: Mapping[int, Tensor], conversion: Conversion
) -> list[Write]:
    """Convert the state of the parameters whose ids are in `moving`, but do not install it.

    Returns the writes that would install it.
    """
    converted = dict(moving)  # By id, so that shared state stays shared.
    writes: list[Write] = []
    for optimizer in optimizers:
        converter = _Converter(optimizer, conversion, converted)
        for group in optimizer.param_groups:
            params = [param for param in group["params"] if id(param) in moving]
            for param in params:
                state = optimizer.state.get(param, {})
                if isinstance(state, EncodedEntries):  # It decodes to the parameter's dtype.
                    state.close()
                    state = EncodedEntries(state, conversion.dtype or state.dtype)
                    writes.append((optimizer.state, param, state))
                for key, value in state.items():
                    change = partial(converter.state, group, param, key)
                    writes.append((state, key, map_tensors(value, change)))
            for key, value in group.items():
                if params and key != "params" and any(tensors_in(value)):
                    change = partial(converter.option, group, params[0])
                    writes.append((group, key, map_tensors(value, change)))
    return writes


class _Converter:
    """Converts the tensors of one optimizer, each to the device and dtype that it needs."""

    def __init__(
        self, optimizer: Optimizer, conversion: Conversion, converted: dict[int, Tensor]
    ) -> None:
        self._optimizer, self._conversion, self._converted = optimizer, conversion, converted
        stepper = stepper_of(optimizer)
        keepers = stepper.storage.keepers(optimizer) if isinstance(stepper, FusedStepper) else None
        self._precisions = {
            id(group): keeper.precision
            for group, keeper in zip(optimizer.param_groups, keepers or ())
        }
        # Beside a 0-d parameter a counter looks like a moment, so the other parameters tell.
        self._likely_counters = {*COUNTERS} | {
            key
            for group in optimizer.param_groups
            for param in group["params"]
            for key, value in optimizer.state.get(param, {}).items()
            if isinstance(value, Tensor) and value.dim() == 0 < param.dim()
        }

    def state(self, group: Group, param: Tensor, key: Any, tensor: Tensor) -> Tensor:
        optimizer, slot, options = self._optimizer, None, group
        if isinstance(optimizer, RuleOptimizer):
            slot, options = optimizer._declared(group, param).get(key), optimizer._rule_group(group)
        if slot is not None:
            is_counter = on_host = slot.axes.is_scalar and tensor.dim() == 0
        else:
            is_counter = tensor.numel() == 1 and key in self._likely_counters
            on_host = is_counter and key in (*HOST_COUNTERS, STREAM)
        on_host &= not counters_on_device(options)
        dtype = None if is_counter else self._state_dtype(group, param, key, tensor)
        # Kernels read codes in row-major order, whatever the layout of the weights.
        return self._convert(tensor, param, dtype, on_host, keeps_layout=bool(encoded([key])))

    def option(self, group: Group, param: Tensor, tensor: Tensor) -> Tensor:
        is_number = tensor.numel() == 1  # such as a learning rate
        dtype = None if is_number or tensor.dtype != param.dtype else self._conversion.dtype
        return self._convert(tensor, param, dtype, is_number and not counters_on_device(group))

    def _state_dtype(
        self, group: Group, param: Tensor, key: Any, tensor: Tensor
    ) -> torch.dtype | None:
        """The state's new dtype. None if it keeps its own, as a float32 copy does."""
        dtype = self._conversion.dtype
        if dtype is None:
            return None
        old: torch.dtype | None = param.dtype
        new: torch.dtype | None = dtype
        if isinstance(self._optimizer, RuleOptimizer):
            state_dtype = partial(self._optimizer._state_dtype, group, param, key)
            old, new = state_dtype(param.dtype), state_dtype(dtype)
        elif (precision := self._precisions.get(id(group))) and (
            precision.masters or precision.state_dtype
        ):
            return None  # The next step gives it the dtype that these options ask for.
        return new if tensor.dtype == old and (tensor.dim() > 0 or param.dim() == 0) else None

    def _convert(
        self,
        tensor: Tensor,
        param: Tensor,
        dtype: torch.dtype | None,
        on_host: bool,
        keeps_layout: bool = False,
    ) -> Tensor:
        if id(tensor) not in self._converted:
            stays = tensor.device != param.device or (on_host and tensor.is_cpu)
            device = None if stays else self._conversion.device
            conversion = replace(self._conversion, device=device, dtype=dtype)
            if keeps_layout:
                conversion = replace(conversion, memory_format=None)
            self._converted[id(tensor)] = conversion(tensor)
        return self._converted[id(tensor)]


def repoint(optimizer: Optimizer, successors: Mapping[int, Tensor]) -> None:
    """Put new parameter objects in the place of those whose ids are in `successors`."""
    for group in optimizer.param_groups:
        group["params"][:] = [successors.get(id(p), p) for p in group["params"]]
    state = {successors.get(id(key), key): value for key, value in optimizer.state.items()}
    optimizer.state.clear()
    optimizer.state.update(state)
