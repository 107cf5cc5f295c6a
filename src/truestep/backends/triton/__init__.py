"""Programs as Triton kernels, for NVIDIA GPUs. Read in this order:

- `launch`: the entry point. It takes only kernels that have passed `selftest` on the device,
  against `reference`, on inputs that `branches` finds.
- `tables`: how the work is cut into chunks, and the table that tells kernels where tensors are.
- `codegen`: the kernels' source, with `elements`, `writer` and `values`. They call `device`.
- `kernels`: compiling and launching them, on tables that `uploads` sends to the device.
- `host`: counters that stay on the CPU.
- `interpreter`: what Triton's interpreter lacks, for tests without a GPU.
"""

import triton

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"it needs Triton 3.6 or newer, and found {triton.__version__}")

from truestep.backends.triton.launch import Launcher as prepare

__all__ = ["prepare"]
