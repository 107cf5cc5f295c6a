"""What a move does to one tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Conversion:
    device: torch.device | None = None
    dtype: torch.dtype | None = None
    non_blocking: bool = False
    memory_format: torch.memory_format | None = None
    empty: bool = False
    """Allocate meta tensors on the device, instead of failing to copy their values."""

    def __call__(self, tensor: Tensor) -> Tensor:
        """The converted tensor, which is `tensor` itself if there is nothing to do."""
        if self.empty and tensor.is_meta:
            return torch.empty_like(tensor, device=self.device)
        dtype = self.dtype if tensor.is_floating_point() or tensor.is_complex() else None
        options = {"memory_format": self.memory_format} if self._formats(tensor) else {}
        return tensor.to(self.device, dtype, self.non_blocking, **options)  # type: ignore[call-overload]

    def changes_strides(self, tensor: Tensor) -> bool:
        if self.memory_format in (None, torch.preserve_format) or not self._formats(tensor):
            return False
        return not tensor.is_contiguous(memory_format=self.memory_format)

    def _formats(self, tensor: Tensor) -> bool:
        return self.memory_format is not None and tensor.dim() in (4, 5)
