"""The step driver, which adds clipping, sharding and weight averages to an update and runs it."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from truestep import signals
from truestep.engine import clipping
from truestep.engine.capture import is_capturing, refuse_capture
from truestep.engine.changes import Changing
from truestep.engine.engine import Engine
from truestep.engine.job import Job, Namer, Outcome, Report, Stepped, all_outcomes
from truestep.engine.optimizers import name_in, parameter_names, stepped_groups, with_gradients
from truestep.engine.plan import Plan
from truestep.engine.share import Share, StepShare
from truestep.errors import TruestepError, warn
from truestep.torch_internals.modes import dispatch_mode_active
from truestep.torch_internals.profiler import named_range


class Extension(Protocol):
    """An update that follows each step of an optimizer, inside its passes where it can."""

    def begin(self) -> None:
        """Make every check that can refuse the step, and change nothing. It may be repeated.

        It is not called for a step that the host knows to be skipped.
        """

    def join(self, jobs: list[Job]) -> list[Job]:
        """The jobs for some of the step's parameters, with the extension chained on.

        A job may be split into several, which take its place in the list. Whatever the step does
        without a job is done before any job runs.
        """

    def finish(self, skipped: torch.Tensor | None) -> None:
        """All jobs have run: update what was in none of them.

        `skipped` is given where only the device knows whether the jobs stored anything.
        """

    def describe(self, may_wait: bool = True) -> str:
        """Equal on ranks whose extensions do the same. Unless it `may_wait`, no GPU is read."""


class Stepper:
    """The options and caches that last from step to step; an optimizer keeps it as `_truestep`.

    A copy has the options and no extensions.
    """

    def __init__(
        self,
        clip_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        strict: bool = False,
    ) -> None:
        self.clip_grad_norm = clipping.checked_threshold(clip_grad_norm)
        self.skip_nonfinite = skip_nonfinite
        self.strict = strict  # whether a step that cannot be a program is an error
        self.steps_begun = 0
        self.is_in_backward = False  # whether a `step_in_backward` block is open
        self.extensions: list[Extension] = []
        self.share: Share | None = None  # set by `ts.shard`
        self.engine = Engine()
        self.norm_engine = Engine()
        self._norm: torch.Tensor | None = None
        self.outcomes: Report | None = None  # of the last step
        self.notes: list[str] = []  # further lines for `explain`

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.clip_grad_norm, self.skip_nonfinite, self.strict)

    @property
    def needs_norm(self) -> bool:
        return self.clip_grad_norm is not None or self.skip_nonfinite

    def measure(
        self, optimizers: Sequence[Optimizer], groups: list[Stepped], engine: Engine | None = None
    ) -> clipping.Squares:
        """The squares of these gradients of the optimizers, from which their norm follows."""
        jobs = _recordable(optimizers, [clipping.norm_job(*group) for group in groups if group[0]])
        with named_range("truestep::grad_norm"):
            return clipping.measure(
                engine or self.norm_engine, jobs, partial(_name_in_any, optimizers)
            )

    def fixed(self, squares: clipping.Squares) -> torch.Tensor:
        """Their norm, at the last one's address, so that the kernels' tables need not change."""
        if is_capturing() or dispatch_mode_active():
            return squares.norm()
        norm, total = self._norm, squares.total
        if norm is None or norm.dtype != squares.dtype or norm.device != total.device:
            with torch.inference_mode(False):
                norm = self._norm = total.new_empty((), dtype=squares.dtype)
        return torch.sqrt(total, out=norm)


def stepper_of(optimizer: object) -> Stepper | None:
    stepper = getattr(optimizer, "_truestep", None)
    return stepper if isinstance(stepper, Stepper) else None


class Step:
    """One step of a built-in rule, a fused optimizer or an EMA.

        step = Step(optimizer, stepper)   # begins it, once the gradients exist
        step.prepare(jobs)                # checks them; until here, nothing has changed
        with step.writing():              # the end of this block finishes the step
            step.run()

    Inside the block, `prepare` and `run` may be repeated for further parameters, which is how a
    step runs during backward. An EMA that is updated by itself has no `optimizer`, and gives the
    function that should `name` its tensors.
    """

    def __init__(
        self,
        optimizer: Optimizer | None,
        stepper: Stepper,
        norm: torch.Tensor | float | None = None,
        name: Namer | None = None,
    ) -> None:
        if stepper.is_in_backward:
            raise TruestepError(
                "optimizer.step() was called inside ts.step_in_backward, which takes the step "
                "itself. Leave that call out."
            )
        if norm is not None:
            if not stepper.needs_norm:
                raise ValueError("step(grad_norm=) needs clip_grad_norm= or skip_nonfinite=True.")
            norm = clipping.checked_norm(norm)
        stepper.steps_begun += 1
        self._optimizers: Sequence[Optimizer] = () if optimizer is None else (optimizer,)
        self._name = name or partial(_name_in_any, self._optimizers)
        self._groups: list[Stepped] | None = None
        fixed = None
        self._share: StepShare | None = stepper.share
        if self._share is not None:
            self._share.begin(self.groups)
        if norm is None and stepper.needs_norm:
            fixed = stepper.fixed(stepper.measure(self._optimizers, self.groups))
            norm = fixed.clone()
        self._stepper = stepper
        self.norm: torch.Tensor | None = norm
        self._norm_for_kernels = norm if fixed is None else fixed
        self.skipped = None  # a bool tensor
        if norm is not None and stepper.skip_nonfinite:
            self.skipped = ~(norm.detach().reshape(()) < math.inf)
        self.undecided = self.skipped is not None  # whether the kernels have to look at the norm
        self.engine = stepper.engine  # for the next `prepare`; a caller may put in its own
        self.has_run = False
        self._plan: Plan | None = None
        self._reports: list[Report] = []

    @property
    def groups(self) -> list[Stepped]:
        self._groups = self._groups or stepped_groups(*self._optimizers)
        return self._groups

    def is_skipped(self) -> bool:
        """Decide on the host, which waits for the device. If it is skipped, the step is over.

        A step that does not ask is skipped on the device, so all that it changes must be there.
        """
        self.undecided = False
        if self.skipped is not None:
            refuse_capture(
                "skip_nonfinite would have to read the gradient norm on the host. Create the "
                "optimizer with capturable=True."
            )
        if self.skipped is None or not self.skipped:
            return False
        if self._share is not None:
            self._share.skip()
        self._publish()
        self._stepper.outcomes = tuple
        warn(
            "The gradient norm is not finite, so this step was skipped; optimizer.skipped says so "
            "after each step."
        )
        return True

    def coefficient(self) -> torch.Tensor | None:
        """What to scale the gradients by in the part of the step that has no job."""
        threshold = self._stepper.clip_grad_norm
        if self.norm is None or threshold in (None, math.inf):
            return None
        factor: torch.Tensor = clipping.coefficient(self.norm.reshape(()), threshold)
        return factor

    def prepare(self, jobs: list[Job], round_clipped: bool = False) -> Plan:
        """Join clipping and extensions to the jobs, and check them all."""
        stepper, norm = self._stepper, self._norm_for_kernels
        jobs = self._clipped(jobs, round_clipped)
        share = self._share
        asked = jobs
        for extension in stepper.extensions:
            if not self.has_run:
                extension.begin()
            if share is None:  # otherwise it needs the weights of all ranks, after the exchange
                jobs = extension.join(jobs)
        if share is not None:
            jobs = share.cut(jobs)
        if norm is not None and self.undecided:
            jobs = [clipping.guarded(job, norm) for job in jobs]
        jobs = _recordable(self._optimizers, jobs)
        with named_range("truestep::check"):
            self._plan = self.engine.prepare(jobs, self._name)
        if len(jobs) != len(asked):
            self._plan.asked = asked
        if share is not None:
            share.agree(self._plan.written)
        return self._plan

    def query(self, jobs: list[Job], round_clipped: bool = False) -> list[torch.Tensor]:
        """Run jobs that store nothing, before `prepare`. Every rank gets each job's results."""
        jobs, share = self._clipped(jobs, round_clipped), self._share
        prepared = self.engine.prepare(jobs if share is None else share.cut(jobs), self._name)
        if share is not None:
            share.agree(None)
        with named_range("truestep::query"):
            prepared.run()
        return list(map(prepared.results, range(len(jobs))))

    def _clipped(self, jobs: list[Job], rounded: bool) -> list[Job]:
        norm, threshold = self._norm_for_kernels, self._stepper.clip_grad_norm
        if norm is None or threshold is None:
            return jobs
        return [clipping.clipped(job, norm, threshold, rounded) for job in jobs]

    def writing(self, may_refuse: bool = False) -> "Step":
        """The context for all changes, the caller's own too. Signal handlers wait until it ends.

        An exception inside marks the tensors as half updated. With `may_refuse` it does so only
        if a parameter has been written.
        """
        self._changing: AbstractContextManager[None] = (
            Changing(self._optimizers[0], may_refuse) if self._optimizers else signals.held()
        )
        return self

    def __enter__(self) -> None:
        self._changing.__enter__()

    def run(self) -> None:
        """Launch the jobs that were prepared last, and let go of their tensors."""
        prepared, self._plan, self.has_run = self._plan, None, True
        assert prepared is not None
        with named_range("truestep::update"):
            prepared.run()
        if self._share is not None:
            with named_range("truestep::exchange"):
                self._share.exchange()
        self._reports.append(prepared.outcomes())

    def report(self, outcomes: Sequence[Outcome]) -> None:
        """Tell `ts.explain` of parameters that were updated without a job."""
        self._reports.append(outcomes.__iter__)

    def __exit__(self, *exception: Any) -> None:
        try:
            if exception[0] is None:
                self._finish()
        except BaseException as error:
            exception = type(error), error, error.__traceback__
            raise
        finally:
            self._changing.__exit__(*exception)
            del exception  # it would be in a reference cycle with this frame

    def _finish(self) -> None:
        for extension in self._stepper.extensions:
            extension.finish(self.skipped if self.undecided else None)
        self._publish()
        self._stepper.outcomes = partial(all_outcomes, self._reports)

    def _publish(self) -> None:
        if self.norm is not None:
            optimizer: Any = self._optimizers[0]
            optimizer.grad_norm, optimizer.skipped = self.norm, self.skipped


