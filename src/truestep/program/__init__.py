"""The small IR in which one tensor's update is written once, and its passes.

`ir` defines a program, `axes` what its values vary over, and `operations` what it can compute.
`builder` and `generic` make programs, and `verify` checks them. Three files cut a program up, each
the parts of the one before: `calls` at its matrix products, `stages` at its folds and its rows and
columns, and `passes` at its reductions. `evaluate` computes nodes in plain torch.
"""

from truestep.program.axes import CELL, ELEMENTS, SHARED, Axes
from truestep.program.builder import Builder, chain
from truestep.program.generic import Built, Chained, GenericProgram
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
    "Built",
    "Chained",
    "GenericProgram",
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
