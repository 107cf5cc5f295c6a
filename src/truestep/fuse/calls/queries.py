"""Calls that give Python a tensor's value or description."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truestep.fuse.calls.table import handles, subject
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.symbols import TensorInfo
from truestep.trace import ShapeUse


@handles("__bool__", "is_nonzero")
def truth(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> bool:
    return recorder.decide(subject(recorder, args))


@handles("item", "tolist", "__float__", "__int__", "__index__")
def read(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    value = recorder.item(symbol)
    if name.startswith("__"):
        recorder.need_value()
    for _ in symbol.info.shape if name == "tolist" else ():
        value = [value]
    return value


def _size(info: TensorInfo, dim: int | None = None) -> Any:
    return torch.Size(info.shape) if dim is None else info.shape[dim]


# The calls that read no element: how much of the shape each gives away, and its answer.
DESCRIPTIONS: dict[str, tuple[ShapeUse, Callable[..., Any]]] = {}


def _describes(names: str, answer: Callable[..., Any], use: ShapeUse = ShapeUse.NONE) -> None:
    DESCRIPTIONS.update(dict.fromkeys(names.split(), (use, answer)))


_describes("shape size", _size, ShapeUse.SHAPE)
_describes("numel nelement", lambda info: math.prod(info.shape), ShapeUse.SHAPE)
_describes("__len__", lambda info: info.shape[0], ShapeUse.SHAPE)
_describes("dim ndim ndimension", lambda info: len(info.shape), ShapeUse.DIMENSIONS)
_describes("dtype", lambda info: info.dtype)
_describes("device", lambda info: info.device)
_describes("requires_grad", lambda info: info.requires_grad)
_describes("is_floating_point", lambda info: info.dtype.is_floating_point)
_describes("element_size itemsize", lambda info: info.dtype.itemsize)
_describes("layout", lambda info: torch.strided)
_describes("is_sparse is_sparse_csr is_complex is_quantized", lambda info: False)
for _name in ("cpu", "cuda", "meta", "mps", "xla", "xpu"):
    _describes(f"is_{_name}", partial(lambda kind, info: info.device.type == kind, _name))


@handles(*DESCRIPTIONS)
def describe(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    info, (use, answer) = subject(recorder, args).info, DESCRIPTIONS[name]
    if use:
        recorder.note_shape_use(info, use)
    return answer(info, *args[1:], **kwargs)


@handles("is_contiguous")
def is_contiguous(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> bool:
    if kwargs or not subject(recorder, args).info.contiguous:
        recorder.stop("it asks for a tensor's strides")
    return True
