"""The wrappers around `Optimizer.step` that call its hooks and serve its schedulers."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch.autograd.profiler import record_function
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from truestep.torch_internals.callers import is_called_from

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


def runs_hooks(optimizer: Optimizer) -> bool:
    """Whether `step` calls the step hooks.

    It does not in a wrapper that never called `Optimizer.__init__`, which is true of many
    Lookaheads.
    """
    return bool(getattr(type(optimizer).step, "hooked", False))


def hooked_optimizer(frame: FrameType) -> Optimizer | None:
    """The optimizer whose step and hooks this call runs, if it is torch's wrapper for that."""
    return frame.f_locals.get("self") if frame.f_code is _HOOK_RUNNER else None


def is_nested_step(optimizer: Optimizer) -> bool:
    """Whether this is `super().step()` inside `step()`, which runs the hooks once more."""
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        depth += hooked_optimizer(frame) is optimizer
        frame = frame.f_back
    return depth > 1


def is_priming_step() -> bool:
    """Whether this is the step at lr 0 by which torch.distributed.checkpoint creates state."""
    module = "torch.distributed.checkpoint.state_dict"
    return module in sys.modules and is_called_from(module, "_init_optim_state")


def without_hook_calls(step: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function inside the wrapper that calls an optimizer's step hooks, if `step` is that."""
    return (
        getattr(step, "__wrapped__", None) if getattr(step, "__code__", 0) is _HOOK_RUNNER else None
    )


def with_hook_calls(step: Callable[..., Any]) -> Callable[..., Any]:
    hooked = Optimizer.profile_hook_step(step)
    hooked.hooked = True  # type: ignore[attr-defined]
    return hooked


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = any(map(vars(optimizer).get, _HOOKS))
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


@contextmanager
def as_a_step(optimizer: Optimizer) -> Iterator[None]:
    """What the wrappers of `step` do, around a block: hooks, the profiler, the schedulers' note."""
    attributes, args = vars(optimizer), (optimizer,)
    if has_schedulers_mark(attributes.get("step")):
        attributes["_opt_called"] = True
    if not runs_hooks(optimizer):
        yield
        return
    before, after = (attributes[name] for name in _HOOKS)
    with record_function(f"Optimizer.step#{type(optimizer).__name__}.step"):
        for hook in (*_global_optimizer_pre_hooks.values(), *before.values()):
            if hook(optimizer, args, {}) not in (None, (args, {})):
                raise TypeError(
                    "A step pre-hook has returned arguments for step(), which is not called here."
                )
        yield
        optimizer._optimizer_step_code()
        for hook in (*after.values(), *_global_optimizer_post_hooks.values()):
            hook(optimizer, args, {})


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
    """Whether `step` is the wrapper that a scheduler installs.

    This goes by the module that defines it, since `functools.wraps` copies its mark to any wrapper.
    """
    module = getattr(step, "__globals__", {}).get("__name__")
    return module in (LRScheduler.__module__, __name__) and hasattr(step, "_wrapped_by_lr_sched")


def has_schedulers_mark(step: object) -> bool:
    """Whether a scheduler takes this for its own wrapper, or for one around that."""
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
