"""Making an optimizer's step update an EMA: as a rider on ours, and through hooks on any other."""

import functools
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truestep.average.updating import Updater
from truestep.engine import Job, stepper_of
from truestep.engine.proxies import behind_proxies
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.step_hooks import is_nested_step, is_priming_step, runs_hooks


class Attachment:
    def __init__(self, updater: Updater, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
        self._updater, self._optimizer = updater, behind_proxies(optimizer)
        self._active = True
        self._hooked = runs_hooks(self._optimizer)
        self._handles = []
        self._priming = False
        self._rode = False  # Whether the last step had jobs to join.
        self._riding = False
        self._pending: list[Tensor | None] = []  # The skip flag of a step that ran without us.
        if self._hooked:
            self._handles.append(self._optimizer.register_step_pre_hook(self._before))
            self._handles.append(self._optimizer.register_step_post_hook(self._after))
            self.board()
        else:
            step = self._optimizer.step

            @functools.wraps(step)
            def step_and_average(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
                self._before()
                loss = step(*args, **kwargs)
                self._after()
                return loss

            self._optimizer.step = MethodType(step_and_average, self._optimizer)

    def is_to(self, optimizer: Optimizer) -> bool:
        return behind_proxies(optimizer) is self._optimizer

    def remove(self) -> None:
        self._active = False
        for handle in self._handles:
            handle.remove()
        if (stepper := stepper_of(self._optimizer)) and self in stepper.riders:
            stepper.riders.remove(self)

    def join(self, jobs: list[Job]) -> tuple[list[Job], list[Job]]:
        # A subclass may go on to change the weights after `super().step()`.
        self._riding = not (self._priming or is_nested_step(self._optimizer))
        self._rode = self._riding and bool(jobs)
        if not self._riding:
            return jobs, []
        found_inf = self._found_inf()
        self._updater.begin(self._is_capturable() or not (found_inf is None or found_inf.is_cpu))
        if found_inf is None:
            return self._updater.join(jobs), []
        self._updater.join([])
        return jobs, []

    def finish(self, skipped: Tensor | None) -> None:
        if (found_inf := self._found_inf()) is not None:
            skipped = found_inf if skipped is None else skipped.logical_or(found_inf)
        if self._riding:
            self._updater.finish(skipped)
        else:
            self._pending = [skipped]

    def board(self) -> bool:
        """Whether the optimizer is one of ours; `ts.fuse` and `ts.shard` can come at any time."""
        stepper = stepper_of(self._optimizer)
        if self._hooked and stepper is not None and self not in stepper.riders:
            stepper.riders.append(self)
        if stepper is not None and stepper.share is not None:
            self._updater.store.spread(stepper.share)
        return self._hooked and stepper is not None

    @not_compiled
    def _before(self, *_: Any) -> None:
        if not self._active or is_nested_step(self._optimizer):
            return
        self._priming, self._pending = is_priming_step(), []
        # A step with jobs asks its riders before it changes anything, so it needs no second look.
        if not (self.board() and self._rode):
            self._updater.begin(self._is_capturable())

    @not_compiled
    def _after(self, *_: Any) -> None:
        if not self._active or self._priming or is_nested_step(self._optimizer):
            return
        for skipped in self._pending if self.board() else [self._found_inf()]:
            self._updater.update(skipped, self._is_capturable())

    def _found_inf(self) -> Tensor | None:
        """GradScaler calls a fused optimizer even on a step to skip, and tells it by this."""
        found = getattr(self._optimizer, "found_inf", None)
        return found if isinstance(found, Tensor) else None

    def _is_capturable(self) -> bool:
        return any(group.get("capturable") for group in self._optimizer.param_groups)
