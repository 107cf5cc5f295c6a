"""Calls that copy, convert, fill or make a tensor."""

import math
from typing import Any

import torch

from truestep.fuse.calls.table import (
    handles,
    named,
    reshaped,
    subject,
)
from truestep.fuse.cohorts import Detail
from truestep.fuse.forms import Shape
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.stops import BETWEEN_PARAMETERS
from truestep.fuse.symbols import Symbol
from truestep.torch_internals.recording import past_backstop


def _copy(recorder: Recorder, args: Arguments, memory_format: Any, op: str = "clone") -> Symbol:
    result = recorder.apply(op, args)
    if memory_format == torch.contiguous_format:
        result.box.contiguous = True
    elif memory_format not in (None, torch.preserve_format):
        recorder.stop(f"it asks for {memory_format}")
    return result


@handles("clone", "__deepcopy__")
def clone(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return recorder.tensor(_copy(recorder, args[:1], kwargs.get("memory_format")))


def moved(recorder: Recorder, symbol: Symbol, device: Any) -> Symbol:
    """A new symbol, on the device that an argument names."""
    if device is not None and (device := resolved(device)) != symbol.device:
        if symbol.spread:
            recorder.stop(f"it moves a tensor to {device}")
        symbol.device = device
    return symbol


def resolved(device: Any) -> torch.device:
    device = torch.device(device)
    if device.index is None and device.type not in ("cpu", "meta"):
        with past_backstop():
            return torch.empty(0, device=device).device
    return torch.device("cpu") if device.type == "cpu" else device


_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16}
_CASTS |= {"bfloat16": torch.bfloat16, "bool": torch.bool, "long": torch.int64, "int": torch.int32}


@handles("to", "type", "type_as", "cpu", *_CASTS)
def convert(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    dtype = _CASTS.get(name) or kwargs.get("dtype")
    device = "cpu" if name == "cpu" else kwargs.get("device")
    for target in (*args[1:], kwargs.get("other"), kwargs.get("tensor")):
        if isinstance(target, torch.Tensor):
            like = recorder.known.get(id(target), target)
            dtype, device = like.dtype, like.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, (torch.device, str)) and name == "to":
            device = target
        elif target is not None and (type(target) is not bool or name != "to"):
            recorder.stop(f"it calls {name} with a {type(target).__name__}")
    if id(args[0]) not in recorder.known:
        return recorder.dispatch(
            recorder, torch.Tensor.to, args[:1], {"device": device, "dtype": dtype}
        )
    symbol, memory_format = subject(recorder, args), kwargs.get("memory_format")
    if name == "type" and dtype is None:
        recorder.stop("it asks for a tensor's type as a string")
    stays = dtype in (None, symbol.dtype) and (device is None or resolved(device) == symbol.device)
    flags = [x for x in args if type(x) is bool]  # non_blocking, and then copy
    if stays and not kwargs.get("copy") and flags[1:] != [True]:
        if memory_format in (None, torch.preserve_format):
            return args[0]
        recorder.stop(f"it asks for {memory_format}")
    result = _copy(recorder, (args[0], dtype or symbol.dtype), memory_format, "to")
    return recorder.tensor(moved(recorder, result, device))


@handles("copy_", "fill_", "zero_")
def overwrite(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    source = (*args, *(kwargs[k] for k in ("src", "other", "value") if k in kwargs), 0)[1]
    result = recorder.known.get(id(source))
    if result is not None:
        result = recorder.apply("clone", (source,))
    else:
        target = subject(recorder, args)
        if isinstance(source, torch.Tensor):
            result = recorder.constant(target.row, source)
        else:
            result = recorder.filled(target.row, float(source), target.dtype, target.device, ())
    if name == "fill_" and result.shape:
        recorder.stop("it fills with a tensor that has dimensions")
    recorder.write(args[0], result, casts=True)
    return args[0]


_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


def fill(
    recorder: Recorder, like: Symbol, value: Any, shape: Shape, dtype: torch.dtype, kwargs: Keywords
) -> Symbol:
    """A new tensor for the row of `like`."""
    if kwargs.get("requires_grad") or kwargs.get("out") is not None:
        recorder.stop("it makes a tensor with requires_grad= or out=")
    if kwargs.get("layout") not in (None, torch.strided):
        recorder.stop("it makes a sparse tensor")
    if math.prod(shape) not in (1, like.row.numel):
        recorder.stop(f"it makes a tensor of shape {tuple(shape)}, which is not the parameter's")
    dtype = kwargs.get("dtype") or dtype
    if id(value) in recorder.known:
        if recorder.known[id(value)].row is not like.row or recorder.known[id(value)].spread:
            recorder.stop(BETWEEN_PARAMETERS)
        result = recorder.apply("to", (value, dtype))
        result.device, result.spread = like.device, math.prod(shape) != 1
        result = reshaped(result, result.box, shape)
    else:
        with past_backstop():
            result = recorder.filled(like.row, float(value), dtype, like.device, shape)
    return moved(recorder, result, kwargs.get("device"))


@handles("zeros_like", "ones_like", "empty_like", "full_like")
def like(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    value = named(args, kwargs, "fill_value").get("fill_value", _FILLS.get(name[:-5]))
    result = fill(recorder, symbol, value, symbol.shape, symbol.dtype, kwargs)
    memory_format = kwargs.get("memory_format")
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        recorder.stop(f"it asks for {memory_format}")
    result.box.contiguous = symbol.box.contiguous or memory_format == torch.contiguous_format
    return recorder.tensor(result)


def size_and_value(name: str, args: Arguments, kwargs: Keywords) -> tuple[Shape, Any]:
    """Of a call such as `zeros(2, 3)` or `full((2, 3), 1.5)`."""
    if name == "full":
        named = dict(zip(("size", "fill_value"), args)) | kwargs
        return tuple(named["size"]), named["fill_value"]
    size: Any = kwargs.get("size", args[0] if args and not isinstance(args[0], int) else args)
    return tuple(size), _FILLS[name]


@handles("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor")
def new(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    shape, value = (
        ((), args[1]) if name == "new_tensor" else size_and_value(name[4:], args[1:], kwargs)
    )
    if isinstance(value, (list, tuple)) and len(value) == 1:
        shape, value = (1,), value[0]
    if math.prod(shape) != 1:
        recorder.detail = Detail.SHAPE
    return recorder.tensor(fill(recorder, symbol, value, shape, symbol.dtype, kwargs))
