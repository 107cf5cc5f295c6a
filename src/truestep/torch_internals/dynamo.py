"""Keeping `torch.compile` out of a function, without importing the compiler up front."""

import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def import_compiler() -> None:
    """Import `torch._dynamo` now, as the first optimizer of a process would, and collect garbage.

    That import leaves a reference cycle through its callers' frames, which would keep their model.
    """
    if "torch._dynamo" not in sys.modules:
        importlib.import_module("torch._dynamo")
        gc.collect()


def not_compiled(function: Function) -> Function:
    """A compiled caller breaks its graph here and runs `function` as it is."""
    wrapped: Function = torch._disable_dynamo(function)  # type: ignore[assignment]
    return wrapped
