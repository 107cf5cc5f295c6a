"""A fused optimizer's step: on the engine where it can be recorded, and otherwise the original."""

import enum
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from truestep import signals
from truestep.engine import (
    Changing,
    Job,
    Outcome,
    Plan,
    Refused,
    Step,
    Stepper,
    forced_backend,
    name_in,
    refuse_aliases,
    refuse_capture,
)
from truestep.errors import TruestepError, warn
from truestep.fuse.assignments import Scratch, bound, collect, write_states
from truestep.fuse.closures import Closure, FirstCall, StepCall, pause, with_signals
from truestep.fuse.errors import (
    COLLECTIVE,
    MID_STEP,
    NeedsRealParameters,
    Paused,
    Restart,
    StepRaised,
    Unfusable,
    advice_for,
    refusal,
)
from truestep.fuse.planner import RecordedStep, StepPlanner, is_a_loss
from truestep.fuse.queries import Queries, RunJobs
from truestep.fuse.storage import FusedStorage
from truestep.fuse.watch.deferred import Effects
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.modes import tracing
from truestep.torch_internals.profiler import named_range

_LOSS_JUDGED_AT = 10  # the step; the first ones learn and compile

_NO_CAPTURE = (
    "ts.fuse runs the optimizer's Python at every step, which a replay leaves out. Use an "
    "optimizer of ts.optim with capturable=True."
)
_IN_FULL = "The last step was recorded on all parameters, which is slower, because "
_ORIGINAL = "The original step ran, for recording all parameters is slower. To avoid that, "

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
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(clip_grad_norm, skip_nonfinite, strict)
        self.is_enabled = True
        self.wants_kernels = False
        self.storage = FusedStorage(storage)
        self.planner = StepPlanner()
        self.planner.always_in_full = record_in_full
        self.instance_step: Callable[..., Any] | None = None  # a patch from before `ts.fuse`
        self._scratch = Scratch()
        self._reason = ""  # why the last attempt failed
        self._advice = ""
        self._warned = False
        self._fused_steps = 0
        self._closure_use = _ClosureUse.OTHER

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self.clip_grad_norm, self.skip_nonfinite, self.strict)
        return FusedStepper, (
            *options,
            self.planner.always_in_full,
            *filter(None, [self.storage.options]),
        )

    def step(self, call: StepCall, norm: Norm) -> Any:
        self.planner.always_pays = self._needs_kernels(call.optimizer) or self.share is not None
        self.planner.is_strict = self.strict
        effects = Effects(may_perform=self.planner.always_pays or self.planner.always_in_full)
        with signals.held(), effects.locks:
            return self._step(call.wrapping(with_signals), norm, effects)

    def _needs_kernels(self, optimizer: Optimizer) -> bool:
        """Whether to record a step even where the original would be quicker."""
        return self.strict or self.wants_kernels or bool(self.storage.keepers(optimizer))

    def _step(self, call: StepCall, norm: Norm, effects: Effects) -> Any:
        optimizer = call.optimizer
        refuse_capture(_NO_CAPTURE)
        if self.share is not None:
            call = call.wrapping(self.share.outside)
        if reason := self._why_not_record():
            return self._fall_back(call, norm, reason, warns=False)

        loss = None
        to_record: Callable[[], StepCall] = partial(call.with_closure, pause)
        original = call
        if closures := call.closures:
            first = FirstCall()
            self._closure_use = self._find_closure_use(call, first, effects)
            effects.release()
            if self._closure_use is _ClosureUse.OTHER:
                return self._fall_back(call, norm, self._reason)
            if self._closure_use is _ClosureUse.FIRST:
                loss = first.make(closures[0])
                if changed := first.reads.first_changed():
                    raise TruestepError(
                        f"The closure has changed {changed}, which {type(optimizer).__name__}.step "
                        "reads before it calls the closure. No step was taken. Call the closure "
                        "first in that step, or use the optimizer unfused."
                    )
                later = self._outside(partial(self._call_and_clip, optimizer, closures[0]))
                to_record, original = (
                    partial(call.replaying, loss, pause),
                    call.replaying(loss, later),
                )

        step = self._begin(optimizer, norm)
        if step.is_skipped():
            return loss
        try:
            ready = None
            while ready is None:
                recorded = self._record(optimizer, to_record, effects, partial(self._query, step))
                with suppress(Restart):
                    ready = self._prepare(step, recorded)
        except Unfusable as unfusable:
            effects.release()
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

    def _find_closure_use(self, call: StepCall, first: FirstCall, effects: Effects) -> _ClosureUse:
        try:
            if len(call.closures) > 1:
                raise Unfusable("it is given several functions to call")
            paused = self.planner.first_pause(call.with_closure(first), effects)
            if paused is not None and not paused.at_start:
                raise Unfusable(MID_STEP, paused.line)
            first.reads = paused and paused.reads
            if first.reads and not self.strict and first.reads.are_likely_to_change():
                raise Unfusable("it reads numbers before its closure, which may change them")
        except Unfusable as unfusable:
            self._fail(call, unfusable)
            return _ClosureUse.OTHER
        return _ClosureUse.FIRST if paused else _ClosureUse.NEVER

    def _begin(self, optimizer: Optimizer, norm: Norm) -> Step:
        scale = getattr(optimizer, "grad_scale", None) if self.needs_norm else None
        if isinstance(scale, torch.Tensor):
            # GradScaler leaves the unscaling to torch's fused kernels, but the norm comes first.
            _scale_gradients(optimizer, scale.double().reciprocal().float())
            optimizer.grad_scale = None  # type: ignore[attr-defined]
        return Step(optimizer, self, norm)

    # The fused step.

    def _record(
        self,
        optimizer: Optimizer,
        call: Callable[[], StepCall],
        effects: Effects,
        query: RunJobs | None,
    ) -> RecordedStep:
        plan = partial(self.planner.plan, optimizer, call, effects, query)
        try:
            with named_range("truestep::record"):
                recorded = plan()
                if any(assignment.update.keeps_grad for assignment in recorded.assignments):
                    keeps = "it keeps the gradient itself in its state"
                    if self.share is not None:
                        raise Unfusable(f"{keeps}, which is not cut")
                    if self.clip_grad_norm is not None:
                        raise Unfusable(f"{keeps}, which must be clipped")
                if self.share is not None and self.share.use_pieces(
                    (program, each.bucket.parameters)
                    for each in recorded.assignments
                    for program in (each.update.precheck, each.update.program)
                ):
                    return plan()
                return recorded
        except Paused as paused:
            raise Unfusable(MID_STEP, paused.line) from None

    def _query(self, step: Step, jobs: list[Job]) -> list[torch.Tensor]:
        self._require_pieces(jobs)
        return step.query(jobs, round_clipped=True)

    def _require_pieces(self, jobs: list[Job]) -> None:
        """If these jobs need sharded state to be cut anew, the step must be recorded again."""
        programs = ((job.first_program(), job.parameters) for job in jobs)
        if self.share is not None and self.share.use_pieces(programs):
            raise Restart

    def record_ahead(self, call: StepCall) -> RecordedStep:
        """Record a step for `step_in_backward`, which cannot fall back. Raises `Unfusable`."""
        if reason := self._why_not_record():
            raise Unfusable(reason)
        refuse_capture(_NO_CAPTURE)
        self.planner.always_pays = self._needs_kernels(call.optimizer)
        self.planner.is_strict = self.strict
        effects = Effects(may_perform=False)
        try:
            return self._record(call.optimizer, lambda: call, effects, None)
        finally:
            effects.release()

    def prepare_part(self, step: Step, part: RecordedStep) -> Plan:
        """For some parameters of a step that was recorded ahead, and so could not be prechecked."""
        Queries(partial(self._query, step), self._scratch).precheck(part.assignments)
        return self._prepare(step, part)

    def _prepare(self, step: Step, recorded: RecordedStep) -> Plan:
        scratch, assignments = self._scratch, recorded.assignments
        scratch.clear()
        with bound(assignments, None if self.share is None else self.share.state.piece):
            jobs = [
                assignment.job(assignment.update.program, scratch)
                for assignment in assignments
                if not assignment.update.is_idle
            ]
            self._require_pieces(jobs)  # Only the jobs show the blocks of 8-bit state.
            try:
                return step.prepare(jobs, round_clipped=True)
            except Refused as error:
                raise refusal(error) from None

    def _run(self, optimizer: Optimizer, step: Step, recorded: RecordedStep, ready: Plan) -> Any:
        with step.writing():
            step.run()
            collect(recorded.assignments, ready)
            recorded.changes.apply()
            write_states(recorded.assignments, recorded.sandbox.states, recorded.inserted)
        return self.conclude(optimizer, recorded)

    def conclude(self, optimizer: Optimizer, recorded: RecordedStep) -> Any:
        """After a fused step: its output, and what the original would have returned."""
        self._reason = ""
        self._note_cost(recorded.paid_for)
        for output in recorded.changes.output:
            output()
        self._fused_steps += 1
        is_judged = self._fused_steps == _LOSS_JUDGED_AT and not self.planner.always_pays
        if is_judged and not self.planner.always_in_full and is_a_loss(recorded):
            warn(
                f"{type(optimizer).__name__}.step is slower fused than unfused: its tensors are "
                "so few and so small that recording takes longer than the kernels save. The "
                "result is right; leave out ts.fuse for this model."
            )
        return recorded.changes.result

    def _note_cost(self, paid_for: tuple[str, str] | None) -> None:
        self.notes.clear()
        if paid_for is not None:
            reason, line = paid_for
            where = f" ({line})" if line else ""
            self.notes.append(f"{_IN_FULL}{reason}{where}. To avoid that, {advice_for(reason)}.")
        elif self.planner.always_in_full:
            self.notes.append(f"{_IN_FULL}it was asked for.")

    # The original step.

    def _fail(self, call: StepCall, unfusable: Unfusable) -> None:
        """Note why a recording failed. With `strict`, raise."""
        optimizer, parameter = call.optimizer, unfusable.parameter
        if not self._reason:
            _refuse_aliases(optimizer)
        name = "" if parameter is None else f", for {name_in(optimizer, parameter)}"
        line = unfusable.line
        self._reason = unfusable.reason + name + (f" ({line})" if line else "")
        self._advice = advice_for(unfusable.reason)
        self.notes.clear()
        if type(unfusable) is NeedsRealParameters and not self.planner.always_pays:
            self.notes.append(f"{_ORIGINAL}{self._advice}.")
        if not self.strict:
            self.storage.refuse_original(optimizer, self._reason, self.share is not None)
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
        self.storage.refuse_original(call.optimizer, reason, self.share is not None)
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

    def _run_original(self, step: StepCall, reason: str) -> Any:
        if self.share is not None:
            return self.share.run_whole(step, reason)
        waits = signals.released() if reason.startswith(COLLECTIVE) else nullcontext()
        with Changing(step.optimizer, may_refuse=True), waits, self.storage.decoded(step.optimizer):
            return step()

    def _finish_original(self, optimizer: Optimizer, step: Step, reason: str, warns: bool) -> None:
        overflowed = getattr(optimizer, "found_inf", None) if self.extensions else None
        if (self.extensions or self.needs_norm) and not overflowed:
            step.prepare([])
            with step.writing():
                step.run()
        self.outcomes = partial(_original_outcomes, optimizer.param_groups, reason)
        # Only now, because a step that raises by itself deserves no warning.
        if warns and not self._warned:
            self._warned = True
            lost = ", and takes the full memory" * bool(self.storage.keepers(optimizer))
            warn(
                f"{type(optimizer).__name__}.step runs unfused: {reason}. The result is right, but "
                f"no faster{lost}; {self._advice}, or leave out ts.fuse."
            )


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
