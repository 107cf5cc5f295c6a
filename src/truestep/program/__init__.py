"""The small IR in which one tensor's update is written once, and its passes."""

from truestep.program.builder import Builder, chain
from truestep.program.ir import Kind, Node, Program, Slot, held_as
from truestep.program.operations import OPERATIONS, REDUCTIONS
from truestep.program.passes import Pass, Schedule, schedule

__all__ = [
    "OPERATIONS",
    "REDUCTIONS",
    "Builder",
    "Kind",
    "Node",
    "Pass",
    "Program",
    "Schedule",
    "Slot",
    "chain",
    "held_as",
    "schedule",
]
