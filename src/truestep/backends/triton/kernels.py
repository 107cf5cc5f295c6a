"""Generated source as Triton functions, and the order in which they are launched."""

import hashlib
import linecache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra import libdevice

from truestep.backends.batch import Batch, Combine, Integers
from truestep.backends.triton import device, uploads
from truestep.backends.triton.codegen import Source
from truestep.backends.triton.tables import MEMBERS, Table
from truestep.backends.triton.writer import Kernel, Role

# Triton unloads a kernel that Python collects, which it may do at any time. A graph may still run
# that kernel, and a capture does not survive an unloading, not even that of a rejected kernel.
_kept: list["Kernels"] = []

_MOST_PARTIALS_KEPT = 1 << 17  # A larger scratch is allocated anew at each step.


def options(kernel: Kernel) -> dict[str, Any]:
    """Round every operation as it is written, keep denormals, and let integers wrap."""
    return {
        "num_warps": kernel.warps,
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }


class Kernels:
    """A program's kernels for one device. Triton compiles each at its first launch."""

    def __init__(self, source: Source) -> None:
        self.source = source
        scope = {"__name__": "truestep_kernels", "triton": triton, "tl": tl, **device.FUNCTIONS}
        scope["libdevice"] = _maths_library()
        # Triton reads a function's source, which `inspect` finds here without a file.
        name = f"<truestep kernels {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = (len(source.text), None, source.text.splitlines(True), name)
        exec(compile(source.text, name, "exec"), scope)
        self.functions: dict[Kernel, Any] = {
            kernel: scope[kernel.name] for kernel in source.kernels
        }
        self._compiled: dict[str, Any] = {}
        _kept.append(self)

    def launch(self, kernel: Kernel, blocks: int, parameters: tuple[object, ...]) -> None:
        if device.INTERPRETED:  # It computes in numpy, which would warn of every overflow and NaN.
            with np.errstate(all="ignore"):
                self.functions[kernel][(blocks,)](*parameters, **options(kernel))
            return
        # All launches have one signature, so Triton need not look for the kernel again.
        if compiled := self._compiled.get(kernel.name):
            compiled[blocks, 1, 1](*parameters)
        else:
            function = self.functions[kernel][(blocks,)]
            self._compiled[kernel.name] = function(*parameters, **options(kernel))


def _maths_library() -> object:
    if not device.INTERPRETED:
        return libdevice
    from truestep.backends.triton.interpreter import Libdevice

    return Libdevice()


def _thread_blocks(kernel: Kernel, table: Table) -> int:
    match kernel.role:
        case Role.SCALARS:
            return -(-table.members // MEMBERS)
        case Role.ACCUMULATE:
            return table.accumulating[kernel.slot]
        case Role.SETTLE:
            return table.settling[kernel.slot]
    return table.chunks if kernel.role is Role.SWEEP else table.members


class Pipeline:
    """Kernels bound to a batch that has no cell on the host."""

    def __init__(self, kernels: Kernels, batch: Batch) -> None:
        self.kernels = kernels
        self._cuda = uploads.driver(batch.device)
        self._table = Table(batch, kernels.source.strided)
        self._table_upload = uploads.Upload(self._cuda, torch.int64)
        self._arguments_upload = uploads.Upload(self._cuda, torch.float64)
        source, table = kernels.source, self._table
        self._blocks = {kernel: _thread_blocks(kernel, table) for kernel in source.kernels}
        self._partials = max(table.chunks * source.partials, table.line_partials)
        self._pointers: Integers | None = None
        self._scratch: list[torch.Tensor] = []
        self._scratch_stream: int | None = None

    def run(
        self, pointers: Integers, arguments: NDArray[np.float64], combine: Combine | None = None
    ) -> torch.Tensor | None:
        source, members = self.kernels.source, self._table.members
        if pointers is not self._pointers:
            self._pointers, self._entries = pointers, self._table.with_addresses(pointers)
        with self._cuda.selected():
            table = self._table_upload.of(self._entries)
            numbers = self._arguments_upload.of(arguments)
            scratch = self._scratch_for(self._table_upload.stream)
            count, totals = len(source.program.results), scratch[-1]
            results = numbers.new_empty((members, count)) if count else numbers
            parameters = (table, numbers, *scratch, results, members)
            for kernel in source.kernels:
                if blocks := self._blocks[kernel]:
                    self.kernels.launch(kernel, blocks, parameters)
                if kernel.reductions and combine:
                    first = source.totals.index(kernel.reductions[0])
                    made = totals[:, first : first + len(kernel.reductions)]
                    whole = made.contiguous()
                    combine(whole, [source.program.nodes[n].op for n in kernel.reductions])
                    made.copy_(whole)
        return results if count else None

    def _scratch_for(self, stream: int | None) -> list[torch.Tensor]:
        """The kernels' scalars, partials and totals. They belong to one stream, or one capture."""
        if stream is not None and stream == self._scratch_stream:
            return self._scratch
        source, members, place = self.kernels.source, self._table.members, self._cuda.device
        shapes = [(members, source.scalars), (self._partials,), (members, len(source.totals))]
        with torch.inference_mode(False):  # A later step may run outside it.
            scratch = [
                torch.empty(shape if all(shape) else 1, dtype=torch.float64, device=place)
                for shape in shapes
            ]
        if stream is not None and self._partials <= _MOST_PARTIALS_KEPT:
            self._scratch_stream, self._scratch = stream, scratch
        return scratch
