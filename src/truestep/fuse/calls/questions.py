"""Calls that give Python a tensor's value or description."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truestep.fuse.calls.table import (
    QUESTIONS,
    handles,
    subject,
)
from truestep.fuse.cohorts import Detail
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.symbols import Symbol


@handles("item", "tolist", "__bool__", "is_nonzero", "__float__", "__int__", "__index__")
def read(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if name in ("__bool__", "is_nonzero"):
        return recorder.decide(args[0])
    value = recorder.item(args[0])
    if name.startswith("__"):
        recorder.need_value(args[0])
    for _ in recorder.known[id(args[0])].shape if name == "tolist" else ():
        value = [value]
    return value


def _answers(detail: Detail, answer: Callable[..., Any], *names: str) -> None:
    def handler(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
        symbol = subject(recorder, args)
        if detail:
            recorder.look_at(symbol, detail)
        return answer(symbol, *args[1:], **kwargs)

    handles(*names)(handler)
    QUESTIONS.update(names)


def _size(symbol: Symbol, dim: int | None = None) -> Any:
    return torch.Size(symbol.shape) if dim is None else symbol.shape[dim]


_answers(Detail.SHAPE, _size, "shape", "size")
_answers(Detail.SHAPE, lambda s: math.prod(s.shape), "numel", "nelement")
_answers(Detail.SHAPE, lambda s: s.shape[0], "__len__")
_answers(Detail.DIMENSIONS, lambda s: len(s.shape), "dim", "ndim", "ndimension")
_answers(Detail.NONE, lambda s: s.dtype, "dtype")
_answers(Detail.NONE, lambda s: s.device, "device")
_answers(Detail.NONE, lambda s: s.tracked, "requires_grad")
_answers(Detail.NONE, lambda s: s.dtype.is_floating_point, "is_floating_point")
_answers(Detail.NONE, lambda s: s.dtype.itemsize, "element_size", "itemsize")
_answers(Detail.NONE, lambda s: torch.strided, "layout")
_answers(Detail.NONE, lambda s: False, "is_sparse", "is_sparse_csr", "is_complex", "is_quantized")
for _name in ("cpu", "cuda", "meta", "mps", "xla", "xpu"):
    _answers(Detail.NONE, partial(lambda kind, s: s.device.type == kind, _name), f"is_{_name}")


@handles("is_contiguous")
def is_contiguous(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> bool:
    if kwargs or not subject(recorder, args).box.contiguous:
        recorder.stop("it asks for a tensor's strides")
    return True
