"""Elementwise calls and reductions: how their arguments are spelt, and where their results go."""

from typing import Any

import torch

from truestep.fuse.calls.table import HANDLERS, MIXED, handles, named, subject
from truestep.fuse.numbers import Number, with_static_exponent
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.symbols import Memory, Symbol, static
from truestep.trace import LOWERINGS, REDUCING, ShapeUse

_BINARY = {name: name for name in ("add", "sub", "mul", "div", "pow")}
_BINARY |= {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_BINARY |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}

# The method that each of Python's operators stands for.
OPERATORS = {f"__{name}__": op for name, op in _BINARY.items()}
OPERATORS |= {f"__i{name}__": f"{op}_" for name, op in _BINARY.items()}
OPERATORS |= {f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")}
OPERATORS |= {"__invert__": "bitwise_not"}

_REORDERED = {"add", "sub", "addcmul", "addcdiv", "pow"}
_PLACES = "it looks for the places of elements"


def _usual_order(op: str, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """The arguments as a lowering takes them; torch still accepts a scale before the tensors."""
    if op == "pow":
        keys = sorted(kwargs, key="exponent".__eq__)
        return with_static_exponent((*args, *map(kwargs.get, keys))), {}
    if len(args) == 3 and op in ("add", "sub"):
        return (args[0], args[2]), kwargs | {"alpha": args[1]}
    if len(args) == 4:
        return (args[0], *args[2:]), kwargs | {"value": args[1]}
    return args, kwargs


def _write_out(recorder: Recorder, result: Symbol, out: torch.Tensor) -> torch.Tensor:
    recorder.write(out, result)
    if recorder.known[id(out)].info.shape != result.info.shape:
        recorder.stop("it resizes a tensor with out=")
    return out


def elementwise(recorder: Recorder, op: str, args: Arguments, kwargs: Keywords) -> Any:
    out = None
    if "out" in kwargs:
        kwargs = dict(kwargs)
        out = kwargs.pop("out")
        if not any(map(recorder.symbol_of, (*args, *kwargs.values()))):
            recorder.stop(MIXED)
    if op in _REORDERED:
        args, kwargs = _usual_order(op, args, kwargs)
    result = recorder.apply(op, args, kwargs)
    return recorder.tensor(result) if out is None else _write_out(recorder, result, out)


def in_place(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    op = name[:-1]
    if op in _REORDERED:
        args, kwargs = _usual_order(op, args, kwargs)
    recorder.write(args[0], recorder.apply(op, args, kwargs))
    return args[0]


@handles(*[f"__r{name}__" for name in _BINARY])
def reflected(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return elementwise(recorder, _BINARY[name[3:-2]], args[::-1], kwargs)


@handles("where")
def where(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if len(args) + len(kwargs) < 3:
        recorder.stop(_PLACES)
    return elementwise(recorder, name, args, kwargs)


@handles("Tensor.where")
def where_method(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = named(args, kwargs, "condition", "other")
    return elementwise(recorder, "where", (options["condition"], args[0], options["other"]), {})


ELEMENTWISE = {elementwise, in_place, reflected, where, where_method}


def _reduce(recorder: Recorder, op: str, args: Arguments, options: Keywords) -> Any:
    """It takes `dim`, `keepdim` and `out` out of the options."""
    info = subject(recorder, args).info
    dim = options.pop("dim", options.pop("axis", None))
    keepdim = options.pop("keepdim", options.pop("keepdims", False))
    out, count = options.pop("out", None), len(info.shape)
    if dim is not None or keepdim:
        recorder.note_shape_use(info, ShapeUse.DIMENSIONS)
    dims = () if dim is None else tuple(dim) if isinstance(dim, (list, tuple)) else (dim,)
    if not all(type(d) is int for d in dims) or type(keepdim) is not bool:
        recorder.stop(f"it calls {op} with a dim or keepdim that is not a plain value")
    places = sorted(d + max(count, 1) if d < 0 else d for d in dims)
    if len(set(places)) < len(places) or (dim is not None and not dims and op in ("any", "all")):
        recorder.stop(f"it calls {op} with dim={dim}")
    if not dims or places == list(range(max(count, 1))):
        result = recorder.apply(op, args, options)
        result = result.view(shape=(1,) * count) if keepdim else result
    else:
        options |= {"dim": static(dims), "keepdim": True} if keepdim else {"dim": static(dims)}
        result = recorder.apply(op, args, options)
    return recorder.tensor(result) if out is None else _write_out(recorder, result, out)


def reduction(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if name in ("amax", "amin", "max", "min") and 0 in subject(recorder, args).info.shape:
        recorder.stop(f"it takes the {name} of no elements")
    return _reduce(recorder, name, args[:1], named(args, kwargs, "dim", "keepdim"))


@handles("max", "min")
def extreme(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if len(args) == 1 and not kwargs:
        return reduction(recorder, name, args, kwargs)
    if isinstance(named(args, kwargs, "other").get("other"), torch.Tensor):
        return elementwise(recorder, f"{name}imum", args, kwargs)
    if "out" in kwargs or named(args, kwargs, "dim").get("dim") is None:
        recorder.stop(f"it calls {name} with out=, or with keepdim and no dim")
    values = reduction(recorder, f"a{name}", args, kwargs)
    symbol = recorder.known[id(values)]
    places = Symbol(symbol.owner, Memory(_PLACES), symbol.info.replace(dtype=torch.int64))
    return getattr(torch.return_types, name)((values, recorder.tensor(places)))


@handles("norm", "linalg_norm", "linalg_vector_norm")
def norm(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    key = "p" if name == "norm" else "ord"
    options = named(args, kwargs, key, "dim", "keepdim")
    order = options.pop(key, None)
    if name == "linalg_norm" and order is not None:
        info = subject(recorder, args).info
        recorder.note_shape_use(info, ShapeUse.DIMENSIONS)
        dim = options.get("dim")
        count = len(info.shape) if dim is None else 1 if isinstance(dim, int) else len(dim)
        if count != (2 if order == "fro" else 1):
            recorder.stop("it takes a matrix norm")
    if type(order) is Number or isinstance(order, torch.Tensor):
        recorder.stop("it takes a norm whose order comes from a tensor")
    return _reduce(recorder, "norm", (args[0], static(order)), options)


def spread_options(args: Arguments, kwargs: Keywords) -> Keywords:
    """Those of `var` and its like, by name."""
    names = ("unbiased",) if type((*args, None)[1]) is bool else ("dim", "unbiased", "keepdim")
    return named(args, kwargs, *names)


@handles("var", "std")
def variance(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = spread_options(args, kwargs)
    correction, unbiased = options.get("correction"), options.pop("unbiased", True)
    options["correction"] = static(int(unbiased) if correction is None else correction)
    return _reduce(recorder, name, args[:1], options)


@handles("dot", "vdot")
def dot(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    a, b = subject(recorder, args).info, subject(recorder, args[1:]).info
    recorder.note_shape_use(a, ShapeUse.DIMENSIONS)
    if len(a.shape) != 1 or a.shape != b.shape:
        recorder.stop("it takes the dot product of tensors that are not vectors of one length")
    return _reduce(recorder, name, args, dict(kwargs))


# Every lowering that has no handler of its own.
for _name in LOWERINGS:
    HANDLERS.setdefault(_name, reduction if _name in REDUCING else elementwise)
    if _name not in REDUCING:
        HANDLERS.setdefault(f"{_name}_", in_place)
