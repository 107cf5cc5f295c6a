"""The values of one step that are one number for each tensor, or one for all.

Those that depend only on what the host holds become Python numbers, which torch's compound
functions take as `alpha`, `value` or `weight`. The others stay on the device, and are never read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.backends.batch import Batch
from truestep.program import REDUCTIONS, SHARED, Program
from truestep.program.evaluate import Scalars, held_dtype, scalar_device, to_device

CPU = torch.device("cpu")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def known_to_host(batch: Batch) -> frozenset[int]:
    """The scalars that the host can have without waiting for a device that is still at work."""
    program = batch.program
    everything = scalar_device(batch.device) == CPU
    known: set[int] = set()
    for n, node in enumerate(program.nodes):
        if node.op == "load" or node.op in REDUCTIONS:
            here = everything or (node.op == "load" and node.attribute in batch.host_slots)
        else:
            here = known.issuperset(node.inputs)
        if here and program.axes[n].is_scalar:
            known.add(n)
    return frozenset(known)


class Leaves(NamedTuple):
    """What a step's scalars are computed from. No cycle may keep its tensors after the step."""

    program: Program
    arguments: list[float]
    tensors: Callable[[str], list[Tensor]]
    whole_sizes: Callable[[torch.device], Tensor]
    known: frozenset[int]
    totals: dict[int, Tensor]  # the reductions that have been made

    def stacked(self, name: str) -> Tensor:
        return torch.stack(list(map(zero_dim, self.tensors(name))))

    def value(self, device: torch.device, n: int) -> Tensor | float:
        node = self.program.nodes[n]
        if node.op == "argument":
            return self.arguments[self.program.arguments.index(node.attribute)]
        if node.op == "numel":
            return self.whole_sizes(device)
        if node.op != "load":
            return self.totals[n]
        if self.program.slot(node.attribute).axes is SHARED:
            return zero_dim(self.tensors(node.attribute)[0])
        cells = self.stacked(node.attribute)
        if n in self.known:
            cells = cells.to(CPU)
            bits = cells.view(_BITS[cells.element_size()])
            if bits.equal(bits[0].expand_as(bits)):
                return cells[0]
        return cells


class StepScalars:
    """A value is 0-d where it is known to be the same for all tensors, or has an entry for each."""

    def __init__(self, leaves: Leaves, device: torch.device) -> None:
        self.known, self._device = leaves.known, device
        self._count = len(leaves.program.nodes)
        self.on_host = self.on_device = Scalars(leaves.program, CPU, partial(leaves.value, CPU))
        if (place := scalar_device(device)) != CPU:
            self.on_device = Scalars(leaves.program, place, partial(leaves.value, place))

    def number(self, program: Program, n: int) -> float | list[float]:
        """A node of `program`, which is the batch's with further scalars after its own."""
        found: float | list[float] = self._value(self.on_host, program, n).tolist()
        return found

    def tensor(self, program: Program, n: int) -> Tensor:
        """The same on the elements' device."""
        device, dtype = self._device, held_dtype(program.nodes[n].dtype, self._device)
        if device != CPU and n in self.known and not self.on_host[n].ndim:
            number: Any = self.on_host[n].tolist()
            return torch.full((), number, dtype=dtype, device=device)
        return to_device(self._value(self.on_device, program, n).to(dtype), device)

    def _value(self, scalars: Scalars, program: Program, n: int) -> Tensor:
        return scalars[n] if n < self._count else scalars.further(program.nodes[n])


def zero_dim(cell: Tensor) -> Tensor:
    return cell.reshape(()) if cell.ndim else cell
