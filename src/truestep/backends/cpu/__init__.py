"""Programs as vectorised machine code, made by LLVM and run on torch's threads.

`codegen` writes a program's functions with `turns`, `by_line`, `assembly` and `pairs`, and `jit`
compiles them, with `llvm15` for an old llvmlite. `walks` and `lines` bring strided tensors to them.
`tasks` orders their calls in `tables`, and `launch` has the `threads` run the `worker` loop over
those. `checks` is the native form of the engine's survey.
"""

from truestep.backends.cpu.launch import Kernels as prepare

__all__ = ["prepare"]
