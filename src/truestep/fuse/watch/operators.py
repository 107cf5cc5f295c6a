"""The hooks on operators, truth, formatting and `with`."""

import operator
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from truestep.fuse.errors import POSITION
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import (
    arrays,
    attributes,
    effects,
    either,
    items,
    iteration,
    lending,
    methods,
)
from truestep.fuse.watch.either import Either
from truestep.fuse.watch.ledger import COUNTABLE, NUMBERS
from truestep.fuse.watch.loops import Position
from truestep.fuse.watch.members import python_method
from truestep.fuse.watch.notes import BASES
from truestep.fuse.watch.reasons import IDENTITY
from truestep.fuse.watch.run import Run, hook
from truestep.fuse.watch.tensors import torch_call
from truestep.fuse.watch.totals import Pending, real

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()  # noqa: SIM905
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_MIRRORED |= {name: f"r{name}" for name in _ARITHMETIC}
_IN_PLACE = {f"i{name}": name for name in _ARITHMETIC}
BINARY = {name: getattr(operator, f"__{name}__") for name in (*_MIRRORED, *_IN_PLACE)}

_SIMPLE = (PLAIN - {str, bytes}) | {Number, torch.Tensor, torch.nn.Parameter}
_FOLDS = {f"{i}{op}": op for op in ("add", "sub", "mul") for i in ("", "i")}


@hook
def binary(run: Run, name: str, left: Any, right: Any) -> Any:
    function = BINARY[name]
    if name in _FOLDS and (total := _added(run, _FOLDS[name], left, right)) is not None:
        return total
    if type(left) is Pending or type(right) is Pending:
        left, right = real(left), real(right)
    if name == "sub" and type(left) in NUMBERS:
        run.ledger.note_difference(left, right)
    if type(left) in _SIMPLE and type(right) in _SIMPLE:
        if run.recorder.stacks:
            return torch_call(run, function, (left, right), {})
        return function(left, right)
    if type(left) is Either or type(right) is Either:
        return either.operate(name, left, right)
    if type(left) is Position or type(right) is Position:
        run.loops.pay(POSITION)
    plain = _IN_PLACE.get(name, name)
    tries = [(name, left, right), (plain, left, right), (_MIRRORED[plain], right, left)]
    for special, first, second in tries[name == plain :]:
        if method := python_method(run, first, f"__{special}__"):
            result = run.invoke(method, (first, second))
            if result is not NotImplemented:
                return result
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        written = [left] if name != plain and isinstance(left, np.ndarray) else []
        return arrays.call(run, function, (left, right), {}, written)
    if name != plain and isinstance(left, BASES):
        if name == "iadd":
            items.extend(run, right, left)
        else:
            method = "update" if isinstance(left, dict) else f"__{name}__"
            methods.call_method(run, left, method, (right,), {})
        return left
    is_native_write = name != plain and hasattr(type(left), f"__{name}__")
    if is_native_write and not (isinstance(left, torch.Tensor) or run.shadow.is_fresh(left)):
        return effects.outside_call(run, function, (left, right), {}, False)
    if plain == "add" and type(left) is type(right) and type(left) in (list, tuple):
        joined = run.shadow.fresh([])
        for part in (left, right):
            items.extend(run, part, joined)
        return joined if type(left) is list else items.as_tuple(run, joined)
    is_deep = plain in ("eq", "ne", "lt", "le", "gt", "ge", "mod")
    if is_deep and isinstance(left, (*BASES, tuple)) and isinstance(right, (*BASES, tuple)):
        items.key(run, left), items.key(run, right)
    return lending.noted(
        run, function(lending.lend(run, left, is_deep), lending.lend(run, right, is_deep))
    )


def _added(run: Run, op: str, left: Any, right: Any) -> Any:
    """The result, where Python's numbers may be added to a total."""
    kinds = type(left), type(right)
    if kinds[0] not in COUNTABLE or kinds[1] not in COUNTABLE:
        return None
    total = run.ledger.add_numbers(op, left, right) if Number in kinds or Pending in kinds else None
    if total is not None or Number in kinds:
        return total
    return run.ledger.add_plain(real(left), real(right)) if op == "add" and run.loops.turn else None


@hook
def unary(run: Run, name: str, operand: Any) -> Any:
    if type(operand) is Either:
        return either.operate(name, operand)
    if method := python_method(run, operand, f"__{name}__"):
        return run.invoke(method, (operand,))
    if isinstance(operand, torch.Tensor):
        return torch_call(run, getattr(operator, name), (operand,), {})
    return lending.noted(run, getattr(operator, name)(lending.lend(run, operand)))


