"""A program as the Python source of Triton kernels, which run one after the other.

Each pass has some of these, in this order:

    scalars     does the float64 arithmetic once for each tensor, so that the GPU's many threads do
                not repeat it
    accumulate  reduces along some dimensions, for one slot, and leaves partial results
    settle      combines those, in order, with what the slot holds
    sweep       visits the elements, and leaves one partial result for each chunk
    fold        makes a tensor's totals of those

Only `scalars` kernels touch cells, so the last of them also stores the cells and the results.
"""

from truestep.backends.triton import values
from truestep.backends.triton.elements import Elements
from truestep.backends.triton.tables import CHUNK, LANES, MEMBERS, Field, Tiling
from truestep.backends.triton.writer import Role, Writer
from truestep.program import REDUCTIONS, Pass, Program, schedule
from truestep.program.builder import needed


class Source:
    """The text of a program's kernels, and the number of columns of each scratch matrix."""

    def __init__(self, program: Program, strided: tuple[str, ...] = ()) -> None:
        plan = schedule(program)
        self.program = program
        self.strided = strided
        self.totals = [number for sweep in plan.passes for number in sweep.reductions]
        self.partials = max((len(sweep.reductions) for sweep in plan.passes), default=0)
        self.scalars = 0
        self._out = out = Writer(program, strided)
        unfinished = bool(plan.finish.stores or program.results)
        for index, work in enumerate(plan.passes):
            elements = Elements(out, work)
            finishes = unfinished and work is plan.passes[-1] and not work.reductions
            unfinished &= not finishes
            self.scalars = max(self.scalars, len(elements.handed))
            if elements.handed or finishes:
                self._scalars(index, elements.handed, plan.finish if finishes else None)
            for name in elements.accumulated:
                elements.accumulate(name)
                self._settle(name)
            if elements.stores or work.reductions:
                elements.sweep(index)
            if work.reductions:
                self._fold(index, work.reductions)
        if unfinished:
            self._scalars(len(plan.passes), [], plan.finish)
        self.kernels = out.kernels
        self.text = out.text()

    def _scalars(self, index: int, handed: list[int], finish: Pass | None) -> None:
        out, program = self._out, self.program
        stores, results = (finish.stores, program.results) if finish else ((), ())
        skip = [] if program.skip is None else [program.skip]
        roots = [*handed, *(number for _, number in stores), *results, *skip]
        with out.kernel(Role.SCALARS, index, warps=1):
            out.line(f"member = tl.program_id(0) * {MEMBERS} + tl.arange(0, {MEMBERS})")
            out.line("live = member < members")
            out.line("member = tl.where(live, member, 0)")
            out.line(f"entry = table + member * {out.offsets.width}")
            for number in needed(program.nodes, roots, self.totals):
                out.line(f"v{number} = {self._scalar(number)}")
            for matrix, numbers in (("scalars", handed), ("results", results)):
                for column, number in enumerate(numbers):
                    place = f"{matrix} + member * {len(numbers)} + {column}"
                    out.line(f"tl.store({place}, {out.wide(number)}, live)")
            if stores and skip:
                out.line(f"live = live & ~v{program.skip}")
            for name, number in stores:
                out.line(f"tl.store({out.pointer(name)}, {out.stored(name, number)}, live)")

    def _scalar(self, number: int) -> str:
        out, program = self._out, self.program
        node = program.nodes[number]
        if node.op == "load":
            value = out.loaded(node.attribute, number, f"{out.pointer(node.attribute)}, live")
            return f"{value}  # {node.attribute!r}"
        if node.op == "argument":
            first = f"{out.field(Field.JOB)} * {len(program.arguments)}"
            column = program.arguments.index(node.attribute)
            return f"tl.load(arguments + {first} + {column})  # {node.attribute!r}"
        if node.op == "numel":
            return f"{out.field(Field.WHOLE_SIZE)}.to(tl.float64)"
        if node.op in REDUCTIONS:
            return f"tl.load(totals + member * {len(self.totals)} + {self.totals.index(number)})"
        return values.computed(program, node, MEMBERS)

    def _settle(self, name: str) -> None:
        out, first = self._out, self._out.offsets.tilings[name]
        op = self.program.slot(name).reduction or ""
        with out.kernel(Role.SETTLE, self.program.slot_index[name], slot=name):
            out.find_member(first + Tiling.FIRST_SETTLE)
            out.line(f"lines = {out.field(first + Tiling.LINES)}")
            out.line(f"line = part * {LANES} + tl.arange(0, {LANES})")
            out.line("live = line < lines")
            walk = f"table + {out.field(first + Tiling.ENTRY_WALK)}"
            out.line(f"target = {out.pointer(name)} + follow({walk}, line)  # {name!r}")
            out.line("total = tl.load(target, live)")
            out.line(f"at = {out.field(first + Tiling.FIRST_PARTIAL)}")
            out.line(f"left = {out.field(first + Tiling.LENGTH)}")
            with out.block("while left > 0"):
                out.line("term = tl.load(partials + at + line, live)")
                out.take_term("total", op, masked=False)
                out.line("at += lines")
                out.line(f"left -= {out.field(first + Tiling.SEGMENT)}")
            out.line("tl.debug_barrier()")
            out.line("tl.store(target, total, live)")

    def _fold(self, index: int, reductions: tuple[int, ...]) -> None:
        out, nodes = self._out, self.program.nodes
        with out.kernel(Role.FOLD, index, reductions=reductions):
            out.line("member = tl.program_id(0)")
            out.line(f"entry = table + member * {out.offsets.width}")
            out.line(f"at = {out.field(Field.FIRST_CHUNK)}")
            out.line(f"end = at + ({out.field(Field.SIZE)} + {CHUNK - 1}) // {CHUNK}")
            for number in reductions:
                out.start_total(f"total{number}", nodes[number].op)
            with out.block("while at < end"):
                out.line(f"chunk = at + tl.arange(0, {LANES})")
                out.line("live = chunk < end")
                for column, number in enumerate(reductions):
                    place = f"partials + chunk * {len(reductions)} + {column}"
                    out.line(f"term = tl.load({place}, live)")
                    out.take_term(f"total{number}", nodes[number].op, masked=True)
                out.line(f"at += {LANES}")
            for number in reductions:
                place = f"totals + member * {len(self.totals)} + {self.totals.index(number)}"
                out.line(f"tl.store({place}, {out.folded(f'total{number}', nodes[number].op)})")
