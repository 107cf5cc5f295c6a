"""A fused optimizer's own methods beside masters, under which its state is float32.

`eval()` and `train()` mix the weights with state, as a schedule-free optimizer does with its `z`,
so what they do in place to 16-bit weights is done to the masters. Any other method runs as it is,
for it may take a step. Where torch refuses to mix the two dtypes, the error says why they differ.
"""

import functools
import inspect
import re
import traceback
from collections.abc import Callable
from contextlib import nullcontext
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

Masters = list[tuple[Tensor, Tensor]]  # each parameter, with its master or its remainder
StorageOf = Callable[[Any], FusedStorage]

_SWITCHES = ("eval", "train")
_ABOUT_DTYPES = re.compile("dtype|scalar type|BFloat16|Half")


def methods_beside_masters(unfused: Any, storage_of: StorageOf) -> dict[str, Any]:
    """For the fused class: the public methods that `unfused` adds to an optimizer's."""
    return {
        name: _method(name, unfused, storage_of)
        for name in dir(unfused)
        if not name.startswith("_") and not hasattr(Optimizer, name)
        if inspect.isfunction(inspect.getattr_static(unfused, name, None))
    }


def _method(name: str, unfused: Any, storage_of: StorageOf) -> Any:
    @functools.wraps(getattr(unfused, name))
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        masters = storage_of(self).masters(self) if name in _SWITCHES else []
        try:
            with _OnMasters(masters) if masters else nullcontext():
                return getattr(unfused, name)(self, *args, **kwargs)
        except RuntimeError as error:
            is_ours = isinstance(error, TruestepError)
            if is_ours or not _ABOUT_DTYPES.search(str(error)):
                raise
            if not (masters := storage_of(self).masters(self)):
                raise
            raise TruestepError(
                f"{type(self).__name__}.{name} has failed at {_culprit(self, masters, error)}, "
                "whose state is float32 under master_weights, and may have changed other weights: "
                f"{error}. With stochastic_rounding, copies of the weights keep their dtype."
            ) from error

    # For a step that calls it. The class may be given another function later.
    vars(method)["original"] = functools.partial(getattr, unfused, name)
    return method


def _culprit(optimizer: Optimizer, masters: Masters, error: BaseException) -> str:
    """The parameter that the failed code had in a variable."""
    ids = {id(parameter) for parameter, _ in masters}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = (value for frame in reversed(frames) for value in frame.f_locals.values())
    found = next((value for value in values if id(value) in ids), None)
    if found is None:
        return f"a 16-bit parameter such as {name_in(optimizer, masters[0][0])}"
    return name_in(optimizer, found)


class _OnMasters(TorchFunctionMode):
    def __init__(self, masters: Masters) -> None:
        self._masters = {_address(pair[0]): pair for pair in masters if pair[0].numel()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = tensors_in((args, kwargs))
        met = [pair for each in tensors if (pair := self._masters.get(_address(each)))]
        is_mixed = any(each.dtype == torch.float32 and each.ndim for each in tensors)
        is_in_place = name.endswith("_") and not name.endswith("__")
        if met and is_mixed and is_in_place and _is_view_of_all(args[0], met[0][0]):
            return _on_master(*met[0], lambda wide: func(wide, *args[1:], **kwargs), args[0])
        return func(*args, **kwargs)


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