@hook
def truth(run: Run, value: Any) -> bool:
    if type(value) in _SIMPLE:
        return bool(value)
    for name in ("__bool__", "__len__"):
        if method := python_method(run, value, name):
            return bool(run.invoke(method, (value,)))
    if isinstance(value, BASES) or (type(value) is tuple and id(value) in run.notes):
        return items.length(run, value, is_exact=False) > 0
    return bool(
        lending.lend(run, value) if type(value) in (np.ndarray, *iteration.WINDOWS) else value
    )


@hook
def identical(run: Run, is_negated: bool, left: Any, right: Any) -> bool:
    if left is None or right is None:
        return (left is right) != is_negated
    if type(left) is Either or type(right) is Either:
        either.refuse(left, right)
    if run.loops.is_sample:
        if Position in (type(left), type(right)):
            run.loops.pay(POSITION)
        if _may_be_one(run, left, right) and _owner(run, left) is not _owner(run, right):
            run.loops.pay(IDENTITY)
    return (run.shadow.real(left) is run.shadow.real(right)) != is_negated


def _may_be_one(run: Run, left: Any, right: Any) -> bool:
    """Whether two objects could be the same for some parameter. A new one is no other."""
    if any(id(each) in run.recorder.made or run.shadow.is_fresh(each) for each in (left, right)):
        return False
    return any(
        isinstance(left, k) and isinstance(right, k) for k in (torch.Tensor, dict, list, deque)
    )


def _owner(run: Run, thing: Any) -> Any:
    known = run.recorder.known.get(id(thing)) or run.notes.get(id(thing))
    return getattr(known, "owner", None)


class _Shown:
    """An object in a formatted string, whose own methods must be watched."""

    def __init__(self, run: Run, thing: Any) -> None:
        self._run, self._thing = run, thing

    def _natively(self) -> Any:
        """The object for its native methods, which may show what it holds."""
        run, thing = self._run, self._thing
        if not isinstance(thing, (dict, list, tuple, deque)):
            return lending.lend(run, thing)
        view = lending.lend(run, thing, deeply=False)
        values = view.values() if isinstance(view, dict) else view
        return lending.refilled(view, [show(run, each) for each in values])

    def __format__(self, spec: str) -> str:
        if method := python_method(self._run, self._thing, "__format__"):
            return self._run.invoke(method, (self._thing, spec))
        has_own = (python_method(self._run, self._thing, x) for x in ("__str__", "__repr__"))
        return str(self) if not spec and any(has_own) else format(self._natively(), spec)

    def __str__(self) -> str:
        if method := python_method(self._run, self._thing, "__str__"):
            return self._run.invoke(method, (self._thing,))
        is_repr = type(self._thing).__str__ is object.__str__
        if is_repr and python_method(self._run, self._thing, "__repr__"):
            return repr(self)
        return str(self._natively())

    def __repr__(self) -> str:
        if method := python_method(self._run, self._thing, "__repr__"):
            return self._run.invoke(method, (self._thing,))
        return repr(self._natively())


@hook
def show(run: Run, value: Any) -> Any:
    return value if type(value) in PLAIN else _Shown(run, value)


class _Managed:
    def __init__(self, run: Run, manager: Any) -> None:
        self._run, self._manager = run, manager

    def __enter__(self) -> Any:
        self._run.suppressing += isinstance(self._manager, suppress)
        return self._run.invoke(attributes.get_attribute(self._run, "__enter__", self._manager), ())

    def __exit__(self, *error: Any) -> Any:
        self._run.suppressing -= isinstance(self._manager, suppress)
        method = attributes.get_attribute(self._run, "__exit__", self._manager)
        return self._run.invoke(method, error, is_unused=error[0] is None)


@hook
def manage(run: Run, manager: Any) -> Any:
    return run.effects.hold(manager) or _Managed(run, manager)


def transposed(run: Run, rows: Any) -> Any:
    """`zip(*rows)` of rows with owners, or None."""
    note = run.notes.get(id(rows))
    if note is None or not iteration.owners_of(run, note):
        return None
    values, owners = iteration.collect(run, rows)
    if not all(type(row) is tuple and len(row) == len(values[0]) for row in values):
        return None
    return run.made_iterator(iter([run.shadow.fresh(column, owners) for column in zip(*values)]))
