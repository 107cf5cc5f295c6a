"""One turn of a pass's loop: a vector of elements, or the vectors of one block.

What has one value for the whole block is computed once, on scalars, between the vectors.
"""

import torch

from truestep.backends.cpu import pairs
from truestep.backends.cpu.assembly import LANES, MASK, MEMORY, Assembly, integers
from truestep.program import BLOCK, REDUCTIONS, Pass, Program
from truestep.program.builder import fits
from truestep.program.operations import Reduction

TOTALS = f"<{LANES} x double>"

_WORDS = f"<{LANES} x i32>"


class Turns:
    """Make it in the function's entry block, and fill in the tables below before the loop."""

    def __init__(self, out: Assembly, program: Program, work: Pass) -> None:
        self.out, self.program, self.work = out, program, work
        self.length = BLOCK if program.has_blocks else LANES
        self.bases: dict[str, str] = {}  # each slot's address at the start of the chunk
        self.scalars: dict[int, str] = {}
        self.spread: dict[int, str] = {}  # the scalars that meet the elements, as vectors
        self.first_place = ""
        # Where the kernel goes line by line: the reductions to one number for the line, and the
        # slots that are reached in place, so that a store to a reduction must combine.
        self.line_sums: list[str] = []
        self.combined: set[str] = set()
        self.in_pairs = pairs.suits(program, work)
        # Without AVX-512 a masked access to narrow items is a branch for each, so a copy is made.
        self.scratch = out.emit(f"alloca [{LANES} x i16], align 32")

        self._levels: dict[int, int] = {}  # how many `block_max` nodes in a row lead to each node
        for number in work.elements:
            node = program.nodes[number]
            inputs = () if number in work.loads else node.inputs
            before = max((self._levels.get(i, 0) for i in inputs), default=0)
            self._levels[number] = before + (bool(inputs) and node.op == "block_max")
        self._postpone()

    def _postpone(self) -> None:
        """Compute each node at the level that first needs it, so that few values have to wait."""
        nodes, last = self.program.nodes, max(self._levels.values(), default=0)
        latest = dict.fromkeys(self._levels, last)
        for number in reversed(self.work.elements):
            if not self.program.by_block[number]:
                self._levels[number] = latest[number]
            for source in () if number in self.work.loads else latest.keys() & nodes[number].inputs:
                level = self._levels[number] - (nodes[number].op == "block_max")
                latest[source] = min(latest[source], level)

    def totals(self) -> list[tuple[Reduction, int]]:
        """What is summed in registers, each with its terms: the reductions, then the line's."""
        nodes, slot, stores = self.program.nodes, self.program.slot, dict(self.work.stores)
        own = [(REDUCTIONS[nodes[n].op], nodes[n].inputs[0]) for n in self.work.reductions]
        return own + [(REDUCTIONS[slot(k).reduction or ""], stores[k]) for k in self.line_sums]

    def offset(self, name: str, pointer: str, elements: str) -> str:
        slot = self.program.slot(name)
        if slot.block > 1:
            elements = self.out.emit(f"udiv i64 {elements}, {slot.block}")
        return self.out.emit(f"getelementptr {MEMORY[slot.dtype]}, ptr {pointer}, i64 {elements}")

    def write(self, label: str, left: str | None) -> None:
        """The turn at `%at`, on only `left` elements if that is given.

        It takes the totals `%totalN`, and leaves `%totalN.label`.
        """
        out, work, by_block = self.out, self.work, self.program.by_block
        vectors = [_Vector(self, start, left) for start in range(0, self.length, LANES)]
        shared = dict(self.scalars)
        totals = [f"%total{k}" for k in range(len(self.totals()))]
        last = max(self._levels.values(), default=0)
        for level in range(last + 1):
            numbers = [number for number in work.elements if self._levels[number] == level]
            stores = [(name, n) for name, n in work.stores if self._levels.get(n, last) == level]
            out.wide = False
            for number in filter(by_block.__getitem__, numbers):
                shared[number] = self._for_block(number, shared, vectors)
            for name, number in stores:
                if (slot := self.program.slot(name)).block > 1:
                    value = out.narrow(shared[number], slot.dtype, self.program.nodes[number].dtype)
                    pointer = self.offset(name, self.bases[name], "%at")
                    out.line(f"store {MEMORY[slot.dtype]} {value}, ptr {pointer}, align 1")
            out.wide = True
            for vector in vectors:
                for number in numbers:
                    vector.compute(number, shared)
                for name, number in stores:
                    if self.program.slot(name).block == 1 and name not in self.line_sums:
                        vector.store(name, number)
        for k, (reduction, source) in enumerate(self.totals()):
            for vector in vectors:
                totals[k] = vector.accumulate(reduction, source, totals[k])
            out.emit(f"bitcast {TOTALS} {totals[k]} to {TOTALS}", f"%total{k}.{label}")

    def _for_block(self, number: int, shared: dict[int, str], vectors: list["_Vector"]) -> str:
        out, nodes = self.out, self.program.nodes
        node = nodes[number]
        if name := self.work.loads.get(number):
            pointer = self.offset(name, self.bases[name], "%at")
            return out.load_value(pointer, self.program.slot(name).dtype, node.dtype)
        if node.op != "block_max":
            return out.node(node, [shared[i] for i in node.inputs], nodes[node.inputs[-1]].dtype)
        out.wide = True
        lowest = out.constant(-(2**31), torch.int32)
        most, *others = (v.where_live(_WORDS, v.values[node.inputs[0]], lowest) for v in vectors)
        for other in others:
            most = out.apply("imax", [most, other], torch.int32)
        out.wide = False
        return out.emit(f"call i32 @llvm.vector.reduce.smax.v{LANES}i32({_WORDS} {most})")


