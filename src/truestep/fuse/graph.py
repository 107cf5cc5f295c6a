"""The graph in which all recordings on parameters with the same fields meet."""

from collections.abc import Sequence
from typing import Any

import torch

from truestep.fuse.structure import PARAM_FIELD, Field
from truestep.program import ELEMENTS, REDUCTIONS
from truestep.trace import Graph

_NEVER_NEGATIVE = {"abs", "sqrt", "exp", "sum_squares", "numel"}
_KEEP_SIGN = {"cast", "round", "sum", "max", "min", "add", "mul", "div", "pow"}


class SharedGraph(Graph):
    """It outlives the step, and holds no tensor.

    Equal work gets equal node numbers. So recordings are compared by their numbers, and what was
    worked out once is looked up from then on.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__(fields[PARAM_FIELD].spec.device.type)
        self.calls: dict[tuple[Any, ...], Any] = {}  # the result of each `Recorder.apply`
        self.infos: dict[tuple[Any, ...], Any] = {}  # of the fields, for each parameter shape
        self.updates: dict[tuple[Any, ...], Any] = {}  # each merger of traces
        self.caught: dict[tuple[Any, ...], bool] = {}  # whether the step catches a trap's error
        self.limits: dict[tuple[int, torch.dtype], Any] = {}  # the trap for each integer
        self.items: dict[int, int] = {}  # for each node that `.item()` has read, the number's

        self.varying: set[int] = set()  # the nodes with a value for each element
        self.from_data: set[int] = set()  # those that come from elements, at this step or before
        self.nonnegative: set[int] = set()  # those that cannot be below 0
        # For each field its node, or why it cannot be read.
        self.loads: list[int | str] = list(map(self._load_field, fields))

    def _load_field(self, field: Field) -> int | str:
        if field.axes is None:
            return f"it uses {field.name}, which has neither the parameter's shape nor one element"
        node = self.load(field.name, field.spec.dtype, field.axes)
        if field.axes is ELEMENTS:
            self.varying.add(node)
        if field.from_data:
            self.from_data.add(node)
        return node

    def node(
        self, op: str, inputs: tuple[int, ...], dtype: torch.dtype, attribute: Any = None
    ) -> int:
        node = super().node(op, inputs, dtype, attribute)
        if op not in REDUCTIONS and not self.varying.isdisjoint(inputs):
            self.varying.add(node)
        if not self.from_data.isdisjoint(inputs):
            self.from_data.add(node)
        if (
            op in _NEVER_NEGATIVE
            or (op in _KEEP_SIGN and self.nonnegative.issuperset(inputs))
            or (op == "mul" and inputs[0] == inputs[1])
        ):
            self.nonnegative.add(node)
        return node

    def as_scalar(self, node: int) -> int:
        """The node of a one-element tensor as a scalar. It varies if the parameter has one too."""
        if node not in self.varying:
            return node
        only = self.reduce("max", self.convert(node, torch.float64))
        return self.convert(only, self.nodes[node].dtype)
