"""A fused optimizer's step: on the engine where it can be recorded, and otherwise the original."""

import enum
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.engine import (
    Outcome,
    Prepared,
    Refused,
    Step,
    Stepper,
    forced_backend,
    name_in,
    refuse_aliases,
    refuse_capture,
)
from truestep.errors import TruestepError, warn
from truestep.fuse.closures import Closure, FirstCall, StepCall, pause
from truestep.fuse.errors import Paused, StepRaised, Unfusable, Unrepeatable, line_of_function
from truestep.fuse.planner import RecordedStep, StepPlanner
from truestep.fuse.tasks import Scratch, Task, write_states
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.modes import tracing
from truestep.torch_internals.profiler import named_range

LONGEST_BACKOFF = 1024  # steps between attempts to record a step that could not be

_MID_STEP = "it calls its closure in the middle of the step, or more than once"
_IN_FULL = "Each step is recorded in full, because "
_FAILED_AUDIT = (
    "This step may differ from the original's: the branch that one parameter took changes what is "
    "done to another, which showed only once the step had run. Use this optimizer unfused."
)

Norm = torch.Tensor | float | None


class _ClosureUse(enum.Enum):
    FIRST = enum.auto()  # before all else, so that it can be called ahead of the recording
    NEVER = enum.auto()
    OTHER = enum.auto()


class _Skip(BaseException):
    """Leaves the original step at its first call of the closure."""


