"""Calls that copy, convert, fill or make a tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from truestep.fuse.calls.table import handles, named, subject
from truestep.fuse.errors import BETWEEN_PARAMETERS, current_place
from truestep.fuse.orders import order_of_result
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.structure import Shape
from truestep.fuse.symbols import CPU, Owner, Symbol, TensorInfo, tensor_info
from truestep.torch_internals.recording import unguarded
from truestep.trace import CASTS, ShapeUse

_FROM_SEVERAL = "it makes a tensor from a list, an array or a tensor of several elements"
_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


def resolved(device: Any) -> torch.device:
    """A device as a tensor's `.device` would give it."""
    device = torch.device(device)
    if device.index is None and device.type not in ("cpu", "meta"):
        with unguarded():
            return torch.empty(0, device=device).device
    return CPU if device.type == "cpu" else device


def _moved(recorder: Recorder, new: Symbol, device: Any, memory_format: Any) -> torch.Tensor:
    """The stand-in of a new tensor, with the device and memory format that its call names."""
    if device is not None and (device := resolved(device)) != new.info.device:
        is_uniform = new.owner.graph.axes(recorder.node_of(new)).is_scalar
        if not (new.info.is_single or is_uniform):
            recorder.stop(f"it moves a tensor to {device}")
        new = new.view(device=device)
    if memory_format == torch.contiguous_format:
        new = new.view(contiguous=True)
    elif memory_format not in (None, torch.preserve_format):
        recorder.stop(f"it asks for {memory_format}")
    return recorder.tensor(new)


@handles("clone", "__deepcopy__")
def clone(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return _moved(recorder, recorder.apply("clone", args[:1]), None, kwargs.get("memory_format"))


@handles("to", "type", "type_as", "cpu", *CASTS)
def convert(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    dtype = CASTS.get(name) or kwargs.get("dtype")
    device: Any = "cpu" if name == "cpu" else kwargs.get("device")
    for target in (*args[1:], kwargs.get("other"), kwargs.get("tensor")):
        if isinstance(target, torch.Tensor):
            like = recorder.describe(target)
            dtype, device = like.dtype, like.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, (torch.device, str)) and name == "to":
            device = target
        elif target is not None and (type(target) is not bool or name != "to"):
            recorder.stop(f"it calls {name} with a {type(target).__name__}")
    flags = [x for x in args if type(x) is bool]  # non_blocking, and then copy
    copy = bool(kwargs.get("copy")) or flags[1:] == [True]
    if id(args[0]) not in recorder.known:
        return recorder.call(torch.Tensor.to, args[0], device=device, dtype=dtype, copy=copy)
    info, memory_format = subject(recorder, args).info, kwargs.get("memory_format")
    if name == "type" and dtype is None:
        recorder.stop("it asks for a tensor's type as a string")
    stays = dtype in (None, info.dtype) and (device is None or resolved(device) == info.device)
    if stays and not copy:
        if memory_format in (None, torch.preserve_format):
            return args[0]
        recorder.stop(f"it asks for {memory_format}")
    result = recorder.apply("to", (args[0], dtype or info.dtype))
    return _moved(recorder, result, device, memory_format)


@handles("copy_", "fill_", "zero_")
def overwrite(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    source = (*args, *(kwargs[k] for k in ("src", "other", "value") if k in kwargs), 0)[1]
    if recorder.symbol_of(source):
        result = recorder.apply("clone", (source,))
    elif isinstance(source, torch.Tensor):
        result = recorder.constant(subject(recorder, args).owner, source)
    else:
        target = subject(recorder, args)
        info = tensor_info(target.info.dtype, target.info.device, ())
        result = recorder.filled(target.owner, float(source), info)
    if name == "fill_" and result.info.shape:
        recorder.stop("it fills with a tensor that has dimensions")
    recorder.write(args[0], result, casts=True)
    return args[0]


def placed(recorder: Recorder, owner: Owner, info: TensorInfo) -> TensorInfo:
    """The description of a tensor that is made from its sizes, with a guess at its traced shape."""
    has_all = info.shape == owner.shape or math.prod(info.shape) == math.prod(owner.shape) != 0
    if info.is_single or has_all:
        return info
    guess = ((current_place(), owner.made_sizes.count(info.shape)), info.shape)
    owner.made_sizes.append(info.shape)
    if (dims := recorder.guesses.dims(owner.shape, guess)) is None:
        recorder.stop(f"it makes a tensor of shape {info.shape}, unlike the parameter's")
    return info.replace(dims=dims, guesses=frozenset([guess]))


def full(
    recorder: Recorder, owner: Owner, value: Any, info: TensorInfo, kwargs: Keywords
) -> torch.Tensor:
    """A new tensor of one value. `info` has the defaults, and `kwargs` the call's options."""
    if kwargs.get("requires_grad") or kwargs.get("out") is not None:
        recorder.stop("it makes a tensor with requires_grad= or out=")
    if kwargs.get("layout") not in (None, torch.strided):
        recorder.stop("it makes a sparse tensor")
    info = info.replace(dtype=kwargs.get("dtype") or info.dtype, requires_grad=False)
    if source := recorder.symbol_of(value):
        if source.owner is not owner:
            recorder.stop(BETWEEN_PARAMETERS)
        if not source.info.is_single:
            recorder.stop(_FROM_SEVERAL)
        result = Symbol(owner, recorder.apply("to", (value, info.dtype)).memory, info)
    else:
        number = recorder.call(torch.Tensor.item, value) if torch.is_tensor(value) else value
        if isinstance(number, Sequence) or getattr(number, "ndim", 0) > 0:
            recorder.stop(_FROM_SEVERAL)
        result = recorder.filled(owner, float(number), info)
    return _moved(recorder, result, kwargs.get("device"), kwargs.get("memory_format"))


@handles("zeros_like", "ones_like", "empty_like", "full_like")
def like(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol, default = subject(recorder, args), _FILLS.get(name.removesuffix("_like"))
    value = named(args, kwargs, "fill_value").get("fill_value", default)
    info = symbol.info.replace(order=order_of_result([symbol.info], symbol.info.shape))
    return full(recorder, symbol.owner, value, info, kwargs)


def size_and_value(name: str, args: Arguments, kwargs: Keywords) -> tuple[Shape, Any]:
    """Of a call such as `zeros(2, 3)` or `full((2, 3), 1.5)`."""
    if name == "full":
        options = dict(zip(("size", "fill_value"), args)) | kwargs
        return tuple(options["size"]), options["fill_value"]
    size: Any = kwargs.get("size", args[0] if args and not isinstance(args[0], int) else args)
    return tuple(size), _FILLS[name]


@handles("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor")
def new(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol, name = subject(recorder, args), name.removeprefix("new_")
    shape, value = ((), args[1]) if name == "tensor" else size_and_value(name, args[1:], kwargs)
    if isinstance(value, (list, tuple)) and len(value) == 1:
        shape, value = (1,), value[0]
    elif isinstance(value, torch.Tensor) and name == "tensor":
        shape = tuple(recorder.describe(value).shape)
    info = tensor_info(symbol.info.dtype, symbol.info.device, shape)
    recorder.note_shape_use(info, ShapeUse.SHAPE)
    return full(recorder, symbol.owner, value, placed(recorder, symbol.owner, info), kwargs)


@handles("new")
def new_of_sizes(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """The old spelling of `new_empty`. Given a list, it would take that for the data."""
    if len(args) < 2 or not all(type(size) in (int, torch.Size) for size in args[1:]):
        recorder.stop("it calls new with something other than sizes")
    return new(recorder, "new_empty", args, kwargs)
