"""Values that stand for tensors and numbers, and the graph that records what is done to them."""

import enum
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from truestep.errors import TruestepError
from truestep.program import ELEMENTS, Axes, Builder, compute_dtype

# What each torch function, by name, is in the IR. A lowering takes the graph and then the
# function's own arguments.
LOWERINGS: dict[str, Callable[..., "Value"]] = {}

Lowering = TypeVar("Lowering", bound=Callable[..., "Value"])


class Untraceable(TruestepError):
    """The code does something that a program cannot represent."""


class Priority(enum.IntEnum):
    """In torch's type promotion, an operand of a higher priority decides the dtype."""

    NUMBER = 0
    ZERO_DIM = 1
    DIMENSIONED = 2


class Graph(Builder):
    """A builder that speaks torch's dtypes, and rounds where torch does on `device_type`."""

    def __init__(self, device_type: str = "cpu") -> None:
        super().__init__()
        self.device_type = device_type

    def tensor(self, name: str, dtype: torch.dtype, axes: Axes = ELEMENTS) -> "Value":
        priority = Priority.DIMENSIONED if axes is ELEMENTS else Priority.ZERO_DIM
        return Value(self, self.load(name, dtype, axes), dtype, priority)

    def number(self, name: str) -> "Value":
        """A Python float that is an argument of the program."""
        return Value(self, self.argument(name), torch.float64, Priority.NUMBER)

    def decide(self, value: "Value") -> bool:
        """The outcome of `bool(value)`."""
        raise Untraceable("it branches on a value; use torch.where")

    def in_place(self, target: "Value", result: "Value") -> "Value":
        """What `target` is after an augmented assignment, such as `target *= 2`."""
        return result

    def lift(self, operand: object) -> "Value":
        """An operand as a `Value`. A Python number becomes a constant of the program."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, bool):
            return Value(self, self.constant(operand, torch.bool), torch.bool, Priority.NUMBER)
        if isinstance(operand, (int, float, numbers.Real)):
            dtype = torch.int64 if isinstance(operand, numbers.Integral) else torch.float64
            return Value(self, self.constant(float(operand)), dtype, Priority.NUMBER)
        raise Untraceable(f"it computes with a {type(operand).__name__} from outside the update")


def _method(name: str, reflected: bool = False) -> Callable[..., "Value"]:
    if reflected:
        return lambda self, other: LOWERINGS[name](self.graph, other, self)
    return lambda self, *others: LOWERINGS[name](self.graph, self, *others)


def _augmented(name: str) -> Callable[..., "Value"]:
    return lambda self, other: self.graph.in_place(self, LOWERINGS[name](self.graph, self, other))


class Value:
    """A tensor or Python number, with torch's operators and out-of-place methods."""

    __slots__ = ("dtype", "graph", "node", "priority")

    def __init__(self, graph: Graph, node: int, dtype: torch.dtype, priority: Priority) -> None:
        self.graph = graph
        self.node = node
        self.dtype = dtype
        self.priority = priority

    def held(self, dtype: torch.dtype) -> int:
        """The node of this value at the precision in which torch computes for `dtype`."""
        return self.graph.convert(self.node, compute_dtype(dtype))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> "Value":
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Value):
                return lower(function.__name__, argument.graph, *args, **kwargs)
        raise Untraceable(f"it calls {function.__name__} on a list of tensors")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in LOWERINGS:
            raise Untraceable(f"it uses Tensor.{name}, which a program cannot represent")
        return partial(lower, name, self.graph, self)

    def __bool__(self) -> bool:
        return self.graph.decide(self)

    def __float__(self) -> float:
        raise Untraceable("it needs a value as a Python number; use operators or torch functions")

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __iadd__, __isub__, __imul__ = _augmented("add"), _augmented("sub"), _augmented("mul")
    __itruediv__, __ipow__, __imod__ = _augmented("div"), _augmented("pow"), _augmented("remainder")
    __iand__, __ior__ = _augmented("bitwise_and"), _augmented("bitwise_or")
    __ixor__ = _augmented("bitwise_xor")
    __mod__ = _method("remainder")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _method("bitwise_and")
    __or__ = __ror__ = _method("bitwise_or")
    __xor__ = __rxor__ = _method("bitwise_xor")


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def lower(name: str, graph: Graph, /, *args: Any, **kwargs: Any) -> Value:
    if name not in LOWERINGS:
        raise Untraceable(f"it calls {name}, which a program cannot represent")
    try:
        return LOWERINGS[name](graph, *args, **kwargs)
    except TypeError as error:
        raise Untraceable(f"it calls {name} with arguments that a program cannot take") from error
