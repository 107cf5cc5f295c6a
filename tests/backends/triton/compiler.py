"""Compiles pickled programs for GPUs that are not here: `python compiler.py IN OUT`.

Only Triton's driver is replaced. So the kernels go through the launches, arguments and options that
they would on a GPU, and through Triton's own `ptxas`.
"""

import pickle
import sys
from collections import defaultdict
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


def compile_all(requests):
    """For each (label, capability): each kernel's PTX, once for each time that it was compiled."""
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
                sizes = np.full(rows, 5000)
                batch = Batch(
                    program, torch.device("cpu"), sizes, sizes, sizes, 0 * sizes, {}, frozenset()
                )
                pointers = np.zeros((rows, len(program.slots)), dtype=np.int64)
                Pipeline(kernels, batch).run(pointers, np.zeros((1, len(program.arguments))))
            texts = made[label, driver.capability] = defaultdict(list)
            for kernel in launched.values():
                assert kernel.asm["cubin"]
                texts[kernel.name].append(kernel.asm["ptx"])
    return made


if __name__ == "__main__":
    requests, answers = map(Path, sys.argv[1:])
    answers.write_bytes(pickle.dumps(compile_all(pickle.loads(requests.read_bytes()))))
