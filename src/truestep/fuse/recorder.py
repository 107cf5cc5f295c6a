"""The state of one run of a step, and the few operations that all torch calls come down to.

A full recording comes through `apply`, `tensor` and `write` some thirty times for each parameter,
so their usual way is kept short.
"""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from truestep.engine import PLAIN_TYPES
from truestep.fuse.errors import (
    BETWEEN_PARAMETERS,
    BY_DOT_PRODUCT,
    FROM_OUTSIDE,
    NEEDS_NUMBER,
    NEIGHBOUR,
    WITH_AUTOGRAD,
    NeedsRealParameters,
    NeedsValues,
    Place,
    Restart,
    Stop,
    Unfusable,
    current_place,
    line_at,
)
from truestep.fuse.lowering import Lowered, lower_call
from truestep.fuse.numbers import Number
from truestep.fuse.shapes import Guesses
from truestep.fuse.structure import GRAD_FIELD
from truestep.fuse.symbols import (
    Memory,
    Owner,
    Static,
    Symbol,
    TensorInfo,
    number_info,
    tensor_info,
    write_bit,
)
from truestep.fuse.traps import INEXACT, Probe, largest_exact, note_integer_limits
from truestep.torch_internals.recording import is_stand_in, natively, unguarded
from truestep.trace import (
    Clash,
    ShapeUse,
    Untraceable,
    category,
)

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

MOST_BRANCHES = 12  # in a row
NO_KEYWORDS: Keywords = {}
EVERY_OWNER: Any = object()

_STATIC_TYPES = frozenset({type(None), bool, str, torch.dtype, Static})
_MAYBE_A_COPY = "it writes to a tensor or its reshape, and the reshape may or may not be a copy"


class _Stale(str):
    """In the place of a node that cannot be read since a write at `place`."""

    place: Place


