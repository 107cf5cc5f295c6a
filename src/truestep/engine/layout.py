"""All that a kernel relies on about a tensor, apart from its address."""

import math
from typing import NamedTuple

import torch

from truestep.backends import Walk
from truestep.program import Slot
from truestep.strides import dimension_order, reach, row_major

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
ADDRESSABLE = ("cpu", "cuda")


class Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    needs_torch: str = ""  # why only torch's own operations can take it
    fault: str = ""  # why nothing can

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def addressable(self) -> bool:
        return self.device.type in ADDRESSABLE and not self.needs_torch and not self.fault

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        return reach(self.shape, self.strides) * self.dtype.itemsize

    def as_real(self) -> "Layout":
        if not self.dtype.is_complex:
            return self
        strides = (*(2 * stride for stride in self.strides), 1)
        return self._replace(dtype=self.dtype.to_real(), shape=(*self.shape, 2), strides=strides)

    def walk(self, leader: "Layout") -> Walk | None:
        """How to visit it in the order of `leader`'s memory; None if it is dense in that order."""
        sizes: list[int] = []
        strides: list[int] = []
        for d in dimension_order(leader.strides):
            size, stride = self.shape[d], self.strides[d]
            if sizes and strides[-1] == size * stride:
                sizes[-1] *= size
                strides[-1] = stride
            elif size != 1:
                sizes.append(size)
                strides.append(stride)
        return (
            None if strides in ([], [1]) or not self.numel else Walk(tuple(sizes), tuple(strides))
        )

    def spread(self, slot: Slot, parameter: tuple[int, ...], shape: tuple[int, ...]) -> "Layout":
        """A slot's tensor in its parameter's dimensions, broadcast to `shape`."""
        sizes = slot.axes.shape(parameter)
        strides = [0] * len(parameter)
        for merged, stride in zip(slot.merged(len(parameter)), self.strides):
            for d in reversed(merged):
                strides[d] = stride * (sizes[d] != 1)
                stride *= sizes[d]
        return self._replace(shape=shape, strides=tuple(strides))

    def packed(self, shape: tuple[int, ...]) -> "Layout":
        """A contiguous tensor of `shape`."""
        return self._replace(shape=shape, strides=row_major(shape))

    def overlaps_itself(self) -> bool:
        axes = sorted((stride, size) for size, stride in zip(self.shape, self.strides) if size > 1)
        spanned = 0
        for stride, size in axes if self.numel else []:
            if stride <= spanned:
                if stride == 0 or self.numel * self.dtype.itemsize > self.extent:
                    return True
                cells = torch.arange(self.extent // self.dtype.itemsize, device="cpu")
                return len(cells.as_strided(self.shape, self.strides).unique()) < self.numel
            spanned += (size - 1) * stride
        return False


def describe(tensor: object) -> tuple[Layout, int]:
    """A tensor's layout, and its address or 0."""
    if not isinstance(tensor, torch.Tensor):
        fault = f"is {type(tensor).__name__!r}, not a tensor"
        return Layout(torch.float32, torch.device("cpu"), (), (), fault=fault), 0
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        fault = (
            f"is {kind}, and this update takes dense tensors only; make it dense, as "
            "Embedding(sparse=False) does. SGD and Adagrad take sparse gradients"
        )
        return Layout(tensor.dtype, tensor.device, (), (), fault=fault), 0
    layout = Layout(tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride())
    if type(tensor) not in PLAIN_TYPES:
        return layout._replace(needs_torch=f"is a {type(tensor).__name__}, a tensor subclass"), 0
    if tensor.is_neg() or tensor.is_conj():
        return layout._replace(needs_torch="is a negated or conjugated view"), 0
    if not layout.addressable or not tensor.numel():
        return layout, 0
    try:
        storage = tensor.untyped_storage()
        address, room = tensor.data_ptr(), storage.nbytes()
    except RuntimeError:
        return layout._replace(needs_torch="has no memory of its own"), 0
    if tensor.storage_offset() * tensor.element_size() + layout.extent > room:
        fault = "lies outside its storage, which was freed or shrunk; allocate it again"
        return layout._replace(fault=fault), 0
    if not address:
        return layout._replace(needs_torch="has no memory of its own"), 0
    return layout, address
