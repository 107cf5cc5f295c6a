"""Trying kernels on small scratch tensors, beside plain torch on the CPU, before any real one."""

from dataclasses import replace

import numpy as np
import torch

from truestep.backends.batch import Batch, Operands, Walk
from truestep.backends.foreach import Sliced
from truestep.backends.triton.kernels import Kernels, Pipeline
from truestep.backends.triton.tables import BLOCK, CHUNK
from truestep.program import ELEMENTS, SHARED, Program, Slot

# Each row's elements, and the untouched ones before them: aligned and over two chunks, unaligned,
# empty, and tiny. The last row is the one that is strided.
_ROWS = ((CHUNK + 5, 16), (BLOCK + 3, 17), (0, 16), (21, 16))
_WALK = Walk((7, 3), (7, 2))
_AFTER = 48


def difference(kernels: Kernels, device: torch.device) -> str | None:
    """What the kernels get wrong on this device, if anything. It waits for the device."""
    program, strided = kernels.source.program, kernels.source.strided
    generator = torch.Generator("cpu").manual_seed(0)
    sizes = np.array([size for size, _ in _ROWS])
    walks = {(len(_ROWS) - 1, program.slot_index[name]): _WALK for name in strided}
    batch = Batch(program, device, sizes, sizes * 0, sizes, sizes * 0, walks, frozenset())
    arguments = _draw(generator, torch.float64, len(program.arguments)).numpy()[None]

    plain = {slot: _Scratch(slot, generator, slot.name in strided) for slot in program.slots}
    tried = {slot: scratch.memory.to(device, copy=True) for slot, scratch in plain.items()}
    addresses = [plain[slot].addresses(memory) for slot, memory in tried.items()]
    pointers = np.array(addresses, dtype=np.int64).reshape(-1, len(_ROWS)).T
    results = Pipeline(kernels, batch).run(pointers, arguments)

    dense = replace(batch, device=torch.device("cpu"), walks={})
    columns = {slot.name: scratch.gather() for slot, scratch in plain.items()}
    expected = Sliced(dense).run(Operands(pointers, arguments.tolist(), columns.__getitem__, None))

    for slot, scratch in plain.items():
        found = tried[slot].cpu()
        if not torch.equal(found[scratch.outside], scratch.memory[scratch.outside]):
            return f"it wrote outside {slot.name!r}"
        tolerance = _tolerance(program, slot.dtype)
        for index, wanted in zip(scratch.indices, columns[slot.name]):
            if not _agree(found[index], wanted, tolerance):
                return f"its {slot.name!r} differs from plain torch's"
    if results is not None and expected is not None and program.skip is None:
        tolerance = _tolerance(program, torch.float64)
        if not all(_agree(*pair, tolerance) for pair in zip(results.cpu(), expected)):
            return "its reductions differ from plain torch's"
    return None


class _Scratch:
    """A slot's memory for all rows, with room between them."""

    def __init__(self, slot: Slot, generator: torch.Generator, strided: bool) -> None:
        self.indices: list[torch.Tensor] = []
        self._starts: list[int] = []
        end = 0
        for row, (size, before) in enumerate(_ROWS):
            offsets = torch.arange(size if slot.axes is ELEMENTS else 1, device="cpu")
            if strided and row == len(_ROWS) - 1:
                offsets = torch.arange(size + _AFTER, device="cpu").as_strided(*_WALK).flatten()
            self._starts.append(16 if slot.axes is SHARED else end + before)
            self.indices.append(self._starts[-1] + offsets)
            end += (before + len(offsets) + _AFTER) // 16 * 16
        self.memory = _draw(generator, slot.dtype, end)
        self.outside = torch.ones(end, dtype=torch.bool, device="cpu")
        self.outside[torch.cat(self.indices)] = False

    def addresses(self, memory: torch.Tensor) -> list[int]:
        return [memory.data_ptr() + start * memory.element_size() for start in self._starts]

    def gather(self) -> list[torch.Tensor]:
        return [self.memory[index] for index in self.indices]


def _draw(generator: torch.Generator, dtype: torch.dtype, count: int) -> torch.Tensor:
    """Numbers that are valid as a moment, a decay or a step size, and make a step large."""
    values = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu") * 0.6 + 0.3
    if dtype == torch.bool:
        return values > 0.6
    return (values if dtype.is_floating_point else values * 10).to(dtype)


def _tolerance(program: Program, dtype: torch.dtype) -> float:
    """This looks for a miscompilation, not for the last bit, in which libraries differ."""
    dtypes = {dtype, *(node.dtype for node in program.nodes)}
    dtypes |= {node.attribute for node in program.nodes if node.op == "round"}
    coarsest = max(
        torch.finfo(each).eps for each in {torch.float64, *dtypes} if each.is_floating_point
    )
    return max(2 * coarsest, min(coarsest**0.5 / 16, 1e-4))


def _agree(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    found, wanted = found.double(), wanted.double()
    close = torch.isclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    # A last bit can tip a sign or a threshold, in a rare element.
    return int((~close).sum()) <= len(close) // 1000
