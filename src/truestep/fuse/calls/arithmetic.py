"""Elementwise calls and reductions: their shapes and targets. The values are in `trace`."""

from functools import partial
from typing import Any

import torch

from truestep.fuse.calls.table import HANDLERS, Handler, handles, named, subject
from truestep.fuse.cohorts import Detail
from truestep.fuse.numbers import Number
from truestep.fuse.recorder import Arguments, Keywords, Recorder, with_fixed_exponent
from truestep.fuse.symbols import DIMENSIONED, ZERO_DIM, Symbol, fixed
from truestep.trace import LOWERINGS


def _usual_order(op: str, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """The arguments as a lowering takes them; torch still accepts a scale before the tensors."""
    if op in ("add", "sub") and len(args) == 3:
        return (args[0], args[2]), kwargs | {"alpha": args[1]}
    if op in ("addcmul", "addcdiv") and len(args) == 4:
        return (args[0], *args[2:]), kwargs | {"value": args[1]}
    if op == "pow":
        keys = sorted(kwargs, key="exponent".__eq__)
        return with_fixed_exponent((*args, *map(kwargs.get, keys))), {}
    return args, kwargs


_REORDERED = ("add", "sub", "addcmul", "addcdiv", "pow")


def elementwise(recorder: Recorder, op: str, args: Arguments, kwargs: Keywords) -> Any:
    out = None
    if "out" in kwargs:
        kwargs = dict(kwargs)
        out = kwargs.pop("out")
    if op in _REORDERED:
        args, kwargs = _usual_order(op, args, kwargs)
    if out is None:
        return recorder.tensor(recorder.apply(op, args, kwargs))
    if not any(id(x) in recorder.known for x in (*args, *kwargs.values())):
        recorder.stop("it mixes a parameter's tensors with one from elsewhere")
    return _into(recorder, out, recorder.apply(op, args, kwargs))


def _into(recorder: Recorder, out: torch.Tensor, result: Symbol) -> torch.Tensor:
    recorder.write(out, result)
    if recorder.known[id(out)].shape != result.shape:
        recorder.stop("it resizes a tensor with out=")
    return out


def in_place(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    op = name[:-1]
    if op in _REORDERED:
        args, kwargs = _usual_order(op, args, kwargs)
    recorder.write(args[0], recorder.apply(op, args, kwargs))
    return args[0]


_REDUCTIONS = ("sum", "mean", "amax", "amin", "any", "all", "count_nonzero")
for _name in LOWERINGS:
    HANDLERS[_name], HANDLERS[f"{_name}_"] = elementwise, in_place
ELEMENTWISE: set[Handler] = {elementwise, in_place}


def _renamed(op: str, swap: bool, recorder: Recorder, name: str, args: Arguments, _: Any) -> Any:
    return HANDLERS[op](recorder, op, args[::-1] if swap else args, {})


_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_OPERATORS |= {name: name for name in ("add", "sub", "mul", "div", "pow")}
_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
for _name, _op in _OPERATORS.items():
    HANDLERS[f"__{_name}__"] = partial(_renamed, _op, False)
    HANDLERS[f"__r{_name}__"] = partial(_renamed, _op, True)
    HANDLERS[f"__i{_name}__"] = partial(_renamed, f"{_op}_", False)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"):
    HANDLERS[f"__{_name}__"] = partial(_renamed, _name, False)
HANDLERS["__invert__"] = partial(_renamed, "bitwise_not", False)
ELEMENTWISE |= {handler for name, handler in HANDLERS.items() if name.startswith("__")}


@handles("where")
def where(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if len(args) + len(kwargs) < 3:
        recorder.stop("it looks for the places of elements")
    return elementwise(recorder, name, args, kwargs)


@handles("Tensor.where")
def where_method(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    input, condition, other = (*args, *(kwargs[k] for k in ("condition", "other") if k in kwargs))
    return elementwise(recorder, "where", (condition, input, other), {})


ELEMENTWISE |= {where, where_method}


def _reduce(
    recorder: Recorder, op: str, args: Arguments, options: Keywords, dim: Any, keepdim: bool
) -> Any:
    symbol = subject(recorder, args)
    out, count = options.pop("out", None), len(symbol.shape)
    if dim is not None or keepdim:
        recorder.look_at(symbol, Detail.DIMENSIONS)
    if dim is not None:
        dims = [dim] if isinstance(dim, int) else list(dim)
        if dims and sorted(d + count if d < 0 else d for d in dims) != list(range(count)):
            recorder.stop("it reduces rows or columns")
    result = recorder.apply(op, args, options, reduces=True)
    result.spread, result.box.contiguous = False, True
    result.shape = (1,) * count if keepdim else ()
    result.rank = DIMENSIONED if result.shape else ZERO_DIM
    return recorder.tensor(result) if out is None else _into(recorder, out, result)


@handles(*_REDUCTIONS)
def reduction(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = named(args, kwargs, "dim", "keepdim")
    dim, keepdim = options.pop("dim", None), options.pop("keepdim", False)
    return _reduce(recorder, name, args[:1], options, dim, keepdim)


@handles("max", "min")
def extreme(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if len(args) == 1 and not kwargs:
        return _reduce(recorder, name, args, {}, None, False)
    if not isinstance(named(args, kwargs, "other").get("other"), torch.Tensor):
        recorder.stop("it reduces rows or columns")
    return elementwise(recorder, f"{name}imum", args, kwargs)


@handles("norm", "linalg_norm", "linalg_vector_norm")
def norm(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    key = "p" if name == "norm" else "ord"
    options = named(args, kwargs, key, "dim", "keepdim")
    order, dim = options.pop(key, None), options.pop("dim", None)
    if name == "linalg_norm" and order is not None:
        symbol = subject(recorder, args)
        recorder.look_at(symbol, Detail.DIMENSIONS)
        if len(symbol.shape) != (2 if order == "fro" else 1):
            recorder.stop("it takes a matrix norm")
    if isinstance(order, torch.Tensor) or type(order) is Number:
        recorder.stop("it takes a norm whose order comes from a tensor")
    keepdim = options.pop("keepdim", False)
    return _reduce(recorder, "norm", (args[0], fixed(order)), options, dim, keepdim)


@handles("var", "std")
def spread(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    names = ("unbiased",) if type((*args, None)[1]) is bool else ("dim", "unbiased", "keepdim")
    options = named(args, kwargs, *names)
    dim, keepdim = options.pop("dim", None), options.pop("keepdim", False)
    correction = options.pop("correction", None)
    correction = int(options.pop("unbiased", True)) if correction is None else correction
    return _reduce(recorder, name, (args[0], fixed(correction)), options, dim, keepdim)


@handles("dot", "vdot")
def dot(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbols = [subject(recorder, args), subject(recorder, args[1:])]
    recorder.look_at(symbols[0], Detail.DIMENSIONS)
    if len(symbols[0].shape) != 1 or symbols[0].shape != symbols[1].shape:
        recorder.stop("it takes the dot product of tensors that are not vectors of one length")
    return _reduce(recorder, name, args, dict(kwargs), None, False)
