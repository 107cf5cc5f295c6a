"""Programs as vectorised machine code, made by LLVM and run on torch's threads."""

from truestep.backends.cpu.launch import Kernels as prepare

__all__ = ["prepare"]
