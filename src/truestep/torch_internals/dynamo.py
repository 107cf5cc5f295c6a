"""Keeping `torch.compile` out of a function, without importing the compiler up front."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def not_compiled(function: Function) -> Function:
    """A compiled caller breaks its graph here and runs `function` as it is."""
    wrapped: Function = torch._disable_dynamo(function)  # type: ignore[assignment]
    return wrapped
