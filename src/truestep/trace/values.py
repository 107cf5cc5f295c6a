"""Values that stand for tensors and numbers, and the graph that records what is done to them."""

import enum
import numbers
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import torch

from truestep.program import ELEMENTS, Axes, Builder, compute_dtype
from truestep.trace.shapes import Clash, Dims, ParameterShape
from truestep.trace.shapes import Untraceable as Untraceable

# What each torch function, by name, is in the IR. A lowering takes the graph and then the
# function's own arguments.
LOWERINGS: dict[str, Callable[..., "Value"]] = {}
# The same for views and outer products. A view's result shares its input's memory in torch.
SHAPING: dict[str, Callable[..., "Value"]] = {}
# The lowerings that work out their result's shape. All others are elementwise, and never see one.
SEES_SHAPES: set[str] = set()

Lowering = TypeVar("Lowering", bound=Callable[..., "Value"])


class Priority(enum.IntEnum):
    """In torch's type promotion, an operand of a higher priority decides the dtype."""

    NUMBER = 0
    ZERO_DIM = 1
    DIMENSIONED = 2


class Graph(Builder):
    """A builder that speaks torch's dtypes, and rounds where torch does on `device_type`."""

    def __init__(self, device_type: str = "cpu", parameter: ParameterShape | None = None) -> None:
        super().__init__()
        self.device_type = device_type
        self.parameter = parameter

    def shape(self) -> ParameterShape:
        if self.parameter is None:
            raise Untraceable("it reduces rows or columns")
        return self.parameter

    def dims_of(self, value: "Value") -> Dims:
        if value.dims is not None:
            return value.dims
        return self.shape().own() if value.priority is Priority.DIMENSIONED else ()

    def tensor(
        self, name: str, dtype: torch.dtype, axes: Axes = ELEMENTS, dims: Dims | None = None
    ) -> "Value":
        """A slot's tensor. With `dims`, a traced shape, its axes follow from that."""
        if dims is not None:
            slot = self.shape().slot(name, dtype, dims)
            node = self.load(name, dtype, slot.axes, slot.dims)
            return Value(self, node, dtype, Priority.DIMENSIONED, dims)
        priority = Priority.DIMENSIONED if axes is ELEMENTS else Priority.ZERO_DIM
        return Value(self, self.load(name, dtype, axes), dtype, priority)

    def stored(self, value: "Value", target: "Value") -> int:
        """The node that `target.copy_(value)` leaves in `target`, before it is rounded."""
        if value.dims is None and target.dims is None and value.priority <= target.priority:
            return value.node
        shape, room = self.shape(), self.dims_of(target)
        both = shape.broadcast(self.dims_of(value), room)
        if both != room and shape.sizes_of(both) != shape.sizes_of(room):
            raise Clash(f"it stores the shape {shape.sizes_of(both)} in {shape.sizes_of(room)}")
        return self.narrowed(value.node, shape.axes_of(room))

    def narrowed(self, node: int, axes: Axes) -> int:
        """A node without those of its axes that `axes` lack, each of which has the size 1."""
        if axes.covers(self.axes(node)):
            return node
        dtype, over = self.nodes[node].dtype, self.axes(node) | axes
        return self.convert(
            self.reduce("max", self.convert(node, torch.float64), over, axes), dtype
        )

    def number(self, name: str) -> "Value":
        """A Python float that is an argument of the program."""
        return Value(self, self.argument(name), torch.float64, Priority.NUMBER)

    def decide(self, value: "Value") -> bool:
        """The outcome of `bool(value)`."""
        raise Untraceable("it branches on a value; use torch.where")

    def integer(self, value: "Value") -> int:
        """The outcome of `operator.index(value)`, as a size or a slice's step needs it."""
        raise Untraceable("it needs a value as a Python integer")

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
        return lambda self, other: _call(name, self.graph, other, self)
    return lambda self, *others: _call(name, self.graph, self, *others)


def _augmented(name: str) -> Callable[..., "Value"]:
    return lambda self, other: self.graph.in_place(self, _call(name, self.graph, self, other))


class Value:
    """A tensor or Python number, with torch's operators and out-of-place methods.

    `dims` is its traced shape. It is None for a scalar, and for the parameter's own shape, so that
    code without views or `dim=` is traced once for parameters of any dimensions.
    """

    __slots__ = ("dims", "dtype", "graph", "is_aliased", "node", "priority")
    __array_priority__ = 1000  # so that NumPy leaves `np.float64(2) * value` to us

    def __init__(
        self,
        graph: Graph,
        node: int,
        dtype: torch.dtype,
        priority: Priority,
        dims: Dims | None = None,
    ) -> None:
        self.graph = graph
        self.node = node
        self.dtype = dtype
        self.priority = priority
        self.dims = dims
        self.is_aliased = False  # whether it is a view, or has one

    @property
    def shape(self) -> torch.Size:
        dims = self.graph.dims_of(self)
        return torch.Size(self.graph.shape().sizes_of(dims) if dims else ())

    @property
    def ndim(self) -> int:
        return len(self.graph.dims_of(self))

    @property
    def T(self) -> "Value":
        return lower("t", self.graph, self)

    @property
    def mT(self) -> "Value":
        return lower("transpose", self.graph, self, -2, -1)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __index__(self) -> int:
        return self.graph.integer(self)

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
        if name not in LOWERINGS and name not in SHAPING:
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
    __mod__, __matmul__ = _method("remainder"), _method("matmul")
    __getitem__ = _method("__getitem__")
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
    if name not in LOWERINGS and name not in SHAPING:
        raise Untraceable(f"it calls {name}, which a program cannot represent")
    try:
        return _call(name, graph, *args, **kwargs)
    except TypeError as error:
        raise Untraceable(f"it calls {name} with arguments that a program cannot take") from error


def _call(name: str, graph: Graph, /, *args: Any, **kwargs: Any) -> Value:
    """A lowering's result. That of an elementwise one gets the broadcast shape of its operands."""
    lowering = SHAPING.get(name) or LOWERINGS[name]
    values = [x for x in (*args, *kwargs.values()) if isinstance(x, Value)]
    is_elementwise = name not in SHAPING and name not in SEES_SHAPES
    if not is_elementwise and args:
        args = (graph.lift(args[0]), *args[1:])
    if not is_elementwise or all(x.dims is None for x in values):
        return lowering(graph, *args, **kwargs)
    dims = reduce(graph.shape().broadcast, map(graph.dims_of, values))
    bare = {id(x): Value(graph, x.node, x.dtype, x.priority) for x in values}
    keywords = {key: bare.get(id(x), x) for key, x in kwargs.items()}
    result = lowering(graph, *[bare.get(id(x), x) for x in args], **keywords)
    for value in values:
        if result is bare[id(value)]:  # as in torch, `x.float()` may be `x` itself
            return value
    return Value(graph, result.node, result.dtype, result.priority, dims or None)


def position(dim: Any, count: int) -> int:
    """A `dim=` argument, counted from the front."""
    dim = operator.index(dim)
    if not -count <= dim < count:
        raise Untraceable(f"it asks for dimension {dim} of a tensor that has {count}")
    return dim % count
