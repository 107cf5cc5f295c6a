"""Making an optimizer's step update an EMA.

On any optimizer, a step pre-hook does all that can refuse and a post-hook updates. An optimizer
of ours also calls `join` and `finish` from inside its step, and the hooks then have nothing to do.
"""

import functools
import inspect
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from truestep.average.updating import Updater
from truestep.engine import Job, Stepper, behind_proxies, stepper_of
from truestep.errors import TruestepError
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.step_hooks import is_nested_step, is_priming_step, runs_hooks


class Attachment:
    """One EMA's hooks on one optimizer."""

    def __init__(self, updater: Updater, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
        self._updater, self._optimizer = updater, behind_proxies(optimizer)
        self._active = True
        self._handles: list[RemovableHandle] = []
        self._is_extended = _extends_a_built_in_step(self._optimizer)
        self._in_step = False  # Whether the last `join` began the update, for `finish` to end.
        self._had_jobs = False  # Whether it also had jobs.
        self._deferred: list[Tensor | None] = []  # The argument of a `finish` with no update begun.
        if runs_hooks(self._optimizer):
            self._handles.append(self._optimizer.register_step_pre_hook(self._before))
            self._handles.append(self._optimizer.register_step_post_hook(self._after))
            self.connect()
        else:
            self._wrap_step()

    def is_to(self, optimizer: Optimizer) -> bool:
        return behind_proxies(optimizer) is self._optimizer

    def connect(self) -> bool:
        """Whether the step will call `join`. `ts.fuse` and `ts.shard` can come at any time."""
        if (stepper := stepper_of(self._optimizer)) is None:
            return False
        if self._handles and self not in stepper.extensions:
            stepper.extensions.append(self)
        if stepper.share is not None:
            self._updater.store.shard(stepper.share)
        return bool(self._handles)

    def remove(self) -> None:
        self._active = False
        for handle in self._handles:
            handle.remove()
        if (stepper := stepper_of(self._optimizer)) and self in stepper.extensions:
            stepper.extensions.remove(self)

    # What a step of ours calls.

    def join(self, jobs: list[Job]) -> list[Job]:
        self._in_step = not (self._weights_may_change_later() or is_priming_step())
        self._had_jobs = self._in_step and bool(jobs)
        if not self._in_step:
            return jobs
        found_inf = self._found_inf()
        self._updater.begin(self._is_capturable() or not (found_inf is None or found_inf.is_cpu))
        if found_inf is None:
            return self._updater.join(jobs)
        self._updater.join([])
        return jobs

    def finish(self, skipped: Tensor | None) -> None:
        skipped = _either(skipped, self._found_inf())
        if self._in_step:
            self._updater.finish(skipped)
        else:
            self._deferred = [skipped]

    def describe(self) -> str:
        """Equal on ranks whose EMAs would update alike. A function shows in the decays it gave."""
        clock, weights = self._updater.clock, self._updater.weights
        steps, updates = clock.read()
        text = f"{clock.schedule}, after {steps} steps and {updates} updates"
        if weights and any(map(callable, clock.schedule.decays)):
            text += f", now at {', '.join(repr(1 - float(weight)) for weight in weights)}"
        return text

    # The hooks.

    @not_compiled
    def _before(self, *_: Any) -> None:
        # A step with jobs calls `join` before it changes anything, so one check is enough.
        if not self._active or (self.connect() and self._had_jobs):
            return
        if not is_nested_step(self._optimizer):
            self._deferred = []
            self._updater.begin(self._is_capturable())

    @not_compiled
    def _after(self, *_: Any) -> None:
        if not self._active:
            return
        steps = self._deferred if self.connect() else [self._skip_flag()]
        if steps and not (is_nested_step(self._optimizer) or is_priming_step()):
            self._deferred = []
            self._updater.update(steps[0], self._is_capturable())

    def _wrap_step(self) -> None:
        """For an optimizer that runs no hooks."""
        step, kind = self._optimizer.step, type(self._optimizer)
        was_ours = stepper_of(self._optimizer) is not None

        @functools.wraps(step)
        def step_and_average(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._active and not was_ours and type(self._optimizer) is not kind:
                raise TruestepError(
                    f"{kind.__name__} runs no step hooks, so its EMA must be attached after "
                    "ts.fuse or ts.shard. Call ema.detach(), and then ema.attach(optimizer)."
                )
            self._before()
            loss = step(*args, **kwargs)
            self._after()
            return loss

        self._optimizer.step = MethodType(step_and_average, self._optimizer)

    def _weights_may_change_later(self) -> bool:
        """By a subclass after `super().step()`, or by a post-hook whose turn is before ours."""
        own = self._handles[-1]
        for key, hook in (own.hooks_dict_ref() or {}).items():
            if key == own.id:
                break
            if not isinstance(getattr(hook, "__self__", None), Attachment):
                return True
        return self._is_extended or is_nested_step(self._optimizer)

    def _found_inf(self) -> Tensor | None:
        """GradScaler calls a fused optimizer even on a step to skip, and tells it by this."""
        found = getattr(self._optimizer, "found_inf", None)
        return found if isinstance(found, Tensor) else None

    def _skip_flag(self) -> Tensor | None:
        """After a step that has not called `finish`."""
        found_inf, stepper = self._found_inf(), stepper_of(self._optimizer)
        skips = stepper is not None and stepper.skip_nonfinite
        return _either(getattr(self._optimizer, "skipped", None) if skips else None, found_inf)

    def _is_capturable(self) -> bool:
        return any(group.get("capturable") for group in self._optimizer.param_groups)


def _extends_a_built_in_step(optimizer: Optimizer) -> bool:
    """A fused step is recorded to its end, but a built-in one knows nothing of its subclass's."""
    step = inspect.unwrap(type(optimizer).step)
    return type(stepper_of(optimizer)) is Stepper and not step.__module__.startswith("truestep.")


def _either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first.logical_or(second)
