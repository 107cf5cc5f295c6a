"""Tensors of a subclass that holds its values in attributes, and has no memory of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor


def hollow_tensor(
    kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A new one without attributes. None of the subclass's own code runs."""
    return Tensor._make_wrapper_subclass(kind, tuple(shape), dtype=dtype, device=device)