def _recordable(optimizers: Sequence[Optimizer], jobs: list[Job]) -> list[Job]:
    """A capturable step may be replayed from what a dispatch mode saw, which is not our kernels."""
    if dispatch_mode_active() and any(
        group.get("capturable") for each in optimizers for group in each.param_groups
    ):
        reason = "a dispatch mode may be recording the step"
        return [replace(job.on("foreach", reason), recorded=True) for job in jobs]
    return jobs


def _name_in_any(optimizers: Sequence[Optimizer], tensor: torch.Tensor) -> str:
    owners = (each for each in optimizers if id(tensor) in parameter_names(each))
    return name_in(next(owners, optimizers[0]), tensor)


def grad_norm(*optimizers: Optimizer) -> torch.Tensor:
    """The 2-norm of all gradients of these optimizers, as a 0-d tensor on their device.

    Pass it as `step(grad_norm=norm)` to clip several optimizers by one norm, or to look at the
    norm before the step without paying for it twice. A parameter counts once.

    Example:
        >>> body, head = torch.zeros(1), torch.zeros(1)
        >>> body.grad, head.grad = torch.tensor([3.0]), torch.tensor([4.0])
        >>> optimizers = [ts.optim.SGD([p], lr=1.0, clip_grad_norm=1.0) for p in (body, head)]
        >>> norm = ts.grad_norm(*optimizers)
        >>> for optimizer in optimizers:
        ...     optimizer.step(grad_norm=norm)
        >>> norm.item(), body, head
        (5.0, tensor([-0.6000]), tensor([-0.8000]))
    """
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError("grad_norm takes one or more optimizers.")
    params = {id(p): p for each in optimizers for g in each.param_groups for p in g["params"]}
    stepper = stepper_of(optimizers[0]) or Stepper()
    return stepper.measure(optimizers, [with_gradients(params.values())]).norm()
