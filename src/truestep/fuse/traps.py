"""Where Python's arithmetic on a number from the data raises, and a kernel would give inf or NaN.

Each such place in a step is a trap. If the step catches the error, the trap is a branch like any
other. If not, it is tested before anything is stored. That costs a read of the tensors, so a trap
is left out where the signs of its operands rule the error out, as in `x / (norm + eps)`.

A program holds integers as float64, so an integer that would wrap or be rounded is a trap too.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple, Protocol

import torch

from truestep.errors import TruestepError
from truestep.fuse.graph import SharedGraph
from truestep.fuse.symbols import Owner, Symbol
from truestep.trace import Priority, Value, category


class Failure(NamedTuple):
    error: type[Exception]
    message: str
    condition: Callable[..., Value]  # of the result, and then of the operands


class Trap(NamedTuple):
    failure: Failure
    nodes: tuple[int, ...]  # what its condition takes

    def condition(self, graph: SharedGraph) -> int:
        values = [Value(graph, node, torch.float64, Priority.NUMBER) for node in self.nodes]
        return self.failure.condition(*values).node


class Probe(NamedTuple):
    """A trap's error, raised into the step to learn whether the step catches it."""

    error: Exception
    graph: SharedGraph
    key: tuple[Trap, str]

    def note_escaped(self, error: Exception) -> None:
        self.graph.caught[self.key] = error is not self.error


class Branching(Protocol):
    """What traps need of the recorder."""

    probe: Probe | None

    def symbol_of(self, thing: object) -> Symbol | None: ...
    def branch(self, owner: Owner, condition: int) -> bool: ...


def _makes_nan(result: Value, *operands: Value) -> Value:
    return reduce(and_, [~operand.isnan() for operand in operands], result.isnan())


def _makes_inf(result: Value, *operands: Value) -> Value:
    return reduce(and_, [operand.isfinite() for operand in operands], result.isinf())


_ZERO_DIVISION = Failure(ZeroDivisionError, "float division by zero", lambda _, a, b: b == 0)
_POWER_OF_ZERO = Failure(
    ZeroDivisionError,
    "0.0 cannot be raised to a negative power",
    lambda result, a, b: _makes_inf(result, a, b) & (a == 0),
)
_OVERFLOW = Failure(
    OverflowError,
    "math range error",
    lambda result, a, *rest: _makes_inf(result, a, *rest) & (a != 0),
)
_DOMAIN = Failure(ValueError, "math domain error", lambda *x: _makes_nan(*x) | _makes_inf(*x))
_POWER_DOMAIN = _DOMAIN._replace(condition=lambda *x: _makes_nan(*x) | _POWER_OF_ZERO.condition(*x))
_NAN = Failure(ValueError, "cannot convert float NaN to integer", lambda _, a: a.isnan())
_INF = Failure(OverflowError, "cannot convert float infinity to integer", lambda _, a: a.isinf())
# Python does not raise here, so no step can catch this one.
_COMPLEX = Failure(TruestepError, "a fractional power of a negative number is complex", _makes_nan)

INEXACT = Failure(
    TruestepError,
    "an integer leaves the range in which kernels compute as torch does",
    lambda is_out: is_out != 0,
)

# By the outcome that is assumed of a branch; see `planner.py`.
ASSUMPTIONS = (
    Failure(TruestepError, "a branch is taken", lambda condition: condition != 0),
    Failure(TruestepError, "a branch is not taken", lambda condition: condition == 0),
)

_OVERFLOWING = {"math.exp", "math.expm1", "math.hypot"}
_NEVER_RAISING = {"tanh", "atan", "atan2", "erf", "copysign", "fabs"}


