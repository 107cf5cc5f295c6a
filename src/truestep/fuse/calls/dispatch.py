"""Finding a call's handler; and the calls on lists, and on no stand-in at all."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch

from truestep.fuse.calls.arithmetic import OPERATORS
from truestep.fuse.calls.copies import convert, full, placed, resolved, size_and_value
from truestep.fuse.calls.queries import DESCRIPTIONS
from truestep.fuse.calls.stacks import call_on_stacks, join
from truestep.fuse.calls.table import HANDLERS, MATRICES, Handler
from truestep.fuse.calls.views import RESHAPING_IN_PLACE
from truestep.fuse.errors import (
    BETWEEN_PARAMETERS,
    COLLECTIVE,
    FROM_OUTSIDE,
    RANDOM,
    WITH_AUTOGRAD,
    NeedsRealParameters,
)
from truestep.fuse.recorder import NO_KEYWORDS, Arguments, Keywords, Recorder
from truestep.fuse.symbols import CPU, Symbol, tensor_info
from truestep.program import HALF_DTYPES
from truestep.torch_internals.foreach import rounds_factors
from truestep.torch_internals.recording import (
    BOOKKEEPING,
    FOREACH,
    FUSED,
    LIFT_FRESH,
    function_name,
    unguarded,
)
from truestep.trace import ShapeUse

_FACTORIES = ("zeros", "ones", "empty", "full")
_FROM_DATA = ("tensor", "as_tensor", "scalar_tensor")
_INITIALISERS = {"constant_": None, "zeros_": 0, "ones_": 1}  # of torch.nn.init
_FIRST_KEYWORDS = {"self": 0, "tensor1": 1, "tensors1": 1, "tensor2": 2}  # of a foreach call
_HARMLESS = {*BOOKKEEPING, *DESCRIPTIONS, "promote_types", "can_cast", "__repr__", "__format__"}
# By how a function's name begins.
_REASONS = {
    RANDOM: "rand normal uniform bernoulli multinomial dropout exponential",
    MATRICES: "__rmatmul__ addmm addmv addr baddbmm tensordot svd linalg_svd linalg_eig linalg_qr",
    "it takes a tensor's memory": "data_ptr numpy __array__ untyped_storage storage __dlpack__",
}


class RecordingMode(Recorder):
    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        name, handler = _look_up(func)
        if handler is not None and args and id(args[0]) in self.known and not self.stacks:
            return handler(self, name, args, kwargs or NO_KEYWORDS)
        return _dispatch(self, func, name, args, kwargs or NO_KEYWORDS)


@cache
def _look_up(func: Any) -> tuple[str, Handler | None]:
    # The method and the function take their arguments in different orders.
    name = "Tensor.where" if func is torch.Tensor.where else function_name(func)
    name = OPERATORS.get(name, name)
    return name, HANDLERS.get(name)


def _dispatch(recorder: Recorder, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
        recorder.stop(f"{COLLECTIVE}, with {name}")
    if name.startswith(FOREACH):
        return _for_each(recorder, name, args, kwargs)
    if "input" in kwargs and not args:
        options = dict(kwargs)
        return recorder.call(func, options.pop("input"), **options)
    if name in _FACTORIES or name in _FROM_DATA:
        return _make(recorder, func, name, args, kwargs)
    if name in ("stack", "cat") and (stack := join(recorder, name, args, kwargs)) is not None:
        return stack
    if name in _INITIALISERS:
        tensor, value = (*args, *kwargs.values(), _INITIALISERS[name])[:2]
        with torch.no_grad():
            return recorder.call(torch.Tensor.fill_, tensor, value)
    operands = list(_flat((*args, *kwargs.values())))
    if not recorder.stacks.keys().isdisjoint(map(id, operands)):
        return call_on_stacks(recorder, func, name, args, kwargs)
    if not any(map(recorder.symbol_of, operands)):
        return _run_for_real(recorder, func, name, args, kwargs, operands)
    if name not in HANDLERS:
        _refuse(recorder, name, operands)
    return HANDLERS[name](recorder, name, args, kwargs)


def _flat(operands: Any) -> Iterator[Any]:
    for operand in operands:
        if type(operand) in (list, tuple):
            yield from _flat(operand)
        else:
            yield operand


def _refuse(recorder: Recorder, name: str, operands: list[Any]) -> NoReturn:
    owners = {symbol.owner for symbol in map(recorder.symbol_of, operands) if symbol}
    if name == "stack":
        recorder.stop("it uses stack, other than on a plain list of alike 0-d tensors")
    if len(owners) > 1:
        recorder.stop(BETWEEN_PARAMETERS)
    for reason, beginnings in _REASONS.items():
        if name.startswith(tuple(beginnings.split())):
            recorder.stop(f"{reason}, with {name}")
    recorder.stop(f"it uses {name.rstrip('=')}, which a kernel cannot do")


def _for_each(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """A foreach `add(a, b)` is `a[i].add(b[i])` for each `i`."""
    op, suffix = name.removeprefix(FOREACH).rstrip("_"), "_" * name.endswith("_")
    options = {k: v for k, v in kwargs.items() if k in ("alpha", "value", "dtype")}
    keys = [key for key in kwargs if key not in options and key != "non_blocking"]
    keys.sort(key=lambda key: _FIRST_KEYWORDS.get(key, len(_FIRST_KEYWORDS)))
    operands = [*args, *(kwargs[key] for key in keys)]
    if op in ("addcmul", "addcdiv") and len(operands) == 4:
        scalars = operands.pop()
        is_tensor = isinstance(scalars, torch.Tensor)
        options["value"] = recorder.call(torch.Tensor.tolist, scalars) if is_tensor else scalars
    method = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(op, op) + suffix
    func = torch.pow if method == "pow" else getattr(torch.Tensor, method, None)
    if func is None:
        recorder.stop(f"it uses {name}, which a kernel cannot do")
    columns = [*operands, *options.values()]
    lengths = {len(column) for column in columns if type(column) in (list, tuple)}
    if len(lengths) != 1 or 0 in lengths:
        recorder.stop(f"it calls {name} with empty or unequal lists")
    count, split = lengths.pop(), len(operands)
    columns = [column if type(column) in (list, tuple) else [column] * count for column in columns]
    if method == "mul_" and len(columns) == 2 and rounds_factors():
        columns[1] = [_rounded_factor(recorder, *pair) for pair in zip(*columns)]
    results = [
        recorder.__torch_function__(func, (), row[:split], dict(zip(options, row[split:])))
        for row in zip(*columns)
    ]
    return operands[0] if suffix else tuple(results)


def _rounded_factor(recorder: Recorder, tensor: torch.Tensor, factor: Any) -> Any:
    like = recorder.describe(tensor)
    if like.dtype not in HALF_DTYPES or like.device != CPU or isinstance(factor, torch.Tensor):
        return factor
    return recorder.call(torch.full_like, tensor, factor)


def _make(recorder: Recorder, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """A large tensor goes to the parameter that was touched last; a single number is real."""
    value: Any
    if name in _FACTORIES:
        shape, value = size_and_value(name, args, kwargs)
    else:
        shape, value = (), (*args, kwargs.get("data"))[0]
        while type(value) in (list, tuple) and len(value) == 1:
            shape, value = (*shape, 1), value[0]
        if type(value) in (list, tuple):
            items = [] if shape else [recorder.call(torch.tensor, x, **kwargs) for x in value]
            if (stack := join(recorder, "stack", (items,), {})) is None:
                _refuse(recorder, f"{name} of a list", list(_flat(value)))
            return stack
    source = recorder.symbol_of(value)
    if source is None and math.prod(shape) == 1:
        return _run_for_real(recorder, func, name, args, kwargs, [value])
    if source is not None and not source.info.is_number and name in _FROM_DATA and not shape:
        copy = convert(recorder, "to", (value,), kwargs | {"copy": name != "as_tensor"})
        return copy if name == "as_tensor" else recorder.call(torch.detach, copy)
    owner = recorder.owner if source is None else source.owner
    if owner is None:
        recorder.stop(f"it makes a tensor of shape {shape}, which is no parameter's")
    device = resolved(kwargs.get("device") or torch.get_default_device())
    info = tensor_info(_inferred_dtype(name, value, source), device, shape)
    recorder.note_shape_use(info, ShapeUse.SHAPE)
    return full(recorder, owner, value, placed(recorder, owner, info), kwargs)


def _inferred_dtype(name: str, value: Any, source: Symbol | None) -> torch.dtype:
    is_data = name in ("tensor", "as_tensor")
    if source is not None and not source.info.is_number:
        dtype = source.info.dtype
        if is_data or (name == "full" and dtype == torch.bool):
            return dtype
        value = 0.0 if dtype.is_floating_point else 0
    if is_data and isinstance(value, np.float64):
        return torch.float64
    if (is_data or name == "full") and isinstance(value, int):
        return torch.bool if isinstance(value, bool) else torch.int64
    return torch.get_default_dtype()


def _run_for_real(
    recorder: Recorder, func: Any, name: str, args: Arguments, kwargs: Keywords, operands: list[Any]
) -> Any:
    """Work on single numbers that belong to no parameter, such as a tensor `lr`, is just done."""
    with unguarded():
        if name in ("__repr__", "__format__"):
            return func(recorder.present(args[0]), *args[1:], **kwargs)
        if name in _HARMLESS:
            return func(*args, **kwargs)
        if name == LIFT_FRESH:
            recorder.require_scalar(recorder.note_made(args[0]))
            return args[0]
        if name in ("grad", "grad=", "data="):
            recorder.stop(FROM_OUTSIDE, NeedsRealParameters)
        is_known = name in HANDLERS or name in (*_FACTORIES, *_FROM_DATA, "unbind", "split")
        reshapes = name in RESHAPING_IN_PLACE and id(args[0]) not in recorder.made
        if not is_known or reshapes or name.startswith(FUSED):
            _refuse(recorder, name, [])
        if name in ("detach", "data") and id(args[0]) in recorder.made:
            return args[0]
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        for tensor in tensors:
            recorder.require_scalar(tensor)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if in_place else kwargs.get("out")
        if target is not None:
            _prepare_write(recorder, target, tensors)
        result = (
            func(*args, **kwargs)
            if not recorder.drafts
            else _on_drafts(recorder, func, args, kwargs)
        )
        # A tensor that has a view can no longer be given to a parameter.
        if type(result) is tuple:
            _forget_made(recorder, tensors)
        elif isinstance(result, torch.Tensor) and not any(result is x for x in tensors):
            viewed = [x for x in tensors if x.data_ptr() == result.data_ptr()]
            _forget_made(recorder, viewed)
            recorder.require_scalar(result if viewed else recorder.note_made(result))
        return result


def _prepare_write(recorder: Recorder, target: torch.Tensor, operands: list[torch.Tensor]) -> None:
    if recorder.on_scalar_write is not None:
        recorder.on_scalar_write(recorder.made.get(id(target)))
    if id(target) not in recorder.made:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
            recorder.stop(WITH_AUTOGRAD, NeedsRealParameters)
        key = (target.data_ptr(), target.dtype)
        recorder.drafts.setdefault(key, (target, target.detach().clone()))


def _on_drafts(recorder: Recorder, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The step holds only real tensors, so a draft or a view of one is given as that."""
    pairs = []

    def present(operand: Any) -> Any:
        if type(operand) in (list, tuple):
            return type(operand)(map(present, operand))
        if not isinstance(operand, torch.Tensor):
            return operand
        pairs.append((operand, recorder.present(operand)))
        return pairs[-1][1]

    def real(result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(real, result))
        for tensor, draft in pairs if isinstance(result, torch.Tensor) else ():
            if draft is not tensor and result.data_ptr() == draft.data_ptr():
                return tensor if result is draft else tensor.detach().view(result.shape)
        return result

    return real(func(*present(args), **{name: present(x) for name, x in kwargs.items()}))


def _forget_made(recorder: Recorder, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        recorder.made.pop(id(tensor), None)
