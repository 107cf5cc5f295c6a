"""What recording another optimizer's step needs of torch."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.torch_internals.modes import unobserved
from truestep.torch_internals.operators import has_one_user, is_operator

# Values of `function_name`: how two families begin, the calls that compute nothing, and the one
# by which `torch.Tensor([1.0])` shows its new tensor.
FOREACH, FUSED = "_foreach_", "_fused_"
BOOKKEEPING = ("_set_grad_enabled", "_record_function_enter_new", "_record_function_exit")
LIFT_FRESH = "torch.ops.aten.lift_fresh.default"

_NO_GRAD_WRAPPER = torch.no_grad()(lambda: None).__code__

# Where the functions are that a function mode sees, and those that only set a mode of one thread.
OPERATOR_MODULES = frozenset(
    {"torch", "torch._tensor", "torch.functional", "torch._ops", "torch._VF"}
    | {"torch.nn.functional", "torch.nn.init", "torch.nn.parameter"}
    | {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}
)
PURE_MODULES = ("torch.autograd.grad_mode", "torch.autograd.profiler", "torch.amp.autocast_mode")
_INERT = (
    "graph_break",
    "finfo",
    "iinfo",
    "device",
    "Size",
    "typename",
    "_log_api_usage_once",
)

group_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype

# A context in which real operations get past an `OperatorGuard`.
unguarded = torch._C._DisableTorchDispatch

_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
_stand_in_storages: set[int] = set()


def function_name(func: Any) -> str:
    """The name of a callable that a function mode is given. A property's setter ends in "="."""
    name: str = getattr(func, "__name__", None) or str(func)
    if name in ("__get__", "__set__"):
        descriptor = getattr(func.__self__, "fget", func.__self__)
        return str(descriptor.__name__) + "=" * (name == "__set__")
    if is_operator(func):
        # An operator may share its name with one of torch's functions and do something else.
        return name.split(".")[0] if str(func).startswith("profiler.") else f"torch.ops.{func}"
    return name


@contextmanager
def natively() -> Iterator[None]:
    """Run real operations in the block, unseen by a recording's function mode and its guard."""
    with unguarded(), torch._C.DisableTorchFunction():
        yield


def is_query(module: str, name: str, is_python: bool) -> bool:
    """Whether one of torch's functions only answers a question about the process or a type."""
    if "rng" in name or "seed" in name:
        return False
    if not is_python and module == "torch" and name in dir(torch._C._VariableFunctions):
        return False
    asks = name.lstrip("_").startswith(("is_", "get_", "has_", "current_", "are_", "device_count"))
    return (asks and not module.startswith(("torch.nn", "torch.optim"))) or name in _INERT


def is_compiled(function: Any) -> bool:
    is_dynamos = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and not getattr(function, "_torchdynamo_disable", False)


def without_no_grad(function: Any) -> Any:
    """The function that `@torch.no_grad()` has wrapped, or else None."""
    if function.__code__ is not _NO_GRAD_WRAPPER:
        return None
    cells = dict(zip(_NO_GRAD_WRAPPER.co_freevars, function.__closure__))
    context = getattr(cells["ctx_factory"].cell_contents, "__self__", None)
    return cells["func"].cell_contents if type(context) is torch.no_grad else None


def kept_from_compiling(function: Any) -> Any:
    """The function inside a wrapper that only hides it from `torch.compile`, or else None."""
    module = function.__globals__.get("__name__")
    if module == "torch._compile":
        return getattr(function, "__wrapped__", None)
    return function._torchdynamo_orig_callable if module == "torch._dynamo.eval_frame" else None


@cache
def stand_in_factory(
    dtype: torch.dtype,
    device: torch.device,
    dimensioned: bool,
    kind: type[torch.Tensor] = torch.Tensor,
) -> Callable[[], torch.Tensor]:
    """Makes tensor objects without data of their own. Native code that writes to one raises."""
    with unobserved(), torch.inference_mode(False):
        fill = math.nan if dtype.is_floating_point else 0
        template = torch.full((2,) if dimensioned else (), fill, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(template)
        _stand_in_storages.add(_storage_address(template))
    if kind is not torch.Tensor:
        return partial(torch.Tensor._make_subclass, kind, template)
    spare: list[torch.Tensor] = []

    def make() -> torch.Tensor:
        try:
            return spare.pop()
        except IndexError:  # `.data` is three times as quick, but the modes must be off for it
            with natively():
                spare.extend([template.data for _ in range(128)])
                return template.data

    return make


def is_stand_in(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and _storage_address(tensor) in _stand_in_storages


class OperatorGuard(TorchDispatchMode):
    """Calls `stop` before an operation of native code, which a function mode misses."""

    def __init__(self, stop: Callable[[str], object]) -> None:
        super().__init__()
        self._stop = stop

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.namespace != "profiler" and func is not torch.ops.aten.lift_fresh.default:
            self._stop(str(func))
        return func(*args, **kwargs or {})


def call_under(function_mode: Any, dispatch_mode: Any, call: Callable[[], Any]) -> Any:
    """Call `call` under both modes, without entering them by `with`.

    `with` would set flags for all threads, and a Ctrl-C inside it could leave a mode on.
    """
    c = torch._C
    functions, dispatchers = c._len_torch_function_stack(), c._len_torch_dispatch_stack()
    grad_enabled = c.is_grad_enabled()

    def restore() -> None:
        while c._len_torch_function_stack() > functions:
            c._pop_torch_function_stack()
        while c._len_torch_dispatch_stack() > dispatchers:
            c._pop_torch_dispatch_stack(None)
        c._set_grad_enabled(grad_enabled)

    try:
        try:
            c._push_on_torch_dispatch_stack(dispatch_mode)
            c._push_on_torch_function_stack(function_mode)
            return call()
        finally:
            restore()
    finally:
        restore()


def storages_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    """A number for each storage, without making its Python object."""
    return set(map(_storage_address, tensors))


def shares_storage(tensors: list[torch.Tensor]) -> set[int]:
    """The indices of the tensors whose storage another tensor uses too."""
    counts = list(map(torch._C._storage_Use_Count, map(_storage_address, tensors)))
    if max(counts) == 1:
        return set()
    # A storage's Python object counts too, and may or may not exist.
    return {i for i, count in enumerate(counts) if count > 1 and not has_one_user(tensors[i])}


def held_elsewhere(tensors: list[torch.Tensor], are_grads: bool, known: int = 0) -> set[int]:
    """The indices of the tensors that have a reference beyond this list, one dict or `.grad`, and
    `known` others."""
    counts, usual = list(map(sys.getrefcount, tensors)), _usual_reference_count(are_grads) + known
    return set() if max(counts) <= usual else {i for i, n in enumerate(counts) if n > usual}


@cache
def _usual_reference_count(is_grad: bool) -> int:
    with torch.inference_mode(False):
        parameter, state = torch.zeros(1, device="cpu"), {"key": torch.zeros(1, device="cpu")}
        parameter.grad = torch.zeros(1, device="cpu")
    tensors = [parameter.grad if is_grad else state["key"]]
    return next(map(sys.getrefcount, tensors))
