"""What one run of a step has made of one parameter."""

from typing import Any, NamedTuple

import torch

from truestep.fuse.forms import (
    CONTAINERS,
    PLAIN,
    Branch,
    Build,
    Form,
    Leaf,
    Tree,
    children_of,
    keys_of,
    same,
)
from truestep.fuse.numbers import Number
from truestep.fuse.recorder import Recorder
from truestep.fuse.stops import BETWEEN_PARAMETERS, WITH_AUTOGRAD
from truestep.fuse.surroundings import Surroundings
from truestep.fuse.symbols import DIMENSIONED, Box, Row, Symbol
from truestep.program import Kind


class Outline(NamedTuple):
    """The part that decides the program. Its numbers are nodes of the form's ledger."""

    forks: tuple[tuple[int, bool], ...]  # each condition, and the branch that was taken
    finals: tuple[int | None, ...]  # what each entry holds now, where that is something new
    states: tuple[Branch | None, ...]
    news: tuple[tuple[int, Build], ...]
    numbers: tuple[tuple[int, type], ...]
    rebound: tuple[int, ...]  # the entries, of the parameter and its gradient, with new memory
    drops_grad: bool
    traps: tuple[tuple[int, type[Exception], str], ...]


class Ending(NamedTuple):
    outline: Outline
    scalars: list[float]
    values: list[Any]

    @property
    def script(self) -> tuple[bool, ...]:
        return tuple([choice for _, choice in self.outline.forks])

    def equals(self, other: "Ending") -> bool:
        return (
            self.outline == other.outline
            and same(self.scalars, other.scalars)
            and same(self.values, other.values)
        )


class Reader:
    """Reads a row's ending from its state. `given` are the objects that stood for its entries."""

    def __init__(
        self, recorder: Recorder, surroundings: Surroundings, row: Row, form: Form, given: list[Any]
    ) -> None:
        self._recorder = recorder
        self._surroundings = surroundings
        self._row = row
        self._form = form
        self._given = given
        self._tracked_grad = given[1] if row.grad_was_tracked else None
        self._news: dict[Box, tuple[int, Build]] = {}
        self._numbers: list[tuple[int, type]] = []
        self._values: list[Any] = []
        self._taken: list[Box] = []  # by the parameter or its gradient, as their new memory

    def read(self, states: list[Any]) -> Ending:
        row, recorder = self._row, self._recorder
        loads = row.ledger.loads
        finals = [None if box.node == load else box.node for box, load in zip(row.boxes, loads)]
        rebound = []
        for index, tensor in enumerate((self._given[0], row.grad)):
            if tensor is not None and (box := self._new_memory(index, tensor)):
                finals[index] = box.node
                rebound.append(index)
        if row.doubts or rebound:
            for node in finals:
                if isinstance(node, str):
                    recorder.stop(node)
        if row.numel == 1:
            for index, entry in enumerate(self._form.entries):
                if entry.kind is Kind.CELL and (node := finals[index]) is not None:
                    finals[index] = row.ledger.settled(node)
        trees = tuple([None if state is None else self._tree(state) for state in states])
        if not all(tree is None or getattr(tree, "kind", None) is dict for tree in trees):
            recorder.stop("a parameter's state is not a dict")
        outline = Outline(
            tuple(row.forks.items()),
            tuple(finals),
            trees,  # type: ignore[arg-type]
            tuple(self._news.values()),
            tuple(self._numbers),
            tuple(rebound),
            self._form.has_grad and row.grad is None,
            tuple(row.traps),
        )
        return Ending(outline, row.scalars, self._values)

    def _symbol(self, thing: Any) -> Symbol:
        recorder = self._recorder
        symbol = recorder.known.get(id(thing))
        if symbol is None:
            if not isinstance(thing, torch.Tensor) or id(thing) not in recorder.made:
                recorder.stop("it puts something into a parameter's state that is not its own")
            symbol = recorder.adopt(self._row, thing)
        if symbol.row is not self._row:
            recorder.stop(BETWEEN_PARAMETERS)
        if symbol.tracked and thing is not self._given[0] and thing is not self._tracked_grad:
            recorder.stop(WITH_AUTOGRAD)
        return symbol

    def _new_memory(self, index: int, tensor: Any) -> Box | None:
        """The box that `p.data = x` or `p.grad = x` has put in the place of an entry's own."""
        recorder, row = self._recorder, self._row
        if index and not self._form.has_grad:
            recorder.stop("it gives a gradient to a parameter that has none")
        symbol = self._symbol(tensor)
        box, build = symbol.box, self._form.entries[index].build
        if (symbol.dtype, symbol.device, symbol.shape) != (build.dtype, build.device, row.shape):
            recorder.stop("it gives a parameter a gradient of another dtype, device or shape")
        if box is row.boxes[index]:
            return None
        if box in self._taken or (box.entry is not None and box.entry < 1 + self._form.has_grad):
            recorder.stop("it makes a parameter and its gradient share memory")
        self._taken.append(box)
        row.boxes[index].entry = None  # whoever still holds the old memory gets a copy of it
        return box

    def _tree(self, item: Any) -> Tree:
        kind = type(item)
        if kind in PLAIN:
            self._values.append(item)
            return Leaf("value", len(self._values) - 1)
        if kind in CONTAINERS:
            if self._surroundings.is_shared(item):
                self._recorder.stop(f"a parameter's state shares a {kind.__name__} with others")
            children = tuple([self._tree(child) for child in children_of(item)])
            keys = keys_of(item)
            if kind is dict and not PLAIN.issuperset(map(type, keys)):
                self._recorder.stop("it has unusual keys in a parameter's state")
            return Branch(kind, keys, children, getattr(item, "maxlen", None))
        if kind is not Number and not isinstance(item, torch.Tensor):
            self._recorder.stop(f"it keeps a {kind.__name__} in a parameter's state")
        symbol = self._symbol(item)
        if kind is Number:
            if item is self._given[symbol.box.entry or 0]:
                return Leaf("entry", symbol.box.entry or 0)
            self._numbers.append((symbol.box.node, item.kind))
            return Leaf("number", len(self._numbers) - 1)
        return self._tensor(item, symbol)

    def _tensor(self, item: torch.Tensor, symbol: Symbol) -> Leaf:
        recorder, row, box = self._recorder, self._row, symbol.box
        if box in self._taken:
            recorder.stop("it makes a parameter or its gradient share memory with its state")
        if box.entry is not None:
            if item is self._given[box.entry]:
                return Leaf("entry", box.entry)
            shape = self._form.entries[box.entry].build.shape
            if symbol.shape != (row.shape if shape is None else shape):
                recorder.stop("it keeps a view of another shape in a parameter's state")
            return Leaf("alias", box.entry)
        node = recorder.readable(symbol)
        own = symbol.shape == row.shape and symbol.device == self._form.entries[0].build.device
        if not own and symbol.spread:
            recorder.stop("it keeps a tensor of another shape than the parameter's in its state")
        node = node if own else row.ledger.settled(node)
        contiguous = box.contiguous or symbol.rank != DIMENSIONED
        new = (node, Build(symbol.dtype, symbol.device, None if own else symbol.shape, contiguous))
        if self._news.setdefault(box, new) != new:
            recorder.stop("it keeps a view of another shape in a parameter's state")
        return Leaf("new", list(self._news).index(box))