class Recorder(TorchFunctionMode):
    """Stand-ins and real tensors alike are known by their `id`. `calls` completes the mode."""

    def __init__(
        self, is_some_parameters: Callable[[torch.Tensor], bool], guesses: Guesses
    ) -> None:
        super().__init__()
        self.is_some_parameters = is_some_parameters  # whether a real tensor is in such memory
        self.guesses = guesses
        self.is_closed = False
        self.is_measuring = False  # see `watch/mode.py`
        self.is_strict = False  # if so, it fuses even where the last bits of a sum matter
        self.focus: Owner | None = EVERY_OWNER  # who may be computed on now; see `watch/loops.py`
        self.computed = 0  # rises with each change to a parameter or its state
        self.on_scalar_write: Callable[[Owner | None], object] | None = None  # given `made[...]`
        self.known: dict[int, Symbol] = {}
        self.stacks: dict[int, list[Any]] = {}  # see `calls/stacks.py`
        # Real one-element tensors: the step's own, each with the focus as it was made; and by their
        # memory those from outside that it writes to, each with the copy that takes the writes.
        self.made: dict[int, Owner | None] = {}
        self.drafts: dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}
        self.alive: list[Any] = []  # so that no id is used twice
        self.alias_groups: list[list[Memory]] = []
        self.excerpts: set[Memory] = set()  # of the views that repeat elements or leave some out
        self.owner: Owner | None = None  # the last that the step has touched
        self.shape_use = ShapeUse.NONE
        self.has_guessed = False  # whether the step has got a `Number`, or a branch's outcome
        self.has_branched = False
        self.branch_place: Place = None  # of the branch on the data that sets this run apart
        self.blamed: Place = None  # for a failure that is found later than it is caused
        self.probe: Probe | None = None
        self.failure: tuple[type[Exception], str, str] | None = None  # with reason and line
        self.error: Exception | None = None  # of our own, which has ended the run

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call as if the step had made it."""
        return self.__torch_function__(func, (), args, kwargs)

    def close(self) -> None:
        """Break all reference cycles."""
        tables: list[Any] = [self.known, self.stacks, self.drafts, self.alive, *self.alias_groups]
        for table in tables:
            table.clear()
        self.owner = self.probe = self.on_scalar_write = None
        self.is_closed = True

    # Ending the run.

    def fail(self, reason: str, kind: type[Exception] = Unfusable) -> None:
        """The failure is kept, because the step may swallow a `Stop`."""
        if self.failure is None:
            place = reason.place if type(reason) is _Stale else self.blamed
            self.failure = (kind, reason, line_at(place or current_place()))

    def stop(self, reason: str, kind: type[Exception] = Unfusable) -> NoReturn:
        self.fail(reason, kind)
        raise Stop

    def need_value(self) -> NoReturn:
        self.stop(NEEDS_NUMBER, NeedsValues)

    def abandon(self, error: Exception) -> NoReturn:
        """End the run with an error that the step must not catch."""
        self.error = self.error or error
        self.stop(str(error))

    def attend(self, owner: Owner, changes: bool = True) -> None:
        """The step computes with a parameter's tensors, or changes one."""
        if owner is not self.focus and self.focus is not EVERY_OWNER:
            self.stop(NEIGHBOUR, NeedsRealParameters)
        self.computed += changes

    # Stand-ins.

    def bind(self, thing: Any, symbol: Symbol) -> Any:
        self.known[id(thing)] = symbol
        self.alive.append(thing)
        return thing

    def tensor(self, symbol: Symbol) -> torch.Tensor:
        stand_in = symbol.info.new_stand_in()
        self.known[id(stand_in)] = symbol
        self.alive.append(stand_in)
        return stand_in

    def number(self, symbol: Symbol, kind: type | None = None) -> Number:
        self.has_guessed = True
        return Number(self, symbol, kind or symbol.info.python_type)

    def symbol_of(self, thing: object) -> Symbol | None:
        """Of a stand-in or a `Number`."""
        if type(thing) is Number:
            thing.refuse_if_stale()
            return thing.symbol
        return self.known.get(id(thing))

    def describe(self, tensor: torch.Tensor) -> TensorInfo | torch.Tensor:
        """Something that has the dtype, device and shape of a stand-in or a real tensor."""
        symbol = self.known.get(id(tensor))
        return tensor if symbol is None else symbol.info

    def node_of(self, symbol: Symbol) -> int:
        node: int | str = symbol.memory.node
        symbol.memory.used_after = symbol.owner.changed
        if isinstance(node, str):
            self.stop(node)
        return node

    def note_shape_use(self, info: TensorInfo, use: ShapeUse) -> None:
        """What the step does may depend on this much of a parameter's shape."""
        if use > self.shape_use and not info.is_single:
            self.shape_use = use

    # Computing.

    def apply(self, op: str, args: Arguments, kwargs: Keywords = NO_KEYWORDS) -> Symbol:
        """The result of a lowering. One operand at least must have a symbol."""
        known, owner = self.known, None
        key: list[Any] = [op, torch.is_grad_enabled(), *kwargs]
        scalars = []
        for operand in (*args, *kwargs.values()) if kwargs else args:
            kind = type(operand)
            if kind is float or kind is int:
                scalars.append(operand)
                key.append(kind)
                continue
            if kind is Number and not operand.recorder.is_closed:
                symbol = operand.symbol
            elif (symbol := known.get(id(operand))) is None:
                if kind not in _STATIC_TYPES:
                    return self.apply(op, *self._converted(args, kwargs))
                key.append((operand,))
                continue
            if owner is None:
                owner = symbol.owner
            elif owner is not symbol.owner:
                self.stop(BETWEEN_PARAMETERS)
            memory = symbol.memory
            memory.used_after = owner.changed
            key.append(memory.node)
            key.append(symbol.info)
        assert owner is not None
        self.attend(owner, False)
        key.append(owner.shape)
        if scalars:
            key += (owner.path, len(owner.scalars))
        result = owner.graph.calls.get(call := tuple(key))
        if result is None:
            result = owner.graph.calls[call] = self._lower(owner, op, args, kwargs)
        node, info, use, integers = result
        if use > self.shape_use:
            self.shape_use = use
        owner.scalars += scalars
        self.owner = owner
        if integers:
            note_integer_limits(owner, integers)
        return Symbol(owner, Memory(node), info)

    def _lower(self, owner: Owner, op: str, args: Arguments, kwargs: Keywords) -> Lowered:
        operands = [self.symbol_of(x) or x for x in (*args, *kwargs.values())]
        try:
            result = lower_call(owner, op, operands, list(kwargs))
        except Clash as clash:
            guesses = [guess for x in operands if type(x) is Symbol for guess in x.info.guesses]
            may_retry = self.guesses.revise(owner.shape, guesses)
            sizes = [size for size in owner.shape if size > 1]
            is_square = len(set(sizes)) < len(sizes) and len(owner.memories) > GRAD_FIELD + 1
            reason = str(clash) + ", or keeps a transposed square matrix in its state" * is_square
            self.stop(reason, Restart if may_retry else Unfusable)
        except Untraceable as error:
            self.stop(error.args[0])
        if result.node in owner.graph.divisions_by_cancelling and not self.is_strict:
            self.stop(BY_DOT_PRODUCT)
        return result

    def _converted(self, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        """The operands with real tensors as stand-ins, and numpy's numbers as Python's."""
        operands = (*args, *kwargs.values())
        converted = []
        for operand in operands:
            if self.symbol_of(operand) or type(operand) in _STATIC_TYPES:
                converted.append(operand)
            elif isinstance(operand, torch.Tensor):
                owner = next(filter(None, map(self.symbol_of, operands))).owner
                converted.append(self.tensor(self.constant(owner, operand)))
            elif isinstance(operand, numbers.Real):
                kind = int if isinstance(operand, numbers.Integral) else float
                converted.append(kind(operand))  # type: ignore[call-overload]
            else:
                self.stop(f"it passes a {type(operand).__name__} to a torch function")
        return tuple(converted[: len(args)]), dict(zip(kwargs, converted[len(args) :]))

    def write(self, tensor: torch.Tensor, result: Symbol, casts: bool = False) -> None:
        """Put a result into a tensor, as an in-place operation does; with `casts`, as `copy_`."""
        target = self.known.get(id(tensor)) or self.adopt(result.owner, tensor)
        if target.owner is not result.owner:
            self.stop(BETWEEN_PARAMETERS)
        self.attend(target.owner)
        if result.info is not target.info or result.info.requires_grad:
            result = self._fitted(result, target, casts)
        memory = target.memory
        if isinstance(memory.node, str):
            self.stop(memory.node)
        if memory.may_alias:
            stale = _Stale(_MAYBE_A_COPY)
            stale.place = current_place()
            for other in memory.may_alias:
                other.node = stale
        memory.node = result.memory.node
        memory.used_after = target.owner.changed
        if memory.field is not None:
            target.owner.changed |= write_bit(memory.field)

    def _fitted(self, result: Symbol, target: Symbol, casts: bool) -> Symbol:
        new, old = result.info, target.info
        if (old.requires_grad or new.requires_grad) and torch.is_grad_enabled():
            if target.owner.has_views or (old.requires_grad and target.memory.field is not None):
                self.stop(WITH_AUTOGRAD)
            target.info = old.replace(requires_grad=True)
        if len(new.shape) > len(old.shape):
            self.stop(f"it writes shape {new.shape} into {old.shape}")
        if not (new.is_single or new.lies_like(old)):
            self.apply("expand_as", (self.tensor(result), self.tensor(target)))  # or it stops
        if new.dtype == old.dtype:
            return result
        if not casts and category(new.dtype) > category(old.dtype):
            self.stop(f"it writes {new.dtype} into {old.dtype}")
        return self.apply("to", (self.tensor(result), old.dtype))

    # Real tensors that belong to no parameter.

    def require_scalar(self, tensor: torch.Tensor) -> None:
        """Only single numbers can be used."""
        if id(tensor) in self.stacks:
            self.stop(BETWEEN_PARAMETERS)
        if type(tensor) not in PLAIN_TYPES or is_stand_in(tensor):
            self.stop("it uses a tensor that cannot be read")
        is_dense = tensor.layout == torch.strided
        if id(tensor) not in self.made and is_dense and self.is_some_parameters(tensor):
            self.stop(FROM_OUTSIDE, NeedsRealParameters)
        if tensor.numel() != 1 or tensor.is_complex():
            self.stop("it uses a tensor that is in no parameter's state", NeedsRealParameters)

    def note_made(self, tensor: torch.Tensor) -> torch.Tensor:
        self.made[id(tensor)] = self.focus
        self.alive.append(tensor)
        return tensor

    def draft_of(self, thing: Any) -> Any:
        """The copy that takes the step's writes to a real tensor, or else the thing itself."""
        if not self.drafts or type(thing) not in PLAIN_TYPES or is_stand_in(thing):
            return thing
        with natively():
            draft = thing.numel() == 1 and self.drafts.get((thing.data_ptr(), thing.dtype))
        return draft[1] if draft else thing

    def whole_vector(self, items: list[Any]) -> torch.Tensor | None:
        """A stack as the real tensor that the original step would have; see `watch/mode.py`."""
        raise NotImplementedError

    def present(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor as the step's writes have left it."""
        if (draft := self.draft_of(tensor)) is tensor:
            return tensor
        with natively():
            return draft.view(tensor.shape)

    def constant(self, owner: Owner, tensor: torch.Tensor) -> Symbol:
        """A real tensor's present value, as an argument of the program."""
        with unguarded():
            if id(tensor) not in self.made:
                self.require_scalar(tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                self.stop(WITH_AUTOGRAD, NeedsRealParameters)
            info = tensor_info(tensor.dtype, tensor.device, tensor.shape)
            return self.filled(owner, self.present(tensor).item(), info)

    def filled(self, owner: Owner, value: float, info: TensorInfo) -> Symbol:
        kind = bool if info.dtype == torch.bool else info.python_type
        node = owner.argument(kind(value))
        if kind is int and not abs(value) <= largest_exact(info.dtype):
            self.stop(INEXACT.message)
        return Symbol(owner, Memory(owner.graph.convert(node, info.dtype)), info)

    def adopt(self, owner: Owner, tensor: torch.Tensor) -> Symbol:
        """Make a real tensor that the step has just made one of a parameter's own."""
        if id(tensor) not in self.made:
            self.require_scalar(tensor)
            self.stop("it keeps a parameter's data outside of its state", NeedsRealParameters)
        symbol = self.constant(owner, tensor)
        self.bind(tensor, symbol)
        return symbol

    # From data to Python.

    def decide(self, symbol: Symbol) -> bool:
        """The outcome of `bool()` on the path that the symbol's owner is to take."""
        if not symbol.info.is_single:
            self.stop("it takes the truth value of several elements")
        graph = symbol.owner.graph
        node = graph.convert(graph.as_scalar(self.node_of(symbol)), torch.bool)
        return self.branch(symbol.owner, node)

    def branch(self, owner: Owner, condition: int) -> bool:
        self.attend(owner, False)
        if condition not in owner.branches:
            depth = len(owner.branches)
            if depth == MOST_BRANCHES:
                self.stop("it loops or branches on the data too often")
            owner.branches[condition] = taken = depth < len(owner.choices) and owner.choices[depth]
            owner.forks.append(len(owner.scalars))
            owner.path += "y" if taken else "n"
            self.branch_place = self.branch_place or current_place()
            self.has_guessed = self.has_branched = True
        return owner.branches[condition]

    def item(self, symbol: Symbol) -> Any:
        if not symbol.info.is_single:
            self.stop("it reads a tensor's elements in Python")
        if symbol.info.dtype == torch.bool:
            return self.decide(symbol)
        graph, source = symbol.owner.graph, self.node_of(symbol)
        if source not in graph.items:
            graph.items[source] = graph.convert(graph.as_scalar(source), torch.float64)
        dtype = torch.float64 if symbol.info.dtype.is_floating_point else torch.int64
        return self.number(Symbol(symbol.owner, Memory(graph.items[source]), number_info(dtype)))
