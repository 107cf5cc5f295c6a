"""What a program is: a pure function from one tensor's slots to their new values.

Every `load` sees the value from before the step, and every store takes effect after it. A node
holds float32, float64 or bool, and its inputs have the dtype that it computes in. Beside the
operations and reductions of `operations.py` there are these nodes:

    load        the slot named by `attribute`, as `compute_dtype(slot.dtype)`
    argument    the float64 host number named by `attribute`
    constant    the number `float.fromhex(attribute)`
    numel       the whole tensor's element count, as float64
    cast        its input in the node's dtype
    round       its float32 input at the nearest value of the 16-bit dtype `attribute`
    noise       float32 in [0, 1), from its input (a seed) and the element's place; see `noise.py`

A store rounds to nearest where its slot is narrower than its node.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from truestep.program.operations import REDUCTIONS

HALF_DTYPES = (torch.bfloat16, torch.float16)


class Kind(enum.Enum):
    ELEMENTS = "elements"  # a tensor of the parameter's shape
    CELL = "cell"  # one number for each parameter, such as its step count
    SHARED = "shared"  # one read-only number for all parameters, such as a tensor lr


class Slot(NamedTuple):
    """A tensor that the program reads or writes."""

    name: str
    dtype: torch.dtype
    kind: Kind


class Node(NamedTuple):
    op: str
    inputs: tuple[int, ...]
    dtype: torch.dtype
    attribute: Any = None


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the node that holds a value of `dtype`. Integers are exact up to 2**53."""
    if dtype in (torch.bool, torch.float32):
        return dtype
    return torch.float32 if dtype in HALF_DTYPES else torch.float64


@dataclass(frozen=True)
class Program:
    """Nodes in an order in which they can run, and what becomes of them.

    `results` are float64 scalars handed back to the caller, one set for each tensor. Where the
    bool scalar `skip` is true nothing is stored; it may not depend on a reduction.
    """

    slots: tuple[Slot, ...]
    nodes: tuple[Node, ...]
    stores: tuple[tuple[str, int], ...]
    results: tuple[int, ...] = ()
    skip: int | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.slots, self.nodes, self.stores, self.results, self.skip))

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> "Program":
        """A program is its own recipe: it takes the dtypes of its slots and no others."""
        return self

    @cached_property
    def slot_index(self) -> dict[str, int]:
        return {slot.name: index for index, slot in enumerate(self.slots)}

    def slot(self, name: str) -> Slot:
        return self.slots[self.slot_index[name]]

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        return tuple(node.attribute for node in self.nodes if node.op == "argument")

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.stores)

    @cached_property
    def dtypes(self) -> frozenset[torch.dtype]:
        """Those that it stores, loads or rounds to."""
        rounded = (node.attribute for node in self.nodes if node.op == "round")
        return frozenset([*(slot.dtype for slot in self.slots), *rounded])

    @cached_property
    def varies(self) -> tuple[bool, ...]:
        """For each node, whether it has a value for each element, and not one for the tensor."""
        varies: list[bool] = []
        for node in self.nodes:
            if node.op == "load":
                varies.append(self.slot(node.attribute).kind is Kind.ELEMENTS)
            elif node.op in REDUCTIONS:
                varies.append(False)
            else:
                varies.append(node.op == "noise" or any(varies[i] for i in node.inputs))
        return tuple(varies)

    def __str__(self) -> str:
        lines = [f"{s.kind.value} {s.name}: {_short(s.dtype)}" for s in self.slots]
        for index, node in enumerate(self.nodes):
            operands = [f"v{i}" for i in node.inputs]
            if node.op == "constant":
                operands.append(repr(float.fromhex(node.attribute)))
            elif node.attribute is not None:
                operands.append(_short(node.attribute))
            lines.append(f"v{index}: {_short(node.dtype)} = {node.op}({', '.join(operands)})")
        if self.skip is not None:
            lines.append(f"skip if v{self.skip}")
        lines += [f"{name} <- v{index}" for name, index in self.stores]
        lines += [f"result v{index}" for index in self.results]
        return "\n".join(lines)


def _short(value: object) -> str:
    return str(value).removeprefix("torch.")
