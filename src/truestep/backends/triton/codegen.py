"""A program as the Python source of Triton kernels, which run one after the other.

Each pass has up to three. `scalars` does the float64 arithmetic once for each tensor, so that the
GPU's many threads do not repeat it. `sweep` visits the elements and leaves one partial result for
each chunk. `fold` makes a tensor's totals of those. Only `scalars` kernels touch cells, so the last
of them also stores the cells and the results.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from truestep.backends.triton.tables import BLOCK, CHUNK, ROWS, Field
from truestep.program import OPERATIONS, REDUCTIONS, Node, Pass, Program, compute_dtype, schedule
from truestep.program.builder import needed

# Every kernel takes these. All but `table` and `rows` are float64 matrices.
PARAMETERS = ("table", "arguments", "scalars", "partials", "totals", "results", "rows")

MEMORY = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.bfloat16: "tl.uint16",
    torch.float16: "tl.float16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.bool: "tl.int8",
}


class Role(enum.Enum):
    SCALARS = "scalars"
    SWEEP = "sweep"
    FOLD = "fold"


class Stage(NamedTuple):
    name: str
    role: Role
    reductions: tuple[int, ...] = ()  # those whose totals it makes


class Source:
    """The text of a program's kernels, and the number of columns of each scratch matrix."""

    def __init__(self, program: Program, strided: tuple[str, ...] = ()) -> None:
        plan = schedule(program)
        self.program = program
        self.strided = strided
        self.width = Field.ADDRESSES + len(program.slots) + len(strided)
        self.totals = [number for sweep in plan.passes for number in sweep.reductions]
        self.partials = max((len(sweep.reductions) for sweep in plan.passes), default=0)
        self.scalars = 0
        self.stages: list[Stage] = []
        self._lines: list[str] = []
        self._depth = 0
        unfinished = bool(plan.finish.stores or program.results)
        for index, work in enumerate(plan.passes):
            sweep = _Sweep(self, work)
            finishes = unfinished and work is plan.passes[-1] and not work.reductions
            unfinished &= not finishes
            self.scalars = max(self.scalars, len(sweep.handed))
            if sweep.handed or finishes:
                self._scalars(index, sweep.handed, plan.finish if finishes else None)
            with self._kernel(Role.SWEEP, index):
                sweep.write()
            if work.reductions:
                self._fold(index, work.reductions)
        if unfinished:
            self._scalars(len(plan.passes), [], plan.finish)
        self.text = "\n".join(self._lines).strip() + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def _kernel(self, role: Role, index: int, reductions: tuple[int, ...] = ()) -> Iterator[None]:
        self.stages.append(Stage(f"{role.value}_{index}", role, reductions))
        self._lines += ["", "", '@triton.jit(do_not_specialize=["rows"])']
        with self.block(f"def {self.stages[-1].name}({', '.join(PARAMETERS)})"):
            yield

    def address(self, name: str) -> str:
        return f"tl.load(entry + {Field.ADDRESSES + self.program.slot_index[name]})"

    def pointer(self, name: str, address: str) -> str:
        return f"{address}.to(tl.pointer_type({MEMORY[self.program.slot(name).dtype]}))"

    def computed(self, node: Node, lanes: int) -> str:
        if node.op == "constant":
            return _constant(float.fromhex(node.attribute), node.dtype, lanes)
        inputs = [f"v{i}" for i in node.inputs]
        if node.op == "cast":
            return _cast(inputs[0], self.program.nodes[node.inputs[0]].dtype, node.dtype)
        if node.op == "round":
            return _widen(_narrow(inputs[0], node.attribute), node.attribute)
        return OPERATIONS[node.op].triton.format(*inputs)

    def start_totals(self, reductions: Sequence[int]) -> None:
        for number in reductions:
            start = REDUCTIONS[self.program.nodes[number].op].start
            self.line(f"total{number} = {_constant(start, torch.float64, BLOCK)}")

    def accumulate(self, number: int, masked: bool, squared: bool = False) -> None:
        """Take `term` into a total, lane by lane."""
        total = f"total{number}"
        fold = OPERATIONS[REDUCTIONS[self.program.nodes[number].op].fold].triton
        value = f"tl.fma(term, term, {total})" if squared else fold.format(total, "term")
        self.line(f"{total} = tl.where(live, {value}, {total})" if masked else f"{total} = {value}")

    def folded(self, number: int) -> str:
        return f"fold_{REDUCTIONS[self.program.nodes[number].op].fold}(total{number})"

    def _scalars(self, index: int, handed: list[int], finish: Pass | None) -> None:
        program = self.program
        stores, results = (finish.stores, program.results) if finish else ((), ())
        skip = [] if program.skip is None else [program.skip]
        roots = [*handed, *(number for _, number in stores), *results, *skip]
        with self._kernel(Role.SCALARS, index):
            self.line(f"row = tl.program_id(0) * {ROWS} + tl.arange(0, {ROWS})")
            self.line("live = row < rows")
            self.line("row = tl.where(live, row, 0)")
            self.line(f"entry = table + row * {self.width}")
            for number in needed(program.nodes, roots, self.totals):
                self.line(f"v{number} = {self._scalar(number)}")
            for matrix, numbers in (("scalars", handed), ("results", results)):
                for column, number in enumerate(numbers):
                    value = _cast(f"v{number}", program.nodes[number].dtype, torch.float64)
                    self.line(
                        f"tl.store({matrix} + row * {len(numbers)} + {column}, {value}, live)"
                    )
            if stores and skip:
                self.line(f"live = live & ~v{program.skip}")
            for name, number in stores:
                value = _narrow(f"v{number}", program.slot(name).dtype)
                self.line(f"tl.store({self.pointer(name, self.address(name))}, {value}, live)")

    def _scalar(self, number: int) -> str:
        program = self.program
        node = program.nodes[number]
        if node.op == "load":
            pointer = self.pointer(node.attribute, self.address(node.attribute))
            value = _widen(f"tl.load({pointer}, live)", program.slot(node.attribute).dtype)
            return f"{value}  # {node.attribute!r}"
        if node.op == "argument":
            row = f"tl.load(entry + {Field.ARGUMENT_ROW:d}) * {len(program.arguments)}"
            column = program.arguments.index(node.attribute)
            return f"tl.load(arguments + {row} + {column})  # {node.attribute!r}"
        if node.op == "numel":
            return f"tl.load(entry + {Field.WHOLE_SIZE:d}).to(tl.float64)"
        if node.op in REDUCTIONS:
            return f"tl.load(totals + row * {len(self.totals)} + {self.totals.index(number)})"
        return self.computed(node, ROWS)

    def _fold(self, index: int, reductions: tuple[int, ...]) -> None:
        with self._kernel(Role.FOLD, index, reductions):
            self.line("row = tl.program_id(0)")
            self.line(f"entry = table + row * {self.width}")
            self.line(f"at = tl.load(entry + {Field.FIRST_CHUNK:d})")
            self.line(f"end = at + (tl.load(entry + {Field.SIZE:d}) + {CHUNK - 1}) // {CHUNK}")
            self.start_totals(reductions)
            with self.block("while at < end"):
                self.line(f"chunk = at + tl.arange(0, {BLOCK})")
                self.line("live = chunk < end")
                for column, number in enumerate(reductions):
                    self.line(
                        f"term = tl.load(partials + chunk * {len(reductions)} + {column}, live)"
                    )
                    self.accumulate(number, masked=True)
                self.line(f"at += {BLOCK}")
            for number in reductions:
                place = f"totals + row * {len(self.totals)} + {self.totals.index(number)}"
                self.line(f"tl.store({place}, {self.folded(number)})")