class FusedStepper(Stepper):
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
        self.is_enabled = True
        self.planner = StepPlanner(record_in_full)
        self.instance_step: Callable[..., Any] | None = None  # a patch from before `ts.fuse`
        self._scratch = Scratch()
        self._reason = ""  # why the last attempt that failed did
        self._warned = False
        self._failures = 0  # in a row
        self._backoff = 0  # steps until the next attempt
        self._closure_use = _ClosureUse.OTHER

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self.clip_grad_norm, self.skip_nonfinite, self.strict, self.record_in_full)
        return FusedStepper, options

    def count_bare_fallback(self) -> bool:
        """Count a step that is the original and nothing else, if this is one."""
        if not self._backoff or not self._warned or self.strict:
            return False
        if self.extensions or self.needs_norm or self.share or self.instance_step:
            return False
        self._backoff -= 1
        self.planner.count_original_step()
        return True

    def step(self, call: StepCall, norm: Norm) -> Any:
        optimizer = call.optimizer
        refuse_capture(
            "ts.fuse runs the optimizer's Python at every step, which a replay leaves out. Use an "
            "optimizer of ts.optim with capturable=True."
        )
        if self.share is not None:
            call = call.wrapping(self.share.outside)
        if reason := self._why_not_record():
            return self._fall_back(call, norm, reason, warns=False)
        if self.extensions and getattr(optimizer, "found_inf", None):
            return self._fall_back(call, norm, "GradScaler skips this step", warns=False)
        if self._backoff and not self.strict:
            self._backoff -= 1
            return self._fall_back(call, norm, self._reason)

        loss = None
        to_record: Callable[[], Any] = call
        original: Callable[[], Any] = call
        if closures := call.closures:
            first = FirstCall()
            self._closure_use = self._find_closure_use(call, first)
            if self._closure_use is _ClosureUse.OTHER:
                return self._fall_back(call, norm, self._reason)
            to_record = call.with_closure(pause)
            if self._closure_use is _ClosureUse.FIRST:
                loss = first.make(closures[0])
                later = self._outside(partial(self._call_and_clip, optimizer, closures[0]))
                to_record, original = call.replaying(loss, pause), call.replaying(loss, later)

        step = self._begin(optimizer, norm)
        if step.is_skipped():
            return loss
        try:
            recorded = self._record(optimizer, to_record)
            ready = self._prepare(step, recorded.tasks)
        except Unfusable as unfusable:
            self._fail(call, unfusable)
        else:
            return self._run(optimizer, step, recorded, ready)
        _clip(optimizer, step)
        result = self._run_original(original, self._reason)
        self._finish_original(optimizer, step, self._reason, warns=True)
        return result

    def _why_not_record(self) -> str:
        """Why no step can be recorded now, whatever it does."""
        if not self.is_enabled:
            return "its plain form was asked for"
        if forced_backend() == "loop":
            return "TRUESTEP_BACKEND is loop"
        return "its operations are being traced" if tracing() else ""

    def _find_closure_use(self, call: StepCall, first: FirstCall) -> _ClosureUse:
        try:
            if len(call.closures) > 1:
                raise Unfusable("it is given several functions to call")
            at_start = self.planner.pauses_at_start(call.optimizer, call.with_closure(first))
            if at_start is False:
                raise Unfusable(_MID_STEP)
        except Unfusable as unfusable:
            self._fail(call, unfusable)
            return _ClosureUse.OTHER
        return _ClosureUse.FIRST if at_start else _ClosureUse.NEVER

    def _begin(self, optimizer: Optimizer, norm: Norm) -> Step:
        scale = getattr(optimizer, "grad_scale", None) if self.needs_norm else None
        if isinstance(scale, torch.Tensor):
            # GradScaler leaves the unscaling to torch's fused kernels, but the norm comes first.
            _scale_gradients(optimizer, scale.double().reciprocal().float())
            optimizer.grad_scale = None  # type: ignore[attr-defined]
        return Step(optimizer, self, norm)

    # The fused step.

    def _record(self, optimizer: Optimizer, step: Callable[[], Any]) -> RecordedStep:
        try:
            with named_range("truestep::record"):
                recorded = self.planner.plan(optimizer, step)
                if any(task.update.keeps_grad for task in recorded.tasks):
                    keeps = "it keeps the gradient itself in its state"
                    if self.share is not None:
                        raise Unfusable(f"{keeps}, which is not cut")
                    if self.clip_grad_norm is not None:
                        raise Unfusable(f"{keeps}, which must be clipped")
                if self.share is not None and self.share.use_pieces():
                    return self.planner.plan(optimizer, step)
                return recorded
        except Paused:
            raise Unfusable(_MID_STEP) from None

    def _prepare(self, step: Step, tasks: list[Task]) -> Prepared:
        """Check the tensors, and that Python would raise for none of them."""
        scratch = self._scratch
        scratch.clear()
        for task in tasks:
            task.bind(None if self.share is None else self.share.piece)
        jobs = [task.job(task.update.program, scratch) for task in tasks if not task.update.is_idle]
        prechecks = {t: t.job(t.update.precheck, scratch) for t in tasks if t.update.precheck}
        try:
            query = step.prepare_query([*prechecks.values()], True) if prechecks else None
            ready = step.prepare(jobs, round_clipped=True)
        except Refused as refusal:
            raise Unfusable(str(refusal)[0].lower() + str(refusal)[1:].rstrip(".")) from None
        if query is not None:
            query.run()  # only now, when the ranks of a sharded step have agreed
            for number, task in enumerate(prechecks):
                _refuse_failures(task, query.results(number))
        return ready

    def _run(
        self, optimizer: Optimizer, step: Step, recorded: RecordedStep, ready: Prepared
    ) -> Any:
        passed_audit = True

        def do_python_part() -> None:
            nonlocal passed_audit
            jobs = count()
            numbered = [(t.update, -1 if t.update.is_idle else next(jobs)) for t in recorded.tasks]
            results = [ready.results(job) if u.program.results else None for u, job in numbered]
            passed_audit = self.planner.audit(recorded, results)
            self.planner.commit(recorded)
            write_states(recorded.tasks, results, recorded.sandbox)

        step.run(after=do_python_part)
        self.planner.note_end_of_step(optimizer)
        self._failures = 0
        if self.planner.in_full and not any(note.startswith(_IN_FULL) for note in self.notes):
            self.notes.append(f"{_IN_FULL}{self.planner.in_full}.")
        if not passed_audit:
            raise TruestepError(_FAILED_AUDIT)
        return recorded.changes.result

    # The original step.

    def _fail(self, call: StepCall, unfusable: Unfusable) -> None:
        """Note why a recording failed, and when to try again. With `strict`, raise."""
        optimizer, parameter = call.optimizer, unfusable.parameter
        _refuse_aliases(optimizer)
        name = "" if parameter is None else f", for {name_in(optimizer, parameter)}"
        line = unfusable.line or line_of_function(call.original)
        self._reason = unfusable.reason + name + (f" ({line})" if line else "")
        self._backoff = min(2**self._failures, LONGEST_BACKOFF) - 1
        if isinstance(unfusable, Unrepeatable):
            self._backoff = sys.maxsize
        self._failures = min(self._failures + 1, LONGEST_BACKOFF.bit_length())
        if not self.strict:
            return
        cause = unfusable.__cause__
        if isinstance(unfusable, StepRaised) and cause is not None:
            if name:
                cause.args = (f"{cause}{name}. No step was taken.",)
            raise cause from None
        raise TruestepError(
            f"{type(optimizer).__name__}.step cannot be fused: {self._reason}. No step was taken; "
            "pass strict=False to ts.fuse to run the original step in such a case."
        ) from cause

    def _fall_back(self, call: StepCall, norm: Norm, reason: str, warns: bool = True) -> Any:
        """The original step, whose closure has not been called."""
        if self.needs_norm and call.closures and self._closure_use is not _ClosureUse.NEVER:
            return self._fall_back_clipping_in_closure(call, norm, reason, warns)
        step = self._begin(call.optimizer, norm)
        if step.is_skipped():
            return None
        _clip(call.optimizer, step)
        result = self._run_original(call, reason)
        self._finish_original(call.optimizer, step, reason, warns)
        return result

    def _fall_back_clipping_in_closure(
        self, call: StepCall, norm: Norm, reason: str, warns: bool
    ) -> Any:
        optimizer, closure, name = call.optimizer, call.closures[0], type(call.optimizer).__name__
        is_half_done = self._closure_use is _ClosureUse.OTHER and not self._why_not_record()
        if self.skip_nonfinite and is_half_done:
            raise TruestepError(
                f"skip_nonfinite cannot serve {name}, which does not call its closure before all "
                "else: a step that is half done cannot be skipped. Leave that option out."
            )
        steps: list[Step] = []

        def clipped(*args: Any, **kwargs: Any) -> Any:
            if steps:
                return self._call_and_clip(optimizer, closure, *args, **kwargs)
            loss = closure(*args, **kwargs)
            steps.append(self._begin(optimizer, norm))
            if steps[0].is_skipped():
                raise _Skip(loss)
            _clip(optimizer, steps[0])
            return loss

        try:
            result = self._run_original(call.with_closure(self._outside(clipped)), reason)
        except _Skip as skip:
            return skip.args[0]
        if not steps:
            raise TruestepError(
                f"{name} took a step without calling its closure, and so without clipping. Call "
                "the closure yourself, and then step()."
            )
        self._finish_original(optimizer, steps[0], reason, warns)
        return result

    def _call_and_clip(
        self, optimizer: Optimizer, closure: Closure, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A later call of the closure, whose new gradients are clipped like the first."""
        loss = closure(*args, **kwargs)
        if self.clip_grad_norm is not None:
            _clip(optimizer, Step(optimizer, self))
        return loss

    def _outside(self, closure: Closure) -> Closure:
        return closure if self.share is None else self.share.outside(closure)

    def _run_original(self, step: Callable[[], Any], reason: str) -> Any:
        return step() if self.share is None else self.share.run_whole(step, reason)

    def _finish_original(self, optimizer: Optimizer, step: Step, reason: str, warns: bool) -> None:
        self.planner.count_original_step()
        overflowed = getattr(optimizer, "found_inf", None) if self.extensions else None
        if (self.extensions or self.needs_norm) and not overflowed:
            step.prepare([])
            step.run()
        self.outcomes = partial(_original_outcomes, optimizer.param_groups, reason)
        # Only now, because a step that raises by itself deserves no warning.
        if warns and not self._warned:
            self._warned = True
            warn(
                f"{type(optimizer).__name__}.step runs unfused: {reason}. The result is right, but "
                "no faster; rewrite that part of the step, or leave out ts.fuse."
            )


def _refuse_failures(task: Task, results: torch.Tensor) -> None:
    """Leave the step to the original, which raises, if a precheck says that it would."""
    for row, column in results.nonzero()[:1].tolist():
        error, message, _ = task.update.failures[column]
        parameter = task.bucket.parameters[row]
        if error is TruestepError:  # Python does not raise, but no kernel can follow it
            raise Unfusable(message, parameter=parameter)
        raise StepRaised(message, parameter=parameter) from error(message)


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


def _original_outcomes(groups: list[dict[str, Any]], reason: str) -> Iterator[Outcome]:
    for group in groups:
        for p in group["params"]:
            if p.requires_grad or p.grad is not None:
                yield Outcome(p, p.numel(), "original", reason)
