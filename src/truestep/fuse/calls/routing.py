"""Finding a call's handler; and the calls on lists, on stacks, and on no stand-in at all."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from truestep.fuse.calls.copies import fill, resolved, size_and_value
from truestep.fuse.calls.stacks import call_on_stacks, from_numbers, join
from truestep.fuse.calls.table import HANDLERS, QUESTIONS, Handler
from truestep.fuse.cohorts import Detail
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.stops import BETWEEN_PARAMETERS, WITH_AUTOGRAD, Unlike
from truestep.fuse.symbols import NUMBER, ZERO_DIM, Box, Symbol
from truestep.torch_internals.recording import past_backstop

_FACTORIES = ("zeros", "ones", "empty", "full")
_FROM_DATA = ("tensor", "as_tensor", "scalar_tensor")
_INITIALISERS = {"constant_": None, "zeros_": 0, "ones_": 1}  # of torch.nn.init
_FIRST_KEYWORDS = {"self": 0, "tensor1": 1, "tensors1": 1, "tensor2": 2}  # of a foreach call
_HARMLESS = {"_set_grad_enabled", "_record_function_exit", "promote_types", "can_cast"}
_HARMLESS |= {"__repr__", "__format__", "device"}
_REASONS = {
    "it draws random numbers": "rand normal uniform bernoulli multinomial dropout exponential",
    "it multiplies or factorises matrices": "mm bmm __rmatmul__ addmm baddbmm mv "
    "outer einsum tensordot linalg_ svd",
    "it calls a collective": "all_ broadcast reduce_scatter gather scatter send recv isend irecv",
    "it takes a tensor's memory": "data_ptr numpy __array__ untyped_storage storage __dlpack__",
    "it calls a kernel that is fused already": "_fused_",
}

_routes: dict[Any, tuple[str, Handler | None]] = {}


def dispatch(recorder: Recorder, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    name, handler = _routes.get(func) or _route(func)
    if handler is not None and args and id(args[0]) in recorder.known and not recorder.stacks:
        return handler(recorder, name, args, kwargs)
    if name.startswith("_foreach_"):
        return _for_each(recorder, name.removeprefix("_foreach_"), args, kwargs)
    if "input" in kwargs and not args:
        options = dict(kwargs)
        return dispatch(recorder, func, (options.pop("input"),), options)
    if name in (*_FACTORIES, *_FROM_DATA):
        return _make(recorder, func, name, args, kwargs)
    if name in ("stack", "cat") and (stack := join(recorder, name, args, kwargs)) is not None:
        return stack
    if name in _INITIALISERS:
        tensor, value = (*args, *kwargs.values(), _INITIALISERS[name])[:2]
        with torch.no_grad():
            return dispatch(recorder, torch.Tensor.fill_, (tensor, value), {})
    operands = list(_flat((*args, *kwargs.values())))
    if any(id(x) in recorder.stacks for x in operands):
        return call_on_stacks(recorder, func, name, handler, args, kwargs)
    if not any(id(x) in recorder.known for x in operands):
        return _for_real(recorder, func, name, args, kwargs, operands)
    if handler is None:
        _refuse(recorder, name, operands)
    return handler(recorder, name, args, kwargs)


def _route(func: Any) -> tuple[str, Handler | None]:
    name = getattr(func, "__name__", None) or str(func)
    if name in ("__get__", "__set__"):
        descriptor = getattr(func.__self__, "fget", func.__self__)
        name = descriptor.__name__ + "=" * (name == "__set__")
    elif func is torch.Tensor.where:
        name = "Tensor.where"
    elif hasattr(func, "_schema") or hasattr(func, "_qualified_op_name"):
        # An operator may share its name with one of torch's functions and do something else.
        name = name.split(".")[0] if str(func).startswith("profiler.") else f"torch.ops.{func}"
    _routes[func] = name, HANDLERS.get(name)
    return _routes[func]


def _is_mutation(name: str) -> bool:
    """Whether a function writes to its first argument."""
    if name.startswith("__i"):
        return name not in ("__int__", "__index__", "__invert__", "__iter__")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _flat(operands: Any) -> Iterator[Any]:
    for operand in operands:
        if type(operand) in (list, tuple):
            yield from _flat(operand)
        else:
            yield operand


def _refuse(recorder: Recorder, name: str, operands: list[Any]) -> NoReturn:
    rows = {recorder.known[id(x)].row for x in operands if id(x) in recorder.known}
    if len(rows) > 1 and not name.startswith("_fused_"):
        recorder.stop(BETWEEN_PARAMETERS)
    for reason, beginnings in _REASONS.items():
        if name.startswith(tuple(beginnings.split())):
            recorder.stop(f"{reason}, with {name}")
    recorder.stop(f"it uses {name.rstrip('=')}, which a kernel cannot do")


def _for_each(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """`torch._foreach_add(a, b)` is `a[i].add(b[i])` for each `i`."""
    op, suffix = name.rstrip("_"), "_" * name.endswith("_")
    options = {k: v for k, v in kwargs.items() if k in ("alpha", "value", "dtype")}
    keys = [key for key in kwargs if key not in options and key != "non_blocking"]
    keys.sort(key=lambda key: _FIRST_KEYWORDS.get(key, len(_FIRST_KEYWORDS)))
    operands = [*args, *(kwargs[key] for key in keys)]
    if op in ("addcmul", "addcdiv") and len(operands) == 4:
        scalars = operands.pop()
        if isinstance(scalars, torch.Tensor):
            scalars = dispatch(recorder, torch.Tensor.tolist, (scalars,), {})
        options["value"] = scalars
    op = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(op, op)
    func = torch.pow if name == "pow" else getattr(torch.Tensor, op + suffix, None)
    if func is None:
        recorder.stop(f"it uses _foreach_{name}, which a kernel cannot do")
    columns = [*operands, *options.values()]
    lengths = {len(column) for column in columns if type(column) in (list, tuple)}
    if len(lengths) != 1 or 0 in lengths:
        recorder.stop(f"it calls _foreach_{name} with empty or unequal lists")
    count, split = lengths.pop(), len(operands)
    columns = [column if type(column) in (list, tuple) else [column] * count for column in columns]
    results = tuple(
        [
            dispatch(recorder, func, row[:split], dict(zip(options, row[split:])))
            for row in zip(*columns)
        ]
    )
    return args[0] if suffix else results


def _make(recorder: Recorder, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """A large tensor goes to the parameter that was looked at last; a single number is real."""
    value: Any
    if name in _FACTORIES:
        shape, value = size_and_value(name, args, kwargs)
    else:
        shape, value = (), (*args, kwargs.get("data"))[0]
        while type(value) in (list, tuple) and len(value) == 1:
            shape, value = (*shape, 1), value[0]
        if type(value) in (list, tuple):
            stack = None if shape else from_numbers(recorder, value, kwargs)
            if stack is None:
                _refuse(recorder, f"{name} of a list", list(_flat(value)))
            return stack
    source = recorder.known.get(id(value))
    if source is None and math.prod(shape) == 1:
        return _for_real(recorder, func, name, args, kwargs, [value], allowed=True)
    if source is not None and source.rank != NUMBER and name in _FROM_DATA and not shape:
        options = kwargs | {"copy": name != "as_tensor"}
        return HANDLERS["to"](recorder, "to", (value,), options)
    row = recorder.row if source is None else source.row
    if row is None:
        recorder.stop(f"it makes a tensor of shape {shape}, which is no parameter's")
    if math.prod(shape) != 1:
        recorder.detail = Detail.SHAPE
    dtype = torch.get_default_dtype()
    if name not in ("zeros", "ones", "empty", "scalar_tensor") and isinstance(value, int):
        dtype = torch.bool if isinstance(value, bool) else torch.int64
    elif name in ("tensor", "as_tensor") and isinstance(value, np.float64):
        dtype = torch.float64
    device = resolved(kwargs.get("device") or torch.get_default_device())
    like = Symbol(row, Box(0, True), dtype, device, (), ZERO_DIM, False)
    return recorder.tensor(fill(recorder, like, value, shape, dtype, kwargs))


def _for_real(
    recorder: Recorder,
    func: Any,
    name: str,
    args: Arguments,
    kwargs: Keywords,
    operands: list[Any],
    allowed: bool = False,
) -> Any:
    """Work on single numbers that belong to no parameter, such as a tensor `lr`, is just done."""
    with past_backstop():
        if name == "_record_function_enter_new":
            if recorder.hooks_exist and args[0].startswith("Optimizer.step#"):
                recorder.stop("a step inside the step would call hooks")
            return func(*args, **kwargs)
        if name in QUESTIONS or name in _HARMLESS:
            return func(*args, **kwargs)
        if name == "torch.ops.aten.lift_fresh.default":  # as in `torch.Tensor([1.0])`
            recorder.require_scalar(args[0])
            recorder.made.add(id(args[0]))
            recorder.alive.append(args[0])
            return args[0]
        if name in ("grad", "grad=", "data="):
            recorder.stop("it uses a parameter that it did not take from param_groups", Unlike)
        if not allowed and name not in HANDLERS and name not in ("unbind", "split"):
            _refuse(recorder, name, [])
        if name in ("detach", "data") and id(args[0]) in recorder.made:
            return args[0]
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        for tensor in tensors:
            recorder.require_scalar(tensor)
        target = args[0] if _is_mutation(name) else kwargs.get("out")
        if target is not None and id(target) not in recorder.made:
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                recorder.stop(WITH_AUTOGRAD, Unlike)
            recorder.changed.setdefault(id(target), (target, target.detach().clone()))
        result = func(*args, **kwargs)
        if type(result) is tuple:
            recorder.made.difference_update(map(id, tensors))
        elif isinstance(result, torch.Tensor) and not any(result is x for x in tensors):
            recorder.require_scalar(result)
            shared = [x for x in tensors if x.data_ptr() == result.data_ptr()]
            recorder.made.difference_update(map(id, shared))
            if not shared:
                recorder.made.add(id(result))
                recorder.alive.append(result)
        return result
