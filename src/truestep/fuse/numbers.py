"""Python numbers that come from a tensor's data, as `.item()` gives them, and so are not known.

`float`, `int` and the functions of `math` insist on a real number, so a step that is being recorded
calls the versions here, which take both.
"""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from truestep.errors import TruestepError
from truestep.fuse.symbols import Symbol, static
from truestep.fuse.traps import Branching, note_signs_of_extreme, note_traps
from truestep.program import OPERATIONS
from truestep.trace import LOWERINGS, POWERS

_PYTHON_NUMBERS = (float, int, bool)
_STALE = "a number that stood for data while ts.fuse recorded a step"


class Arithmetic(Branching, Protocol):
    """What a `Number` needs of the recorder."""

    is_closed: bool

    def apply(self, op: str, args: tuple[Any, ...]) -> Symbol: ...
    def decide(self, symbol: Symbol) -> bool: ...
    def number(self, symbol: Symbol, kind: type | None = None) -> "Number": ...
    def need_value(self) -> NoReturn: ...


def with_static_exponent(operands: Sequence[Any]) -> tuple[Any, ...]:
    """The exponents for which torch does not call `pow` belong to the program."""
    if len(operands) == 2 and type(operands[1]) in (int, float) and operands[1] in POWERS:
        return operands[0], static(operands[1])
    return tuple(operands)


def _in_python(recorder: Arithmetic, name: str, op: str, operands: tuple[Any, ...]) -> "Number":
    """Python's arithmetic, which may raise. `name` is that of the operator or function."""
    result = recorder.apply(op, with_static_exponent(operands) if op == "pow" else operands)
    if result.memory.node in result.owner.graph.from_data:
        note_traps(recorder, name, result, operands)
    return recorder.number(result)


def _in_numpy(number: "Number", op: str, operands: tuple[Any, ...]) -> Any:
    """numpy's arithmetic, which never raises, as far as it is done in float64."""
    plain = tuple([x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands])
    if not all(x.__class__ in (*_PYTHON_NUMBERS, np.float64, np.int64) for x in plain):
        _need_value(number)
    result = number.recorder.apply(op, with_static_exponent(plain) if op == "pow" else plain)
    if result.info.dtype == torch.bool:
        return np.bool_(number.recorder.decide(result))
    if not result.info.dtype.is_floating_point:
        _need_value(number)
    return number.recorder.number(result, np.float64)


def _mixed(number: "Number", op: str, other: Any, operands: tuple[Any, Any]) -> Any:
    """An operator of which one operand is not one of Python's numbers."""
    is_number = isinstance(other, (numbers.Number, np.generic, np.ndarray))
    return _in_numpy(number, op, operands) if is_number else NotImplemented


def _arithmetic(op: str, reflected: bool = False) -> Callable[..., Any]:
    divides = op in ("div", "remainder", "floor_divide")

    def method(self: "Number", other: Any) -> Any:
        left, right = operands = (other, self) if reflected else (self, other)
        kind = other.kind if type(other) is Number else type(other)
        if self.kind is np.float64 or kind not in _PYTHON_NUMBERS:
            return _mixed(self, op, other, operands)
        if divides and type(right) is not Number and right == 0:
            raise ZeroDivisionError("float division by zero")
        if op == "pow" and self.kind is int and kind is not float and right < 0:
            return convert(float, left) ** right
        return _in_python(self.recorder, op, op, operands)

    return method


def _comparison(op: str) -> Callable[..., Any]:
    compare = getattr(operator, op)

    def method(self: "Number", other: Any) -> Any:
        if self.kind is np.float64 or other.__class__ not in _PYTHON_NUMBERS:
            return _mixed(self, op, other, (self, other))
        recorder = self.recorder
        outcome = recorder.decide(recorder.apply(op, (self, other)))
        if type(other) is not Number and compare(0, other) != outcome:
            self.symbol.owner.nonzero.add(self.symbol.memory.node)
        return outcome

    return method


def _keeping_type(op: str) -> Callable[..., Any]:
    return lambda self: self.recorder.number(self.recorder.apply(op, (self,)), self.kind)


def _rounding(op: str) -> Callable[..., Any]:
    def method(self: "Number", digits: int | None = None) -> Any:
        if digits is not None:
            _need_value(self)
        return convert(int, self.recorder.number(self.recorder.apply(op, (self,))))

    return method


