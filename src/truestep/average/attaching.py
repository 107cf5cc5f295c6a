"""Making an optimizer's step update an EMA.

On any optimizer, a step pre-hook does all that can refuse and a post-hook updates. An optimizer
of ours calls `begin`, `join` and `finish` from inside its step, which leaves the hooks idle.
Where other code stands around the step, or in its place, the engine calls `open` and `close`.
"""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from truestep.average.updating import Updater
from truestep.engine import Job, is_own_step, is_watched, stepper_of, watch
from truestep.errors import warn
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.step_hooks import (
    is_nested_step,
    is_priming_step,
    runs_hooks,
    without_hook_calls,
)


class Attachment:
    """One EMA's hooks on one optimizer, which holds them."""

    def __init__(self, updater: Updater, optimizer: Optimizer) -> None:
        self._updater, self._reference = updater, weakref.ref(optimizer)
        self._handles: list[RemovableHandle] = []
        self._in_step = False  # Whether the last `begin` started an update, for `finish` to end.
        self._had_jobs = False  # Whether that step also had jobs.
        # One item if a step is yet to be averaged: the tensor, if any, that says it was skipped.
        self._owed: list[Tensor | None] = []
        self._is_averaged = False  # Whether there has been an update since `open`.
        self._is_unwatched = False  # Whether a call may be under way whose end will not be seen.
        if runs_hooks(optimizer):
            self._handles.append(optimizer.register_step_pre_hook(self._before))
            self._handles.append(optimizer.register_step_post_hook(self._after))
        watch(optimizer).followers.append(self)
        self.connect()

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._reference()
        assert optimizer is not None  # The EMA holds it, and so does whoever steps.
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        """Some optimizers are pickled with all their attributes, and so with their hooks."""
        return vars(self) | {"_reference": self._optimizer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        optimizer = state.pop("_reference", None) or state.pop("_optimizer")
        vars(self).update(
            {"_owed": [], "_is_unwatched": False} | state, _reference=weakref.ref(optimizer)
        )

    def connect(self) -> bool:
        """Whether the step will call `join`. `ts.fuse` and `ts.shard` can come at any time."""
        optimizer = self._optimizer
        if not is_watched(optimizer):
            step = type(optimizer).step
            if not (is_own_step(step) if stepper_of(optimizer) else without_hook_calls(step)):
                self._is_unwatched = True
                warn(
                    f"{type(optimizer).__name__}.step was replaced on the class after an EMA was "
                    "attached. A step since then may have been averaged late or not at all; "
                    "later ones are right. Change the class first, and then attach."
                )
            watch(optimizer)
        if (stepper := stepper_of(optimizer)) is None:
            return False
        if self not in stepper.extensions:
            stepper.extensions.append(self)
        if stepper.share is not None:
            self._updater.store.shard(stepper.share)
        return True

    def catch_up(self) -> None:
        """Take the update of a call whose end was not seen, before the next step or any reading."""
        if self._is_unwatched and self._owed:
            self._pay()

    def remove(self) -> None:
        self.catch_up()
        for handle in self._handles:
            handle.remove()
        watch(self._optimizer).followers.remove(self)
        if (stepper := stepper_of(self._optimizer)) and self in stepper.extensions:
            stepper.extensions.remove(self)

    # What a step of ours calls.

    def begin(self) -> None:
        self._in_step = not (self._weights_may_change_later() or is_priming_step())
        self._had_jobs = False
        if self._in_step:
            found_inf = self._found_inf()
            on_device = not (found_inf is None or found_inf.is_cpu)
            self._updater.begin(on_device or self._is_capturable())

    def join(self, jobs: list[Job]) -> list[Job]:
        if not (self._in_step and jobs):
            return jobs
        self._had_jobs = True
        # A step that has jobs has read `found_inf` on the host already.
        return jobs if self._found_inf() else self._updater.join(jobs)

    def finish(self, skipped: Tensor | None) -> None:
        skipped = _either(skipped, self._found_inf())
        if self._in_step:
            self._updater.finish(skipped)
            self._is_averaged = True
        elif not is_priming_step():
            self._owe(skipped)

    def describe(self, may_wait: bool = True) -> str:
        """Equal on ranks whose EMAs would update alike. A decay function shows by its results."""
        clock, weights = self._updater.clock, self._updater.weights
        if not may_wait and clock.device is not None and clock.device.type != "cpu":
            return str(clock.schedule)
        steps, updates = clock.read()
        text = f"{clock.schedule}, after {steps} steps and {updates} updates"
        if weights and any(map(callable, clock.schedule.decays)):
            text += f", now at {', '.join(repr(1 - float(weight)) for weight in weights)}"
        return text

    # The hooks.

    @not_compiled
    def _before(self, *_: Any) -> None:
        # A step with jobs calls `begin` before it changes anything, so one check is enough.
        if self.connect() and self._had_jobs:
            return
        if not (watch(self._optimizer).is_open or is_nested_step(self._optimizer)):
            self.open()

    @not_compiled
    def _after(self, *_: Any) -> None:
        if self._in_step and not self._owed:
            return
        watched = watch(self._optimizer)
        if not self.connect():
            watched.hooked_steps += 1
            if not is_priming_step():
                self._owe(self._found_inf())
        if self._owed and not (
            watched.is_last or self._is_unwatched or is_nested_step(self._optimizer)
        ):
            self._pay()

    # What the engine calls around a step that is not only ours or torch's.

    def open(self) -> None:
        self.catch_up()
        self.connect()
        self._owed, self._is_averaged = [], False
        self._updater.begin(self._is_capturable())

    def close(self, has_stepped: bool) -> None:
        if has_stepped and not (self._is_averaged or is_priming_step()):
            self._owe(self._found_inf())
        self._is_unwatched = False
        if self._owed:
            self._pay()

    def follows_a_hook(self) -> bool:
        """Whether a post-hook that is not an EMA's runs before ours."""
        for own in self._handles[-1:]:
            for key, hook in (own.hooks_dict_ref() or {}).items():
                if key == own.id:
                    break
                if not isinstance(getattr(hook, "__self__", None), Attachment):
                    return True
        return False

    def _owe(self, skipped: Tensor | None) -> None:
        """A call that takes several steps counts once, unless all of them are skipped."""
        for before in self._owed:
            skipped = None if before is None or skipped is None else before.logical_and(skipped)
        self._owed = [skipped]

    def _pay(self) -> None:
        """Take the update that is owed."""
        self._is_averaged, self._is_unwatched = True, False
        self._updater.update(self._owed.pop(), self._is_capturable())

    def _weights_may_change_later(self) -> bool:
        """By a subclass or a wrapper after our step, or by a post-hook before ours."""
        optimizer = self._optimizer
        watched = watch(optimizer)
        is_wrapped = watched.is_open or not watched.is_own(type(optimizer).step)
        return is_wrapped or self.follows_a_hook()

    def _found_inf(self) -> Tensor | None:
        """GradScaler calls a fused optimizer even on a step to skip, and tells it by this."""
        found = getattr(self._optimizer, "found_inf", None)
        return found if isinstance(found, Tensor) else None

    def _is_capturable(self) -> bool:
        return any(group.get("capturable") for group in self._optimizer.param_groups)


def _either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first.logical_or(second)
