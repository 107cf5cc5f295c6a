"""What recording another optimizer's step needs of torch."""

import math
import sys
from collections.abc import Callable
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

# A context in which real operations get past an `OperatorGuard`.
unguarded = torch._C._DisableTorchDispatch

_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
_stand_in_storages: set[int] = set()


def function_name(func: Any) -> str:
    """Of what a function mode is given. A property's setter is its name and "="."""
    name: str = getattr(func, "__name__", None) or str(func)
    if name in ("__get__", "__set__"):
        descriptor = getattr(func.__self__, "fget", func.__self__)
        return str(descriptor.__name__) + "=" * (name == "__set__")
    if is_operator(func):
        # An operator may share its name with one of torch's functions and do something else.
        return name.split(".")[0] if str(func).startswith("profiler.") else f"torch.ops.{func}"
    return name


def starts_hooked_step(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a call is the first of the wrapper that runs an optimizer's step hooks."""
    return name == "_record_function_enter_new" and args[0].startswith("Optimizer.step#")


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
        if not spare:  # `.data` is three times as quick, but the modes must be off for it
            with unguarded(), torch._C.DisableTorchFunction():
                spare.extend([template.data for _ in range(128)])
        return spare.pop()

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


def shares_storage(tensors: list[torch.Tensor]) -> set[int]:
    """The places of the tensors whose storage another tensor uses too."""
    counts = list(map(torch._C._storage_Use_Count, map(_storage_address, tensors)))
    if max(counts) == 1:
        return set()
    # A storage's Python object counts too, and may or may not exist.
    return {i for i, count in enumerate(counts) if count > 1 and not has_one_user(tensors[i])}


def held_elsewhere(tensors: list[torch.Tensor], are_grads: bool) -> set[int]:
    """The places of the tensors that more holds than this list, and one dict or one `.grad`."""
    counts, usual = list(map(sys.getrefcount, tensors)), _usual_reference_count(are_grads)
    return set() if max(counts) <= usual else {i for i, n in enumerate(counts) if n > usual}


@cache
def _usual_reference_count(is_grad: bool) -> int:
    with torch.inference_mode(False):
        parameter, state = torch.zeros(1, device="cpu"), {"key": torch.zeros(1, device="cpu")}
        parameter.grad = torch.zeros(1, device="cpu")
    tensors = [parameter.grad if is_grad else state["key"]]
    return next(map(sys.getrefcount, tensors))
