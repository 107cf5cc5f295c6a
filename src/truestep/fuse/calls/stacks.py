"""Vectors with a number from each of many parameters, which foreach code makes to save calls.

A stack is a list of 0-d tensors, stand-ins or real, behind a stand-in of its own. Whatever keeps
its items apart is done to each. A reduction of them is a total: a query finds every parameter's
number, and torch reduces the real vector.

Whole vectors that `cat` has `Joined` are kept in the same way, for the sake of a global norm.
"""

from functools import partial
from typing import Any

import torch

from truestep.fuse.calls.arithmetic import ELEMENTWISE
from truestep.fuse.calls.copies import clone, convert, overwrite
from truestep.fuse.calls.table import HANDLERS, named
from truestep.fuse.errors import BETWEEN_PARAMETERS
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.structure import PLAIN
from truestep.fuse.symbols import tensor_info
from truestep.torch_internals.recording import natively
from truestep.trace import REDUCING, ShapeUse

_ITEM_BY_ITEM = {*ELEMENTWISE, clone, convert, overwrite}
_REDUCTIONS = {*REDUCING, "linalg_norm", "prod", "median", "quantile", "logsumexp", "argmax"}
_REDUCTIONS |= {"argmin", "nansum", "nanmean", "nanmedian", "nanquantile"}


# For a reduction of joined vectors: what reduces each, and then the results.
_IN_TWO_STEPS = {"sum": torch.sum, "any": torch.any, "all": torch.all}
_IN_TWO_STEPS |= {"max": torch.max, "amax": torch.max, "min": torch.min, "amin": torch.min}
_NORMS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}
_JOINS = "it joins tensors with cat, for more than their sum, mean, extreme or norm"


class Joined(list[Any]):
    """The items of a stack where they are vectors of any length, and no index finds one."""


