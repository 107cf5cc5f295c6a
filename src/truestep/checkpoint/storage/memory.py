"""Tensors as bytes: their types, their layout, and their memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from truestep.strides import byte_range

CHUNK = 1 << 22
"""The most bytes that are copied at a time, where a tensor cannot be read or written in place."""

DTYPES = {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is torch.dtype}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def is_addressable(tensor: Tensor) -> bool:
    """Whether views of the tensor are real memory. On XLA each would be a graph to compile."""
    return tensor.is_cpu or tensor.is_cuda


def is_flat(tensor: Tensor) -> bool:
    """Whether the tensor's values are one run of host memory, in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def why_unsupported(tensor: Tensor) -> str | None:
    """Why the tensor's values cannot be read or written as plain memory, and what to do."""
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized tensor of a lazy module; run the module once first"
    if tensor.is_meta:
        return "a tensor on the meta device, which holds no values; see ts.materialize"
    if tensor.is_nested:
        return "a nested tensor; use the list of its unbind()"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, whose values are not plain memory; use a plain tensor"
    if tensor.is_quantized:
        return "a quantized tensor; use the model before quantization, or dequantize() the tensor"
    if tensor.layout != torch.strided:
        return f"a tensor of layout {tensor.layout}; convert it with to_dense()"
    has_memory = is_addressable(tensor) and tensor.numel()
    if has_memory and tensor.untyped_storage().nbytes() < byte_range(tensor)[1]:
        return "a tensor whose storage has been freed or shrunk; give it its memory back first"
    return None


def identity(tensor: Tensor) -> object:
    """Equal for two tensors exactly when they are the same view of the same memory."""
    if not tensor.numel() or not is_addressable(tensor):
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a flat tensor. (`Tensor.numpy` would forbid resizing its storage for good.)"""
    if not tensor.numel():
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


@contextmanager
def writing_to(out: Tensor) -> Iterator[None]:
    """Allow in-place writes to a tensor, even if it requires grad or is an inference tensor."""
    with torch.inference_mode(out.is_inference()), torch.no_grad():
        yield


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most `CHUNK` bytes that run through the tensor in row-major order."""
    if tensor.numel() * tensor.itemsize <= CHUNK:
        yield tensor
        return
    for rows in tensor.split(max(1, CHUNK // (tensor[0].numel() * tensor.itemsize))):
        yield from chunks(rows[0] if len(rows) == 1 else rows)


def flat_copy(tensor: Tensor) -> Tensor:
    source = tensor.detach() if is_addressable(tensor) else tensor.detach().cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(source)


def stream(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's values in row-major order, without a copy of the whole."""
    if not is_addressable(tensor):
        tensor = tensor.detach().cpu()
    if is_flat(tensor):
        view = bytes_of(tensor)
        yield from (view[start : start + CHUNK] for start in range(0, len(view), CHUNK))
    else:
        yield from (bytes_of(flat_copy(chunk)) for chunk in chunks(tensor.detach()))
