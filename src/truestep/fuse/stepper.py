"""A fused optimizer's step: on the engine where it can be recorded, and otherwise the original."""

import enum
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from truestep import signals
from truestep.engine import (
    Job,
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
from truestep.fuse.closures import FirstCall, StepCall, pause, with_signals
from truestep.fuse.errors import (
    MID_STEP,
    NotWorthPaying,
    Paused,
    Restart,
    StepRaised,
    Unfusable,
    advice_for,
    refusal,
)
from truestep.fuse.fallback import Fallback, Norm, begin, for_later_calls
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


class _ClosureUse(enum.Enum):
    FIRST = enum.auto()  # before all else, so that it can be called ahead of the recording
    NEVER = enum.auto()
    OTHER = enum.auto()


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
            self.notes.clear()
            return self._fall_back(call, norm, Fallback(self, self.storage, reason))

        loss = None
        to_record: Callable[[], StepCall] = partial(call.with_closure, pause)
        original = call
        if closures := call.closures:
            first = FirstCall()
            self._closure_use = self._find_closure_use(call, first, effects)
            effects.release()
            if self._closure_use is _ClosureUse.OTHER:
                return self._fall_back_for_closure(call, norm)
            if self._closure_use is _ClosureUse.FIRST:
                loss = first.make(closures[0])
                if changed := first.reads.first_changed():
                    raise TruestepError(
                        f"The closure has changed {changed}, which {type(optimizer).__name__}.step "
                        "reads before it calls the closure. No step was taken. Call the closure "
                        "first in that step, or use the optimizer unfused."
                    )
                later = for_later_calls(optimizer, self, closures[0])
                to_record, original = (
                    partial(call.replaying, loss, pause),
                    call.replaying(loss, later),
                )

        step = begin(optimizer, self, norm)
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
        result = Fallback(self, self.storage, self._reason).run(original, step)
        self._warn_once(optimizer)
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
        optimizer = call.optimizer
        if not self._reason:
            _refuse_aliases(optimizer)
        self._reason = described(optimizer, unfusable)
        self._advice = advice_for(unfusable.reason)
        self.notes.clear()
        if type(unfusable) is NotWorthPaying:
            self.notes.append(f"{_ORIGINAL}{self._advice}.")
        if not self.strict:
            self.storage.refuse_original(optimizer, self._reason, self.share is not None)
            return
        cause = unfusable.__cause__
        if isinstance(unfusable, StepRaised) and cause is not None:
            if name := _for_whom(optimizer, unfusable):
                cause.args = (f"{cause}{name}. No step was taken.",)
            raise cause from None
        raise TruestepError(
            f"{type(optimizer).__name__}.step cannot be fused: {self._reason}. No step was taken; "
            "pass strict=False to ts.fuse to run the original step in such a case."
        ) from cause

    def _fall_back(self, call: StepCall, norm: Norm, fallback: Fallback) -> Any:
        """The original step, whose closure has not been called."""
        self.storage.refuse_original(call.optimizer, fallback.reason, self.share is not None)
        if self.needs_norm and call.closures and self._closure_use is not _ClosureUse.NEVER:
            return fallback.run_clipping_in_closure(call, norm)
        step = begin(call.optimizer, self, norm)
        return None if step.is_skipped() else fallback.run(call, step)

    def _fall_back_for_closure(self, call: StepCall, norm: Norm) -> Any:
        """The step was not seen to call its closure before all else."""
        if self.skip_nonfinite:
            raise TruestepError(
                f"skip_nonfinite cannot serve {type(call.optimizer).__name__}, because "
                f"{self._reason}. Its step may be half done when it calls its closure, and then "
                "cannot be skipped. Leave that option out."
            )
        fallback = Fallback(self, self.storage, self._reason)
        result = self._fall_back(call, norm, fallback)
        if fallback.is_taken:
            self._warn_once(call.optimizer)
        return result

    def _warn_once(self, optimizer: Optimizer) -> None:
        """After the original step, because one that raises by itself deserves no warning."""
        if not self._warned:
            self._warned = True
            lost = ", and takes the full memory" * bool(self.storage.keepers(optimizer))
            warn(
                f"{type(optimizer).__name__}.step runs unfused: {self._reason}. The result is "
                f"right, but no faster{lost}; {self._advice}, or leave out ts.fuse."
            )


def described(optimizer: Optimizer, unfusable: Unfusable) -> str:
    """The reason, with the tensor and the line that are its cause."""
    line = f" ({unfusable.line})" if unfusable.line else ""
    return unfusable.reason + _for_whom(optimizer, unfusable) + line


def _for_whom(optimizer: Optimizer, unfusable: Unfusable) -> str:
    parameter = unfusable.parameter
    return "" if parameter is None else f", for {name_in(optimizer, parameter)}"


def _refuse_aliases(optimizer: Optimizer) -> None:
    """The original step would update their memory twice. One listed twice is torch's to judge."""
    groups = optimizer.param_groups
    trained = {p: None for group in groups for p in group["params"] if p.requires_grad}
    with suppress(Refused):
        refuse_aliases(optimizer, [p for p in trained if storage_id(p) is not None])
