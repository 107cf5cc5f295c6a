"""Calls that alias, view, index or rebind a tensor."""

from typing import Any

import torch

from truestep.fuse.calls.arithmetic import in_place
from truestep.fuse.calls.copies import overwrite
from truestep.fuse.calls.table import handles, reshaped, subject
from truestep.fuse.cohorts import Detail
from truestep.fuse.forms import Shape
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.stops import BETWEEN_PARAMETERS
from truestep.fuse.symbols import Box, Symbol
from truestep.torch_internals.recording import past_backstop


@handles("detach", "data")
def alias(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    return recorder.tensor(reshaped(symbol, symbol.box, symbol.shape))


@handles("detach_", "real", "conj", "resolve_conj", "resolve_neg", "positive", "__pos__")
def itself(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if name == "detach_" and subject(recorder, args).tracked:
        recorder.stop("it detaches a tensor in place")
    return args[0]


_COPYING_VIEWS = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")


@handles("view", "view_as", "squeeze", "unsqueeze", *_COPYING_VIEWS)
def view(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """These keep the order of the elements, so all views of one shape still match up."""
    symbol = subject(recorder, args)
    box, shape, symbol.row.has_views = symbol.box, symbol.shape, True
    if name != "contiguous":
        recorder.look_at(symbol, Detail.SHAPE)
        shape = _viewed_shape(recorder, name, args, kwargs)
    elif kwargs.get("memory_format", torch.contiguous_format) != torch.contiguous_format:
        recorder.stop(f"it asks for {kwargs['memory_format']}")
    if not box.contiguous and (shape != symbol.shape or name == "contiguous"):
        if name in ("view", "view_as"):
            recorder.stop("it takes a view that depends on a tensor's strides")
        if name in _COPYING_VIEWS:
            # Whether this copies depends on strides. The two agree until either is written.
            box = Box(recorder.readable(symbol), name == "contiguous" or len(shape) < 2)
            box.doubts = symbol.box.doubts = symbol.box.doubts or [symbol.box]
            box.doubts.append(box)
            symbol.row.doubts.append(box.doubts)
    result = reshaped(symbol, box, shape)
    result.tracked = symbol.tracked and torch.is_grad_enabled()
    return recorder.tensor(result)


def _viewed_shape(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Shape:
    with past_backstop():
        blanks = [
            torch.empty(recorder.known.get(id(x), x).shape, device="meta")
            if isinstance(x, torch.Tensor)
            else x
            for x in args
        ]
        result = getattr(blanks[0], name)(*blanks[1:], **kwargs)
    if any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
        recorder.stop("it looks at the bits of a tensor")
    return result.shape


def _is_everything(symbol: Symbol, index: Any) -> bool:
    if index is Ellipsis or (type(index) is tuple and not index):
        return True
    return type(index) is slice and index == slice(None) and bool(symbol.shape)


def _is_only_element(symbol: Symbol, index: Any) -> bool:
    return type(index) is int and index in (0, -1) and symbol.shape == (1,)


@handles("__getitem__")
def get_item(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    if _is_only_element(symbol, args[1]):
        return view(recorder, "squeeze", args[:1], {})
    if not _is_everything(symbol, args[1]):
        recorder.stop("it indexes or slices a tensor")
    return view(recorder, "view_as", (args[0], args[0]), {}) if symbol.spread else args[0]


@handles("__setitem__")
def set_item(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    tensor, index, value = args
    symbol, mask = subject(recorder, args), recorder.known.get(id(index))
    if _is_everything(symbol, index) or _is_only_element(symbol, index):
        overwrite(recorder, "copy_", (tensor, value), {})
        return
    filling = recorder.known.get(id(value))
    if mask is None or mask.dtype != torch.bool or mask.shape != symbol.shape:
        recorder.stop("it indexes or slices a tensor")
    if filling is not None and filling.spread:
        recorder.stop("it assigns several values through a mask")
    in_place(recorder, "masked_fill_", args, {})


@handles("data=")
def set_data(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    symbol = subject(recorder, args)
    source = recorder.known.get(id(args[1])) or recorder.adopt(symbol.row, args[1])
    if source.row is not symbol.row:
        recorder.stop(BETWEEN_PARAMETERS)
    if (source.dtype, source.device, source.shape) != (symbol.dtype, symbol.device, symbol.shape):
        recorder.stop("it gives a tensor data of another dtype, device or shape")
    symbol.box = source.box


@handles("grad")
def get_grad(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    row = subject(recorder, args).row
    return row.grad if id(args[0]) == row.identity else None


@handles("grad=")
def set_grad(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    row = subject(recorder, args).row
    if id(args[0]) != row.identity:
        recorder.stop("it gives a gradient to a tensor that is no parameter")
    row.grad = args[1]
