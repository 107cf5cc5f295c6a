"""Programs as Triton kernels, for NVIDIA GPUs."""

import triton

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"it needs Triton 3.6 or newer, and found {triton.__version__}")

from truestep.backends.triton.launch import Launcher as prepare

__all__ = ["prepare"]
