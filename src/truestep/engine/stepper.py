"""One optimizer's way through the engine, where its update meets clipping and weight averages."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from truestep.engine import clipping
from truestep.engine.capture import refuse_capture
from truestep.engine.changes import Changing
from truestep.engine.engine import Engine, Prepared
from truestep.engine.job import Job, Outcome
from truestep.engine.optimizers import (
    Stepped,
    name_in,
    parameter_names,
    stepped_groups,
    with_gradients,
)
from truestep.engine.share import Share
from truestep.errors import warn
from truestep.torch_internals.modes import dispatch_mode_active
from truestep.torch_internals.profiler import named_range


class Extension(Protocol):
    """An update that follows each step of an optimizer, inside its passes where it can."""

    def join(self, jobs: list[Job]) -> list[Job]:
        """The step's jobs, with the extension chained on.

        A job may be split into several, which take its place in the list.
        It may raise, and changes nothing. Whatever the step does without a job is done before
        any job runs. It is not called for a step that the host knows to be skipped.
        """

    def finish(self, skipped: torch.Tensor | None) -> None:
        """The jobs have run. `skipped` is given where only the device knows if they stored."""

    def describe(self, may_wait: bool = True) -> str:
        """Equal on ranks whose extensions do the same. Unless it `may_wait`, no GPU is read."""


class Stepper:
    """What an optimizer of ours keeps as `_truestep`. A copy has its options and no extensions."""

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
        self.extensions: list[Extension] = []
        self.share: Share | None = None  # set by `ts.shard`
        self.engine = Engine()
        self.norm_engine = Engine()
        self.outcomes: Callable[[], Iterable[Outcome]] | None = None  # of the last step
        self.notes: list[str] = []  # further lines for `explain`

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.clip_grad_norm, self.skip_nonfinite, self.strict)

    @property
    def needs_norm(self) -> bool:
        return self.clip_grad_norm is not None or self.skip_nonfinite

    def measure(self, optimizers: Sequence[Optimizer], groups: list[Stepped]) -> torch.Tensor:
        """The norm of these gradients of the optimizers."""
        jobs = _recordable(optimizers, [clipping.norm_job(*group) for group in groups if group[0]])
        with named_range("truestep::grad_norm"):
            return clipping.measure(self.norm_engine, jobs, partial(_name_in_any, optimizers))


def stepper_of(optimizer: object) -> Stepper | None:
    stepper = getattr(optimizer, "_truestep", None)
    return stepper if isinstance(stepper, Stepper) else None


class Step:
    """One step, once the gradients exist: ask `is_skipped`, then `prepare`, then `run`.

    Nothing changes before `run`.
    """

    def __init__(
        self, optimizer: Optimizer, stepper: Stepper, norm: torch.Tensor | float | None = None
    ) -> None:
        stepper.steps_begun += 1
        self._optimizer = optimizer
        self._groups: list[Stepped] | None = None
        if stepper.share is not None:
            stepper.share.begin(self.groups)
        if norm is not None and not stepper.needs_norm:
            raise ValueError("step(grad_norm=) needs clip_grad_norm= or skip_nonfinite=True.")
        if norm is None and stepper.needs_norm:
            norm = stepper.measure([optimizer], self.groups)
        elif norm is not None and not isinstance(norm, torch.Tensor):
            if norm < 0:
                raise ValueError(f"grad_norm must not be negative, but is {norm!r}.")
            norm = torch.tensor(norm, dtype=torch.float64, device="cpu")
        if norm is not None and (norm.numel() != 1 or not norm.is_floating_point()):
            raise ValueError(f"grad_norm must be one floating-point number, but is {norm!r}.")
        self._stepper = stepper
        self.norm: torch.Tensor | None = norm
        self.skipped = None  # a bool tensor
        if norm is not None and stepper.skip_nonfinite:
            self.skipped = ~(norm.detach().reshape(()) < math.inf)
        self.undecided = self.skipped is not None  # whether the kernels have to look at the norm
        self._prepared: Prepared | None = None

    @property
    def groups(self) -> list[Stepped]:
        self._groups = self._groups or stepped_groups(self._optimizer)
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
        if self._stepper.share is not None:
            self._stepper.share.skip()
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

    def prepare(self, jobs: list[Job], round_clipped: bool = False) -> Prepared:
        """Join clipping and extensions to the jobs, and check them all."""
        stepper, norm = self._stepper, self.norm
        jobs = self._clipped(jobs, round_clipped)
        share = stepper.share
        asked = jobs
        for extension in stepper.extensions:
            if share is None:
                jobs = extension.join(jobs)
            else:  # its own share needs the weights of all ranks, so it follows the exchange
                extension.join([])
        if share is not None:
            jobs = share.cut(jobs)
        if norm is not None and self.undecided:
            jobs = [clipping.guarded(job, norm) for job in jobs]
        jobs = _recordable([self._optimizer], jobs)
        with named_range("truestep::check"):
            self._prepared = stepper.engine.prepare(jobs, partial(name_in, self._optimizer))
        if len(jobs) != len(asked):
            self._prepared.asked = asked
        if share is not None:
            share.agree(self._prepared.written)
        return self._prepared

    def prepare_query(self, jobs: list[Job], round_clipped: bool = False) -> Prepared:
        """Check jobs that store nothing. Call it before `prepare`, and run its result after."""
        jobs, share = self._clipped(jobs, round_clipped), self._stepper.share
        jobs = jobs if share is None else share.cut(jobs)
        return self._stepper.engine.prepare(jobs, partial(name_in, self._optimizer))

    def _clipped(self, jobs: list[Job], rounded: bool) -> list[Job]:
        norm, threshold = self.norm, self._stepper.clip_grad_norm
        if norm is None or threshold is None:
            return jobs
        return [clipping.clipped(job, norm, threshold, rounded) for job in jobs]

    def run(
        self,
        before: Callable[[], object] | None = None,
        after: Callable[[], object] | None = None,
        outcomes: Sequence[Outcome] = (),
    ) -> None:
        """Run the jobs, between the caller's own changes, whose `outcomes` join the report."""
        assert self._prepared is not None
        with Changing(self._optimizer, may_refuse=before is not None):
            if before:
                before()
            with named_range("truestep::update"):
                self._prepared.run()
            if self._stepper.share is not None:
                with named_range("truestep::exchange"):
                    self._stepper.share.exchange()
            if after:
                after()
            for extension in self._stepper.extensions:
                extension.finish(self.skipped if self.undecided else None)
            self._publish()
            self._stepper.outcomes = partial(_both, outcomes, self._prepared.outcomes())

    def _publish(self) -> None:
        if self.norm is not None:
            self._optimizer.grad_norm = self.norm  # type: ignore[attr-defined]
            self._optimizer.skipped = self.skipped  # type: ignore[attr-defined]