class _Sweep:
    """One chunk of one pass: whole aligned blocks in 16-byte words, and the rest under a mask.

    Both loops feed the same totals, so the order of a reduction does not depend on alignment.
    """

    def __init__(self, out: Source, work: Pass) -> None:
        self.out = out
        self.work = work
        self.program = program = out.program
        nodes = program.nodes
        names = {*self.work.loads.values(), *(name for name, _ in work.stores)}
        self.slots = {name: k for name, k in program.slot_index.items() if name in names}
        self.scalars = [n for n in work.scalars if n in work.broadcast or n == program.skip]
        self.handed = [n for n in self.scalars if nodes[n].op != "constant" or n == program.skip]

    def write(self) -> None:
        out, work = self.out, self.work
        out.line("chunk = tl.program_id(0).to(tl.int64)")
        out.line(f"row = row_of(chunk, table, {out.width}, rows)")
        out.line(f"entry = table + row * {out.width}")
        out.line(f"start = (chunk - tl.load(entry + {Field.FIRST_CHUNK:d})) * {CHUNK}")
        out.line(
            f"count = tl.minimum(tl.load(entry + {Field.SIZE:d}) - start, {CHUNK}).to(tl.int32)"
        )
        self._take_scalars()
        out.line(f"ragged = tl.load(entry + {Field.IS_STRIDED:d})")
        for name, k in self.slots.items():
            out.line(f"address{k} = {out.address(name)}  # {name!r}")
            out.line(f"ragged |= address{k} & 15")
        out.line(f"whole = tl.where(ragged == 0, count // {BLOCK}, 0)")
        out.line(f"lane = tl.arange(0, {BLOCK})")
        out.line("block = 0")
        out.start_totals(work.reductions)
        with out.block("while block < whole"):
            out.line(f"first = start + block * {BLOCK}")
            for name, k in self.slots.items():
                # A hint marks the operation that made a value, so it gets a value of its own.
                aligned = out.pointer(name, f"(address{k} & -16)")
                out.line(f"at{k} = tl.multiple_of({aligned}, 16) + first + lane")
            self._block(masked=False)
        with out.block(f"while block * {BLOCK} < count"):
            out.line(f"first = start + block * {BLOCK}")
            out.line(f"live = lane < count - block * {BLOCK}")
            for name, k in self.slots.items():
                out.line(f"at{k} = {out.pointer(name, f'address{k}')} + {self._offsets(name)}")
            self._block(masked=True)
        for column, number in enumerate(work.reductions):
            place = f"partials + chunk * {len(work.reductions)} + {column}"
            out.line(f"tl.store({place}, {out.folded(number)})")

    def _take_scalars(self) -> None:
        out = self.out
        for number in self.scalars:
            node = self.program.nodes[number]
            if number not in self.handed:
                out.line(f"v{number} = {out.computed(node, BLOCK)}")
                continue
            value = f"tl.load(scalars + row * {len(self.handed)} + {self.handed.index(number)})"
            if number == self.program.skip:
                out.line(f"count = tl.where({value} != 0, 0, count)")
            spread = f"tl.broadcast_to({value}, [{BLOCK}])"
            out.line(f"v{number} = {_cast(spread, torch.float64, node.dtype)}")

    def _offsets(self, name: str) -> str:
        out = self.out
        if name not in out.strided:
            return "first + lane"
        field = Field.ADDRESSES + len(self.program.slots) + out.strided.index(name)
        return f"follow(table + tl.load(entry + {field}), first + lane)"

    def _block(self, masked: bool) -> None:
        out, work, program = self.out, self.work, self.program
        mask = ", live" if masked else ""
        for number, name in self.work.loads.items():
            loaded = f"tl.load(at{self.slots[name]}{mask})"
            out.line(f"v{number} = {_widen(loaded, program.slot(name).dtype)}")
        for number in work.elements:
            node = program.nodes[number]
            if number in self.work.loads:
                continue
            if node.op == "noise":
                place = f"tl.load(entry + {Field.START:d}) + first + lane"
                out.line(f"v{number} = noise(v{node.inputs[0]}, {place})")
            else:
                out.line(f"v{number} = {out.computed(node, BLOCK)}")
        if self._stores_could_overtake():
            out.line("tl.debug_barrier()")
        for name, number in work.stores:
            value = _narrow(f"v{number}", program.slot(name).dtype)
            out.line(f"tl.store(at{self.slots[name]}, {value}{mask})")
        for number in work.reductions:
            node = program.nodes[number]
            source = node.inputs[0]
            out.line(f"term = {_cast(f'v{source}', program.nodes[source].dtype, torch.float64)}")
            out.accumulate(number, masked, REDUCTIONS[node.op].squares)
        out.line("block += 1")

    def _stores_could_overtake(self) -> bool:
        """The compiler may give an element's load to one thread and its store to another."""
        return any(name in self.work.loads.values() for name, _ in self.work.stores)


