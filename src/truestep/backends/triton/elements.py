"""The kernels of a pass that visit its elements."""

from collections.abc import Iterable

import torch

from truestep.backends.batch import Unavailable
from truestep.backends.triton import values
from truestep.backends.triton.tables import CHUNK, LANES, SIDE, Field, Tiling
from truestep.backends.triton.writer import Role, Writer
from truestep.program import REDUCTIONS, Pass
from truestep.program.builder import needed
from truestep.program.ir import BLOCK

# Beyond these a pass needs many registers: tensors of 8-bit state, and bytes and nodes an element.
_MOST_ENCODED = 2
_MANY_BYTES = 24
_MANY_NODES = 100


class Elements:
    """Writes a pass's `sweep` kernel, and an `accumulate` kernel for each slot that needs one."""

    def __init__(self, out: Writer, work: Pass) -> None:
        self.out, self.work = out, work
        self.program = program = out.program
        nodes = program.nodes
        self.accumulated = {name: n for name, n in work.stores if program.slot(name).reduction}
        self.stores = {name: n for name, n in work.stores if name not in self.accumulated}
        self.scalars = [n for n in work.scalars if n in work.broadcast or n == program.skip]
        self.handed = [n for n in self.scalars if nodes[n].op != "constant" or n == program.skip]
        """The scalars that the `scalars` kernel has to provide."""

    def sweep(self, index: int) -> None:
        """One chunk: whole aligned stretches in wide words, and the rest under a mask.

        Both loops feed the same totals, so the order of a reduction does not depend on alignment.
        """
        out, work, nodes = self.out, self.work, self.program.nodes
        used = self._needed([*self.stores.values(), *(nodes[n].inputs[0] for n in work.reductions)])
        slots = self._slots([*(work.loads[n] for n in used if n in work.loads), *self.stores])
        with out.kernel(Role.SWEEP, index, warps=self._warps(slots, used)):
            out.find_member(Field.FIRST_CHUNK)
            out.line(f"start = part * {CHUNK}")
            out.line(f"count = tl.minimum({out.field(Field.SIZE)} - start, {CHUNK}).to(tl.int32)")
            if self.program.skip is not None:
                out.line(f"count = tl.where({self._handed(self.program.skip)} != 0, 0, count)")
            self._take_scalars(used)
            out.line(f"ragged = {out.field(Field.IS_STRIDED)}")
            for name, k in slots.items():
                out.line(f"address{k} = {out.address(name)}  # {name!r}")
                if self.program.slot(name).block == 1:
                    out.line(f"ragged |= address{k} & 15")
            out.line(f"whole = tl.where(ragged == 0, count // {LANES}, 0)")
            out.line(f"lane = tl.arange(0, {LANES})")
            out.line("turn = 0")
            for number in work.reductions:
                out.start_total(f"total{number}", nodes[number].op)
            with out.block("while turn < whole"):
                self._turn(used, slots, masked=False)
            with out.block(f"while turn * {LANES} < count"):
                out.line(f"live = lane < count - turn * {LANES}")
                self._turn(used, slots, masked=True)
            for column, number in enumerate(work.reductions):
                place = f"partials + chunk * {len(work.reductions)} + {column}"
                out.line(f"tl.store({place}, {out.folded(f'total{number}', nodes[number].op)})")

    def accumulate(self, name: str) -> None:
        """One segment of `SIDE` lines, in tiles whose lanes follow the order of memory."""
        out, work, nodes = self.out, self.work, self.program.nodes
        op, first = self.program.slot(name).reduction or "", out.offsets.tilings[name]
        used = self._needed([self.accumulated[name]])
        if any(nodes[n].op == "block_max" and n not in work.loads for n in used):
            raise Unavailable("the Triton kernels cannot reduce along a dimension of new codes")
        slots = self._slots(work.loads[n] for n in used if n in work.loads)
        with out.kernel(Role.ACCUMULATE, self.program.slot_index[name], warps=16, slot=name):
            out.find_member(first + Tiling.FIRST_ACCUMULATE)
            for field in (Tiling.LINES, Tiling.LENGTH, Tiling.SEGMENT):
                out.line(f"{field.name.lower()} = {out.field(first + field)}")
            out.line(f"across = {out.field(first + Tiling.ACROSS)} != 0")
            self._take_scalars(used)
            for each, k in slots.items():
                out.line(f"address{k} = {out.address(each)}  # {each!r}")
            out.line(f"bands = (lines + {SIDE - 1}) // {SIDE}")
            out.line(f"top = part % bands * {SIDE}")
            out.line("start = part // bands * segment")
            out.line("end = tl.minimum(start + segment, length)")
            out.line(f"lane = tl.arange(0, {LANES})")
            out.line(f"line = top + tl.where(across, lane % {SIDE}, lane // {SIDE})")
            out.line(f"along = tl.where(across, lane // {SIDE}, lane % {SIDE})")
            out.line(f"origin = follow(table + {out.field(first + Tiling.LINE_WALK)}, line)")
            out.start_total("total", op)
            with out.block("while start < end"):
                out.line("live = (line < lines) & (start + along < end)")
                walk = f"table + {out.field(first + Tiling.TERM_WALK)}"
                out.line(f"index = origin + follow({walk}, start + along)")
                self._point_at(slots, masked=True)
                self._compute(used, masked=True)
                out.line(f"term = {out.wide(self.accumulated[name])}")
                out.take_term("total", op, masked=True)
                out.line(f"start += {SIDE}")
            out.line(f"tile = tl.reshape(total, [{SIDE}, {SIDE}])")
            folds = out.folded("tile", op, 0), out.folded("tile", op, 1)
            out.line(f"made = tl.where(across, {folds[0]}, {folds[1]})")
            out.line(f"own = top + tl.arange(0, {SIDE})")
            place = f"{out.field(first + Tiling.FIRST_PARTIAL)} + part // bands * lines + own"
            out.line(f"tl.store(partials + {place}, made, own < lines)")

    def _needed(self, roots: Iterable[int]) -> list[int]:
        return needed(self.program.nodes, roots, [*self.work.loads, *self.scalars])

    def _slots(self, names: Iterable[str]) -> dict[str, int]:
        chosen = set(names)
        return {name: k for name, k in self.program.slot_index.items() if name in chosen}

    def _warps(self, slots: dict[str, int], used: list[int]) -> int:
        """A thread takes 4 elements, or 2 where those would need too many registers."""
        if sum(self.program.slot(name).block > 1 for name in slots) > _MOST_ENCODED:
            return 8  # 16 warps cannot have over 128 registers for a thread, and would spill.
        width = sum(self.program.slot(name).dtype.itemsize for name in slots)
        return 16 if width > _MANY_BYTES or len(used) > _MANY_NODES else 8

    def _handed(self, number: int) -> str:
        return f"tl.load(scalars + member * {len(self.handed)} + {self.handed.index(number)})"

    def _take_scalars(self, used: list[int]) -> None:
        for number in filter(self.scalars.__contains__, used):
            node = self.program.nodes[number]
            if number in self.handed:
                spread = f"tl.broadcast_to({self._handed(number)}, [{LANES}])"
                self.out.line(f"v{number} = {values.cast(spread, torch.float64, node.dtype)}")
            else:
                self.out.line(f"v{number} = {values.computed(self.program, node, LANES)}")

    def _turn(self, used: list[int], slots: dict[str, int], masked: bool) -> None:
        out, work, program = self.out, self.work, self.program
        out.line(f"first = start + turn * {LANES}")
        out.line("index = first + lane")
        self._point_at(slots, masked)
        self._compute(used, masked)
        # The compiler may give an element's load to one thread and its store to another.
        if any(work.loads.get(number) in self.stores for number in used):
            out.line("tl.debug_barrier()")
        for name, number in self.stores.items():
            masks = ["live"] * masked + [f"(lane % {BLOCK} == 0)"] * (program.slot(name).block > 1)
            mask = f", {' & '.join(masks)}" if masks else ""
            out.line(f"tl.store(at{slots[name]}, {out.stored(name, number)}{mask})")
        for number in work.reductions:
            node = program.nodes[number]
            out.line(f"term = {out.wide(node.inputs[0])}")
            out.take_term(f"total{number}", node.op, masked, REDUCTIONS[node.op].squares)
        out.line("turn += 1")

    def _point_at(self, slots: dict[str, int], masked: bool) -> None:
        out = self.out
        for name, k in slots.items():
            base, offsets = out.pointer(name, f"address{k}"), "index"
            if self.program.slot(name).block > 1:
                offsets = f"(index >> {BLOCK.bit_length() - 1})"
            elif not masked:
                # A hint marks the operation that made a value, so it gets a value of its own.
                base = f"tl.multiple_of({out.pointer(name, f'(address{k} & -16)')}, 16)"
                offsets = "first + lane"
            elif name in out.offsets.walks:
                offsets = f"follow(table + {out.field(out.offsets.walks[name])}, index)"
            out.line(f"at{k} = {base} + {offsets}")

    def _compute(self, used: list[int], masked: bool) -> None:
        out, program, loads = self.out, self.program, self.work.loads
        for number in filter(loads.__contains__, used):
            where = f"at{program.slot_index[loads[number]]}{', live' if masked else ''}"
            out.line(f"v{number} = {out.loaded(loads[number], number, where)}")
        for number in used:
            if number not in loads and number not in self.scalars:
                out.line(f"v{number} = {self._element(number, masked)}")

    def _element(self, number: int, masked: bool) -> str:
        node = self.program.nodes[number]
        if node.op == "place":
            return f"({self.out.field(Field.START)} + index).to(tl.int32)"
        if node.op == "block_max":
            terms = f"v{node.inputs[0]}"
            least = values.constant(-(2**31), torch.int32, LANES)
            return f"block_max({f'tl.where(live, {terms}, {least})' if masked else terms})"
        return values.computed(self.program, node, LANES)