def note_traps(recorder: Branching, name: str, result: Symbol, operands: Sequence[Any]) -> None:
    """Python has computed `result` from data, by an operator, "int", or such as "math.exp"."""
    owner, node = result.owner, result.memory.node
    symbols = map(recorder.symbol_of, operands)
    nodes = [None if symbol is None else symbol.memory.node for symbol in symbols]
    nonnegative = [
        x >= 0 if n is None else n in owner.nonnegative or n in owner.graph.nonnegative
        for n, x in zip(nodes, operands)
    ]
    nonzero = [x != 0 if n is None else n in owner.nonzero for n, x in zip(nodes, operands)]
    if all(nonnegative) and name in ("add", "mul", "div", "pow", "math.sqrt"):
        owner.nonnegative.add(node)
        if any(nonzero) and name in ("add", "math.sqrt"):
            owner.nonzero.add(node)

    possible: dict[Failure, bool] = {}
    if name in ("div", "remainder", "floor_divide"):
        possible = {_ZERO_DIVISION: not nonzero[1]}
    elif name == "pow":
        possible = {
            _POWER_OF_ZERO: not (nonzero[0] or nonnegative[1]),
            _COMPLEX: not (nonnegative[0] or isinstance(operands[1], int)),
            _OVERFLOW: not (nodes[1] is None and 0 <= operands[1] <= 1),
        }
    elif name == "int":
        possible = dict.fromkeys([_NAN, _INF], isinstance(operands[0], float))
    elif name == "math.pow":
        possible = {_POWER_DOMAIN: True, _OVERFLOW: True}
    elif name in _OVERFLOWING:
        possible = {_OVERFLOW: True}
    elif name.startswith("math.") and name.removeprefix("math.") not in _NEVER_RAISING:
        possible = {_DOMAIN: not (name == "math.sqrt" and nonnegative[0])}
    if any(possible.values()):
        inputs = [owner.argument(float(x)) if n is None else n for n, x in zip(nodes, operands)]
        for failure in filter(possible.get, possible):
            _add_trap(recorder, owner, Trap(failure, (node, *inputs)))


def _add_trap(recorder: Branching, owner: Owner, trap: Trap) -> None:
    graph, failure, key = owner.graph, trap.failure, (trap, owner.path)
    if key not in graph.caught and recorder.probe is None and failure is not _COMPLEX:
        graph.caught[key] = True  # unless it comes out of the step
        recorder.probe = Probe(failure.error(failure.message), graph, key)
        raise recorder.probe.error
    if not graph.caught.get(key):
        owner.traps.append(trap)
    elif recorder.branch(owner, trap.condition(graph)):
        raise failure.error(failure.message)


def assume(owner: Owner, condition: int, outcome: bool) -> bool:
    owner.traps.append(Trap(ASSUMPTIONS[outcome], (owner.graph.convert(condition, torch.float64),)))
    return outcome


def note_signs_of_extreme(name: str, result: Symbol, operands: Sequence[Symbol | float]) -> None:
    """Python's `max` or `min` has chosen one of the operands."""
    owner, node = result.owner, result.memory.node
    nodes = [x.memory.node for x in operands if isinstance(x, Symbol)]
    plain = [x for x in operands if not isinstance(x, Symbol)]
    nonnegative = all(n in owner.nonnegative or n in owner.graph.nonnegative for n in nodes)
    if (nonnegative and all(x >= 0 for x in plain)) or (
        name == "max" and any(x >= 0 for x in plain)
    ):
        owner.nonnegative.add(node)
    if (owner.nonzero.issuperset(nodes) and all(plain)) or (
        name == "max" and any(x > 0 for x in plain)
    ):
        owner.nonzero.add(node)


def largest_exact(dtype: torch.dtype) -> int:
    return min(torch.iinfo(dtype).max, 2**53 - 1)


def unsure_integers(op: str, operands: list[Any], result: Value) -> list[tuple[int, torch.dtype]]:
    """The nodes of an operation, and their dtypes, that are not known to be exact integers."""
    values, graph = [x for x in operands if isinstance(x, Value)], result.graph
    # What comes from outside may have been rounded, or may not fit the type of the operation.
    inputs = [x for x in values if x.dtype == torch.int64 and not graph.nodes[x.node].inputs]
    if category(result.dtype) != 1:
        loads = [x for x in inputs if graph.nodes[x.node].op == "load"]
        return [(x.node, x.dtype) for x in loads if result.dtype == torch.bool]
    is_count = op in ("to", "sum", "count_nonzero") and values[0].dtype == torch.bool
    return [(x.node, x.dtype) for x in (inputs if is_count else (*inputs, result))]


def note_integer_limits(owner: Owner, integers: list[tuple[int, torch.dtype]]) -> None:
    graph = owner.graph
    for node, dtype in integers:
        op, _, _, name = graph.nodes[node]
        if op == "argument" and abs(owner.scalars[int(name.partition("#")[2])]) < 2**53:
            continue
        if (node, dtype) not in graph.limits:
            value = Value(graph, node, torch.float64, Priority.NUMBER)
            fits = (value.abs() <= largest_exact(dtype)) & (value == value.trunc())
            is_out = graph.as_scalar((~fits).node)
            graph.limits[node, dtype] = Trap(INEXACT, (graph.convert(is_out, torch.float64),))
        owner.traps.append(graph.limits[node, dtype])
