"""Python numbers that come from a tensor's data, as `.item()` gives them, and so are not known.

`math.sqrt`, `float` and `type` insist on a real number. Where a step passes them one of these, the
names in its module are replaced, while it is recorded, by versions that take both.
"""

import builtins
import dis
import inspect
import math
import numbers
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from truestep.fuse.recorder import Recorder

Namespace = dict[str, Any]

_DIVISION = ("eq", ZeroDivisionError, "float division by zero")
_NEGATIVE_POWER = ("eq", ZeroDivisionError, "0.0 cannot be raised to a negative power")
_DOMAINS = {
    name: (test, ValueError, "math domain error")
    for name, test in {"sqrt": "lt", "log": "le", "log2": "le", "log10": "le"}.items()
}


def _operator(op: str, reflected: bool = False, decides: bool = False) -> Callable[..., Any]:
    def method(self: "Number", other: Any) -> Any:
        if not isinstance(other, (int, float, numbers.Number, np.generic, np.ndarray)):
            return NotImplemented
        operands: tuple[Any, Any] = (other, self) if reflected else (self, other)
        left, right = operands
        if self.kind is np.float64 or other.__class__ not in (float, int, bool):
            return _in_numpy(self, op, left, right)
        if op in ("div", "remainder", "floor_divide"):
            self.recorder.trap(right, *_DIVISION)
        elif op == "pow" and (type(right) is not Number or _are_ints(left, right)) and right < 0:
            self.recorder.trap(left, *_NEGATIVE_POWER)
            left = _Float(left)
        result = self.recorder.calculate(op, left, right)
        return bool(result) if decides else result

    return method


def _are_ints(*operands: Any) -> bool:
    return all(isinstance(operand, int) for operand in operands)


def _in_numpy(number: "Number", op: str, *operands: Any) -> Any:
    """numpy's arithmetic, which never raises, as far as it is done in float64."""
    plain = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands]
    if not all(x.__class__ in (float, int, bool, np.float64, np.int64) for x in plain):
        return _unknown(number)
    result = number.recorder.calculate(op, *plain)
    if number.recorder.symbol(result).dtype == torch.bool:
        return np.bool_(bool(result))
    if result.kind is int:
        return _unknown(number)
    result.kind = np.float64
    return result


def _signed(op: str) -> Callable[..., Any]:
    def method(self: "Number") -> "Number":
        result = self.recorder.calculate(op, self)
        result.kind = self.kind
        return result

    return method


def _whole(op: str) -> Callable[..., Any]:
    def method(self: "Number", digits: None = None) -> Any:
        if digits is not None:
            return self.recorder.need_value(self)
        return self.recorder.calculate("to", self.recorder.calculate(op, self), torch.int64)

    return method


def _unknown(self: "Number", *_: Any) -> Any:
    return self.recorder.need_value(self)


