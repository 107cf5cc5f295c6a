"""What a step hook can learn about the call of `Optimizer.step` that it is in."""

import inspect

from torch.optim import Optimizer

from truestep.torch_internals.callers import is_called_from

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


def runs_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`, as many Lookaheads do not."""
    return bool(getattr(type(optimizer).step, "hooked", False))


def is_nested_step(optimizer: Optimizer) -> bool:
    """Whether this is `super().step()` inside `step()`, which runs the hooks once more."""
    depth, frame = 0, inspect.currentframe()
    while frame is not None:
        depth += frame.f_code is _HOOK_RUNNER and frame.f_locals["self"] is optimizer
        frame = frame.f_back
    return depth > 1


def is_priming_step() -> bool:
    """Whether this is the step at lr 0 by which torch.distributed.checkpoint creates state."""
    return is_called_from("torch.distributed.checkpoint.state_dict", "_init_optim_state")