class _Vector:
    """The `LANES` elements at `start` in a turn."""

    def __init__(self, turns: Turns, start: int, left: str | None) -> None:
        self.turns, self.out, self.program = turns, turns.out, turns.program
        out = self.out
        self.values = dict(turns.spread)
        self.at = out.emit(f"add i64 %at, {start}")
        self.in_pairs = turns.in_pairs and left is None
        self.mask = self.count = ""
        if left is not None:
            rest = out.emit(f"call i64 @llvm.usub.sat.i64(i64 {left}, i64 {start})")
            self.count = out.emit(f"call i64 @llvm.umin.i64(i64 {rest}, i64 {LANES})")
            count = out.splat(out.emit(f"trunc i64 {self.count} to i32"), "i32")
            self.mask = out.emit(f"icmp slt {_WORDS} {integers(range(LANES))}, {count}")

    def where_live(self, kind: str, value: str, other: str) -> str:
        if not self.mask:
            return value
        return self.out.emit(f"select {MASK} {self.mask}, {kind} {value}, {kind} {other}")

    def compute(self, number: int, shared: dict[int, str]) -> None:
        out, nodes, loads = self.out, self.program.nodes, self.turns.work.loads
        node = nodes[number]
        if number in shared:
            value = out.spread(shared[number], node.dtype)
        elif number in self.values:  # one value for the whole line
            return
        elif number in loads:
            value = self._load(loads[number], node.dtype)
        elif node.op == "place":
            first = out.emit(f"add i64 {self.turns.first_place}, {self.at}")
            low = out.splat(out.emit(f"trunc i64 {first} to i32"), "i32")
            order = pairs.ORDER if self.in_pairs else range(LANES)
            value = out.integer("add", low, integers(order))
        else:
            inputs = [self.values[i] for i in node.inputs]
            value = out.node(node, inputs, nodes[node.inputs[-1]].dtype)
        self.values[number] = value

    def accumulate(self, reduction: Reduction, source: int, total: str) -> str:
        out, nodes = self.out, self.program.nodes
        term = out.cast(self.values[source], nodes[source].dtype, torch.float64)
        if reduction.squares:
            new = out.apply("fma", [term, term, total], torch.float64)
        else:
            new = out.apply(reduction.fold, [total, term], torch.float64)
        return self.where_live(TOTALS, new, total)

    def _load(self, name: str, held: torch.dtype) -> str:
        out, dtype = self.out, self.program.slot(name).dtype
        vector = out.shaped(MEMORY[dtype])
        pointer = self.turns.offset(name, self.turns.bases[name], self.at)
        if self.in_pairs:
            return pairs.load(out, pointer)
        if self.mask and dtype.itemsize > 2:
            return out.widen(out.load(MEMORY[dtype], pointer, self.mask), dtype, held)
        if self.mask:
            out.line(f"store {vector} zeroinitializer, ptr {self.turns.scratch}")
            self._copy(self.turns.scratch, pointer, dtype)
            pointer = self.turns.scratch
        return out.load_value(pointer, dtype, held)

    def store(self, name: str, number: int) -> None:
        out, program, value = self.out, self.program, self.values[number]
        node, dtype = program.nodes[number], program.slot(name).dtype
        vector = out.shaped(MEMORY[dtype])
        pointer = self.turns.offset(name, self.turns.bases[name], self.at)
        if name in self.turns.combined and (op := program.slot(name).reduction):
            value = out.apply(REDUCTIONS[op].fold, [self._load(name, dtype), value], dtype)
        is_exact = dtype == torch.bfloat16 and fits(node, dtype, program.named_slots)
        if self.in_pairs:
            pairs.store(out, pointer, value, is_exact)
            return
        value = out.high_half(value) if is_exact else out.narrow(value, dtype, node.dtype)
        if not self.mask or dtype.itemsize > 2:
            out.store(MEMORY[dtype], value, pointer, self.mask or None)
        else:
            out.line(f"store {vector} {value}, ptr {self.turns.scratch}")
            self._copy(pointer, self.turns.scratch, dtype)

    def _copy(self, target: str, source: str, dtype: torch.dtype) -> None:
        self.out.library.add("memcpy")
        size = self.out.emit(f"mul i64 {self.count}, {dtype.itemsize}")
        operands = f"ptr {target}, ptr {source}, i64 {size}, i1 false"
        self.out.line(f"call void @llvm.memcpy.p0.p0.i64({operands})")
