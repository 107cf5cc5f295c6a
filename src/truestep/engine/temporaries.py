"""The small tensors that carry values from one stage to the next."""

from collections.abc import Sequence

import numpy as np
import torch

from truestep.backends import GENERATED
from truestep.backends.batch import WARM_UP, Integers
from truestep.engine.capture import refuse_capture
from truestep.engine.job import Job
from truestep.engine.members import Members
from truestep.program import cut
from truestep.program.evaluate import held_dtype, scalar_device


class Temporaries:
    """Each is one buffer, with the parameters' parts end to end, or one number for them all.

    Kernels also get a copy here of each shared slot that lies on another accelerator.
    """

    def __init__(self, members: Members, jobs: Sequence[Job]) -> None:
        fit, stages = members.fit, cut(members.fit.program)
        if stages.counts:  # They are copied from ordinary host memory, which CUDA cannot capture.
            refuse_capture(f"the sizes of its reductions have yet to be uploaded. {WARM_UP}")
        self.buffers: dict[str, torch.Tensor] = {}
        self.mirrored = sorted(fit.remote_slots) if members.backend in GENERATED else []
        self._sizes = {name: members.sizes(slot.axes) for name, slot in stages.temporaries.items()}
        self._cells = {name for name, slot in stages.temporaries.items() if slot.axes.is_scalar}
        self._parts: dict[str, list[torch.Tensor]] = {}
        device, for_scalars = fit.device, scalar_device(fit.device)
        with torch.inference_mode(False):  # A later step may run outside it.
            for name, slot in stages.temporaries.items():
                place = for_scalars if slot.axes.is_scalar else device
                size = int(self._sizes[name].sum())
                self.buffers[name] = torch.zeros(
                    size, dtype=held_dtype(slot.dtype, place), device=place
                )
            for name, axes in stages.counts.items():
                self.buffers[name].copy_(torch.from_numpy(members.whole_counts(jobs, axes)))
            for name in stages.folds:
                self.buffers[name] = torch.zeros((), dtype=torch.float64, device=for_scalars)
            for name in self.mirrored:
                dtype = fit.program.slot(name).dtype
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
