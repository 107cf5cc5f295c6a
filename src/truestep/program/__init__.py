"""The small IR in which one tensor's update is written once, and its passes.

`ir` defines a program, and `operations` is the table of what it can compute. `builder` makes and
chains programs, `passes` cuts one at its reductions, and `evaluate` computes it in plain torch.
"""

from truestep.program.axes import CELL, ELEMENTS, SHARED, Axes
from truestep.program.builder import Builder, chain
from truestep.program.ir import BLOCK, CODE_DTYPES, HALF_DTYPES, Node, Program, Slot, compute_dtype
from truestep.program.operations import OPERATIONS, REDUCTIONS
from truestep.program.passes import Pass, Schedule, schedule
from truestep.program.stages import cut
from truestep.program.verify import verify

__all__ = [
    "BLOCK",
    "CELL",
    "CODE_DTYPES",
    "ELEMENTS",
    "HALF_DTYPES",
    "OPERATIONS",
    "REDUCTIONS",
    "SHARED",
    "Axes",
    "Builder",
    "Node",
    "Pass",
    "Program",
    "Schedule",
    "Slot",
    "chain",
    "compute_dtype",
    "cut",
    "schedule",
    "verify",
]
