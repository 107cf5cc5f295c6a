"""From LLVM assembly to functions of this process."""

import ctypes
import os
import sys
import threading
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from truestep.backends.batch import Unavailable
from truestep.backends.cpu import llvm15
from truestep.torch_internals.libraries import native_function

_IS_OLD = llvm.llvm_version_info[0] == 15

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def _host() -> dict[str, bool]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:
        return {}


@cache
def features() -> frozenset[str]:
    """What this processor can do, by LLVM's names."""
    return frozenset(name for name, has in _host().items() if has)


def target_machine() -> llvm.TargetMachine:
    """This processor. Its name implies features that a virtual machine may have turned off."""
    flags = [f"+{name}" for name in sorted(features())]
    flags += [f"-{name}" for name in sorted(_host().keys() - features())]
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=",".join(flags), opt=2, jit=True
    )


class Prefetching(NamedTuple):
    lines: int  # cache lines to have on their way, over all of a pass's tensors
    locality: int  # LLVM's: from 0 for data that is used once, to 3 for data to keep


def prefetching() -> Prefetching:
    """What was fastest on Zen 3 and on Zen 5, which can wait for several times as many lines."""
    name = llvm.get_host_cpu_name()
    lines = 32 if name in ("znver1", "znver2", "znver3") else 128
    return Prefetching(lines, 0 if name.startswith("znver") else 3)


def vector_function(name: str, item_size: int) -> tuple[str, int] | None:
    """A maths function for whole registers, to 1 ulp, from torch's copy of SLEEF; and its lanes."""
    if sys.platform == "win32" or "avx2" not in features():
        return None
    lanes = (64 if "avx512f" in features() else 32) // item_size
    symbol = f"Sleef_{name}{'f' if item_size == 4 else 'd'}{lanes}_u10"
    return (symbol, lanes) if native_function(symbol) else None


@cache
def require_symbol(name: str) -> Any:
    """A C library function, made callable. LLVM would end the process over one that is missing."""
    try:
        library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
        function = native_function(name) if name.startswith("Sleef") else getattr(library, name)
        llvm.add_symbol(name, address_of(function))
    except (AttributeError, OSError) as error:
        raise Unavailable(f"the C library has no {name}()") from error
    return function


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Module:
    """Compiled code, which lives as long as this object.

    The text is compiled as it stands: no pass of LLVM's optimiser may reorder its arithmetic.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        text = llvm15.translated(source) if _IS_OLD else source
        # The context must go last. Left to the cycle collector, it would go first, and crash.
        parts = ExitStack()
        weakref.finalize(self, parts.close).atexit = False
        with _lock:
            machine = target_machine()
            try:
                context = parts.enter_context((llvm15 if _IS_OLD else llvm).create_context())
                module = parts.enter_context(llvm.parse_assembly(text, context))
                module.triple = llvm.get_process_triple()
                module.verify()
                self._engine = parts.enter_context(llvm.create_mcjit_compiler(module, machine))
                self._engine.finalize_object()
            except RuntimeError as error:
                raise Unavailable(f"LLVM cannot compile it: {error}") from error

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        return address
