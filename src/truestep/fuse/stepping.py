"""A fused optimizer's step: on the engine where it can be recorded, and otherwise the original."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.engine import Job, Outcome, Ready, Refused, Step, Stepper, forced_backend, name_in
from truestep.engine.aliasing import refuse_aliases
from truestep.engine.capture import refuse_capture
from truestep.errors import TruestepError, TruestepWarning
from truestep.fuse.changes import Private
from truestep.fuse.forms import Build
from truestep.fuse.invocation import FirstCall, Invocation, pause, replaying
from truestep.fuse.planner import Plan, Planner
from truestep.fuse.stage import Paused
from truestep.fuse.stops import Obstacle, Raised, Unfusable, Unrepeatable, line_of_function
from truestep.fuse.tasks import Scratch, allocate, settle
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.modes import tracing
from truestep.torch_internals.profiler import named_range

LONGEST_REST = 1024  # steps between attempts to record a step that could not be

_MID_STEP = "it calls its closure in the middle of the step, or more than once"
_IN_FULL = "Each step is recorded in full, because "
_DOUBT = (
    "This step may differ from the original's: the branch that one parameter took changes what is "
    "done to another, which showed only once the step had run. Use this optimizer unfused."
)

Norm = torch.Tensor | float | None


class _Skip(BaseException):
    """Leaves the original step at its first call of the closure."""


class FusedStepper(Stepper, Private):
    def __init__(
        self,
        clip_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        strict: bool = False,
        record_in_full: bool = False,
    ) -> None:
        super().__init__(clip_grad_norm, skip_nonfinite)
        self.strict = strict
        self.record_in_full = record_in_full
        self.planner = Planner(record_in_full)
        self.instance_step: Callable[..., Any] | None = None  # a patch from before `ts.fuse`
        self._scratch = Scratch()
        self._obstacle = Obstacle("")  # of the last attempt that failed
        self._warned = False
        self._failures = 0  # in a row
        self._rest = 0  # steps until the next attempt
        self._closure_is_first: bool | None = False  # None where the step never calls it

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self.clip_grad_norm, self.skip_nonfinite, self.strict, self.record_in_full)
        return FusedStepper, options

    def sits_out(self) -> bool:
        """Count a step that is the original and nothing else, if this is one."""
        if not self._rest or not self._warned or self.strict:
            return False
        if self.riders or self.needs_norm or self.share or self.instance_step:
            return False
        self._rest -= 1
        self.planner.count_original_step()
        return True

    def step(self, optimizer: Optimizer, call: Invocation, norm: Norm) -> Any:
        if norm is not None and not self.needs_norm:
            raise ValueError("step(grad_norm=) needs clip_grad_norm= or skip_nonfinite=True.")
        refuse_capture(
            "ts.fuse runs the optimizer's Python at every step, which a replay leaves out. Use an "
            "optimizer of ts.optim with capturable=True."
        )
        if self.share is not None:
            call = call.wrapping(self.share.outside)
        if excuse := _excuse():
            return self._unrecorded(optimizer, call, norm, Obstacle(excuse))
        if self.riders and getattr(optimizer, "found_inf", None):
            return self._unrecorded(optimizer, call, norm, Obstacle("GradScaler skips this step"))
        if self._rest and not self.strict:
            self._rest -= 1
            return self._unrecorded(optimizer, call, norm, self._obstacle, warn=True)
        closure, loss = call.closure, None
        recorded: Callable[[], Any] = call
        original: Callable[[], Any] = call
        if closure is not None:
            first = FirstCall()
            if not self._may_call_closure(optimizer, call, first):
                return self._unrecorded(optimizer, call, norm, self._obstacle, warn=True)
            recorded = call.with_closure(pause)
            if self._closure_is_first:
                loss = first.make(closure)
                recorded = replaying(call, loss, pause)
                original = replaying(
                    call, loss, self._outside(partial(self._clipping, optimizer, closure))
                )

        step = self._begin(optimizer, norm)
        if step.is_skipped():
            return loss
        try:
            with named_range("truestep::record"):
                plan = self.planner.plan(optimizer, recorded)
            if self.share is not None:
                if any(task.update.keeps_grad for task in plan.tasks):
                    raise Unfusable("it keeps the gradient itself in its state, which is not cut")
                plan = self.planner.plan(optimizer, recorded) if self.share.use_pieces() else plan
            jobs, ready = self._prepare(step, plan)
        except Paused:
            self._fail(Unfusable(_MID_STEP), call)
        except Refused as refusal:
            self._fail(Unfusable(str(refusal)[0].lower() + str(refusal)[1:].rstrip(".")), call)
        except Unfusable as unfusable:
            self._fail(unfusable, call)
        else:
            return self._run(optimizer, step, plan, jobs, ready)
        return self._original(optimizer, step, original, self._obstacle, warn=True)

    def _may_call_closure(self, optimizer: Optimizer, call: Invocation, first: FirstCall) -> bool:
        """Whether to call the closure ahead of the step, if at all, comes to the same."""
        self._closure_is_first = False
        try:
            if call.closures > 1:
                raise Unfusable("it is given several functions to call")
            self._closure_is_first = self.planner.pauses_at_once(
                optimizer, call.with_closure(first)
            )
            if self._closure_is_first is False:
                raise Unfusable(_MID_STEP)
        except Unfusable as unfusable:
            self._fail(unfusable, call)
            return False
        return True

    def _begin(self, optimizer: Optimizer, norm: Norm) -> Step:
        scale = getattr(optimizer, "grad_scale", None) if self.needs_norm else None
        if isinstance(scale, torch.Tensor):
            # GradScaler leaves the unscaling to torch's fused kernels, but the norm comes first.
            _scale_gradients(optimizer, scale.double().reciprocal().float())
            optimizer.grad_scale = None  # type: ignore[attr-defined]
        return Step(optimizer, self, norm)

    def _prepare(self, step: Step, plan: Plan) -> tuple[list[Job | None], Ready]:
        if self.clip_grad_norm is not None and any(task.update.keeps_grad for task in plan.tasks):
            raise Unfusable("it keeps the gradient itself in its state, which must be clipped")
        self._scratch.clear()
        jobs = [task.job(self._scratch, self._allocate) for task in plan.tasks]
        return jobs, step.prepare([job for job in jobs if job], round_clipped=True)

    def _allocate(self, parameter: torch.Tensor, build: Build) -> torch.Tensor:
        return allocate(parameter if self.share is None else self.share.piece(parameter), build)

    def _outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        return closure if self.share is None else self.share.outside(closure)

    def _whole(self, step: Callable[[], Any], obstacle: Obstacle) -> Any:
        return step() if self.share is None else self.share.run_whole(step, str(obstacle))

    def _run(
        self, optimizer: Optimizer, step: Step, plan: Plan, jobs: list[Job | None], ready: Ready
    ) -> Any:
        errors: list[Exception] = []
        step.run(after=lambda: errors.extend(self._conclude(optimizer, plan, jobs, ready)))
        self.planner.remember(plan)
        self._failures = 0
        if self.planner.in_full and not any(note.startswith(_IN_FULL) for note in self.notes):
            self.notes.append(f"{_IN_FULL}{self.planner.in_full}.")
        if errors:
            raise errors.pop(0)
        return plan.changes.result

    def _conclude(
        self, optimizer: Optimizer, plan: Plan, jobs: list[Job | None], ready: Ready
    ) -> list[Exception]:
        """Do the Python part of a step whose jobs have run. Returns what it has to raise."""
        numbers = accumulate(job is not None for job in jobs)
        results = [
            ready.results(number - 1) if task.update.program.results else None
            for task, number in zip(plan.tasks, numbers)
        ]
        errors: list[Exception] = (
            [] if self.planner.audit(plan, results) else [TruestepError(_DOUBT)]
        )
        self.planner.commit(plan)
        for parameter, error, message in settle(plan.tasks, results, plan.stage):
            errors.append(error(f"{message}, in the step of {name_in(optimizer, parameter)}"))
        return errors

    def _fail(self, unfusable: Unfusable, call: Invocation) -> None:
        _refuse_aliases(call.args[0])
        reason, line = unfusable.obstacle
        self._obstacle = Obstacle(reason, line or line_of_function(call.original))
        self._rest = min(2**self._failures, LONGEST_REST) - 1
        if isinstance(unfusable, Unrepeatable):
            self._rest = sys.maxsize
        self._failures = min(self._failures + 1, LONGEST_REST.bit_length())
        if self.strict:
            if isinstance(unfusable, Raised) and unfusable.__cause__ is not None:
                raise unfusable.__cause__ from None
            raise TruestepError(
                f"{type(call.args[0]).__name__}.step cannot be fused: {self._obstacle}. No step "
                "was taken; pass strict=False to ts.fuse to run the original step in such a case."
            ) from unfusable.__cause__

    def _unrecorded(
        self,
        optimizer: Optimizer,
        call: Invocation,
        norm: Norm,
        obstacle: Obstacle,
        warn: bool = False,
    ) -> Any:
        """The original step, whose closure has not been called."""
        closure = call.closure if self.needs_norm else None
        if closure is None or self._closure_is_first is None:
            step = self._begin(optimizer, norm)
            return (
                None if step.is_skipped() else self._original(optimizer, step, call, obstacle, warn)
            )
        if self.skip_nonfinite and not self._closure_is_first and not _excuse():
            raise TruestepError(
                f"skip_nonfinite cannot serve {type(optimizer).__name__}, which does not call its "
                "closure before all else: a step that is half done cannot be skipped."
            )
        steps: list[Step] = []

        def clipped(*args: Any, **kwargs: Any) -> Any:
            if steps:
                return self._clipping(optimizer, closure, *args, **kwargs)
            loss = closure(*args, **kwargs)
            steps.append(self._begin(optimizer, norm))
            if steps[0].is_skipped():
                raise _Skip(loss)
            _clip(optimizer, steps[0])
            return loss

        try:
            result = self._whole(call.with_closure(self._outside(clipped)), obstacle)
        except _Skip as skip:
            return skip.args[0]
        if not steps:
            raise TruestepError(
                f"{type(optimizer).__name__} took a step without its closure, unclipped."
            )
        self._finish_original(optimizer, steps[0], obstacle, warn)
        return result

    def _clipping(self, optimizer: Optimizer, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A later call of the closure, whose new gradients are clipped like the first."""
        loss = closure(*args, **kwargs)
        if self.clip_grad_norm is not None:
            _clip(optimizer, Step(optimizer, self))
        return loss

    def _original(
        self,
        optimizer: Optimizer,
        step: Step,
        original: Callable[[], Any],
        obstacle: Obstacle,
        warn: bool,
    ) -> Any:
        _clip(optimizer, step)
        result = self._whole(original, obstacle)
        self._finish_original(optimizer, step, obstacle, warn)
        return result

    def _finish_original(
        self, optimizer: Optimizer, step: Step, obstacle: Obstacle, warn: bool
    ) -> None:
        self.planner.count_original_step()
        overflowed = getattr(optimizer, "found_inf", None) if self.riders else None
        if (self.riders or self.needs_norm) and not overflowed:
            step.prepare([])
            step.run()
        self.outcomes = partial(_original_outcomes, optimizer.param_groups, obstacle)
        # Only now, for a step that raises by itself deserves no warning.
        if warn and not self._warned:
            self._warned = True
            message = f"{type(optimizer).__name__}.step runs unfused: {obstacle}."
            warnings.warn(message, TruestepWarning, stacklevel=2)


def _excuse() -> str:
    """Why no step can be recorded now, whatever it does."""
    if forced_backend() == "loop":
        return "TRUESTEP_BACKEND is loop"
    if tracing():
        return "its operations are being traced"
    return ""


def _refuse_aliases(optimizer: Optimizer) -> None:
    """The original step would update their memory twice. One listed twice is torch's to judge."""
    groups = optimizer.param_groups
    trained = {p: None for group in groups for p in group["params"] if p.requires_grad}
    with suppress(Refused):
        refuse_aliases(optimizer, [p for p in trained if storage_id(p) is not None])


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


def _original_outcomes(groups: list[dict[str, Any]], obstacle: Obstacle) -> Iterator[Outcome]:
    for group in groups:
        for p in group["params"]:
            if p.requires_grad or p.grad is not None:
                yield Outcome(p, p.numel(), "original", str(obstacle))
