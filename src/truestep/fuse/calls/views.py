"""Calls that alias, view, index or rebind a tensor."""

import math
import operator
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch

from truestep.fuse.calls.arithmetic import in_place
from truestep.fuse.calls.copies import overwrite
from truestep.fuse.calls.table import handles, subject
from truestep.fuse.errors import BETWEEN_PARAMETERS
from truestep.fuse.orders import order_of_view
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.structure import Shape
from truestep.fuse.symbols import (
    ROW_MAJOR,
    Memory,
    Order,
    Reshape,
    Symbol,
    TensorInfo,
    data_bit,
    static,
)
from truestep.torch_internals.recording import unguarded
from truestep.trace import ShapeUse

_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")
RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_")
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
        recorder.stop(f"it uses {name} on a tensor that requires a gradient, or to make one do so")
    return None if name == "grad_fn" else args[0]


@handles("view", "view_as", "squeeze", "unsqueeze", *_MAY_COPY)
def view(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """These keep the order of the elements."""
    symbol = subject(recorder, args)
    info = symbol.info
    if name != "contiguous":
        result = _reshaped(recorder, name, args, kwargs)
    elif kwargs.get("memory_format", torch.contiguous_format) != torch.contiguous_format:
        recorder.stop(f"it asks for {kwargs['memory_format']}")
    else:
        result = _view_of(symbol, info)
    shape = result.info.shape
    if not info.contiguous and (name == "contiguous" or _joins_dimensions(info.shape, shape)):
        if name not in _MAY_COPY:
            recorder.stop("it takes a view that depends on a tensor's strides")
        result = result.view(contiguous=name == "contiguous" or len(shape) < 2)
        ndim = 0 if name == "contiguous" else max(1, len(shape) - shape.count(1))
        result.memory = _view_or_copy(recorder, symbol, ndim)
    return recorder.tensor(result)


@lru_cache(maxsize=4096)
def _joins_dimensions(old: Shape, new: Shape) -> bool:
    """A reshape that only splits them is a view, whatever the strides."""
    borders = [set(accumulate(shape, operator.mul, initial=1)) for shape in (old, new)]
    return 0 not in old and not borders[0] <= borders[1]


@handles(*RESHAPING_IN_PLACE)
def view_in_place(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    if symbol.memory.field is not None or symbol.owner.has_set_data:
        recorder.stop(f"it changes the shape of a tensor from before the step, with {name}")
    symbol.info = _reshaped(recorder, name[:-1], args, kwargs).info
    return args[0]


def _view_of(symbol: Symbol, like: TensorInfo) -> Symbol:
    symbol.owner.has_views = True
    requires_grad = symbol.info.requires_grad and torch.is_grad_enabled()
    return symbol.view(
        shape=like.shape,
        dims=like.dims,
        guesses=like.guesses,
        requires_grad=requires_grad,
        order=order_of_view(symbol.info, "reshape", like.shape),
    )


def _reshaped(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Symbol:
    symbol = subject(recorder, args)
    info = symbol.info
    if any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
        recorder.stop("it looks at the bits of a tensor")
    if name in ("view_as", "reshape_as"):
        sizes = recorder.describe((*args, *kwargs.values())[1]).shape
        name, args, kwargs = name.partition("_")[0], (args[0], sizes), {}
    others, options = _plain(args[1:], kwargs)
    with unguarded():
        shape = _viewed_sizes(info.shape, name, *others, **options)
    names_no_size = name in ("flatten", "ravel", "unsqueeze") or others == [-1]
    recorder.note_shape_use(info, ShapeUse.DIMENSIONS if names_no_size else ShapeUse.SHAPE)
    if info.dims is None:
        return _view_of(symbol, info.replace(shape=shape))
    if name in ("view", "reshape"):
        others, options = [shape], {}
    return _view_of(symbol, _traced_view(recorder, name, args[0], others, options).info)


def _plain(args: Arguments, kwargs: Keywords) -> tuple[list[Any], Keywords]:
    """The arguments of a view, as integers and tuples of them."""
    return list(map(_integers, args)), {key: _integers(x) for key, x in kwargs.items()}


def _integers(x: Any) -> Any:
    return tuple(map(_integers, x)) if isinstance(x, (list, tuple)) else operator.index(x)


@lru_cache(maxsize=4096)
def _viewed_sizes(sizes: Shape, name: str, /, *args: Any, **kwargs: Any) -> Shape:
    """torch's own answer, or its error."""
    return tuple(getattr(torch.empty(sizes, device="meta"), name)(*args, **kwargs).shape)


def _traced_view(
    recorder: Recorder, name: str, tensor: torch.Tensor, others: list[Any], options: Keywords
) -> Symbol:
    fixed = {key: static(value) for key, value in options.items()}
    return recorder.apply(name, (tensor, *map(static, others)), fixed)


@handles("T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis")
def transposed(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    others, options = _plain(args[1:], kwargs)
    if name in ("T", "mT"):
        name, others = ("t", []) if name == "T" else ("transpose", [-2, -1])
    if name == "t" and len(symbol.info.shape) > 2:
        recorder.stop("it transposes a tensor of more than two dimensions without naming them")
    like = _traced_view(recorder, name, args[0], others, options).info
    result = _view_of(symbol, like)
    if not (like.lies_like(symbol.info) or like.is_single):
        order = order_of_view(symbol.info, name, *others, **options)
        result = result.view(contiguous=False, order=order)
    return recorder.tensor(result)


@handles("expand", "expand_as", "broadcast_to")
def expanded(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol, others = subject(recorder, args), [*args[1:], *kwargs.values()]
    if name == "expand_as" and id(others[0]) in recorder.known:
        result = recorder.apply(name, (args[0], others[0]))
    else:
        sizes = (others[0].shape,) if name == "expand_as" else tuple(others)
        recorder.shape_use = ShapeUse.SHAPE
        result = _traced_view(recorder, "expand", args[0], *_plain(sizes, {}))
    if math.prod(result.info.shape) == math.prod(symbol.info.shape):
        return recorder.tensor(_view_of(symbol, result.info))
    order = order_of_view(symbol.info, "expand", result.info.shape)
    return _excerpt(recorder, symbol, result, order)


def _excerpt(recorder: Recorder, symbol: Symbol, result: Symbol, order: Order) -> torch.Tensor:
    """A view that repeats elements or leaves some out. It holds until either is written."""
    view = _view_of(symbol, result.info).view(contiguous=result.info.is_single, order=order)
    view.memory = _view_or_copy(recorder, symbol, math.inf)
    view.memory.node = result.memory.node
    recorder.excerpts.add(view.memory)
    return recorder.tensor(view)


def _view_or_copy(recorder: Recorder, symbol: Symbol, ndim: float) -> Memory:
    """Which of the two depends on strides. They agree until either is written."""
    old, new = symbol.memory, Memory(recorder.node_of(symbol))
    if old.field is not None:
        earlier, _ = symbol.owner.reshaped.get(old.field, (frozenset(), None))
        symbol.owner.reshaped[old.field] = earlier | {Reshape(symbol.info.dims, ndim)}, new.node
    if old.may_alias is None:
        old.may_alias = [old]
        recorder.alias_groups.append(old.may_alias)
    new.may_alias = old.may_alias
    new.may_alias.append(new)
    return new


def _is_whole(key: Any) -> bool:
    return key is Ellipsis or (type(key) is slice and key in (slice(None), slice(None, None, 1)))


def _is_everything(symbol: Symbol, index: Any) -> bool:
    keys = index if type(index) is tuple else (index,)
    slices = sum(type(key) is slice for key in keys)
    return all(map(_is_whole, keys)) and slices <= len(symbol.info.shape) and len(keys) - slices < 2


def _is_only_element(symbol: Symbol, index: Any) -> bool:
    return type(index) is int and index in (0, -1) and symbol.info.shape == (1,)


@handles("__getitem__")
def get_item(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbol = subject(recorder, args)
    if _is_only_element(symbol, args[1]):
        return view(recorder, "squeeze", args[:1], {})
    keys = args[1] if type(args[1]) is tuple else (args[1],)
    if len(keys) == 1 and type(keys[0]) is slice and not _is_whole(keys[0]):
        return _every(recorder, args[0], keys[0])
    kept = tuple([key for key in keys if key is not None])
    if not _is_everything(symbol, kept):
        recorder.stop(_INDEXES)
    if len(keys) > 1:
        recorder.note_shape_use(symbol.info, ShapeUse.DIMENSIONS)
    result, place = recorder.tensor(_view_of(symbol, symbol.info)), 0
    for key in keys:
        if key is None:
            result = view(recorder, "unsqueeze", (result, place), {})
        place += len(symbol.info.shape) - len(kept) + 1 if key is Ellipsis else 1
    return result


def _every(recorder: Recorder, tensor: torch.Tensor, key: slice) -> torch.Tensor:
    """`flatten()[::k]`."""
    symbol = subject(recorder, (tensor,))
    is_flat = len(symbol.info.shape) == 1 and symbol.info.dims is None
    if (
        not is_flat
        or key != slice(None, None, key.step)
        or type(key.step) is not int
        or key.step < 1
    ):
        recorder.stop(_INDEXES)
    if symbol.info.is_single:
        return recorder.tensor(_view_of(symbol, symbol.info))
    recorder.note_shape_use(symbol.info, ShapeUse.SHAPE)
    recorder.guesses.steps.add(key.step)
    result = recorder.apply("every", (tensor, static(key.step)))
    return _excerpt(recorder, symbol, result, ROW_MAJOR)


@handles("__setitem__")
def set_item(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> None:
    tensor, index, value = args
    symbol = subject(recorder, args)
    if type(index) is tuple:
        recorder.note_shape_use(symbol.info, ShapeUse.DIMENSIONS)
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
    if not new.lies_like(old):
        recorder.apply("expand_as", (args[1], args[0]))  # or it stops
    recorder.attend(symbol.owner)
    if symbol.memory.field is not None:
        symbol.owner.changed |= data_bit(symbol.memory.field)
    symbol.memory = source.memory
    symbol.info = old.replace(contiguous=new.contiguous, order=new.order)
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
