"""A rule as a program: traced once for each outcome of its branches, and each shape it reads."""

import enum
import math
import numbers
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from truestep.engine import BadTensor
from truestep.optim.rule import RuleCall, plain, takes_shared
from truestep.optim.shared import Shared
from truestep.precision import Role, Roles, slot_of, stored
from truestep.program import CELL, ELEMENTS, SHARED, Program, compute_dtype
from truestep.trace import Graph, ParameterShape, Priority, ShapeUse, Untraceable, Value
from truestep.trace.reductions import Span

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
NEEDS_FLOATS = "an optimizer needs floating-point or complex weights of 16 bits or more"

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}

# Hyperparameters that can be part of a program's structure, because nothing in them changes.
_CONSTANTS = (str, bytes, enum.Enum, torch.dtype, FunctionType, BuiltinFunctionType)

# An operation, and two operands that are each an argument's name or a number.
Guard = tuple[str, str | float, str | float]


class Hyperparameters:
    """A group's values, split into the arguments of a program and what decides its structure."""

    def __init__(self, group: Mapping[str, Any], names: Iterable[str]) -> None:
        self.numbers: dict[str, float] = {}
        self.tensors: dict[str, list[torch.Tensor]] = {}
        self.structure = tuple([(name, self._take(_input_of(name), group[name])) for name in names])

    def _take(self, name: str, value: Any) -> Any:
        if value is None or type(value) is bool:
            return value
        if isinstance(value, (float, int)) or (
            type(value) is not tuple and isinstance(value, numbers.Real)
        ):
            self.numbers[name] = float(value)
            return float
        if isinstance(value, (tuple, list)):
            return tuple([self._take(f"{name}[{i}]", item) for i, item in enumerate(value)])
        if isinstance(value, torch.Tensor):
            self.tensors[name] = [value]
            return torch.Tensor
        if isinstance(value, _CONSTANTS) and not getattr(value, "__closure__", None):
            return value
        return object if (same := plain(value)) is value else self._take(name, same)


def _input_of(name: str) -> str:
    """A hyperparameter's name in a program, where some names stand for other things."""
    return f"group[{name!r}]" if name in ("param", "grad", "state") else name


class TracedRule:
    """A program for the engine. It holds wherever the rule's branches go as they did here, for
    parameters whose shapes agree in all that the rule has looked at."""

    def __init__(
        self,
        call: RuleCall,
        hyperparameters: Hyperparameters,
        names: Container[str],
        keys: Iterable[str],
        sizes: tuple[int, ...],
        shared_keys: Container[str] = (),
    ) -> None:
        self._call = call
        self._structure = {name: kind for name, kind in hyperparameters.structure if name in names}
        self._shared = {key: kind for key, kind in hyperparameters.structure if key in shared_keys}
        self._sizes = sizes
        self._shape = ParameterShape(sizes)
        self._numbers = hyperparameters.numbers
        self._held: object = None  # the last numbers for which it held
        self._keys = call.keeper.plain_keys(keys)
        self._guards: dict[Guard, bool] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}
        self.unused: list[str] = []  # the state keys that it neither reads nor changes
        self.created: list[str] = []
        self.obstacle = ""  # why there is no program
        self._example: Program | None = None
        self._roles: Roles | None = None
        try:
            # A rule sees two dtypes.
            narrow, wide = (
                self._trace({"param": dtype, "grad": dtype})
                for dtype in (torch.bfloat16, torch.float64)
            )
        except Untraceable as error:
            self.obstacle = str(error)
            return
        self._example = wide[0]
        slots = narrow[0].slot_index.keys() | wide[0].slot_index.keys()
        self.unused = [key for key in self._keys if slot_of(key) not in slots]
        self.created = [key for key in narrow[1] if key not in self._keys]
        if set(self.created) != set(wide[1]).difference(self._keys):
            self.obstacle = "the state that it creates depends on the dtype"

    def roles(self, numbers: Mapping[str, float]) -> dict[str, Role]:
        """That of each slot of the state which is no counter, under these hyperparameters."""
        if self._example and not self._roles:
            self._roles = Roles(self._example, set(map(slot_of, self._tensor_keys)), numbers)
        return self._roles.at(numbers) if self._roles else {}

    @property
    def _tensor_keys(self) -> list[str]:
        return [key for key in (*self._keys, *self.created) if key not in self._call.counters]

    @property
    def looks_at_shape(self) -> bool:
        return self._shape.use is not ShapeUse.NONE

    def fits(self, sizes: tuple[int, ...]) -> bool:
        if self._shape.use is ShapeUse.DIMENSIONS:
            return len(sizes) == len(self._sizes)
        return not self.looks_at_shape or sizes == self._sizes

    def holds(self, numbers: Mapping[str, float]) -> bool:
        if numbers is not self._held:
            for guard, was in self._guards.items():
                if _outcome(guard, numbers) != was:
                    return False
            self._held = numbers
        return True

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        key = tuple(dtypes.items())
        if key not in self._programs:
            check_dtypes(dtypes["param"], dtypes["grad"])
            plain = dict.fromkeys(self._tensor_keys, self._call.state_dtype(dtypes["param"]))
            storage = self._call.keeper.storage(plain, dtypes)
            self._programs[key] = stored(self._trace(dtypes)[0], storage)
        return self._programs[key]

    def _trace(self, dtypes: Mapping[str, torch.dtype]) -> tuple[Program, list[str]]:
        graph = _GuardedGraph(self._shape, self._decide, self._numbers)
        dtype = self._call.state_dtype(dtypes["param"])

        def entry(key: str) -> Value:
            if key in self._call.counters:
                return graph.tensor(slot_of(key), dtypes.get(slot_of(key), torch.float32), CELL)
            own = self._call.own_shapes.get(key)
            if own and own.dims is None:
                raise Untraceable(
                    f"its {slot_of(key)} has the shape {own.sizes}, which is not made of the "
                    f"dimensions of the parameter's {self._shape.sizes}"
                )
            return graph.tensor(slot_of(key), dtype, dims=own and own.dims)

        def symbol(name: str, kind: Any) -> Any:
            if isinstance(kind, tuple):
                return tuple(symbol(f"{name}[{i}]", item) for i, item in enumerate(kind))
            if kind is torch.Tensor:
                return graph.tensor(name, dtypes.get(name, torch.float32), SHARED).double()
            if kind is object:
                raise Untraceable(f"its {name} is not a number, a flag, a string or a tensor")
            return graph.number(name) if kind is float else kind

        def symbols(structure: Mapping[str, Any]) -> dict[str, Any]:
            return {name: symbol(_input_of(name), kind) for name, kind in structure.items()}

        param = graph.tensor("param", dtypes["param"])
        shared = Shared(symbols(self._shared), graph.total)
        try:
            new, changed = self._call(
                param,
                graph.tensor("grad", dtypes["grad"]),
                {key: entry(key) for key in self._keys},
                symbols(self._structure),
                shared if takes_shared(self._call.rule) else None,
            )
        except TypeError as error:  # Python's answer to `a // b` or `round(a)`
            raise Untraceable(f"it does what a program cannot represent ({error})") from error
        stores = {"param": graph.stored(graph.lift(new), param)}
        for key, value in changed.items():
            value = graph.lift(value)
            if key not in self._call.counters:
                stores[slot_of(key)] = graph.stored(value, entry(key))
            elif graph.axes(value.node).is_scalar:
                stores[slot_of(key)] = value.node
            else:
                raise TypeError(
                    f"{slot_of(key)} began as one number, but the rule assigns it a tensor. Make "
                    "it torch.zeros_like(param) in initial_state."
                )
        stores |= {_input_of(key): graph.lift(value).node for key, value in shared.changed.items()}
        program = graph.finish(stores)
        if {"call", "fold"} <= {node.op for node in program.nodes}:
            raise Untraceable("it has both a function of matrices and a sum over all parameters")
        return program, list(changed)

    def _decide(self, guard: Guard) -> bool:
        self._held = None
        return self._guards.setdefault(guard, _outcome(guard, self._numbers))


