"""Following calls that no program can represent, to learn only whose data they use."""

from typing import Any

import torch

from truestep.fuse.calls.routing import dispatch, flat, is_mutation, route
from truestep.fuse.cohorts import Detail
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.stops import BETWEEN_PARAMETERS, Stop, Unfusable
from truestep.fuse.symbols import DIMENSIONED, NUMBER, ZERO_DIM, Box, Row, Symbol
from truestep.program import held_as

_FACTORIES = ("zeros", "ones", "empty", "full", "eye", "arange", "linspace")
_HANDED_OUT = ("__bool__", "item", "tolist", "__float__", "__int__", "__index__", "data=", "grad=")


def follow(recorder: Recorder, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """As `dispatch`, but a call on one parameter's tensors that it refuses gives an opaque node."""
    if recorder.failure is not None:
        raise Stop
    try:
        return dispatch(recorder, func, args, kwargs)
    except Stop:
        name, operands = route(func)[0], list(flat((*args, *kwargs.values())))
        rows = {recorder.known[id(x)].row for x in operands if id(x) in recorder.known}
        if not rows and name in _FACTORIES and recorder.row is not None:
            rows, kwargs = {recorder.row}, kwargs | {"device": "meta"}
        failure = recorder.failure
        assert failure is not None
        if failure[0] is not Unfusable or failure[1][0] == BETWEEN_PARAMETERS or len(rows) != 1:
            raise
        if name in _HANDED_OUT or name.startswith(("torch.ops", "_foreach", "_fused")):
            raise
        if failure[1][0].startswith(("it calls a collective", "it takes a tensor's memory")):
            raise
    recorder.failure, recorder.detail = None, Detail.SHAPE
    try:
        return _opaque(recorder, rows.pop(), func, name, args, kwargs, operands)
    except Exception:
        recorder.failure = failure
        raise Stop from None


def _opaque(
    recorder: Recorder,
    row: Row,
    func: Any,
    name: str,
    args: Arguments,
    kwargs: Keywords,
    operands: list[Any],
) -> Any:
    recorder.on_meta = True
    try:
        shadow = {key: _on_meta(recorder, value) for key, value in kwargs.items()}
        result = func(*_on_meta(recorder, args), **shadow)
        plain = [
            x.item() if torch.is_tensor(x) else x for x in operands if id(x) not in recorder.known
        ]
    finally:
        recorder.on_meta = False
    nodes = [recorder.known[id(x)].box.node for x in operands if id(x) in recorder.known]
    inputs = tuple(node for node in nodes if isinstance(node, int))
    # Among the scalars, so that recordings are compared by it even if its result is dropped.
    row.scalars.append(call := hash(repr((name, plain, *kwargs))))
    device = next((recorder.known[id(x)].device for x in operands if id(x) in recorder.known), None)

    def symbol(tensor: torch.Tensor) -> Symbol:
        box = Box(row.ledger.node("opaque", inputs, held_as(tensor.dtype), call), False)
        home = device or recorder.known[row.identity].device
        rank = DIMENSIONED if tensor.ndim else ZERO_DIM
        return Symbol(row, box, tensor.dtype, home, tensor.shape, rank, tensor.numel() != 1)

    target = args[0] if is_mutation(name) else kwargs.get("out")
    if target is not None:
        written = recorder.known.get(id(target)) or recorder.adopt(row, target)
        written.box.node = row.ledger.node("opaque", inputs, held_as(written.dtype), call)
        written.shape = written.shape if result is None else result.shape
        return None if result is None else target
    if isinstance(result, torch.Tensor):
        return recorder.tensor(symbol(result))
    if isinstance(result, (tuple, list)) and all(map(torch.is_tensor, result)):
        return type(result)([recorder.tensor(symbol(item)) for item in result])
    raise TypeError(f"{name} gives no tensor")


def _on_meta(recorder: Recorder, thing: Any) -> Any:
    if type(thing) in (list, tuple):
        return type(thing)(_on_meta(recorder, item) for item in thing)
    if symbol := recorder.known.get(id(thing)):
        if symbol.rank == NUMBER:
            return 1.0 if symbol.dtype.is_floating_point else recorder.need_value(thing)
        return torch.empty(symbol.shape, dtype=symbol.dtype, device="meta")
    if isinstance(thing, torch.Tensor):
        recorder.require_scalar(thing)
        return thing.to("meta")
    return thing
