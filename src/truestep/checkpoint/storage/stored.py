"""Tensors that are known by shape and type, and read only when and where they are needed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from truestep.checkpoint.storage.memory import DTYPE_NAMES, writing_to
from truestep.checkpoint.storage.regions import Region, Shape, Span
from truestep.ranks import block
from truestep.strides import memory_order


class StoredTensor(ABC):
    """A tensor in a checkpoint. Tied names share one of these."""

    __slots__ = ("dtype", "order", "shape")

    def __init__(self, shape: Shape, dtype: torch.dtype, order: Shape | None = None) -> None:
        self.shape, self.dtype, self.order = shape, dtype, order

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def expect(self, region: Region | None = None) -> None:  # noqa: B027
        """Announce a read, so that the checkpoint's next `verify()` covers its bytes."""

    @abstractmethod
    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        """Fill `out`, which has the region's sizes, and any strides, device and dtype."""

    def read(self, device: torch.device | str = "cpu", region: Region | None = None) -> Tensor:
        """The values in a new tensor, laid out as the saved one was."""
        if region is None and self.order is not None:
            out = torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)
        else:
            shape = self.shape if region is None else region.sizes
            out = torch.empty(shape, dtype=self.dtype, device=device)
        self.read_into(out, region)
        return out

    def __repr__(self) -> str:
        return f"<{DTYPE_NAMES[self.dtype]} tensor of shape {self.shape}>"


class InMemory(StoredTensor):
    """A tensor of an imported checkpoint, which is in memory or mapped to it."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tuple(tensor.shape), tensor.dtype, memory_order(tensor))
        self.tensor = tensor.detach()

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        source = self.tensor
        if isinstance(region, Span):
            source = source.reshape(-1)[region.start : region.stop]
        elif region is not None:
            source = block(source, region)
        with writing_to(out):
            out.copy_(source)


class Derived(StoredTensor):
    """What `compute` makes of some stored tensors, in `dtype`.

    It is worked out whole at each read and not kept, so only one is in memory at a time.
    """

    def __init__(
        self, shape: Shape, dtype: torch.dtype, compute: Callable[[], Tensor], *reads: StoredTensor
    ) -> None:
        super().__init__(shape, dtype)
        self._compute, self._reads = compute, reads

    def expect(self, region: Region | None = None) -> None:
        for stored in self._reads:
            stored.expect()

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        InMemory(self._compute()).read_into(out, region)
