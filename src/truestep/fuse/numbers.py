"""Python numbers that come from a tensor's data, as `.item()` gives them, and so are not known.

`math.sqrt` and `float` insist on a real number. Where a step passes them one of these, the names
in its module are replaced, while it is recorded, by versions that take both.
"""

import builtins
import math
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from truestep.fuse.recorder import Recorder

Namespace = dict[str, Any]

_DIVISION = ("eq", ZeroDivisionError, "float division by zero")
_DOMAINS = {
    name: (test, ValueError, "math domain error")
    for name, test in {"sqrt": "lt", "log": "le", "log2": "le", "log10": "le"}.items()
}


def _operator(op: str, reflected: bool = False, decides: bool = False) -> Callable[..., Any]:
    def method(self: "Number", other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        if op in ("div", "remainder", "floor_divide"):
            self.recorder.trap(right, *_DIVISION)
        result = self.recorder.calculate(op, left, right)
        return bool(result) if decides else result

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
    __slots__ = ("kind", "recorder")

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

    def __neg__(self) -> Any:
        return self.recorder.calculate("neg", self)

    def __abs__(self) -> Any:
        return self.recorder.calculate("abs", self)

    def __pos__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: object = None) -> "Number":
        return self

    __copy__ = __deepcopy__
    __array_ufunc__ = None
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
        if len(args) == 1 and not kwargs and type(value := _item(args[0])) is Number:
            return value.recorder.calculate("to", value, _DTYPES[real])
        return real(*args, **kwargs)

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

_NAMES = "sqrt exp expm1 log log1p log2 log10 sin cos tanh atan atan2 erf pow copysign fmod hypot"
_OPS = {name: name for name in (*_NAMES.split(), "isnan", "isinf", "isfinite")} | {"fabs": "abs"}
_FUNCTIONS = {name: _math_function(name, op) for name, op in _OPS.items()}
_MATH = types.SimpleNamespace(**vars(math) | _FUNCTIONS)
_BY_ID = {id(getattr(math, name)): f for name, f in _FUNCTIONS.items()} | {id(math): _MATH}


class Replacements:
    """The names that a step's modules need replaced. The new values serve any thread as before."""

    def __init__(self) -> None:
        self._names: dict[tuple[int, str], tuple[Namespace, Any, Any]] = {}

    def learn(self, frame: types.FrameType) -> bool:
        """Add those that a frame's code uses; whether any is new."""
        namespace, before = frame.f_globals, len(self._names)
        for name in frame.f_code.co_names:
            value = namespace.get(name, builtins)
            if value is builtins:
                replacement: Any = {"float": _Float, "int": _Int}.get(name)
            else:
                replacement = _BY_ID.get(id(value))
            if replacement is not None:
                self._names[id(namespace), name] = (namespace, value, replacement)
        return len(self._names) > before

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
