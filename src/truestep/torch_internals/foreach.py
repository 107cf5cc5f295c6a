"""torch's operations on lists of tensors."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from truestep.torch_internals.recording import natively

# Here one kernel serves a whole list, if all operands have their tensors' shapes. Elsewhere torch
# loops over the list.
ONE_LAUNCH = ("cuda", "xpu")


def foreach_form(name: str) -> Callable[..., Any]:
    """The function that does to lists of tensors what the tensor method `name` does to one."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


@cache
def rounds_factors() -> bool:
    """Whether the in-place `mul` on a CPU first rounds a Python number to a 16-bit tensor's dtype.

    `Tensor.mul_` does not. That of torch 2.13 does, so that 0.999 becomes 1 in bfloat16.
    """
    with natively(), torch.inference_mode(False):
        tensor = torch.full((1,), 1.96875, dtype=torch.bfloat16, device="cpu")
        torch._foreach_mul_([tensor], 1.003)
        return tensor.item() == 1.96875


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in few launches where the device can."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(list(targets), list(sources))
