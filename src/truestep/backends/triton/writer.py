"""The text of kernels, line by line, with the phrases that they share."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from truestep.backends.triton import tables, values
from truestep.backends.triton.tables import LANES, Field
from truestep.program import OPERATIONS, REDUCTIONS, Program

# Every kernel takes these. All but `table` and `members` are float64 matrices.
PARAMETERS = ("table", "arguments", "scalars", "partials", "totals", "results", "members")


class Role(enum.Enum):
    SCALARS = "scalars"
    ACCUMULATE = "accumulate"
    SETTLE = "settle"
    SWEEP = "sweep"
    FOLD = "fold"


class Kernel(NamedTuple):
    name: str
    role: Role
    warps: int
    reductions: tuple[int, ...]  # those whose totals it makes
    slot: str  # the one that it accumulates for


class Writer:
    def __init__(self, program: Program, strided: tuple[str, ...]) -> None:
        self.program = program
        self.offsets = tables.offsets(program, strided)
        self.kernels: list[Kernel] = []
        self._lines: list[str] = []
        self._depth = 0

    def text(self) -> str:
        return "\n".join(self._lines).strip() + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def kernel(
        self,
        role: Role,
        index: int,
        warps: int = 4,
        reductions: tuple[int, ...] = (),
        slot: str = "",
    ) -> Iterator[None]:
        self.kernels.append(Kernel(f"{role.value}_{index}", role, warps, reductions, slot))
        self._lines += ["", "", '@triton.jit(do_not_specialize=["members"])']
        with self.block(f"def {self.kernels[-1].name}({', '.join(PARAMETERS)})"):
            yield

    def find_member(self, first: int) -> None:
        """Set `member`, its `entry`, and which `part` of it the thread block has.

        The field `first` has each member's first thread block.
        """
        self.line("chunk = tl.program_id(0).to(tl.int64)")
        self.line(f"member = member_of(chunk, table + {first:d}, {self.offsets.width}, members)")
        self.line(f"entry = table + member * {self.offsets.width}")
        self.line(f"part = chunk - {self.field(first)}")

    def field(self, column: int) -> str:
        return f"tl.load(entry + {column:d})"

    def address(self, name: str) -> str:
        return self.field(Field.ADDRESSES + self.program.slot_index[name])

    def pointer(self, name: str, address: str = "") -> str:
        memory = values.MEMORY[self.program.slot(name).dtype]
        return f"{address or self.address(name)}.to(tl.pointer_type({memory}))"

    def loaded(self, name: str, number: int, where: str) -> str:
        dtypes = self.program.slot(name).dtype, self.program.nodes[number].dtype
        return values.widen(f"tl.load({where})", *dtypes)

    def stored(self, name: str, number: int) -> str:
        dtypes = self.program.nodes[number].dtype, self.program.slot(name).dtype
        return values.narrow(f"v{number}", *dtypes)

    def wide(self, number: int) -> str:
        return values.cast(f"v{number}", self.program.nodes[number].dtype, torch.float64)

    def start_total(self, total: str, op: str) -> None:
        self.line(f"{total} = {values.constant(REDUCTIONS[op].start, torch.float64, LANES)}")

    def take_term(self, total: str, op: str, masked: bool, squared: bool = False) -> None:
        """Take `term` into a total, lane by lane."""
        fold = OPERATIONS[REDUCTIONS[op].fold].triton
        value = f"tl.fma(term, term, {total})" if squared else fold.format(total, "term")
        self.line(f"{total} = tl.where(live, {value}, {total})" if masked else f"{total} = {value}")

    def folded(self, total: str, op: str, axis: int = 0) -> str:
        return f"fold_{REDUCTIONS[op].fold}({total}, {axis})"
