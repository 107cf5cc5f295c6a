"""What a program is: a pure function from one tensor's slots to their new values.

Every `load` sees the value from before the step, and every store takes effect after it. A node
holds float32, float64, int32 or bool, and its inputs have the dtype that it computes in. Beside the
operations and reductions of `operations.py` there are these nodes:

    load        the slot named by `attribute`, as `compute_dtype(slot.dtype)`
    argument    the float64 host number named by `attribute`
    constant    the number `float.fromhex(attribute)`
    numel       how many places the axes `attribute` have in the whole tensor, as float64
    sample      its input at every `attribute`-th element of the flattened parameter
    fold        its input combined over all parameters whose programs have a fold with the same
                `attribute`, which is the name of a reduction and a key
    call        a torch function of its first input as a matrix; see `calls.py`
    cast        its input in the node's dtype; a float must be within an int32's range
    bitcast     the bits of its float32 input as an int32, or the other way round
    place       int32: the low bits of the element's index in the whole tensor, counted in the
                order in which the elements are visited
    block_max   for each element, the largest of its int32 input over the element's block
    round       its float32 input at the nearest value of the 16-bit dtype `attribute`

A reduction's `attribute` is the axes that it runs over and those that it keeps. It is None for the
usual reduction, from all elements to one number, and so is `numel`'s for all elements.

A store rounds to nearest where its slot is narrower than its node. A slot of one of the
`CODE_DTYPES` may also be loaded as an int32, and be given one, of which it keeps the low bits.

A block is `BLOCK` consecutive elements, and a tensor's last one may be shorter. A program with
blocks visits the elements in row-major order, and any other in that of the parameter's memory.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from truestep.program.axes import CELL, ELEMENTS, SHARED, Axes
from truestep.program.operations import REDUCTIONS

HALF_DTYPES = (torch.bfloat16, torch.float16)
CODE_DTYPES = (torch.int8, torch.uint8, torch.int16)
BLOCK = 64

Dims = tuple[tuple[int, ...], ...]


class Slot(NamedTuple):
    """A tensor that the program reads or writes.

    Its shape is the parameter's, with a 1 for each dimension that `axes` lack. `dims` gives it
    another: for each of its own dimensions, those of the parameter that are merged in it.

    Only a stage has slots with a `reduction`. What is stored there is combined with what they hold.

    With `block=BLOCK` it is a vector with an entry for each block. A load gives each element its
    block's entry, and a store is given a value that is the same throughout each block.
    """

    name: str
    dtype: torch.dtype
    axes: Axes
    dims: Dims | None = None
    reduction: str | None = None
    block: int = 1

    @property
    def has_own_shape(self) -> bool:
        """Whether its tensor is neither one number nor shaped like the parameter."""
        is_alike = self.axes is ELEMENTS and self.dims is None and self.block == 1
        return not (is_alike or self.axes.is_scalar)

    def merged(self, ndim: int) -> Dims:
        return tuple((d,) for d in range(ndim)) if self.dims is None else self.dims

    def shape(self, parameter: Sequence[int], start: int = 0) -> tuple[int, ...]:
        if self.block > 1:
            return (-(-math.prod(parameter) // self.block),)
        sizes = self.axes.shape(parameter, start)
        if self.dims is None or self.axes.is_scalar or self.axes.step > 1:
            return sizes
        return tuple(math.prod(sizes[d] for d in merged) for merged in self.dims)


class Node(NamedTuple):
    op: str
    inputs: tuple[int, ...]
    dtype: torch.dtype
    attribute: Any = None

    @property
    def span(self) -> tuple[Axes, Axes]:
        """The axes that a reduction runs over, and those that it keeps."""
        return self.attribute or (ELEMENTS, CELL)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the node that holds a value of `dtype`. Integers are exact up to 2**53."""
    if dtype in (torch.bool, torch.float32):
        return dtype
    return torch.float32 if dtype in HALF_DTYPES else torch.float64


@dataclass(frozen=True)
class Program:
    """Nodes in an order in which they can run, and what becomes of them.

    `results` are float64 scalars handed back to the caller, one set for each tensor. Where the
    bool scalar `skip` is true nothing is stored; it depends on reductions through folds only.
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
        """As a `GenericProgram`, it takes the dtypes of its slots and no others."""
        return self

    @cached_property
    def slot_index(self) -> dict[str, int]:
        return {slot.name: index for index, slot in enumerate(self.slots)}

    @cached_property
    def named_slots(self) -> Mapping[str, Slot]:
        return {slot.name: slot for slot in self.slots}

    def slot(self, name: str) -> Slot:
        return self.named_slots[name]

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        return tuple(node.attribute for node in self.nodes if node.op == "argument")

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.stores)

    @cached_property
    def dtypes(self) -> frozenset[torch.dtype]:
        """The dtypes that it stores, loads or rounds to."""
        rounded = (node.attribute for node in self.nodes if node.op == "round")
        return frozenset([*(slot.dtype for slot in self.slots), *rounded])

    @cached_property
    def has_blocks(self) -> bool:
        has_slots = any(slot.block > 1 for slot in self.slots)
        return has_slots or any(node.op == "block_max" for node in self.nodes)

    @cached_property
    def by_block(self) -> tuple[bool, ...]:
        """For each node, whether it has one value for each block, and not for each element."""
        found: list[bool] = []
        for node, axes in zip(self.nodes, self.axes):
            if node.op == "load":
                found.append(self.slot(node.attribute).block > 1)
            else:
                varying = [found[i] for i in node.inputs if not self.axes[i].is_scalar]
                is_derived = bool(varying) and all(varying) and axes is ELEMENTS
                found.append(node.op == "block_max" or is_derived)
        return tuple(found)

    @cached_property
    def axes(self) -> tuple[Axes, ...]:
        """For each node, what its value varies over."""
        found: list[Axes] = []
        for node in self.nodes:
            found.append(axes_of(node, found, self.named_slots))
        return tuple(found)

    @cached_property
    def _named_axes(self) -> frozenset[Axes]:
        named = [*self.axes, *(slot.axes for slot in self.slots)]
        named += [node.span[0] for node in self.nodes if node.op in REDUCTIONS]
        named += [node.attribute for node in self.nodes if node.op == "numel" and node.attribute]
        return frozenset(named)

    @cached_property
    def dimension_counts(self) -> frozenset[int]:
        """The number of dimensions that a parameter must have; empty where any will do."""
        return frozenset(len(axes.kept) for axes in self._named_axes if axes.kept)

    @cached_property
    def samples(self) -> frozenset[Axes]:
        """The axes of each `flatten()[::k]` that it takes, keeps or counts."""
        return frozenset(axes for axes in self._named_axes if axes.step > 1)

    def __str__(self) -> str:
        lines = [f"{s.axes} {s.name}: {_short(s.dtype)}" for s in self.slots]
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


_FIXED_AXES = dict(numel=CELL, fold=SHARED, place=ELEMENTS, block_max=ELEMENTS, call=ELEMENTS)


def axes_of(node: Node, earlier: Sequence[Axes], slots: Mapping[str, Slot]) -> Axes:
    """What a node varies over, given that for the nodes before it."""
    if node.op == "load":
        return slots[node.attribute].axes
    if node.op in REDUCTIONS:
        return node.span[1]
    if node.op == "sample":
        return Axes.sampled(node.attribute)
    return _FIXED_AXES.get(node.op) or reduce(or_, [earlier[i] for i in node.inputs], SHARED)


def _short(value: object) -> str:
    return str(value).removeprefix("torch.")