def join(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> torch.Tensor | None:
    """`stack` of 0-d tensors or `cat` of vectors; None for anything else."""
    tensors = args[0] if args else ()
    if any((*args[1:], *kwargs.values())) or not all(_is_item(recorder, x) for x in tensors):
        return None
    kinds = {(tuple(x.shape), x.dtype, x.device) for x in map(recorder.describe, tensors)}
    if len(kinds) != 1 or next(iter(kinds))[0] != ((1,) if name == "cat" else ()):
        are_vectors = len({(len(shape), *rest) for shape, *rest in kinds}) == 1
        return _join_vectors(recorder, tensors) if name == "cat" and are_vectors else None
    call = recorder.call
    if name == "cat":
        tensors = [call(torch.Tensor.squeeze, call(torch.clone, tensor)) for tensor in tensors]
    return _new_stack(recorder, [call(torch.clone, tensor) for tensor in tensors])


def _join_vectors(recorder: Recorder, tensors: Any) -> torch.Tensor | None:
    symbols = [recorder.known.get(id(tensor)) for tensor in tensors]
    if not all(symbols) or len(recorder.describe(tensors[0]).shape) != 1:
        return None
    for symbol in filter(None, symbols):
        recorder.note_shape_use(symbol.info, ShapeUse.DIMENSIONS)
    return _new_stack(recorder, Joined([recorder.call(torch.clone, each) for each in tensors]))


def _is_item(recorder: Recorder, tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and id(tensor) not in recorder.stacks


def _new_stack(recorder: Recorder, items: list[Any]) -> torch.Tensor:
    first = recorder.describe(items[0])
    stack = tensor_info(first.dtype, first.device, (len(items),)).new_stand_in()
    recorder.stacks[id(stack)] = items
    recorder.alive.append(stack)
    return stack


def call_on_stacks(
    recorder: Recorder, func: Any, name: str, args: Arguments, kwargs: Keywords
) -> Any:
    stacks, call = recorder.stacks, recorder.call
    items = stacks.get(id(args[0])) if args else None
    if any(type(stacks.get(id(x))) is Joined for x in (*args, *kwargs.values())):
        return _call_on_joined(recorder, func, name, args, kwargs)
    if items:
        if name == "unbind":
            return tuple(items)
        if name == "split" and type(args[-1]) is int and args[1:] == (1,):
            return tuple([call(torch.Tensor.unsqueeze, item, 0) for item in items])
        if name == "__getitem__" and type(args[1]) is int:
            return items[args[1]]
        if name == "tolist":
            return [call(torch.Tensor.item, item) for item in items]
        if name in ("dim", "ndim", "__len__", "numel"):
            return 1 if "dim" in name else len(items)
        if name in ("dtype", "device"):
            return getattr(args[0], name)
    operands = (*args, *kwargs.values())
    vectors = [x for x in operands if id(x) in stacks]
    if name in _REDUCTIONS and (result := _reduced(recorder, func, args, kwargs)) is not None:
        return result
    # In type promotion an item could lose to another tensor, where its stack would not.
    others = [x for x in operands if _is_item(recorder, x)]
    lengths = {len(stacks[id(x)]) for x in vectors}
    if (
        HANDLERS.get(name) not in _ITEM_BY_ITEM
        or len(lengths) != 1
        or any(id(x) in recorder.known or x.ndim or x.dtype != vectors[0].dtype for x in others)
    ):
        recorder.stop(_why_not(recorder, name, vectors))
    results = []
    for index in range(lengths.pop()):
        row = [stacks[id(x)][index] if id(x) in stacks else x for x in operands]
        results.append(call(func, *row[: len(args)], **dict(zip(kwargs, row[len(args) :]))))
    written = [x for x in vectors if stacks[id(x)][0] is results[0]]
    return written[0] if written else _new_stack(recorder, results)


def _call_on_joined(
    recorder: Recorder, func: Any, name: str, args: Arguments, kwargs: Keywords
) -> Any:
    """A function of one joined vector and of plain numbers: elementwise, or a simple reduction."""
    items, call = recorder.stacks.get(id(args[0])) if args else None, recorder.call
    if not items or not PLAIN.issuperset(map(type, (*args[1:], *kwargs.values()))):
        recorder.stop(_JOINS)
    if HANDLERS.get(name) in _ITEM_BY_ITEM:
        results = Joined([call(func, item, *args[1:], **kwargs) for item in items])
        return args[0] if results[0] is items[0] else _new_stack(recorder, results)
    dtype, options = args[0].dtype, named(args, kwargs, *_NORMS.get(name, "_").split())
    order = options.pop(_NORMS.get(name, ""), None)
    order = 2 if order in (None, "fro") and name in _NORMS else order
    if any(x is not None and x is not False for x in options.values()) or (
        len(args) > 1 and name not in _NORMS
    ):
        recorder.stop(_JOINS)
    reduce: Any
    if name in _NORMS and dtype.is_floating_point and not isinstance(order, str) and order > 0:
        reduce = partial(torch.linalg.vector_norm, ord=order)
        parts = [call(torch.linalg.vector_norm, x, order, dtype=torch.float64) for x in items]
    elif name in _IN_TWO_STEPS and (name != "sum" or dtype.is_floating_point):
        reduce, wide = _IN_TWO_STEPS[name], {"dtype": torch.float64} if name == "sum" else {}
        parts = [call(reduce, item, **wide) for item in items]
    elif name == "mean" and dtype.is_floating_point:
        sizes = [call(torch.tensor, call(torch.numel, item)) for item in items]
        if (counts := recorder.whole_vector(sizes)) is None:
            recorder.stop(_JOINS)
        reduce = lambda sums: sums.sum() / counts.sum().item()  # noqa: E731
        parts = [call(torch.sum, item, dtype=torch.float64) for item in items]
    else:
        recorder.stop(_JOINS)
    if (vector := recorder.whole_vector(parts)) is None:
        recorder.stop(_JOINS)
    with natively():
        result = reduce(vector)
        return recorder.note_made(result.to(dtype) if result.is_floating_point() else result)


def _reduced(recorder: Recorder, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """None if the call takes other tensors than stacks, or gives more than one number."""
    if not args or any(
        _is_item(recorder, x) or recorder.symbol_of(x) for x in (*args, *kwargs.values())
    ):
        return None
    stacks = recorder.stacks
    vectors = [recorder.whole_vector(stacks[id(x)]) if id(x) in stacks else x for x in args]
    if vectors[0] is None or any(id(x) in stacks for x in kwargs.values()):
        return None
    with natively():
        result = func(*vectors, **kwargs)
        is_single = isinstance(result, torch.Tensor) and result.numel() == 1
    return recorder.note_made(result) if is_single else None


def _why_not(recorder: Recorder, name: str, vectors: list[Any]) -> str:
    symbols = [recorder.known.get(id(item)) for x in vectors for item in recorder.stacks[id(x)]]
    owners = [symbol.owner for symbol in symbols if symbol is not None]
    if not owners:
        return f"it calls {name} on a tensor of several plain numbers; use Python or numpy for that"
    if len(set(owners)) > 1 or (len(owners) < 2 and owners != [recorder.focus]):
        return BETWEEN_PARAMETERS
    return f"it calls {name} on a stack of one parameter's numbers; combine them without a stack"
