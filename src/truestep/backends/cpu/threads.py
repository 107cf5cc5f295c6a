"""Running one native function on several threads.

torch's own OpenMP threads come first: a second pool would compete with them while they spin.
Python's threads serve where there are none, and in a forked child, where OpenMP's are gone.
"""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from truestep.backends.cpu.jit import address_of
from truestep.torch_internals.libraries import openmp_parallel, was_forked

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run(function: int, argument: int, threads: int) -> None:
    """Call `function(argument)` on at most `threads` threads, without the GIL, and wait."""
    if threads > 1 and (parallel := openmp_parallel()) and not was_forked():
        parallel(function, argument, threads, 0)
        return
    call = _callable(function)
    others = []
    try:
        for _ in range(threads - 1):
            others.append(_pool(os.getpid()).submit(call, argument))
    except RuntimeError:  # no thread can start, as at shutdown; this one takes all the tasks
        pass
    finally:
        call(argument)
        if others:
            wait(others)


@cache
def yield_function() -> int:
    """The address of the system's function that offers this thread's core to another."""
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


@cache
def _callable(function: int) -> Any:
    return _Function(function)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "truestep")