def _recordable(optimizers: Sequence[Optimizer], jobs: list[Job]) -> list[Job]:
    """A capturable step may be replayed from what a dispatch mode saw, which is not our kernels."""
    if dispatch_mode_active() and any(
        group.get("capturable") for each in optimizers for group in each.param_groups
    ):
        return [job.on("foreach", "a dispatch mode may be recording the step") for job in jobs]
    return jobs


def _both(first: Sequence[Outcome], rest: Callable[[], Iterator[Outcome]]) -> Iterator[Outcome]:
    return chain(first, rest())


def _name_in_any(optimizers: Sequence[Optimizer], tensor: torch.Tensor) -> str:
    owners = (each for each in optimizers if id(tensor) in parameter_names(each))
    return name_in(next(owners, optimizers[0]), tensor)


def grad_norm(*optimizers: Optimizer) -> torch.Tensor:
    """The 2-norm of all gradients of these optimizers, as a 0-d tensor on their device.

    Pass it as `step(grad_norm=norm)` to clip several optimizers by one norm, or to look at the
    norm before the step without paying for it twice. A parameter counts once.
    """
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError("grad_norm takes one or more optimizers.")
    params = {id(p): p for each in optimizers for g in each.param_groups for p in g["params"]}
    stepper = stepper_of(optimizers[0]) or Stepper()
    return stepper.measure(optimizers, [with_gradients(params.values())])
