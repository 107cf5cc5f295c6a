"""What kind of function a step is calling, by its module and name.

Python code is watched, and native code is taken to have an effect, unless it is listed here.
"""

import builtins
import enum
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from truestep.fuse.structure import PLAIN
from truestep.torch_internals.recording import OPERATOR_MODULES, PURE_MODULES, is_query


class Sort(enum.Enum):
    WATCHED = enum.auto()  # Python, which runs with hooks
    TORCH = enum.auto()  # an operation on tensors, which the recorder sees
    DIRECT = enum.auto()  # it changes nothing that lasts, and looks into no argument
    PURE = enum.auto()  # it changes nothing, and reads its arguments
    NUMPY = enum.auto()  # the same, but for the arrays that it writes to
    QUERY = enum.auto()  # pure, but its answer may depend on output that is still waiting
    CLOCK = enum.auto()
    RANDOM = enum.auto()
    OUTPUT = enum.auto()  # an effect that the step cannot observe, and that can wait
    EFFECT = enum.auto()
    COLLECTIVE = enum.auto()
    STEPPER = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PURE_NATIVE = _words("""
    builtins math cmath operator itertools functools collections bisect heapq statistics abc struct
    hashlib blake2 md5 sha1 sha2 sha256 zlib binascii json sre re weakref types typing datetime
    decimal string codecs stat
""")
_PURE_PYTHON = _words("re fnmatch fractions decimal textwrap posixpath ntpath genericpath platform")
_DIRECT_PYTHON = _words("typing abc numbers")
# They take locks, or keep state in native code, so their insides are not for a shadow.
_OPAQUE = _words("""
    logging warnings _py_warnings threading queue socket subprocess multiprocessing concurrent
    asyncio tempfile shutil pickle signal csv inspect traceback importlib pdb
""")
_IMPURE_BUILTINS = _words("open print input exec eval breakpoint __import__ exit quit")
_IMPURE_NUMPY = ("save", "load", "set", "fromfile", "tofile", "memmap", "dump", "genfromtxt")
_QUERIES = _words("""
    text_encoding getpid getcwd fspath
    get_ident current_thread main_thread getLogger isEnabledFor is_set
    getEffectiveLevel intern exc_info getsizeof signature dumps isenabled cpu_count
""")
_OUTPUT_QUERIES = _words("""
    stat lstat exists lexists isfile isdir getsize getmtime listdir qsize empty full
    _path_exists _path_isfile _path_isdir
""")
_OUTPUTS = _words("""
    print warn write writelines writerow writerows write_text flush close put put_nowait __exit__
    debug info warning error critical log collect sleep empty_cache synchronize
""")
WITH_RESULT = _words("write writerow write_text collect __exit__")  # the others give None


@lru_cache(maxsize=4096)
def sort_of(module: str, name: str, is_python: bool) -> Sort:
    package = module.partition(".")[0]
    if package == "truestep":
        return Sort.DIRECT if name in ("__get__", "__enter__") else _of_ours(module)
    if package == "torch":
        return _of_torch(module, name, is_python)
    if package in ("random", "_random", "secrets", "uuid") or module.startswith("numpy.random"):
        return Sort.RANDOM
    if package in ("numpy", "scipy"):
        if name in ("rvs", "random", "rand"):
            return Sort.RANDOM
        if name in ("__enter__", "__exit__"):
            return Sort.DIRECT
        return Sort.EFFECT if name.startswith(_IMPURE_NUMPY) else Sort.NUMPY
    if name in _OUTPUT_QUERIES and package in (*_PURE_PYTHON, *_OPAQUE, "posix", "nt"):
        return Sort.QUERY
    if module == "inspect" and name.startswith("is"):
        return Sort.DIRECT
    if is_python and package in _DIRECT_PYTHON:
        return Sort.DIRECT
    if package.lstrip("_") == "contextvars" and name == "get":
        return Sort.DIRECT
    if is_python and (package in _PURE_PYTHON or (module, name) == ("json", "dumps")):
        return Sort.PURE
    if is_python and package not in _OPAQUE and (package, name) != ("pathlib", "write_text"):
        return Sort.WATCHED
    if name in ("now", "utcnow", "today") or (package == "time" and name != "sleep"):
        return Sort.CLOCK
    if not is_python and package.lstrip("_") in _PURE_NATIVE and name not in _IMPURE_BUILTINS:
        return Sort.PURE
    if name in _OUTPUTS:
        return Sort.OUTPUT
    return Sort.PURE if name in _QUERIES else Sort.EFFECT


def _of_ours(module: str) -> Sort:
    if module == "truestep.fuse.watch.files":
        return Sort.OUTPUT
    if module.startswith(("truestep.fuse.watch", "truestep.fuse.closures", "truestep.fuse.num")):
        return Sort.DIRECT
    return Sort.WATCHED if module == "truestep.fuse.fusing" else Sort.STEPPER


def _of_torch(module: str, name: str, is_python: bool) -> Sort:
    if name in ("empty_cache", "synchronize"):
        return Sort.OUTPUT
    if module.startswith(PURE_MODULES) or is_query(module, name, is_python):
        return Sort.DIRECT
    if module.startswith("torch.distributed.distributed_c10d"):
        return Sort.COLLECTIVE
    if module in OPERATOR_MODULES and not name.lstrip("_").startswith(("set_", "use_")):
        return Sort.TORCH
    return Sort.WATCHED if is_python and module.startswith(_TORCH_WATCHED) else Sort.EFFECT


_TORCH_WATCHED = ("torch.optim", "torch.nn", "torch.utils", "torch.amp", "torch.distributed.optim")


def is_watched(function: FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return sort_of(module, function.__code__.co_name, True) is Sort.WATCHED


def outside_names(function: Any, seen: set[int]) -> list[tuple[Any, str]] | None:
    """The variables that a function reads, each as a dict or a cell and a name.

    None unless they hold only plain values, mathematics, and other such functions.
    """
    function = getattr(function, "__wrapped__", function)
    if type(function) is not FunctionType:
        return None
    seen.add(id(function))
    names, namespace = names_in(function.__code__), function.__globals__
    places: list[Any] = [(namespace, name) for name in names if name in namespace]
    values = [namespace[name] for _, name in places]
    places += [(cell, "cell_contents") for cell in function.__closure__ or ()]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    if any(name in _IMPURE_BUILTINS or "rand" in name or "seed" in name for name in names):
        return None
    for value in values:
        if isinstance(value, ModuleType | BuiltinFunctionType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if module not in ("math", "numpy", "torch", builtins.__name__):
                return None
        elif type(value) not in PLAIN and id(getattr(value, "__wrapped__", value)) not in seen:
            if (more := outside_names(value, seen)) is None:
                return None
            places += more
    return places


def names_in(code: CodeType) -> set[str]:
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)