def _need_value(number: "Number", *_: Any) -> NoReturn:
    number.refuse_if_stale()
    number.recorder.need_value()


class Number:
    """Stands for a value of the type `kind`: float, int or numpy's float64."""

    __slots__ = ("kind", "recorder", "symbol")

    def __init__(self, recorder: Arithmetic, symbol: Symbol, kind: type) -> None:
        self.recorder = recorder
        self.symbol = symbol
        self.kind = kind

    def refuse_if_stale(self) -> None:
        if self.recorder.is_closed:
            raise TruestepError(
                f"This is {_STALE}, and it has no value. Keep the numbers that a step computes in "
                "the parameter's state, or use the optimizer unfused."
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(number, float)` answers as it would for the real one."""
        return self.kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Its presence lets torch take a `Number` for a scalar; the recorder is asked first."""
        return NotImplemented

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            _need_value(self)
        return _in_numpy(self, _UFUNCS[ufunc.__name__], operands)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.clip or len(args) != 3 or kwargs:
            _need_value(self)
        value, low, high = args
        value = value if low is None else np.maximum(value, low)
        return value if high is None else np.minimum(value, high)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return partial(convert, float, self) if name == "item" else _need_value(self)

    def __repr__(self) -> str:
        if not self.recorder.is_closed:
            _need_value(self)
        return f"<{_STALE}>"

    def __pos__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: object = None) -> "Number":
        return self

    __copy__ = __deepcopy__
    __neg__, __abs__ = _keeping_type("neg"), _keeping_type("abs")
    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide"), _arithmetic("floor_divide", True)
    __mod__, __rmod__ = _arithmetic("remainder"), _arithmetic("remainder", True)
    __pow__, __rpow__ = _arithmetic("pow"), _arithmetic("pow", True)
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __floor__, __ceil__ = _rounding("floor"), _rounding("ceil")
    __trunc__, __round__ = _rounding("trunc"), _rounding("round")
    __float__ = __int__ = __index__ = __hash__ = __format__ = __str__ = __array__ = _need_value


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def convert(kind: type, value: Any) -> Any:
    """`float(value)` or `int(value)`."""
    if type(value := _item(value)) is not Number:
        return kind(value)
    recorder = value.recorder
    result = recorder.apply("to", (value, torch.float64 if kind is float else torch.int64))
    if kind is int and result.memory.node in result.owner.graph.from_data:
        note_traps(recorder, "int", result, (value,))
    return recorder.number(result)


def extreme(name: str, left: Any, right: Any) -> "Number":
    """Python's `max` or `min` of two floats, without a branch."""
    recorder = (left if type(left) is Number else right).recorder
    wins = recorder.number(recorder.apply("gt" if name == "max" else "lt", (right, left)))
    result = recorder.apply("where", (wins, right, left))
    note_signs_of_extreme(name, result, [recorder.symbol_of(x) or x for x in (left, right)])
    return recorder.number(result)


def _math_function(name: str) -> Callable[..., Any]:
    real = getattr(math, name)

    def function(*operands: Any) -> Any:
        operands = tuple(map(_item, operands))
        recorder = next((x.recorder for x in operands if type(x) is Number), None)
        if recorder is None or name in _ROUNDINGS:
            return real(*operands)
        if name == "log" and len(operands) == 2:
            return function(operands[0]) / function(operands[1])
        operands = tuple([convert(float, each) for each in operands])
        if name in _PREDICATES:
            return recorder.decide(recorder.apply(name, operands))
        return _in_python(recorder, f"math.{name}", "abs" if name == "fabs" else name, operands)

    return function


_ROUNDINGS = ("floor", "ceil", "trunc")  # which call the methods of a `Number`
_PREDICATES = ("isnan", "isinf", "isfinite")
# The functions that Python and numpy name as torch does.
_SHARED_NAMES = [*(name for name in OPERATIONS if name in LOWERINGS), "hypot", *_PREDICATES]

MATH = {getattr(math, n): _math_function(n) for n in (*_SHARED_NAMES, "fabs") if hasattr(math, n)}

_NUMPY_NAMES = "absolute arctan arctan2 divide floor_divide fmax fmin greater greater_equal less "
_NUMPY_NAMES += "less_equal multiply negative not_equal remainder square subtract"
_UFUNCS = {name: name for name in (*_SHARED_NAMES, *_NUMPY_NAMES.split())}
_UFUNCS |= {"fabs": "abs", "power": "pow", "equal": "eq"}
