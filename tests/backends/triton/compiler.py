"""Compiles pickled programs for GPUs that are not here: `python compiler.py IN OUT`.

Only Triton's driver is replaced. So the kernels go through the launches, arguments and options that
they would on a GPU, and through Triton's own `ptxas`.
"""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from truestep.backends import Batch
from truestep.backends.triton.codegen import Source
from truestep.backends.triton.kernels import Kernels, Pipeline


class Driver:
    """Each compute capability is a device of that number."""

    capability = 0
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        load_binary=lambda *binary: (1, 1, 0, 0, 1024),
        unload_module=lambda module: None,
    )

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


def resources(cubin):
    """The registers of a thread, and its bytes of local memory, which is where spills go."""
    Path("kernel.cubin").write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    usage = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {"registers": usage["REG"], "spilled": usage["STACK"] + usage["LOCAL"]}


def compile_all(requests):
    """For each (label, capability): the kernels by name. None may be compiled twice."""
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    launched = {}
    run = triton.JITFunction.run

    def recording(self, *arguments, **options):
        kernel = run(self, *arguments, **options)
        launched[id(kernel)] = kernel

    triton.JITFunction.run = recording
    made = {}
    for label, program, strided, capabilities in requests:
        kernels = Kernels(Source(program, strided))
        for driver.capability in capabilities:
            launched.clear()
            # Triton would specialise on an integer that is 1 or a multiple of 16.
            for rows in (4, 1, 16):
                kernels._compiled.clear()
                sizes = np.full(rows, 5000)
                batch = Batch(
                    program, torch.device("cpu"), sizes, sizes, sizes, 0 * sizes, {}, frozenset()
                )
                pointers = np.zeros((rows, len(program.slots)), dtype=np.int64)
                Pipeline(kernels, batch).run(pointers, np.zeros((1, len(program.arguments))))
            made[label, driver.capability] = found = {
                kernel.name: SimpleNamespace(
                    ptx=kernel.asm["ptx"],
                    threads=32 * kernel.metadata.num_warps,
                    **resources(kernel.asm["cubin"]),
                )
                for kernel in launched.values()
            }
            assert len(found) == len(launched) == len(kernels.source.kernels)
    return made


if __name__ == "__main__":
    requests, answers = map(Path, sys.argv[1:])
    answers.write_bytes(pickle.dumps(compile_all(pickle.loads(requests.read_bytes()))))
