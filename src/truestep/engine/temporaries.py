"""The small tensors that carry values from one stage to the next."""

from collections.abc import Callable

import numpy as np
import torch

from truestep.backends.batch import Integers
from truestep.engine.binding import Binding
from truestep.program import Axes
from truestep.program.evaluate import held_dtype, scalar_device
from truestep.program.stages import Stages


class Temporaries:
    """Each is one buffer, with the parameters' parts end to end, or one number for them all.

    Kernels also get a copy here of each shared slot that lies on another accelerator.
    """

    def __init__(
        self, stages: Stages, binding: Binding, sizes: Callable[[Axes], Integers], mirrors: bool
    ) -> None:
        self.buffers: dict[str, torch.Tensor] = {}
        self.mirrored = sorted(binding.remote_slots) if mirrors else []
        self._sizes = {name: sizes(slot.axes) for name, slot in stages.temporaries.items()}
        self._cells = {name for name, slot in stages.temporaries.items() if slot.axes.is_scalar}
        self._parts: dict[str, list[torch.Tensor]] = {}
        device, for_scalars = binding.device, scalar_device(binding.device)
        with torch.inference_mode(False):  # A later step may run outside it.
            for name, slot in stages.temporaries.items():
                place = for_scalars if slot.axes.is_scalar else device
                size = int(self._sizes[name].sum())
                self.buffers[name] = torch.zeros(
                    size, dtype=held_dtype(slot.dtype, place), device=place
                )
            for name in stages.folds:
                self.buffers[name] = torch.zeros((), dtype=torch.float64, device=for_scalars)
            for name in self.mirrored:
                dtype = binding.program.slot(name).dtype
                self.buffers[name] = torch.zeros((), dtype=dtype, device=device)
        self.on_host = {name for name, each in self.buffers.items() if each.device != device}

    def pointers(self, name: str) -> Integers:
        """The address of each parameter's part."""
        buffer, sizes = self.buffers[name], self._sizes.get(name, np.zeros(1, dtype=np.int64))
        return buffer.data_ptr() + (np.cumsum(sizes) - sizes) * buffer.element_size()

    def parts(self, name: str, count: int) -> list[torch.Tensor]:
        """Each parameter's part: a vector, or 0-d if it is a cell."""
        buffer = self.buffers[name]
        if name not in self._sizes:
            return [buffer] * count
        if name not in self._parts:
            ends = np.cumsum(self._sizes[name]).tolist()
            parts = [buffer[start:end] for start, end in zip([0, *ends], ends)]
            self._parts[name] = [x[0] for x in parts] if name in self._cells else parts
        return self._parts[name]
