"""Calls that alias, view, index or rebind a tensor."""

from typing import Any

import torch

from truestep.fuse.calls.arithmetic import in_place
from truestep.fuse.calls.copies import overwrite
from truestep.fuse.calls.table import handles, subject
from truestep.fuse.errors import BETWEEN_PARAMETERS
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.structure import Shape
from truestep.fuse.symbols import Memory, ShapeUse, Symbol
from truestep.torch_internals.recording import unguarded

_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")
_INDEXES = "it indexes or slices a tensor"


@handles("detach", "data")
def detach(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    info = symbol.info.replace(requires_grad=False) if symbol.info.requires_grad else symbol.info
    return recorder.tensor(Symbol(symbol.owner, symbol.memory, info))


@handles("detach_", "real", "conj", "resolve_conj", "resolve_neg", "positive", "__pos__")
def itself(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if name == "detach_" and subject(recorder, args).info.requires_grad:
        recorder.stop("it detaches a tensor in place")
    return args[0]


@handles("grad_fn", "requires_grad_")
def untracked(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """As `zero_grad(set_to_none=False)` uses them, on a gradient that autograd does not follow."""
    turns_on = name != "grad_fn" and (*args[1:], *kwargs.values(), True)[0]
    if turns_on or subject(recorder, args).info.requires_grad:
        recorder.stop(f"it uses {name} where autograd follows a tensor, or is to")
    return None if name == "grad_fn" else args[0]


@handles("view", "view_as", "squeeze", "unsqueeze", *_MAY_COPY)
def view(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """These keep the order of the elements, so all views of one shape still match up."""
    symbol = subject(recorder, args)
    info, shape, symbol.owner.has_views = symbol.info, symbol.info.shape, True
    if name != "contiguous":
        recorder.note_shape_use(info, ShapeUse.SHAPE)
        shape = _viewed_shape(recorder, name, args, kwargs)
    elif kwargs.get("memory_format", torch.contiguous_format) != torch.contiguous_format:
        recorder.stop(f"it asks for {kwargs['memory_format']}")
    result = symbol.view(shape=shape, requires_grad=info.requires_grad and torch.is_grad_enabled())
    if not info.contiguous and (shape != info.shape or name == "contiguous"):
        if name in ("view", "view_as"):
            recorder.stop("it takes a view that depends on a tensor's strides")
        if name in _MAY_COPY:
            result = result.view(contiguous=name == "contiguous" or len(shape) < 2)
            result.memory = _view_or_copy(recorder, symbol)
    return recorder.tensor(result)


def _view_or_copy(recorder: Recorder, symbol: Symbol) -> Memory:
    """Which of the two depends on strides. They agree until either is written."""
    old, new = symbol.memory, Memory(recorder.node_of(symbol))
    if old.may_alias is None:
        old.may_alias = [old]
        recorder.alias_groups.append(old.may_alias)
    new.may_alias = old.may_alias
    new.may_alias.append(new)
    return new


def _viewed_shape(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Shape:
    if any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
        recorder.stop("it looks at the bits of a tensor")

    def blank(operand: Any) -> Any:
        is_tensor = isinstance(operand, torch.Tensor)
        return (
            torch.empty(recorder.describe(operand).shape, device="meta") if is_tensor else operand
        )

    with unguarded():
        method = getattr(blank(args[0]), name)
        return tuple(
            method(*map(blank, args[1:]), **{k: blank(v) for k, v in kwargs.items()}).shape
        )


def _is_everything(symbol: Symbol, index: Any) -> bool:
    if index is Ellipsis or (type(index) is tuple and not index):
        return True
    return type(index) is slice and index == slice(None) and bool(symbol.info.shape)


def _is_only_element(symbol: Symbol, index: Any) -> bool:
    return type(index) is int and index in (0, -1) and symbol.info.shape == (1,)


@handles("__getitem__")
def get_item(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    if _is_only_element(symbol, args[1]):
        return view(recorder, "squeeze", args[:1], {})
    if not _is_everything(symbol, args[1]):
        recorder.stop(_INDEXES)
    return view(recorder, "view_as", (args[0], args[0]), {})


@handles("__setitem__")
def set_item(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    tensor, index, value = args
    symbol = subject(recorder, args)
    if _is_everything(symbol, index) or _is_only_element(symbol, index):
        overwrite(recorder, "copy_", (tensor, value), {})
        return
    mask, filling = recorder.known.get(id(index)), recorder.known.get(id(value))
    if mask is None or mask.info.dtype != torch.bool or mask.info.shape != symbol.info.shape:
        recorder.stop(_INDEXES)
    if filling is not None and not filling.info.is_single:
        recorder.stop("it assigns several values through a mask")
    in_place(recorder, "masked_fill_", args, {})


@handles("data=")
def set_data(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    symbol = subject(recorder, args)
    source = recorder.known.get(id(args[1])) or recorder.adopt(symbol.owner, args[1])
    old, new = symbol.info, source.info
    if source.owner is not symbol.owner:
        recorder.stop(BETWEEN_PARAMETERS)
    if (new.dtype, new.device, new.shape) != (old.dtype, old.device, old.shape):
        recorder.stop("it gives a tensor data of another dtype, device or shape")
    recorder.attend(symbol.owner)
    symbol.memory, symbol.info = source.memory, old.replace(contiguous=new.contiguous)
    symbol.owner.has_set_data = True


@handles("grad")
def get_grad(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    owner = subject(recorder, args).owner
    return owner.grad if id(args[0]) == owner.parameter_id else None


@handles("grad=")
def set_grad(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    owner = subject(recorder, args).owner
    if id(args[0]) != owner.parameter_id:
        recorder.stop("it gives a gradient to a tensor that is no parameter")
    recorder.attend(owner)
    owner.grad = args[1]