def _constant(value: float, dtype: torch.dtype, lanes: int) -> str:
    if dtype == torch.bool:
        return f"tl.full([{lanes}], {int(bool(value))}, tl.int1)"
    held = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype)
    value = held.item()
    if math.isfinite(value) and repr(value) != "-0.0":
        return f"tl.full([{lanes}], {value!r}, {MEMORY[dtype]})"
    integer = torch.int32 if dtype == torch.float32 else torch.int64
    bits = f"tl.full([{lanes}], {held.view(integer).item()}, {MEMORY[integer]})"
    return f"{bits}.to({MEMORY[dtype]}, bitcast=True)  # {value!r}"


def _cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return value
    return f"({value} != 0)" if target == torch.bool else f"{value}.to({MEMORY[target]})"


def _widen(stored: str, dtype: torch.dtype) -> str:
    """A value as memory holds it, as a node holds it."""
    if dtype == torch.bfloat16:
        return f"from_bfloat16({stored})"
    return f"({stored} != 0)" if dtype == torch.bool else _cast(stored, dtype, compute_dtype(dtype))


def _narrow(value: str, dtype: torch.dtype) -> str:
    if dtype == torch.bfloat16:
        return f"to_bfloat16({value})"
    return (
        f"{value}.to(tl.int8)" if dtype == torch.bool else _cast(value, compute_dtype(dtype), dtype)
    )