def check_dtypes(param: torch.dtype, grad: torch.dtype) -> None:
    if param not in FLOATS:
        raise BadTensor("param", f"is {param}; {NEEDS_FLOATS}")
    wide = compute_dtype(param)
    if grad not in FLOATS or torch.promote_types(grad, wide) != wide:
        raise BadTensor("grad", f"is {grad}, but the parameter is {param}; convert one of them")


def _outcome(guard: Guard, numbers: Mapping[str, float]) -> bool:
    op, left, right = guard
    return bool(_COMPARISONS[op](numbers.get(left, left), numbers.get(right, right)))  # type: ignore[arg-type]


class _GuardedGraph(Graph):
    """Lets a rule branch on hyperparameters and sizes, use `x *= y`, and sum over parameters."""

    def __init__(
        self, shape: ParameterShape, decide: Callable[[Guard], bool], numbers: Mapping[str, float]
    ) -> None:
        super().__init__(parameter=shape)
        self._decide = decide
        self._arguments = numbers

    def total(self, op: str, name: str, values: Any) -> Value:
        values = self.lift(values)
        node = self.fold(op, name, Span(values).reduce(op, values).node)
        return Value(self, node, torch.float64, Priority.ZERO_DIM)

    def integer(self, value: Value) -> int:
        for leaf in self._leaves([value.node]):
            number = self._arguments[leaf] if isinstance(leaf, str) else leaf
            if number.is_integer() and self._decide(("eq", leaf, number)):
                return int(number)
        return super().integer(value)

    def decide(self, value: Value) -> bool:
        node = self.nodes[(value if value.dtype == torch.bool else value != 0).node]
        operands = list(self._leaves(node.inputs))
        if node.op not in _COMPARISONS or len(operands) != 2:
            return super().decide(value)
        return self._decide((node.op, operands[0], operands[1]))

    def in_place(self, target: Value, result: Value) -> Value:
        if target.priority is Priority.NUMBER:
            return result
        if result.priority > target.priority:
            raise Untraceable("it changes one number in place by a whole tensor")
        if not torch.can_cast(result.dtype, target.dtype):
            raise Untraceable(f"it changes a tensor of {target.dtype} in place to {result.dtype}")
        if target.is_aliased:
            raise Untraceable("it changes a view, or a tensor that has one, in place")
        target.node = self.stored(result.to(target.dtype), target)
        return target

    def _leaves(self, numbers: Iterable[int]) -> Iterator[str | float]:
        for op, _, _, attribute in map(self.nodes.__getitem__, numbers):
            if op in ("argument", "constant"):
                yield attribute if op == "argument" else float.fromhex(attribute)
            elif op == "numel":
                yield float(math.prod((attribute or ELEMENTS).shape(self.shape().sizes)))
