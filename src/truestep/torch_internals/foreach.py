"""torch's operations on lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Here one kernel serves a whole list, if all operands have their tensors' shapes. Elsewhere torch
# loops over the list.
ONE_LAUNCH = ("cuda", "xpu")


def foreach_form(name: str) -> Callable[..., Any]:
    """The function that does to lists of tensors what the tensor method `name` does to one."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in few launches where the device can."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(list(targets), list(sources))
