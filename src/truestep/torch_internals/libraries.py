"""The native libraries that torch was built with: its OpenMP runtime and its vector maths."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40


@cache
def native_function(name: str) -> Any:
    """A function of torch's library or of one that it is linked to, and of no other; or None."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with suppress(OSError, AttributeError):
            return getattr(ctypes.CDLL(str(path)), name)
    return None


@cache
def openmp_parallel() -> Any:
    """`GOMP_parallel(function, argument, threads, flags)` of torch's runtime, or None."""
    parallel = native_function("GOMP_parallel") if torch.backends.openmp.is_available() else None
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def was_forked() -> bool:
    """Whether this process is a fork, in which GNU OpenMP would wait for threads that are gone."""
    return os.getpid() != _IMPORTED_BY or _forked_before_import()


@cache
def _forked_before_import() -> bool:
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except (OSError, IndexError):
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


@cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether it has instructions for that. Without them, products in float32 are much quicker."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return bool(torch.cpu._is_avx512_bf16_supported())
    return torch.backends.mkldnn.is_available() and bool(
        torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
