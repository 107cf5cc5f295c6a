"""An optimizer's parameters and state follow a move."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truestep.move.conversion import Conversion

# torch keeps these on the host, so that reading them does not wait for the device.
_HOST_SCALARS = {"step", "mu_product"}
_SCALARS = _HOST_SCALARS | {"eta", "mu"}

Write = tuple[dict[Any, Any], Any, Any]
"""A dict, a key and the value to store under it."""


def with_inner(optimizers: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The optimizers given, and those that they wrap (Lookahead, SAM, accelerate's)."""
    if optimizers is None:
        return []
    found: list[Any] = [*optimizers] if isinstance(optimizers, list | tuple) else [optimizers]
    for optimizer in found:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
        for value in vars(optimizer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and inner not in found:
                    found.append(inner)
    return found


def converted_state(
    optimizers: list[Optimizer], moving: Mapping[int, Tensor], conversion: Conversion
) -> list[Write]:
    """The writes that make state follow the parameters whose ids are in `moving`. None is made."""
    writes: list[Write] = []
    converted: dict[int, Tensor] = {}

    def once(convert: Conversion, tensor: Tensor) -> Tensor:
        if id(tensor) in moving:
            return tensor
        if id(tensor) not in converted:
            converted[id(tensor)] = convert(tensor)
        return converted[id(tensor)]

    def follow(parameter: Tensor, is_scalar: bool, on_host: bool, tensor: Tensor) -> Tensor:
        stays = tensor.device != parameter.device or (on_host and tensor.is_cpu)
        # Counters, and float32 copies of 16-bit weights, have a precision of their own.
        casts = tensor.dtype == parameter.dtype and not is_scalar
        casts = casts and (tensor.dim() > 0 or parameter.dim() == 0)
        device, dtype = None if stays else conversion.device, conversion.dtype if casts else None
        return once(replace(conversion, device=device, dtype=dtype), tensor)

    for optimizer in optimizers:
        for group in optimizer.param_groups:
            on_device = bool(group.get("capturable") or group.get("fused"))
            parameters = [p for p in group["params"] if id(p) in moving]
            for parameter in parameters:
                state = optimizer.state.get(parameter, {})
                for key, value in state.items():
                    scalar = key in _SCALARS and getattr(value, "ndim", None) == 0
                    on_host = scalar and key in _HOST_SCALARS and not on_device
                    convert = partial(follow, parameter, scalar, on_host)
                    writes.append((state, key, _map_tensors(convert, value)))
            for key, value in group.items():
                if parameters and isinstance(value, Tensor):
                    scalar = value.dim() == 0
                    on_host = value.numel() == 1 and not on_device
                    writes.append((group, key, follow(parameters[0], scalar, on_host, value)))
    return writes


def repoint(optimizer: Optimizer, successors: Mapping[int, Tensor]) -> None:
    """Put new parameter objects in the place of those whose ids are in `successors`."""
    for group in optimizer.param_groups:
        group["params"][:] = [successors.get(id(p), p) for p in group["params"]]
    state = {successors.get(id(key), key): value for key, value in optimizer.state.items()}
    optimizer.state.clear()
    optimizer.state.update(state)


def _map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        mapped = value.copy()
        mapped.update((key, _map_tensors(convert, item)) for key, item in value.items())
        return mapped
    if isinstance(value, deque):
        return deque((_map_tensors(convert, item) for item in value), value.maxlen)
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))
        return rebuild(_map_tensors(convert, item) for item in value)
    return value
