"""How torch converts a module's tensors, and what a tensor carries beside its data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices

_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def parse_to(
    *args: Any, **kwargs: Any
) -> tuple[torch.device | None, torch.dtype | None, bool, torch.memory_format | None]:
    """`Module.to`'s arguments as (device, dtype, non_blocking, memory_format)."""
    return torch._C._nn._parse_to(*args, **kwargs)


def apply_to_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """The walk behind `Module.to`, which RNNs, FSDP and metrics override to keep caches right."""
    module._apply(convert)


def can_set_data(tensor: Tensor, data: Tensor) -> bool:
    """Whether `tensor.data = data` is allowed, as it is from CPU to CUDA but not to meta or XLA."""
    return torch._has_compatible_shallow_copy_type(tensor, data)


def storage_id(tensor: Tensor) -> int | None:
    """Equal for views of one storage, on the meta device too. None if there is none to share."""
    if nn.parameter.is_lazy(tensor):
        return None
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or tensor.layout != torch.strided or tensor.is_nested or tensor.numel() == 0:
        return None
    with torch._C.DisableTorchFunction():  # A mode would take this for access to the memory.
        return tensor.untyped_storage()._cdata


def gradient_hooks(tensor: Tensor) -> dict[str, Any]:
    """Attributes that, when set on another tensor, give it this one's hooks and their handles."""
    return {name: hooks for name in _HOOKS if (hooks := getattr(tensor, name)) is not None}


def has_foreach_kernels(device: torch.device) -> bool:
    """Whether torch's `AveragedModel` takes its foreach path here, which rounds differently."""
    return device.type in _get_foreach_kernels_supported_devices()
