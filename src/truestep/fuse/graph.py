"""The graph in which all recordings on parameters with the same fields meet."""

from collections.abc import Sequence
from typing import Any

import torch

from truestep.fuse.structure import PARAM_FIELD, Field, Shape
from truestep.program import CELL, REDUCTIONS
from truestep.trace import Graph

_NEVER_NEGATIVE = {"abs", "sqrt", "exp", "sum_squares", "numel"}
_KEEP_SIGN = {"cast", "round", "sum", "max", "min", "sample", "add", "mul", "div", "pow"}
_KEEP_ZERO = {"cast", "round", "neg", "abs", "mul"}


class SharedGraph(Graph):
    """It outlives the step, and holds no tensor.

    Equal work gets equal node numbers. So recordings are compared by their numbers, and what was
    worked out once is looked up from then on.
    """

    def __init__(self, fields: Sequence[Field], parameter: Shape) -> None:
        """`parameter` is the shape of any one of those that it serves."""
        super().__init__(fields[PARAM_FIELD].spec.device.type)
        self._is_float64 = fields[PARAM_FIELD].spec.dtype == torch.float64
        self.calls: dict[tuple[Any, ...], Any] = {}  # the result of each `Recorder.apply`
        self.infos: dict[tuple[Any, ...], Any] = {}  # of the fields, for each parameter shape
        self.updates: dict[tuple[Any, ...], Any] = {}  # each merger of traces
        self.caught: dict[tuple[Any, ...], bool] = {}  # whether the step catches a trap's error
        self.limits: dict[tuple[int, torch.dtype], Any] = {}  # the trap for each integer
        self.items: dict[int, int] = {}  # for each node that `.item()` has read, the number's
        self._selections: dict[tuple[int, int, int], int] = {}

        self.from_data: set[int] = set()  # the nodes that come from elements, now or earlier
        self.nonnegative: set[int] = set()  # those that cannot be below 0
        # The float64 dot products whose terms may cancel, and their multiples. Nothing wider is at
        # hand to sum them in, so near 0 they have few right digits, and others than torch's.
        self.cancelling: set[int] = set()
        self.divisions_by_cancelling: set[int] = set()  # and all that is computed from those
        # For each field its node, or why it cannot be read.
        self.loads: list[int | str] = [self._load_field(field, parameter) for field in fields]

    def _load_field(self, field: Field, parameter: Shape) -> int | str:
        if field.axes is None:
            return f"it uses {field.name}, whose shape is not made of the parameter's dimensions"
        slot = field.spec.slot(field.name, parameter)
        node = self.load(slot.name, slot.dtype, slot.axes, slot.dims)
        if field.from_data:
            self.from_data.add(node)
        return node

    def node(
        self, op: str, inputs: tuple[int, ...], dtype: torch.dtype, attribute: Any = None
    ) -> int:
        node = super().node(op, inputs, dtype, attribute)
        if not self.from_data.isdisjoint(inputs):
            self.from_data.add(node)
        if (
            op in _NEVER_NEGATIVE
            or (op in _KEEP_SIGN and self.nonnegative.issuperset(inputs))
            or (op == "mul" and inputs[0] == inputs[1])
        ):
            self.nonnegative.add(node)
        if (op == "sum" and self._are_signed_products(inputs[0])) or (
            op in _KEEP_ZERO and not self.cancelling.isdisjoint(inputs)
        ):
            self.cancelling.add(node)
        if (
            op in ("div", "reciprocal") and inputs[-1] in self.cancelling
        ) or not self.divisions_by_cancelling.isdisjoint(inputs):
            self.divisions_by_cancelling.add(node)
        return node

    def _are_signed_products(self, terms: int) -> bool:
        """Whether they are the float64 products of two tensors of one shape."""
        node = self.nodes[terms]
        if node.op != "mul" or node.dtype != torch.float64 or terms in self.nonnegative:
            return False
        left, right = map(self.axes, node.inputs)
        return self._is_float64 and left == right and not left.is_scalar

    def as_scalar(self, node: int) -> int:
        """The node of a one-element tensor as a scalar. It varies if the parameter has one too."""
        return self.narrowed(node, CELL)

    def select(self, condition: int, yes: int, no: int) -> int:
        """Choose by a scalar as early as can be, so that what both sides do is done once."""
        if yes == no:
            return yes
        if (key := (condition, yes, no)) not in self._selections:
            a, b = self.nodes[yes], self.nodes[no]
            pairs = list(zip(a.inputs, b.inputs))
            alike = (a.op, a.attribute) == (b.op, b.attribute) and all(
                self.nodes[i].dtype == self.nodes[j].dtype for i, j in pairs
            )
            is_spread = self.axes(yes) is self.axes(no) and not self.axes(yes).is_scalar
            if pairs and alike and is_spread and a.op not in REDUCTIONS:
                inputs = tuple([self.select(condition, i, j) for i, j in pairs])
                self._selections[key] = self.node(a.op, inputs, a.dtype, a.attribute)
            else:
                self._selections[key] = self.apply("select", condition, yes, no)
        return self._selections[key]
