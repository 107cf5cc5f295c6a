"""An optimizer's `eval()` and `train()` beside masters.

They mix the weights with state, as a schedule-free optimizer does with its `z`. With masters that
state is float32, so what they do in place to 16-bit weights is done to the masters.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from truestep.engine import name_in
from truestep.errors import TruestepError
from truestep.fuse.storage import FusedStorage
from truestep.precision import Storage, eager
from truestep.torch_internals.autograd import tensors_in

SWITCHES = ("eval", "train")


def on_masters(name: str, unfused: Any, storage_of: Callable[[Any], FusedStorage]) -> Any:
    """The method of that name for the fused class."""

    @functools.wraps(getattr(unfused, name))
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not (masters := storage_of(self).masters(self)):
            return getattr(unfused, name)(self, *args, **kwargs)
        with _OnMasters(self, name, masters):
            return getattr(unfused, name)(self, *args, **kwargs)

    return method


class _OnMasters(TorchFunctionMode):
    def __init__(
        self, optimizer: Optimizer, name: str, masters: list[tuple[Tensor, Tensor]]
    ) -> None:
        self._optimizer, self._name = optimizer, name
        self._masters = {_address(pair[0]): pair for pair in masters if pair[0].numel()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = tensors_in((args, kwargs))
        met = [pair for each in tensors if (pair := self._masters.get(_address(each)))]
        is_mixed = any(each.dtype == torch.float32 and each.ndim for each in tensors)
        is_in_place = name.endswith("_") and not name.endswith("__")
        try:
            if met and is_mixed and is_in_place and _is_view_of_all(args[0], met[0][0]):
                return _on_master(*met[0], lambda wide: func(wide, *args[1:], **kwargs), args[0])
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not met:
                raise
            raise TruestepError(
                f"{type(self._optimizer).__name__}.{self._name} has failed at "
                f"{name_in(self._optimizer, met[0][0])}, whose state is float32 under "
                f"master_weights, and may have changed other weights: {error}. With "
                "stochastic_rounding, copies of the weights keep their dtype."
            ) from error


def _on_master(
    parameter: Tensor, kept: Tensor, change: Callable[[Tensor], Any], target: Tensor
) -> Tensor:
    """`kept` is the parameter's master or its remainder, and `target` is its weights."""
    storage = Storage(master="kept") if kept.is_floating_point() else Storage(remainder="kept")
    weights = parameter.detach()
    wide = eager.read(storage, {"param": weights, "kept": kept}, weights)["param"]
    with torch.no_grad():
        change(wide)
        made = eager.write(storage, {}, {"param": (wide, weights.dtype)}, weights)
        target.copy_(made["param"])
        kept.copy_(made["kept"])
    return target


def _address(tensor: Tensor) -> int | None:
    tensor = eager.local(tensor)
    return tensor.data_ptr() if tensor.layout == torch.strided else None


def _is_view_of_all(tensor: object, parameter: Tensor) -> bool:
    def layout(each: Tensor) -> object:
        return _address(each), each.dtype, each.shape, each.stride()

    return isinstance(tensor, Tensor) and layout(tensor) == layout(parameter)
