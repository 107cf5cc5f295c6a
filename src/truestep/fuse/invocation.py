"""One call of `step`: its arguments, and a closure that must run as often as it would unfused."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from truestep.fuse.stage import Pause

Closure = Callable[..., Any]


@dataclass(frozen=True)
class Invocation:
    original: Callable[..., Any]  # the unfused step, without its hooks
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.original(*self.args, **self.kwargs)

    @property
    def closure(self) -> Closure | None:
        found = [self.kwargs[k] if isinstance(k, str) else self.args[k] for k in self._places()]
        return found[0] if found else None

    def _places(self) -> list[int | str]:
        named = [*enumerate(self.args), *self.kwargs.items()][1:]
        return [key for key, value in named if callable(value)]  # type: ignore[misc]

    @property
    def closures(self) -> int:
        return len(self._places())

    def wrapping(self, wrap: Callable[[Closure], Closure]) -> "Invocation":
        """The same call with each of its closures wrapped."""
        places = self._places()
        args = tuple(wrap(value) if i in places else value for i, value in enumerate(self.args))
        kwargs = {
            key: wrap(value) if key in places else value for key, value in self.kwargs.items()
        }
        return replace(self, args=args, kwargs=kwargs)

    def with_closure(self, closure: Closure) -> "Invocation":
        key = self._places()[0]
        if isinstance(key, str):
            return replace(self, kwargs=self.kwargs | {key: closure})
        return replace(self, args=(*self.args[:key], closure, *self.args[key + 1 :]))


@dataclass
class FirstCall:
    """Stands for the closure, to learn how the step first calls it."""

    grad_enabled: bool = False
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.grad_enabled, self.args, self.kwargs = torch.is_grad_enabled(), args, kwargs
        raise Pause

    def make(self, closure: Closure) -> Any:
        with torch.set_grad_enabled(self.grad_enabled):
            return closure(*self.args, **self.kwargs)


def replaying(call: Invocation, loss: Any, later: Closure) -> Callable[[], Any]:
    """The step, given `loss` at the first call of its closure, which has been made already."""

    def step() -> Any:
        losses = [loss]
        return call.with_closure(lambda *a, **k: losses.pop() if losses else later(*a, **k))()

    return step


def pause(*_: Any, **__: Any) -> None:
    raise Pause
