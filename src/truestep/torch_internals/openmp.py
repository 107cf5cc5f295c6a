"""The OpenMP runtime that torch was built with."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40


@cache
def openmp_parallel() -> Any:
    """`GOMP_parallel(function, argument, threads, flags)` of torch's runtime, or None."""
    if not torch.backends.openmp.is_available():
        return None
    # A look-up through torch's library finds the runtime that it is linked to, and no other.
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:
            parallel = ctypes.CDLL(str(path)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
        return parallel
    return None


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
