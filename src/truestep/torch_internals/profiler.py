"""Named ranges for torch's profiler, which cost next to nothing while it is off."""

from contextlib import AbstractContextManager, nullcontext

from torch.autograd import profiler

_NOTHING = nullcontext()


def named_range(name: str) -> AbstractContextManager[object]:
    """`record_function` alone takes microseconds, whether or not anybody is recording."""
    return profiler.record_function(name) if profiler._is_profiler_enabled else _NOTHING
