"""What recording another optimizer's step needs of torch."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.torch_internals.modes import unobserved

# Runs real operations past a `Backstop`.
past_backstop = torch._C._DisableTorchDispatch

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_HOOKED = Optimizer.profile_hook_step(lambda: None).__code__
_templates: set[int] = set()


_storage_address = torch._C._storage_address  # type: ignore[attr-defined]


@cache
def _template(dtype: torch.dtype, device: torch.device, dimensioned: bool) -> torch.Tensor:
    with unobserved(), torch.inference_mode(False):
        fill = math.nan if dtype.is_floating_point else 0
        template = torch.full((2,) if dimensioned else (), fill, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(template)
        _templates.add(_storage_address(template))
    return template


def hollow(
    dtype: torch.dtype,
    device: torch.device,
    dimensioned: bool,
    kind: type[torch.Tensor] = torch.Tensor,
    requires_grad: bool = False,
) -> torch.Tensor:
    """A new tensor object without data of its own. Native code that would write to it raises."""
    return torch.Tensor._make_subclass(kind, _template(dtype, device, dimensioned), requires_grad)


def is_hollow(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and _storage_address(tensor) in _templates


class Backstop(TorchDispatchMode):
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


def without_hook_calls(step: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function inside the wrapper that calls an optimizer's step hooks, if `step` is that."""
    return getattr(step, "__wrapped__", None) if getattr(step, "__code__", 0) is _HOOKED else None


def with_hook_calls(step: Callable[..., Any]) -> Callable[..., Any]:
    hooked = Optimizer.profile_hook_step(step)
    hooked.hooked = True  # type: ignore[attr-defined]
    return hooked


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = any(map(vars(optimizer).get, _HOOKS))
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def hook_tables(optimizer: Optimizer) -> list[Any]:
    """Those of all six kinds of hooks."""
    named = vars(optimizer).items()
    return [table for name, table in named if name.startswith("_optimizer_") and "hooks" in name]


@contextmanager
def step_hooks_hidden(optimizer: Optimizer) -> Iterator[None]:
    """Keep a `super().step()` from calling the hooks that have been called already."""
    attributes = vars(optimizer)
    hidden = {name: attributes[name] for name in _HOOKS if attributes.get(name)}
    attributes.update({name: type(hooks)() for name, hooks in hidden.items()})
    try:
        yield
    finally:
        for name, hooks in hidden.items():
            hooks.update(attributes[name])
            attributes[name] = hooks


def is_schedulers_wrapper(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def as_schedulers_wrapper(
    step: Callable[..., Any], optimizer: Callable[[], Any]
) -> Callable[..., Any]:
    """What a scheduler leaves as `optimizer.step`, to learn that it was called."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        optimizer()._opt_called = True
        return step(optimizer(), *args, **kwargs)

    wrapper.__wrapped__ = step  # type: ignore[attr-defined]
    wrapper._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return wrapper


def references(tensors: list[torch.Tensor]) -> Iterator[int]:
    """For each tensor, a count that grows with the Python references to it."""
    return map(sys.getrefcount, tensors)


def sharers(tensors: list[torch.Tensor]) -> Iterator[int]:
    """For each tensor, a count that grows with the tensors on its storage."""
    storages = map(torch.Tensor.untyped_storage, tensors)
    return map(torch._C._storage_Use_Count, map(attrgetter("_cdata"), storages))