class Number:
    __slots__ = ("__weakref__", "kind", "recorder")

    def __init__(self, recorder: "Recorder", kind: type) -> None:
        self.recorder = recorder
        self.kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(number, float)` answers as it would for the real one."""
        return self.kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Its presence lets torch take a `Number` for a scalar; the recorder is asked first."""
        return NotImplemented

    def __bool__(self) -> bool:
        return self.recorder.decide(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            return _unknown(self)
        return _in_numpy(self, _UFUNCS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.clip or len(args) != 3 or kwargs:
            return _unknown(self)
        value, low, high = args
        value = value if low is None else np.maximum(value, low)
        return value if high is None else np.minimum(value, high)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return partial(_Float, self) if name == "item" else _unknown(self)

    def __repr__(self) -> str:
        if id(self) in self.recorder.known:
            _unknown(self)
        return "<a number that stood for data while ts.fuse recorded a step>"

    def __pos__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: object = None) -> "Number":
        return self

    __copy__ = __deepcopy__
    __neg__, __abs__ = _signed("neg"), _signed("abs")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lt__, __le__ = _operator("lt", decides=True), _operator("le", decides=True)
    __gt__, __ge__ = _operator("gt", decides=True), _operator("ge", decides=True)
    __eq__, __ne__ = _operator("eq", decides=True), _operator("ne", decides=True)
    __floor__, __ceil__ = _whole("floor"), _whole("ceil")
    __trunc__, __round__ = _whole("trunc"), _whole("round")
    __float__ = __int__ = __index__ = __hash__ = __format__ = __str__ = __array__ = _unknown


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _of_item(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: function(_item(value))


def _math_function(name: str, op: str) -> Callable[..., Any]:
    real = getattr(math, name)

    def function(*operands: Any) -> Any:
        operands = tuple(map(_item, operands))
        recorder = next((x.recorder for x in operands if type(x) is Number), None)
        if recorder is None:
            return real(*operands)
        if name == "log" and len(operands) == 2:
            return _MATH.log(operands[0]) / _MATH.log(operands[1])
        if name in _DOMAINS:
            recorder.trap(operands[0], *_DOMAINS[name])
        result = recorder.calculate(op, *map(_Float, operands))
        return bool(result) if name.startswith("is") else result

    return function


class _Conversion(type):
    """Of the classes that stand for `float` and `int`, and compare and test as those do."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        real = cls.__base__
        assert real is not None
        if len(args) != 1 or kwargs:
            return real(*args, **kwargs)
        if type(value := _item(args[0])) is Number:
            return value.recorder.calculate("to", value, _DTYPES[real])
        return real(value)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__mro__[1])

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


_DTYPES: dict[type, torch.dtype] = {float: torch.float64, int: torch.int64}
_Float = _Conversion("float", (float,), {})
_Int = _Conversion("int", (int,), {})


class _Typing(_Conversion):
    """Of the class that stands for `type`, and answers with those two in place of their bases."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        kind = type(*args, **kwargs)
        kind = args[0].kind if kind is Number else kind
        return _Float if kind is float else _Int if kind is int else kind


# Replaced all together, so that `type(x) is float` holds.
_BUILTINS = {"float": _Float, "int": _Int, "type": _Typing("type", (type,), {})}

_NAMES = "sqrt exp expm1 log log1p log2 log10 sin cos tanh atan atan2 erf pow copysign fmod hypot"
_OPS = {name: name for name in (*_NAMES.split(), "isnan", "isinf", "isfinite")} | {"fabs": "abs"}
_UFUNCS = _OPS | {name: name for name in ("add", "maximum", "minimum", "fmax", "fmin", "square")}
_UFUNCS |= {name: name for name in ("remainder", "floor_divide", "floor", "ceil", "arctan")}
_UFUNCS |= {name: name for name in ("absolute", "negative", "not_equal", "greater_equal")}
_UFUNCS |= {name: name for name in ("less", "less_equal", "greater")}
_UFUNCS |= {"subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "equal": "eq"}
_FUNCTIONS = {name: _math_function(name, op) for name, op in _OPS.items()}
_FUNCTIONS |= {name: _of_item(getattr(math, name)) for name in ("floor", "ceil", "trunc")}
_MATH = types.SimpleNamespace(**vars(math) | _FUNCTIONS)
_BY_ID = {id(getattr(math, name)): f for name, f in _FUNCTIONS.items()} | {id(math): _MATH}


def _calls_type(namespace: Namespace) -> bool:
    own = [x for x in list(namespace.values()) if type(x) is types.FunctionType]
    for kind in list(namespace.values()):
        if issubclass(type(kind), type) and kind.__module__ == namespace.get("__name__"):
            own += [getattr(member, "__func__", member) for member in vars(kind).values()]
    functions = (inspect.unwrap(x) for x in own if type(x) is types.FunctionType)
    return any(
        _names_type(function.__code__)
        for function in functions
        if getattr(function, "__globals__", None) is namespace
    )


@lru_cache(maxsize=1024)
def _names_type(code: types.CodeType) -> bool:
    if "type" in code.co_names:
        for instruction in dis.get_instructions(code):
            if (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", "type"):
                return True
    return any(_names_type(each) for each in code.co_consts if isinstance(each, types.CodeType))


class Replacements:
    """The names that a step's modules need replaced. The new values serve any thread as before."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], tuple[Namespace, Any, Any]] = {}

    def learn(self, frame: types.FrameType, *more: str) -> bool:
        """Add those that a frame's code uses; whether any is new."""
        namespace, before = frame.f_globals, len(self._names)
        names = (*frame.f_code.co_names, *more)
        for name in names if _BUILTINS.keys().isdisjoint(names) else (*names, *_BUILTINS):
            value = namespace.get(name, builtins)
            if value is builtins:
                replacement: Any = _BUILTINS.get(name)
            else:
                replacement = _BY_ID.get(id(value))
            if replacement is not None:
                self._names[id(namespace), name] = (namespace, value, replacement)
        return len(self._names) > before

    def learn_typing(self, frame: types.FrameType | None) -> bool:
        """The same for a frame whose module calls `type` anywhere."""
        if frame is None or not (_names_type(frame.f_code) or _calls_type(frame.f_globals)):
            return False
        return self.learn(frame, *_BUILTINS)

    @contextmanager
    def applied(self) -> Iterator[None]:
        names = [(name, *rest) for (_, name), rest in self._names.items()]
        names = [each for each in names if each[1].get(each[0], builtins) is each[2]]
        for name, namespace, _, replacement in names:
            namespace[name] = replacement
        try:
            yield
        finally:
            for name, namespace, value, _ in names:
                if value is builtins:
                    namespace.pop(name, None)
                else:
                    namespace[name] = value
