"""Trying kernels on small scratch tensors, beside the program's definition, before any real one."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import Batch, Walk
from truestep.backends.triton import branches
from truestep.backends.triton.kernels import Kernels, Pipeline
from truestep.backends.triton.reference import evaluate
from truestep.backends.triton.tables import CHUNK, LEAST_SEGMENT
from truestep.program import CODE_DTYPES, Program, Slot

_GAP = 48  # untouched elements after each tensor
_TORCH_NAMES = {"sum": "sum", "max": "amax", "min": "amin"}


class _Member(NamedTuple):
    """A scratch tensor's size, and how the slots lie that need not be dense."""

    size: int
    before: int = 16  # untouched elements, which decide the alignment
    written: Walk | None = None
    read: Walk | None = None
    accumulated: Walk | None = None
    inputs: branches.Inputs = {}  # in place of ordinary numbers


def _members(program: Program, strided: bool, generator: torch.Generator) -> list[_Member]:
    gapped, stepped = Walk((7, 3), (7, 2)), Walk((9, 8), (1, 9), 3, 2)
    # Aligned and over two chunks, with sums of rows; unaligned, with sums of columns; and empty.
    members = [
        _Member(CHUNK + 64, accumulated=Walk((CHUNK // 64 + 1, 64), (1, 0))),
        _Member(31 * 35, before=17, accumulated=Walk((31, 35), (0, 1))),
        _Member(0),
    ]
    if strided:
        members += [_Member(21, 16, gapped, gapped), _Member(21, read=stepped)]
        members += [_Member(21, read=Walk((7, 3), strides)) for strides in ((1, 0), (0, 1))]
    if any(slot.reduction for slot in program.slots):
        for walk in (Walk((2, LEAST_SEGMENT + 3), (1, 0)), Walk((2, 3, 2, 4), (1, 0, 2, 0))):
            members.append(_Member(math.prod(walk.sizes), accumulated=walk))
    return members + [
        _Member(branches.SIZE, inputs=each) for each in branches.cover(program, generator)
    ]


def difference(kernels: Kernels, device: torch.device) -> str | None:
    """What the kernels get wrong on this device, if anything. It waits for the device."""
    program, strided = kernels.source.program, kernels.source.strided
    generator = torch.Generator("cpu").manual_seed(0)
    with torch.device("cpu"):
        members = _members(program, bool(strided), generator)
        scratch = [
            _Scratch(slot, members, generator, slot.name in strided, slot.name in program.written)
            for slot in program.slots
        ]
        arguments = branches.draw(generator, torch.float64, len(members), len(program.arguments))
        for r, member in enumerate(members):
            for k, name in enumerate(program.arguments if member.inputs else ()):
                arguments[r, k] = member.inputs["argument", name]

    sizes = np.array([member.size for member in members])
    walks = {(r, k): walk for k, each in enumerate(scratch) for r, walk in each.walks.items()}
    batch = Batch(
        program, device, sizes, sizes * 0, sizes, np.arange(len(members)), walks, frozenset()
    )
    tried = [each.memory.to(device, copy=True) for each in scratch]
    addresses = [each.addresses(memory) for each, memory in zip(scratch, tried)]
    pointers = np.array(addresses, dtype=np.int64).reshape(-1, len(members)).T
    results = Pipeline(kernels, batch).run(pointers, arguments.numpy())

    with torch.device("cpu"):
        expected = [
            _step(program, scratch, r, member.size, arguments[r])
            for r, member in enumerate(members)
        ]
        for each, memory in zip(scratch, tried):
            if fault := each.fault(memory.cpu(), _tolerance(program, each.slot.dtype)):
                return fault
        tolerance = _tolerance(program, torch.float64)
        for found, wanted in zip([] if results is None else results.cpu(), expected):
            if wanted is not None and not _agree(found, wanted, tolerance):
                return "its reductions differ from plain torch's"
    return None


def _step(
    program: Program, scratch: list["_Scratch"], member: int, size: int, arguments: Tensor
) -> Tensor | None:
    """Change a member's scratch memory as the kernels should. Returns any results that are due."""
    inputs = {("load", each.slot.name): each.memory[each.indices[member]][None] for each in scratch}
    inputs |= {("argument", name): x.view(1, 1) for name, x in zip(program.arguments, arguments)}
    values, unspecified = evaluate(program, inputs, size)
    if program.skip is not None and values[program.skip]:
        return None
    for name, number in program.stores:
        scratch[program.slot_index[name]].store(member, values[number][0], unspecified[number][0])
    if not program.results or any(unspecified[number].any() for number in program.results):
        return None
    return torch.cat([values[number][0] for number in program.results])


class _Scratch:
    """A slot's memory for all members, with room between them."""

    def __init__(
        self,
        slot: Slot,
        members: list[_Member],
        generator: torch.Generator,
        strided: bool,
        written: bool,
    ) -> None:
        self.slot = slot
        self.walks: dict[int, Walk] = {}
        self.indices: list[Tensor] = []  # of each element, for each member
        self._starts: list[int] = []
        end = 0
        for r, member in enumerate(members):
            walk = (
                member.accumulated if slot.reduction else member.written if written else member.read
            )
            offsets = torch.arange(1 if slot.axes.is_scalar else member.size) // slot.block
            if walk and (strided or slot.reduction):
                self.walks[r], offsets = walk, _offsets(walk, member.size)
            self._starts.append(end + member.before)
            self.indices.append(self._starts[-1] + offsets)
            end += (member.before + (int(offsets.max()) if member.size else 0) + _GAP) // 16 * 16
        self.memory = branches.draw(generator, slot.dtype, end)
        for member, index in zip(members, self.indices):
            if member.inputs:
                self.memory[index] = member.inputs["load", slot.name][0]
        self._unspecified = torch.zeros(end, dtype=torch.bool)

    def addresses(self, memory: Tensor) -> list[int]:
        return [memory.data_ptr() + start * memory.element_size() for start in self._starts]

    def store(self, member: int, values: Tensor, unspecified: Tensor) -> None:
        index = self.indices[member]
        if values.is_floating_point() and not self.slot.dtype.is_floating_point:
            unspecified = unspecified | ~values.isfinite()
        self._unspecified[index[unspecified.expand(len(index))]] = True
        values = values.to(self.slot.dtype).expand(len(index))
        if self.slot.reduction:
            self.memory.scatter_reduce_(0, index, values, _TORCH_NAMES[self.slot.reduction])
        else:
            self.memory[index] = values

    def fault(self, found: Tensor, tolerance: float) -> str | None:
        outside = torch.ones_like(self._unspecified).index_fill_(0, torch.cat(self.indices), False)
        if not torch.equal(found[outside], self.memory[outside]):
            return f"it wrote outside {self.slot.name!r}"
        for index in self.indices:
            index = index[~self._unspecified[index]]
            if not _agree(found[index], self.memory[index], tolerance):
                return f"its {self.slot.name!r} differs from plain torch's"
        return None


def _offsets(walk: Walk, size: int) -> Tensor:
    reach = 1 + sum(count * stride for count, stride in zip(walk.sizes, walk.strides))
    every = torch.arange(reach).as_strided(walk.sizes, walk.strides).flatten()
    return every[walk.first :: walk.step][:size]


def _tolerance(program: Program, dtype: torch.dtype) -> float:
    """This looks for a miscompilation, not for the last bit, in which libraries differ."""
    dtypes = {dtype, *(node.dtype for node in program.nodes)}
    dtypes |= {node.attribute for node in program.nodes if node.op == "round"}
    coarsest = max(
        torch.finfo(each).eps for each in {torch.float64, *dtypes} if each.is_floating_point
    )
    return max(2 * coarsest, min(coarsest**0.5 / 16, 1e-4))


def _agree(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    # A last bit can move a code to its neighbour, or show in the low half of a split master.
    slack = (1 if found.element_size() == 1 else 16) if found.dtype in CODE_DTYPES else tolerance
    close = torch.isclose(found.double(), wanted.double(), tolerance, slack, equal_nan=True)
    # It can also tip a sign or a threshold, in a rare element.
    return int((~close).sum()) <= len(close) // 1000
