"""One call of `step`, whose closure must run just as often as it would unfused."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from truestep import signals
from truestep.fuse.errors import Pause
from truestep.torch_internals.step_hooks import step_hooks_hidden

Closure = Callable[..., Any]


@dataclass(frozen=True)
class StepCall:
    """The arguments of one call of `step`. Any that can be called counts as a closure."""

    original: Callable[..., Any]  # the unfused step, without its hooks
    optimizer: torch.optim.Optimizer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_called_hooks: bool

    def __call__(self) -> Any:
        with step_hooks_hidden(self.optimizer) if self.has_called_hooks else nullcontext():
            return self.original(self.optimizer, *self.args, **self.kwargs)

    @property
    def closures(self) -> list[Closure]:
        return list(filter(callable, (*self.args, *self.kwargs.values())))

    def wrapping(self, wrap: Callable[[Closure], Closure]) -> "StepCall":
        """The same call with each of its closures wrapped."""
        args = tuple(wrap(value) if callable(value) else value for value in self.args)
        kwargs = {k: wrap(value) if callable(value) else value for k, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def with_closure(self, closure: Closure) -> "StepCall":
        """The same call with another first closure."""
        unused = [closure]
        return self.wrapping(lambda given: unused.pop() if unused else given)

    def replaying(self, loss: Any, later: Closure) -> "StepCall":
        """The same call, for one use. Its closure has run, so it gives `loss`, and then `later`."""
        losses = [loss]
        return self.with_closure(lambda *a, **k: losses.pop() if losses else later(*a, **k))


@dataclass(slots=True)  # so that a decorator finds no `__dict__` to copy
class FirstCall:
    """Stands for the closure, to learn how the step first calls it."""

    reads: Any = None  # what the step has read until then
    grad_enabled: bool = False
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.grad_enabled, self.args, self.kwargs = torch.is_grad_enabled(), args, kwargs
        raise Pause

    def make(self, closure: Closure) -> Any:
        with torch.set_grad_enabled(self.grad_enabled):
            return closure(*self.args, **self.kwargs)


def pause(*_: Any, **__: Any) -> None:
    raise Pause


def with_signals(closure: Closure) -> Closure:
    """Let signal handlers run during a closure, which may be long, or wait for other ranks."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with signals.released():
            return closure(*args, **kwargs)

    return call
