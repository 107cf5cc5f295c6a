"""The original step, with the clipping, skipping and averaging that the kernels would have done."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from truestep import signals
from truestep.engine import Changing, Outcome, Step, Stepper
from truestep.errors import TruestepError
from truestep.fuse.closures import Closure, StepCall
from truestep.fuse.errors import COLLECTIVE
from truestep.fuse.storage import FusedStorage

Norm = torch.Tensor | float | None


class _Skip(BaseException):
    """Leaves the original step at its first call of the closure."""


class Fallback:
    """Serves one step, which runs unfused for `reason`."""

    def __init__(self, stepper: Stepper, storage: FusedStorage, reason: str) -> None:
        self._stepper, self._storage, self.reason = stepper, storage, reason
        self.is_taken = False  # not if the step was skipped

    def run(self, call: StepCall, step: Step) -> Any:
        """For a step that has begun, and so has its gradients."""
        _clip(call.optimizer, step)
        result = self._call(call)
        self._finish(call.optimizer, step)
        return result

    def run_clipping_in_closure(self, call: StepCall, norm: Norm) -> Any:
        """For a step whose gradients exist only once it has called its closure."""
        optimizer, stepper, closure = call.optimizer, self._stepper, call.closures[0]
        steps: list[Step] = []

        def clipped(*args: Any, **kwargs: Any) -> Any:
            if steps:
                return _call_and_clip(optimizer, stepper, closure, *args, **kwargs)
            loss = closure(*args, **kwargs)
            steps.append(begin(optimizer, stepper, norm))
            if steps[0].is_skipped():
                raise _Skip(loss)
            _clip(optimizer, steps[0])
            return loss

        try:
            result = self._call(call.with_closure(_outside(stepper, clipped)))
        except _Skip as skip:
            return skip.args[0]
        if not steps:
            raise TruestepError(
                f"{type(optimizer).__name__} took a step without calling its closure, and so "
                "without clipping. Call the closure yourself, and then step()."
            )
        self._finish(optimizer, steps[0])
        return result

    def _call(self, call: StepCall) -> Any:
        if self._stepper.share is not None:
            return self._stepper.share.run_whole(call, self.reason)
        waits = signals.released() if self.reason.startswith(COLLECTIVE) else nullcontext()
        with (
            Changing(call.optimizer, may_refuse=True),
            waits,
            self._storage.decoded(call.optimizer),
        ):
            return call()

    def _finish(self, optimizer: Optimizer, step: Step) -> None:
        stepper = self._stepper
        overflowed = getattr(optimizer, "found_inf", None) if stepper.extensions else None
        if (stepper.extensions or stepper.needs_norm) and not overflowed:
            step.prepare([])
            with step.writing():
                step.run()
        stepper.outcomes = partial(_outcomes, optimizer.param_groups, self.reason)
        self.is_taken = True


def begin(optimizer: Optimizer, stepper: Stepper, norm: Norm) -> Step:
    """Begin a step, fused or not, once the gradients exist."""
    scale = getattr(optimizer, "grad_scale", None) if stepper.needs_norm else None
    if isinstance(scale, torch.Tensor):
        # GradScaler leaves the unscaling to torch's fused kernels, but the norm comes first.
        _scale_gradients(optimizer, scale.double().reciprocal().float())
        optimizer.grad_scale = None  # type: ignore[attr-defined]
    return Step(optimizer, stepper, norm)


def for_later_calls(optimizer: Optimizer, stepper: Stepper, closure: Closure) -> Closure:
    """The closure for the original's second and later calls, whose gradients are clipped too."""
    return _outside(stepper, partial(_call_and_clip, optimizer, stepper, closure))


def _call_and_clip(
    optimizer: Optimizer, stepper: Stepper, closure: Closure, /, *args: Any, **kwargs: Any
) -> Any:
    loss = closure(*args, **kwargs)
    if stepper.clip_grad_norm is not None:
        _clip(optimizer, Step(optimizer, stepper))
    return loss


def _outside(stepper: Stepper, closure: Closure) -> Closure:
    return closure if stepper.share is None else stepper.share.outside(closure)


def _clip(optimizer: Optimizer, step: Step) -> None:
    factor = step.coefficient()
    if factor is not None:
        _scale_gradients(optimizer, factor)


def _scale_gradients(optimizer: Optimizer, factor: torch.Tensor) -> None:
    gradients = {id(p): p.grad for group in optimizer.param_groups for p in group["params"]}
    with torch.no_grad():
        for gradient in gradients.values():
            if gradient is not None:
                gradient.mul_(factor.to(gradient.device))


def _outcomes(groups: list[dict[str, Any]], reason: str) -> Iterator[Outcome]:
    for group in groups:
        for p in group["params"]:
            if p.requires_grad or p.grad is not None:
                yield Outcome(p, p.numel(), "original", reason)
