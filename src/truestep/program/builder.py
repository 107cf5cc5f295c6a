"""Making programs: node by node, and from other programs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from truestep.program.axes import CELL, ELEMENTS, Axes
from truestep.program.ir import HALF_DTYPES, Dims, Node, Program, Slot, axes_of, compute_dtype
from truestep.program.operations import OPERATIONS, REDUCTIONS


class Builder:
    """Collects nodes, each once, and knows them by number."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.slots: dict[str, Slot] = {}
        self._axes: list[Axes] = []
        self._numbers: dict[tuple[Any, ...], int] = {}

    def node(
        self, op: str, inputs: tuple[int, ...], dtype: torch.dtype, attribute: Any = None
    ) -> int:
        key = (op, inputs, dtype, attribute)
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self.nodes)
            self.nodes.append(Node(op, inputs, dtype, attribute))
        return number

    def axes(self, number: int) -> Axes:
        """What a node varies over. It is a ValueError if values meet that cannot."""
        for node in self.nodes[len(self._axes) : number + 1]:
            self._axes.append(axes_of(node, self._axes, self.slots))
        return self._axes[number]

    def declare(
        self, name: str, dtype: torch.dtype, axes: Axes = ELEMENTS, dims: Dims | None = None
    ) -> None:
        self.slots[name] = Slot(name, dtype, axes, dims)

    def load(
        self, name: str, dtype: torch.dtype, axes: Axes = ELEMENTS, dims: Dims | None = None
    ) -> int:
        self.declare(name, dtype, axes, dims)
        return self.node("load", (), compute_dtype(dtype), name)

    def argument(self, name: str) -> int:
        return self.node("argument", (), torch.float64, name)

    def constant(self, value: float, dtype: torch.dtype = torch.float64) -> int:
        return self.node("constant", (), dtype, float(value).hex())

    def apply(self, op: str, *inputs: int) -> int:
        dtype = torch.bool if OPERATIONS[op].predicate else self.nodes[inputs[-1]].dtype
        return self.node(op, inputs, dtype)

    def reduce(self, op: str, source: int, over: Axes = ELEMENTS, to: Axes = CELL) -> int:
        """`source`, broadcast to the axes `over`, reduced along those that `to` lacks."""
        if over is to:
            wide = self.convert(source, torch.float64)
            return self.apply("mul", wide, wide) if REDUCTIONS[op].squares else wide
        span = None if (over, to) == (ELEMENTS, CELL) else (over, to)
        return self.node(op, (source,), torch.float64, span)

    def numel(self, axes: Axes = ELEMENTS) -> int:
        if axes.is_scalar:
            return self.constant(1.0)
        return self.node("numel", (), torch.float64, None if axes is ELEMENTS else axes)

    def sample(self, source: int, step: int) -> int:
        """`source.flatten()[::step]`."""
        if step == 1:
            return source
        return self.node("sample", (source,), self.nodes[source].dtype, step)

    def fold(self, op: str, key: str, source: int) -> int:
        """The "sum", "max" or "min" of a number over all parameters that give one for `key`."""
        return self.node("fold", (self.convert(source, torch.float64),), torch.float64, (op, key))

    def convert(self, source: int, dtype: torch.dtype) -> int:
        """The value that a tensor of `dtype` would hold."""
        held = compute_dtype(dtype)
        if self.nodes[source].dtype != held:
            source = self.node("cast", (source,), held)
        if dtype in HALF_DTYPES and not self.fits(source, dtype):
            return self.node("round", (source,), held, dtype)
        return source

    def fits(self, source: int, dtype: torch.dtype) -> bool:
        """Whether storing a node as `dtype` is known to lose nothing."""
        return fits(self.nodes[source], dtype, self.slots)

    def inline(self, program: Program, loads: Mapping[str, int]) -> list[int]:
        """Copy a program's nodes, reading `loads` in place of those slots; their new numbers."""
        self.slots = {**program.named_slots, **self.slots}
        numbers: list[int] = []
        for op, inputs, dtype, attribute in program.nodes:
            if op == "load" and attribute in loads:
                numbers.append(loads[attribute])
            else:
                numbers.append(self.node(op, tuple(numbers[i] for i in inputs), dtype, attribute))
        return numbers

    def finish(
        self, stores: Mapping[str, int], results: Sequence[int] = (), skip: int | None = None
    ) -> Program:
        """The program with these effects, without the nodes and slots that they do not need.

        A fold is an effect too, because other programs may wait for this one's term.
        """
        stores = {
            name: self._for_store(source, name)
            for name, source in stores.items()
            if self.nodes[source].op != "load" or self.nodes[source].attribute != name
        }
        roots = [*stores.values(), *results, *([] if skip is None else [skip])]
        roots += [number for number, node in enumerate(self.nodes) if node.op == "fold"]
        kept = needed(self.nodes, roots)
        numbers = {old: new for new, old in enumerate(kept)}
        nodes = tuple(
            Node(op, tuple([numbers[i] for i in inputs]), dtype, attribute)
            for op, inputs, dtype, attribute in map(self.nodes.__getitem__, kept)
        )
        used = {node.attribute for node in nodes if node.op == "load"} | stores.keys()
        return Program(
            tuple(slot for slot in self.slots.values() if slot.name in used),
            nodes,
            tuple((name, numbers[source]) for name, source in stores.items()),
            tuple(numbers[source] for source in results),
            None if skip is None else numbers[skip],
        )

    def _for_store(self, source: int, name: str) -> int:
        if self.nodes[source].dtype == torch.int32:
            return source
        return self.convert(source, compute_dtype(self.slots[name].dtype))


def fits(node: Node, dtype: torch.dtype, slots: Mapping[str, Slot]) -> bool:
    """Whether storing a node as `dtype` is known to lose nothing."""
    if node.op == "load":
        return slots[node.attribute].dtype == dtype or node.dtype == dtype
    if node.op == "chop" and dtype == torch.bfloat16:
        return True
    return node.dtype == dtype or (node.op == "round" and node.attribute == dtype)


def needed(nodes: Sequence[Node], roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """The nodes that `roots` are computed from, in order, not looking behind those `known`."""
    stop = set(known)
    found: set[int] = set()
    pending = list(roots)
    while pending:
        number = pending.pop()
        if number not in found:
            found.add(number)
            if number not in stop:
                pending += nodes[number].inputs
    return sorted(found)


def chain(first: Program, second: Program, keep: bool = True) -> Program:
    """One program that runs `first` and then `second`; slots of one name are one tensor.

    With `keep`, `second` reads what `first` would have stored. Without it, `first` only filters
    what `second` reads, unrounded, and stores nothing.
    """
    builder = Builder()
    stores: dict[str, int] = {}
    loads: dict[str, int] = {}
    results: list[int] = []
    skip: int | None = None
    for program in (first, second):
        numbers = builder.inline(program, loads)
        made = {name: numbers[source] for name, source in program.stores}
        if keep or program is second:
            stores |= made
        if program is first:
            loads = {
                name: builder.convert(source, first.slot(name).dtype) if keep else source
                for name, source in made.items()
            }
        results += [numbers[source] for source in program.results]
        if program.skip is not None:
            own = numbers[program.skip]
            skip = own if skip is None else builder.apply("or", skip, own)
    return builder.finish(stores, results, skip)
