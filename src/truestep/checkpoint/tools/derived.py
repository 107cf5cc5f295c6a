"""A tensor that is worked out only when it is written, so that one at a time is in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from truestep.checkpoint.storage.regions import Region, Shape
from truestep.checkpoint.storage.stored import InMemory, StoredTensor


class Derived(StoredTensor):
    """What `compute` gives, in `dtype`."""

    def __init__(self, shape: Shape, dtype: torch.dtype, compute: Callable[[], Tensor]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        InMemory(self._compute()).read_into(out, region)
