"""The function mode under which a step runs: it turns calls on stand-ins into nodes."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from truestep.errors import TruestepError
from truestep.fuse.cohorts import Detail
from truestep.fuse.forms import Shape
from truestep.fuse.numbers import Number, Replacements
from truestep.fuse.stops import (
    BETWEEN_PARAMETERS,
    WITH_AUTOGRAD,
    Again,
    Stop,
    Unfusable,
    Unlike,
    callers_frame,
    current_line,
)
from truestep.fuse.symbols import (
    DIMENSIONED,
    NUMBER,
    ZERO_DIM,
    Box,
    Fixed,
    Ledger,
    Row,
    Symbol,
    fixed,
)
from truestep.torch_internals.recording import hollow, is_hollow, past_backstop
from truestep.trace import POWERS, Rank, Untraceable, Value, lower

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Dispatch = Callable[["Recorder", Any, Arguments, Keywords], Any]

MOST_FORKS = 12
CPU = torch.device("cpu")

_STATIC = frozenset({type(None), bool, str, torch.dtype, Fixed})
_NO_KEYWORDS: Keywords = {}
_DOUBT = "it writes through a reshaped tensor, which may or may not be a copy"


class Probe(NamedTuple):
    error: Exception
    ledger: Ledger
    trap: tuple[int, str]

    def hear(self, escaped: Exception) -> None:
        self.ledger.caught[self.trap] = escaped is not self.error


class Recorder(TorchFunctionMode):
    """Serves one run of a step. Stand-ins and real tensors alike are known by their `id`."""

    def __init__(self, dispatch: Dispatch, replacements: Replacements) -> None:
        super().__init__()
        self.dispatch = dispatch
        self.replacements = replacements
        self.known: dict[int, Symbol] = {}
        self.stacks: dict[int, list[Any]] = {}  # vectors with one number from each of many rows
        self.made: set[int] = set()  # real one-element tensors that nothing but the step holds
        self.changed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # others, and old values
        self.alive: list[Any] = []  # so that no id is used twice
        self.row: Row | None = None  # the last that was looked at
        self.detail = Detail.NONE
        self.speculates = False  # whether the step has been given anything but what is real
        self.has_branched = False
        self.hooks_exist = False
        self.probe: Probe | None = None  # raised into the step, to see whether it catches it
        self.failure: tuple[type[Exception], tuple[str, ...]] | None = None

    def __torch_function__(
        self, func: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        return self.dispatch(self, func, args, kwargs or _NO_KEYWORDS)

    def close(self) -> None:
        for table in (self.known, self.stacks, self.changed, self.alive):
            table.clear()
        self.row = self.probe = None

    def stop(self, reason: str, kind: type[Exception] = Unfusable) -> NoReturn:
        if self.failure is None:
            self.failure = (kind, (reason, current_line()))
        raise Stop

    def hear(self, verb: str) -> None:
        if self.has_branched or self.probe is not None:
            self.stop(f"it {verb} after a branch on the data")

    def need_value(self, number: object) -> NoReturn:
        self.symbol(number)
        frame = callers_frame()
        learnt = frame is not None and self.replacements.learn(frame)
        del frame
        self.stop("it needs a number from the data in plain Python", Again if learnt else Unfusable)

    def look_at(self, symbol: Symbol, detail: Detail) -> None:
        """Note that what the step does may depend on this much of a parameter's shape."""
        self.row = symbol.row
        if symbol.spread and detail > self.detail:
            self.detail = detail

    def symbol(self, thing: object) -> Symbol:
        if id(thing) not in self.known:
            raise TruestepError("This number stood for data while ts.fuse recorded a step.")
        return self.known[id(thing)]

    def bind(self, thing: Any, symbol: Symbol) -> Any:
        self.known[id(thing)] = symbol
        self.alive.append(thing)
        return thing

    def tensor(self, symbol: Symbol) -> torch.Tensor:
        stand_in = hollow(symbol.dtype, symbol.device, symbol.rank == DIMENSIONED)
        self.known[id(stand_in)] = symbol
        self.alive.append(stand_in)
        return stand_in

    def number(self, row: Row, node: int, dtype: torch.dtype, entry: int | None = None) -> Number:
        self.speculates = True
        number = Number(self, float if dtype.is_floating_point else int)
        self.bind(number, Symbol(row, Box(node, True, entry), dtype, CPU, (), NUMBER, False))
        return number

    def readable(self, symbol: Symbol) -> int:
        node: int | str = symbol.box.node
        if isinstance(node, str):
            self.stop(node)
        return node

    def apply(
        self, op: str, args: Arguments, kwargs: Keywords = _NO_KEYWORDS, reduces: bool = False
    ) -> Symbol:
        """The result of a lowering, in the shape to which its operands broadcast."""
        known = self.known
        key: list[Any] = [op, reduces, *kwargs]
        scalars = []
        lead = None
        contiguous, tracked = True, False
        for operand in (*args, *kwargs.values()) if kwargs else args:
            symbol = known.get(id(operand))
            if symbol is None:
                kind = type(operand)
                if kind is float or kind is int:
                    scalars.append(operand)
                    key.append(kind)
                elif kind in _STATIC:
                    key.append((operand,))
                else:
                    return self.apply(op, *self._admit(args, kwargs), reduces)
                continue
            tracked = tracked or symbol.tracked
            if lead is None:
                lead = symbol
            elif symbol.row is not lead.row:
                self.stop(BETWEEN_PARAMETERS)
            elif symbol.shape != lead.shape or symbol.device != lead.device or not lead.rank:
                lead = self._broadcast(lead, symbol)
            box = symbol.box
            contiguous = contiguous and box.contiguous
            key += (box.node, symbol.dtype, symbol.spread if reduces else symbol.rank)
        assert lead is not None
        row = self.row = lead.row
        if scalars:
            key += (row.mark, len(row.scalars))
        calls, call = row.ledger.calls, tuple(key)
        if call not in calls:
            calls[call] = self._lower(row, op, args, kwargs, reduces)
        node, dtype = calls[call]
        row.scalars += scalars
        box = Box(node, contiguous or len(lead.shape) < 2)
        result = Symbol(row, box, dtype, lead.device, lead.shape, lead.rank, lead.spread)
        if tracked:
            result.tracked = torch.is_grad_enabled() and dtype.is_floating_point
        return result

    def _lower(
        self, row: Row, op: str, args: Arguments, kwargs: Keywords, reduces: bool
    ) -> tuple[int, torch.dtype]:
        ledger, count = row.ledger, len(row.scalars)
        values = []
        for operand in (*args, *kwargs.values()):
            if symbol := self.known.get(id(operand)):
                rank = ZERO_DIM + symbol.spread if reduces else symbol.rank
                operand = Value(ledger, self.readable(symbol), symbol.dtype, Rank(rank))
            elif type(operand) in (float, int):
                dtype = torch.float64 if type(operand) is float else torch.int64
                operand = Value(ledger, ledger.argument(row.argument(count)), dtype, Rank.NUMBER)
                count += 1
            values.append(operand.value if type(operand) is Fixed else operand)
        try:
            with past_backstop():
                result = lower(
                    op, ledger, *values[: len(args)], **dict(zip(kwargs, values[len(args) :]))
                )
        except Untraceable as error:
            self.stop(str(error))
        return result.node, result.dtype

    def _broadcast(self, a: Symbol, b: Symbol) -> Symbol:
        """The one of two symbols whose shape and device their result has."""
        if (b.spread, b.rank, len(b.shape)) > (a.spread, a.rank, len(a.shape)):
            a, b = b, a
        if b.spread and a.shape != b.shape:
            self.stop(f"it broadcasts the shapes {tuple(a.shape)} and {tuple(b.shape)}")
        if b.device != a.device and (b.rank == DIMENSIONED or b.device != CPU):
            if a.rank == DIMENSIONED or a.device != CPU:
                self.stop(f"it computes with tensors on {a.device} and on {b.device}")
            return b
        if not b.spread and len(b.shape) > 1:
            self.look_at(a, Detail.DIMENSIONS)
            if len(b.shape) > len(a.shape):
                self.stop("it adds dimensions by broadcasting")
        return a

    def _admit(self, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        """The operands with real tensors as symbols, and numpy's numbers as Python's."""
        operands = (*args, *kwargs.values())
        row = next(self.known[id(x)].row for x in operands if id(x) in self.known)
        admitted = []
        for operand in operands:
            if id(operand) in self.known or type(operand) in _STATIC:
                admitted.append(operand)
            elif isinstance(operand, torch.Tensor):
                admitted.append(self.tensor(self.constant(row, operand)))
            elif type(operand) is Number:
                self.symbol(operand)
            elif isinstance(operand, numbers.Real):
                admitted.append(
                    int(operand) if isinstance(operand, numbers.Integral) else float(operand)
                )
            else:
                self.stop(f"it passes a {type(operand).__name__} to a torch function")
        return tuple(admitted[: len(args)]), dict(zip(kwargs, admitted[len(args) :]))

    def require_scalar(self, tensor: torch.Tensor) -> None:
        """Of the tensors that belong to no parameter, only single numbers can be used."""
        if id(tensor) in self.stacks:
            self.stop(BETWEEN_PARAMETERS)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or is_hollow(tensor):
            self.stop("it uses a tensor that cannot be read")
        if tensor.numel() != 1 or tensor.is_complex():
            self.stop("it uses a tensor that is in no parameter's state", Unlike)

    def constant(self, row: Row, tensor: torch.Tensor) -> Symbol:
        """A real tensor's present value, as an argument of the program."""
        with past_backstop():
            self.require_scalar(tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                self.stop(WITH_AUTOGRAD, Unlike)
            return self.filled(row, tensor.item(), tensor.dtype, tensor.device, tensor.shape)

    def filled(
        self, row: Row, value: float, dtype: torch.dtype, device: torch.device, shape: Shape
    ) -> Symbol:
        ledger = row.ledger
        node = ledger.convert(ledger.argument(row.argument(len(row.scalars))), dtype)
        row.scalars.append(value if dtype.is_floating_point else int(value))
        rank = DIMENSIONED if shape else ZERO_DIM
        return Symbol(row, Box(node, True), dtype, device, shape, rank, math.prod(shape) != 1)

    def adopt(self, row: Row, tensor: torch.Tensor) -> Symbol:
        """Make a real tensor that the step has just made one of a row's own."""
        if id(tensor) not in self.made:
            self.require_scalar(tensor)
            self.stop("it keeps a parameter's data outside of its state", Unlike)
        symbol = self.constant(row, tensor)
        self.bind(tensor, symbol)
        return symbol

    def write(self, tensor: torch.Tensor, result: Symbol, casts: bool = False) -> None:
        """Put a result into a tensor, as an in-place operation does; with `casts`, as `copy_`."""
        target = self.known.get(id(tensor)) or self.adopt(result.row, tensor)
        if target.row is not result.row:
            self.stop(BETWEEN_PARAMETERS)
        if (target.tracked or result.tracked) and torch.is_grad_enabled():
            if target.row.has_views or (target.tracked and target.box.entry is not None):
                self.stop(WITH_AUTOGRAD)
            target.tracked = True
        if result.shape != target.shape and (
            result.spread or len(result.shape) > len(target.shape)
        ):
            self.stop(f"it writes shape {tuple(result.shape)} into {tuple(target.shape)}")
        self.readable(target)
        if result.dtype != target.dtype:
            if not casts and _category(result.dtype) > _category(target.dtype):
                self.stop(f"it writes {result.dtype} into {target.dtype}")
            result = self.apply("to", (self.tensor(result), target.dtype))
        box = target.box
        for other in box.doubts or ():
            other.node = _DOUBT
        box.node = result.box.node

    def decide(self, thing: object) -> bool:
        """The outcome of `bool(thing)` on the path that its row is to take."""
        symbol = self.symbol(thing)
        if symbol.spread:
            self.stop("it takes the truth value of several elements")
        row = symbol.row
        node = row.ledger.convert(row.ledger.settled(self.readable(symbol)), torch.bool)
        if node not in row.forks:
            depth = len(row.forks)
            if depth == MOST_FORKS:
                self.stop("it loops or branches on the data too often")
            row.forks[node] = choice = depth < len(row.script) and row.script[depth]
            row.mark += "y" if choice else "n"
            self.speculates = self.has_branched = True
        return row.forks[node]

    def item(self, tensor: torch.Tensor) -> Any:
        symbol = self.known[id(tensor)]
        if symbol.spread:
            self.stop("it reads a tensor's elements in Python")
        if symbol.dtype == torch.bool:
            return self.decide(tensor)
        ledger = symbol.row.ledger
        node = ledger.convert(ledger.settled(self.readable(symbol)), torch.float64)
        if node not in ledger.items:
            ledger.items.add(node)
            self._learn_typing()
        dtype = torch.float64 if symbol.dtype.is_floating_point else torch.int64
        return self.number(symbol.row, node, dtype)

    def _learn_typing(self) -> None:
        """`type(number)` cannot be intercepted, so it is replaced wherever it may be called."""
        if self.replacements.learn_typing(callers_frame()):
            self.stop("it asks for the type of a number from the data", Again)

    def calculate(self, op: str, *operands: Any) -> Number:
        """Python's arithmetic, where an operand is a `Number`."""
        for operand in operands:
            if type(operand) is Number:
                self.symbol(operand)
        if op == "pow":
            operands = with_fixed_exponent(operands)
        result = self.apply(op, operands)
        return self.number(result.row, result.box.node, result.dtype)

    def trap(self, operand: Any, test: str, error: type[Exception], message: str) -> None:
        """Note that Python raises `error` where `test(operand, 0)` holds.

        If the step catches that error, it is a branch like any other.
        """
        if type(operand) is not Number:
            if operand == 0 and test == "eq":
                raise error(message)
            return
        symbol = self.symbol(operand)
        row, ledger = symbol.row, symbol.row.ledger
        if not ledger.is_measured(symbol.box.node):
            return
        failed = self.apply(test, (operand, fixed(0)))
        trap = (failed.box.node, row.mark)
        if trap not in ledger.caught and self.probe is None:
            ledger.caught[trap] = True  # unless it comes out of the step
            self.probe = Probe(error(message), ledger, trap)
            raise self.probe.error
        if not ledger.caught.get(trap):
            row.traps.append((failed.box.node, error, message))
        elif self.decide(self.tensor(failed)):
            raise error(message)


def _category(dtype: torch.dtype) -> int:
    return (dtype != torch.bool) + dtype.is_floating_point


def with_fixed_exponent(operands: Sequence[Any]) -> Arguments:
    """The exponents for which torch does not call `pow` belong to the program."""
    if len(operands) == 2 and type(operands[1]) in (int, float) and operands[1] in POWERS:
        return operands[0], fixed(operands[1])
    return tuple(operands)
