"""The values of one step that are one number for each tensor, or one for all.

Those that depend only on what the host holds become Python numbers, which torch's compound
functions take as `alpha`, `value` or `weight`. The others stay on the device, and are never read.
"""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from truestep.backends.batch import Batch, Operands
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


class StepScalars:
    """A value is 0-d where it is known to be the same for all tensors, or has an entry for each."""

    def __init__(
        self,
        batch: Batch,
        operands: Operands,
        tensors: Callable[[str], list[Tensor]],
        known: frozenset[int],
        whole_sizes: Callable[[torch.device], Tensor],
    ) -> None:
        self.known = known
        self.totals: dict[int, Tensor] = {}  # the reductions that have been made
        self._batch, self._operands, self._tensors = batch, operands, tensors
        self._whole_sizes = whole_sizes
        self.on_host = Scalars(batch.program, CPU, partial(self._leaf, CPU))

    @cached_property
    def on_device(self) -> Scalars:
        device = scalar_device(self._batch.device)
        if device == CPU:
            return self.on_host
        return Scalars(self._batch.program, device, partial(self._leaf, device))

    def number(self, program: Program, n: int) -> float | list[float]:
        """A node of `program`, which is the batch's with further scalars after its own."""
        found: float | list[float] = self._value(self.on_host, program, n).tolist()
        return found

    def tensor(self, program: Program, n: int) -> Tensor:
        """The same on the elements' device."""
        device, node = self._batch.device, program.nodes[n]
        dtype = held_dtype(node.dtype, device)
        if device != CPU and n in self.known and not self.on_host[n].ndim:
            return torch.full((), self.on_host[n].tolist(), dtype=dtype, device=device)
        return to_device(self._value(self.on_device, program, n).to(dtype), device)

    def stacked(self, name: str) -> Tensor:
        return torch.stack(list(map(zero_dim, self._tensors(name))))

    def _value(self, scalars: Scalars, program: Program, n: int) -> Tensor:
        return (
            scalars[n] if n < len(self._batch.program.nodes) else scalars.further(program.nodes[n])
        )

    def _leaf(self, device: torch.device, n: int) -> Tensor | float:
        program = self._batch.program
        node = program.nodes[n]
        if node.op == "argument":
            return self._operands.arguments[0][program.arguments.index(node.attribute)]
        if node.op == "numel":
            return self._whole_sizes(device)
        if node.op != "load":
            return self.totals[n]
        if program.slot(node.attribute).axes is SHARED:
            return zero_dim(self._tensors(node.attribute)[0])
        cells = self.stacked(node.attribute)
        if n in self.known:
            cells = cells.to(CPU)
            bits = cells.view(_BITS[cells.element_size()])
            if bits.equal(bits[0].expand_as(bits)):
                return cells[0]
        return cells


def zero_dim(cell: Tensor) -> Tensor:
    return cell.reshape(()) if cell.ndim else cell
