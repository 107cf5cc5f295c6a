"""Whether something is watching torch's operations, and so would miss a kernel of ours."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes


def dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def tracing() -> bool:
    """Whether the operations are being recorded to be run again, as by `make_fx`."""
    if not dispatch_mode_active():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide work on scratch tensors, such as a self-test, from the caller's modes."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def without_modes() -> Iterator[None]:
    """Ordinary torch, tensor subclasses included, whatever the caller has switched on or off."""
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with _disable_current_modes(), torch._C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
