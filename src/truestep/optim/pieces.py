"""Creating the state of one rank's piece of a parameter."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = {"zeros_like", "ones_like", "full_like", "clone", "detach", "abs", "square"}
_ELEMENTWISE |= {"add", "sub", "mul", "div", "neg"}


def is_elementwise(initial_state: Callable[[torch.Tensor], object]) -> bool:
    """Whether it looks neither at its tensor's shape nor across its elements."""
    probe = torch.zeros(2, device="cpu")
    with _Watch() as watch:
        initial_state(probe)
    return watch.called <= _ELEMENTWISE


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        self.called.add(func.__name__)
        return func(*args, **(kwargs or {}))
