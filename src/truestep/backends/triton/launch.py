"""A batch on kernels that have compiled and passed their self-test on its device."""

import numpy as np
import torch
import triton

from truestep.backends.batch import WARM_UP, Batch, Operands, Unavailable, Uncapturable
from truestep.backends.triton import selftest, uploads
from truestep.backends.triton.codegen import Source
from truestep.backends.triton.device import INTERPRETED
from truestep.backends.triton.host import HostCells
from truestep.backends.triton.kernels import Kernels, Pipeline
from truestep.backends.triton.tables import strided_slots
from truestep.backends.triton.values import MEMORY
from truestep.program import Program
from truestep.torch_internals.modes import unobserved

_known: dict[tuple[Program, tuple[str, ...], torch.device], Kernels | str] = {}


class Launcher:
    def __init__(self, batch: Batch) -> None:
        _require_reachable(batch.device)
        self._cells = HostCells(batch) if batch.host_slots else None
        if self._cells:
            batch = self._cells.on_device
        kernels = _tested(batch.program, strided_slots(batch), batch.device)
        self._pipeline = Pipeline(kernels, batch)

    def source(self) -> str:
        return self._pipeline.kernels.source.text

    def run(self, operands: Operands) -> torch.Tensor | None:
        cells, pointers = self._cells, operands.pointers
        if cells is None:
            arguments = np.array(operands.arguments, dtype=np.float64)
            return self._pipeline.run(pointers, arguments, operands.combine)
        pointers = cells.point_at(pointers)
        arguments = cells.arguments(operands.arguments)
        return cells.write(self._pipeline.run(pointers, arguments, operands.combine))


def _require_reachable(device: torch.device) -> None:
    if INTERPRETED and device.type != "cpu":
        raise Unavailable(f"TRITON_INTERPRET is set, and the interpreter cannot reach {device}")
    if not INTERPRETED and device.type != "cuda":
        raise Unavailable(f"Triton kernels cannot reach {device} without TRITON_INTERPRET=1")
    if not INTERPRETED and torch.version.hip:
        raise Unavailable("the Triton kernels are for NVIDIA GPUs, and this torch is for ROCm")


def _tested(program: Program, strided: tuple[str, ...], device: torch.device) -> Kernels:
    key = (program, strided, device)
    if key not in _known:
        cuda = uploads.driver(device)
        with cuda.selected():
            if cuda.capturing():
                raise Uncapturable(f"its kernels have yet to be compiled and tested. {WARM_UP}")
        _known.setdefault(key, _compile_and_test(*key))
    if isinstance(kernels := _known[key], str):
        raise Unavailable(kernels)
    return kernels


def _compile_and_test(
    program: Program, strided: tuple[str, ...], device: torch.device
) -> Kernels | str:
    """The kernels, or why there are none."""
    for dtype in program.dtypes - MEMORY.keys():
        return f"the Triton kernels do not take {dtype}"
    version = f"Triton {triton.__version__}"
    try:
        with unobserved(), torch.no_grad():
            kernels = Kernels(Source(program, strided))
            fault = selftest.difference(kernels, device)
    except Unavailable as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise  # It may pass, so it is not remembered.
    except Exception as error:  # Triton, ptxas, the C compiler and the driver each have their own.
        lines = str(error).strip().splitlines() or [""]
        return f"{version} cannot run a kernel on {device}: {type(error).__name__}: {lines[-1]}"
    return f"a kernel of {version} failed its self-test on {device}: {fault}" if fault else kernels
