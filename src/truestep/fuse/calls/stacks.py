"""Vectors with a number from each of many parameters, which foreach code makes to save calls.

A stack is a list of 0-d tensors, stand-ins or real, behind a stand-in of its own. Whatever keeps
its items apart is done to each; whatever combines them makes one parameter depend on another.
"""

from typing import Any

import torch

from truestep.fuse.calls.arithmetic import ELEMENTWISE
from truestep.fuse.calls.copies import clone, convert, overwrite
from truestep.fuse.calls.table import Handler
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.stops import BETWEEN_PARAMETERS
from truestep.torch_internals.recording import hollow

_ITEM_BY_ITEM = {*ELEMENTWISE, clone, convert, overwrite}


def _call(recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    return recorder.dispatch(recorder, func, args, kwargs)


def _description(recorder: Recorder, tensor: Any) -> tuple[Any, ...] | None:
    if not isinstance(tensor, torch.Tensor) or id(tensor) in recorder.stacks:
        return None
    found = recorder.known.get(id(tensor), tensor)
    return tuple(found.shape), found.dtype, found.device


def join(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> torch.Tensor | None:
    """`stack` of 0-d tensors or `cat` of vectors of one element; None for anything else."""
    tensors = args[0] if args else ()
    descriptions = {_description(recorder, tensor) for tensor in tensors}
    first = descriptions.pop() if len(descriptions) == 1 else None
    if first is None or first[0] != (1,) * (name == "cat") or any((*args[1:], *kwargs.values())):
        return None
    if name == "cat":
        copies = [_call(recorder, torch.clone, tensor) for tensor in tensors]
        tensors = [_call(recorder, torch.Tensor.squeeze, copy) for copy in copies]
    return _new(recorder, [_call(recorder, torch.clone, tensor) for tensor in tensors])


def from_numbers(recorder: Recorder, numbers: Any, kwargs: Keywords) -> torch.Tensor | None:
    items = [_call(recorder, torch.tensor, number, **kwargs) for number in numbers]
    return join(recorder, "stack", (items,), {})


def _new(recorder: Recorder, items: list[Any]) -> torch.Tensor:
    first = recorder.known.get(id(items[0]), items[0])
    stack = hollow(first.dtype, first.device, True)
    recorder.stacks[id(stack)] = items
    recorder.alive.append(stack)
    return stack


def call_on_stacks(
    recorder: Recorder,
    func: Any,
    name: str,
    handler: Handler | None,
    args: Arguments,
    kwargs: Keywords,
) -> Any:
    stacks = recorder.stacks
    if items := stacks.get(id(args[0])) if args else None:
        if name == "unbind":
            return tuple(items)
        if name == "split" and type(args[-1]) is int and args[1:] == (1,):
            return tuple([_call(recorder, torch.Tensor.unsqueeze, item, 0) for item in items])
        if name == "__getitem__" and type(args[1]) is int:
            return items[args[1]]
        if name == "tolist":
            return [_call(recorder, torch.Tensor.item, item) for item in items]
        if name in ("dim", "ndim", "__len__", "numel"):
            return 1 if "dim" in name else len(items)
        if name in ("dtype", "device"):
            return getattr(args[0], name)
    operands = (*args, *kwargs.values())
    vectors = [x for x in operands if id(x) in stacks]
    # In type promotion an item could lose to another tensor, where its stack would not.
    others = [x for x in operands if isinstance(x, torch.Tensor) and id(x) not in stacks]
    lengths = {len(stacks[id(x)]) for x in vectors}
    if (
        handler not in _ITEM_BY_ITEM
        or len(lengths) != 1
        or any(id(x) in recorder.known or x.ndim or x.dtype != vectors[0].dtype for x in others)
    ):
        recorder.stop(BETWEEN_PARAMETERS)
    results = []
    for index in range(lengths.pop()):
        row = [stacks[id(x)][index] if id(x) in stacks else x for x in operands]
        results.append(
            _call(recorder, func, *row[: len(args)], **dict(zip(kwargs, row[len(args) :])))
        )
    written = [x for x in vectors if stacks[id(x)][0] is results[0]]
    return written[0] if written else _new(recorder, results)
