"""What a recording knows about each stand-in: whose it is, and which node it holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from truestep.fuse.forms import Form, Shape
from truestep.program import REDUCTIONS, Kind
from truestep.trace import Graph

NUMBER, ZERO_DIM, DIMENSIONED = 0, 1, 2  # `Rank`, as plain ints for the sake of speed


class Fixed(NamedTuple):
    """An argument that shapes the program, such as a norm's order, and is not passed to it."""

    value: Any
    kind: type


def fixed(value: Any) -> Fixed:
    return Fixed(value, type(value))


class Ledger(Graph):
    """All that has ever been recorded on parameters of one form.

    Equal work gets equal node numbers, so recordings are compared by their numbers, and a call
    that was lowered once costs a look-up in `calls` from then on.
    """

    def __init__(self, form: Form) -> None:
        super().__init__(form.entries[0].build.device.type)
        self.calls: dict[tuple[Any, ...], tuple[int, torch.dtype]] = {}
        self.updates: dict[Any, Any] = {}
        self.items: set[int] = set()  # the nodes that have been read as Python numbers
        # Whether the step catches the error for which a node tests, on the path with some mark.
        self.caught: dict[tuple[int, str], bool] = {}
        self.loads: list[int | str] = [
            self.load(entry.name, entry.build.dtype, entry.kind)
            if entry.kind
            else f"it uses {entry.name}, which has neither the parameter's shape nor one element"
            for entry in form.entries
        ]
        self._floats = {entry.name for entry in form.entries if entry.is_float}
        self._traits: list[tuple[bool, bool]] = []

    def varies(self, node: int) -> bool:
        """Whether a node has a value for each element."""
        return self._traits_of(node)[0]

    def is_measured(self, node: int) -> bool:
        """Whether a node comes from the elements, at this step or, as a float, at an earlier."""
        return self._traits_of(node)[1]

    def _traits_of(self, node: int) -> tuple[bool, bool]:
        traits = self._traits
        for op, inputs, _, name in self.nodes[len(traits) : node + 1]:
            if op == "load":
                varies = self.slots[name].kind is Kind.ELEMENTS
                traits.append((varies, varies or name in self._floats))
            else:
                varies = op not in REDUCTIONS and any(traits[i][0] for i in inputs)
                traits.append((varies, any(traits[i][1] for i in inputs)))
        return traits[node]

    def settled(self, node: int) -> int:
        """The one element of a tensor as a scalar, which it is not where the parameter has one."""
        if not self.varies(node):
            return node
        only = self.reduce("max", self.convert(node, torch.float64))
        return self.convert(only, self.nodes[node].dtype)


class Box:
    """A tensor's memory, which its aliases share. A str in `node` says why it cannot be read."""

    __slots__ = ("contiguous", "doubts", "entry", "node")

    def __init__(self, node: Any, contiguous: bool, entry: int | None = None) -> None:
        self.node = node
        self.contiguous = contiguous
        self.entry = entry  # which tensor from before the step it is
        self.doubts: list[Box] | None = None  # boxes that may be the same memory, itself among them


class Row:
    """One parameter in one run of the step, which takes the branches that `script` names."""

    __slots__ = (
        *(
            "boxes",
            "doubts",
            "forks",
            "grad",
            "grad_was_tracked",
            "has_views",
            "identity",
            "ledger",
            "mark",
            "numel",
        ),
        *("scalars", "script", "shape", "traps"),
    )

    def __init__(self, ledger: Ledger, shape: Shape, numel: int, script: Sequence[bool]) -> None:
        self.ledger = ledger
        self.shape = shape
        self.numel = numel
        self.script = script
        self.forks: dict[int, bool] = {}  # each condition's node, and the branch taken
        self.mark = ""  # the branches taken so far
        self.scalars: list[float] = []
        self.traps: list[tuple[int, type[Exception], str]] = []  # where Python would raise
        self.boxes: list[Box] = []  # for each entry
        self.doubts: list[list[Box]] = []  # emptied after the run, for each is a cycle
        self.grad_was_tracked = False
        self.has_views = False
        self.identity = 0  # the `id` of the parameter, or of its stand-in
        self.grad: torch.Tensor | None = None

    def argument(self, index: int) -> str:
        """The name of a scalar. Two branches pass different scalars in the same places."""
        return f"{self.mark}#{index}"


class Symbol:
    """`spread` says that it has the parameter's elements, and not just one."""

    __slots__ = ("box", "device", "dtype", "rank", "row", "shape", "spread", "tracked")

    def __init__(
        self,
        row: Row,
        box: Box,
        dtype: torch.dtype,
        device: torch.device,
        shape: Shape,
        rank: int,
        spread: bool,
    ) -> None:
        self.row = row
        self.box = box
        self.dtype = dtype
        self.device = device
        self.shape = shape
        self.rank = rank
        self.spread = spread
        self.tracked = False  # whether autograd would record what is done to it
