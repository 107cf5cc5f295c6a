"""From an optimizer's next step to assignments: the quick recording, or else a full one.

The quick recording runs the step on stand-ins for the first and last parameter of each bucket. If
the step does anything there that might not hold for the others, it pays, at that very step. Which
way a step takes depends on that step alone, so that a resumed run takes the same.

Where one parameter's numbers reach another's update other than through a total, the last resort is
a full recording that **measures**: it runs a query for each number that Python looks at.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from truestep.errors import TruestepError
from truestep.fuse.assignments import Assignment, Scratch
from truestep.fuse.buckets import Bucket, Bucketer
from truestep.fuse.closures import StepCall
from truestep.fuse.errors import (
    BETWEEN_PARAMETERS,
    EFFECT_IN_LOOP,
    NeedsRealParameters,
    NeedsValues,
    NotWorthPaying,
    Obstacle,
    Paused,
    Restart,
    Site,
    StepRaised,
    Unfusable,
    line_at,
)
from truestep.fuse.paths import Recording, confirm, explore
from truestep.fuse.queries import Queries, RunJobs
from truestep.fuse.samples import all_members, pays_for_effects, record_quickly, sample
from truestep.fuse.sandbox import Sandbox
from truestep.fuse.structure import identical
from truestep.fuse.traces import Paths
from truestep.fuse.watch.changes import Changes
from truestep.fuse.watch.deferred import Effects

CHECK_INTERVAL = 256  # steps, or as many as there are parameters

# Costs are counted in original steps of a tensor without elements. On a CPU, kernels save one such
# on this many elements, and recording one parameter takes that many. A device is that much quicker.
_ELEMENTS_TO_SAVE_ONE = 32768
_COST_OF_RECORDING = 12
_COST_OF_MEASURING = 48
_DEVICE_SPEED = 64


Result = TypeVar("Result")


class RecordedStep(NamedTuple):
    """Nothing has changed yet. To take the step, run the assignments and apply the changes."""

    assignments: list[Assignment]
    changes: Changes
    sandbox: Sandbox
    inserted: list[list[Any]]  # see `Observed`
    paid_for: tuple[str, str] | None = None  # the reason for a full recording, and its line


class StepPlanner:
    """Serves one optimizer. What it keeps from step to step only saves time."""

    def __init__(self) -> None:
        self.always_in_full = False
        self.is_strict = False
        self.always_pays = False  # even where the original step would be quicker
        self._bucketer = Bucketer()
        self._inner: list[weakref.ref[Optimizer]] = []
        self._parameters: list[list[torch.Tensor]] = []
        self._unchecked = 0  # quick recordings in a row
        self._checks = 0
        self._scratch = Scratch()
        self._sites: set[Site] = set()  # see `watch/ledger.py`
        self._likely: dict[Site, bool] = {}  # the assumptions that have last held
        self._deeper: dict[tuple[str, str], Obstacle | None] = {}

    def plan(
        self,
        optimizer: Optimizer,
        make_call: Callable[[], StepCall],
        effects: Effects,
        run_jobs: RunJobs | None,
    ) -> RecordedStep:
        """Raises `Unfusable` or `Paused`."""
        if self._bucketer.is_overgrown():
            self._bucketer = Bucketer()
        bucketer = self._bucketer
        sandbox = self._sandbox(optimizer, make_call, effects, run_jobs)
        recorded = _learning(sandbox, self._plan)
        bucketer.shape_use = sandbox.shape_use
        known = len(bucketer.cell_paths)
        for assignment in recorded.assignments:
            bucketer.float_paths |= assignment.update.float_paths
            bucketer.cell_paths |= assignment.update.cell_paths
        if len(bucketer.cell_paths) > known:
            # A tensor that was taken for a counter, as after a load, has had no traps.
            fields = (
                field
                for assignment in recorded.assignments
                for field in assignment.bucket.structure.fields
            )
            if any(field.path in bucketer.cell_paths and not field.from_data for field in fields):
                return self.plan(optimizer, make_call, effects, run_jobs)
        return recorded

    def first_pause(self, call: StepCall, effects: Effects) -> Paused | None:
        """How a step stands when it first raises `Pause`; None if it never does."""

        def attempt(sandbox: Sandbox, buckets: list[Bucket]) -> None:
            try:
                sandbox.run(members := sample(buckets), [()] * len(members), real=False)
            except NeedsRealParameters as error:
                if not self._may_pay(buckets):
                    raise _unpaid(Obstacle.of(error)) from error.__cause__
                sandbox.run(members := all_members(buckets), [()] * len(members), real=True)

        sandbox = self._sandbox(call.optimizer, lambda: call, effects, None)
        sandbox.notes_early_reads = True
        try:
            _learning(sandbox, attempt)
        except Paused as pause:
            return Paused(pause.at_start, pause.reads, pause.line)  # without the frames
        return None

    def _sandbox(
        self,
        optimizer: Optimizer,
        make_call: Callable[[], StepCall],
        effects: Effects,
        run_jobs: RunJobs | None,
    ) -> Sandbox:
        queries, inner = Queries(run_jobs, self._scratch), self._inner
        made = Sandbox(optimizer, make_call, self._bucketer, inner, effects, queries, self._sites)
        made.is_strict = self.is_strict
        self._refuse_repeats(made.groups)
        return made

    def _plan(self, sandbox: Sandbox, buckets: list[Bucket]) -> RecordedStep:
        """The cheapest way that is sure: on a sample, on all parameters, or measuring as well."""
        sandbox.is_measuring, obstacle = False, None
        if not self.always_in_full:
            found = record_quickly(sandbox, buckets, self._likely)
            if not isinstance(found, Obstacle):
                quick, assignments = found
                self._check_now_and_then(sandbox, buckets, quick)
                return RecordedStep(assignments, quick.changes, sandbox, quick.inserted)
            obstacle = found
            if not (obstacle.needs_values or issubclass(obstacle.kind, NeedsRealParameters)):
                raise obstacle.error()
            if not (obstacle.needs_values or self._may_pay(buckets)):
                raise _unpaid(self._diagnosed(sandbox, buckets, obstacle))
            if obstacle.reason == EFFECT_IN_LOOP:
                # Output is often one rank's alone, which must run the same queries as the others.
                with sandbox.effects.rehearsing():
                    found = record_quickly(sandbox, buckets, self._likely)
                if not isinstance(found, Obstacle):
                    return self._in_full(sandbox, buckets, obstacle, is_checked=True)
        if obstacle is None or not obstacle.needs_values:
            try:
                return self._in_full(sandbox, buckets, obstacle)
            except Unfusable as error:
                obstacle = Obstacle.of(error)._replace(root=obstacle and obstacle.root)
                if not (obstacle.needs_values or obstacle.may_be_a_wrong_guess):
                    raise
        if not self._may_pay(buckets, _COST_OF_MEASURING):
            raise NotWorthPaying(*obstacle.blamed)
        sandbox.is_measuring = True
        return self._in_full(sandbox, buckets, obstacle)

    def _in_full(
        self,
        sandbox: Sandbox,
        buckets: list[Bucket],
        obstacle: Obstacle | None,
        is_checked: bool = False,
    ) -> RecordedStep:
        paid_for = obstacle and obstacle.blamed
        members = all_members(buckets)
        recording = explore(sandbox, members, real=True)
        alike: dict[Any, tuple[Bucket, Paths, list[int]]] = {}
        for (bucket, offset), paths in zip(members, recording.paths):
            # A new row or column has a slot that is for one number of dimensions.
            has_rows = any(spec.dims for t in paths for _, spec in t.effects.new_tensors)
            marks = [(t.effects, repr(t.scalars), _marks(t.values)) for t in paths]
            key = (id(bucket), has_rows and bucket.parameters[offset].ndim, *marks)
            alike.setdefault(key, (bucket, paths, []))[2].append(offset)
        # A rank that pays only for an effect must not run a pass that the others leave out.
        has_branches = not is_checked and any(len(paths) > 1 for paths in recording.paths)
        unsure = has_branches and (self.always_in_full or not pays_for_effects(sandbox, buckets))
        assignments = [
            Assignment(bucket.select(offsets), paths, unsure)
            for bucket, paths, offsets in alike.values()
        ]
        taken = [] if is_checked else sandbox.queries.precheck(assignments)
        if unsure and sandbox.queries.has_data:
            _confirm_paths(sandbox, assignments, taken, recording.changes)
        return RecordedStep(assignments, recording.changes, sandbox, recording.inserted, paid_for)

    def _diagnosed(self, sandbox: Sandbox, buckets: list[Bucket], obstacle: Obstacle) -> Obstacle:
        """Paying might not have helped. One full recording finds the reason to give for that."""
        key = obstacle.reason, obstacle.line
        if key not in self._deeper and obstacle.kind is not StepRaised:
            try:
                explore(sandbox, all_members(buckets), real=True)
                self._deeper = {key: None}
            except Unfusable as error:
                deeper = Obstacle.of(error)
                kind = (
                    NeedsRealParameters
                    if deeper.needs_values or deeper.may_be_a_wrong_guess
                    else Unfusable
                )
                self._deeper = {key: Obstacle(kind, deeper.reason, deeper.line)}
        found = self._deeper.get(key) or obstacle
        if obstacle.root and found.kind is not Unfusable:  # a full recording trips on any guard
            return Obstacle(NeedsRealParameters, *obstacle.root)
        return found

    def _may_pay(self, buckets: list[Bucket], cost: int = _COST_OF_RECORDING) -> bool:
        if self.always_pays or self.always_in_full:
            return True
        return _saving(buckets) > cost * sum(len(bucket.places) for bucket in buckets)

    def _check_now_and_then(
        self, sandbox: Sandbox, buckets: list[Bucket], quick: Recording
    ) -> None:
        """A net under the watching: a full recording must agree with the quick one."""
        self._unchecked += 1
        if self._unchecked < max(CHECK_INTERVAL, sum(map(len, sandbox.groups))):
            return
        self._checks += 1
        each_ones = [paths for bucket, paths in zip(buckets, quick.paths) for _ in bucket.places]
        wanted = [
            paths[(offset + self._checks) % len(paths)] for offset, paths in enumerate(each_ones)
        ]
        count, self._unchecked = self._unchecked - 1, 0
        if not confirm(sandbox, all_members(buckets), wanted, quick.changes):
            self.always_in_full = True
            raise TruestepError(
                "This optimizer's step tells its parameters apart in a way that ts.fuse has not "
                f"seen, so up to {count} steps before this one may differ from the original's. "
                "This step was not taken, and all further ones are recorded in full. To repeat "
                "those steps exactly, pass record_in_full=True to ts.fuse."
            )

    def _refuse_repeats(self, groups: list[list[torch.Tensor]]) -> None:
        if len(groups) == len(self._parameters) and all(map(identical, groups, self._parameters)):
            return
        seen = set()
        for parameter in (p for parameters in groups for p in parameters):
            if id(parameter) in seen:
                raise Unfusable("a parameter is listed twice", parameter=parameter)
            seen.add(id(parameter))
        self._parameters = [list(parameters) for parameters in groups]


def _confirm_paths(
    sandbox: Sandbox, assignments: list[Assignment], taken: list[list[int]], changes: Changes
) -> None:
    """Record once more, with each parameter on the path that its data will take.

    A full recording does not watch whether one parameter's branches affect another. If all end
    as expected here, each has met the conditions that it was expected to, so this is the step.
    """
    wanted = [each.paths[path] for each, paths in zip(assignments, taken) for path in paths]
    with suppress(Restart, Paused):
        if confirm(sandbox, all_members([each.bucket for each in assignments]), wanted, changes):
            return
    raise NeedsValues(BETWEEN_PARAMETERS, line_at(sandbox.branch_place))


def _unpaid(obstacle: Obstacle) -> Unfusable:
    is_curable = obstacle.kind is NeedsRealParameters
    return (obstacle._replace(kind=NotWorthPaying) if is_curable else obstacle).error()


def _saving(buckets: Sequence[Bucket]) -> float:
    """Roughly how much quicker the kernels are than the original step."""
    cost = 0.0
    for bucket in buckets:
        if bucket.structure.has_grad:
            speed = 1 if bucket.parameters[0].is_cpu else _DEVICE_SPEED
            elements = sum(map(torch.Tensor.numel, bucket.parameters))
            cost += len(bucket.places) + elements / (_ELEMENTS_TO_SAVE_ONE * speed)
    return cost


def is_a_loss(recorded: RecordedStep) -> bool:
    """Whether recording a step takes longer than the original would."""
    buckets = [assignment.bucket for assignment in recorded.assignments]
    return _COST_OF_RECORDING * (len(sample(buckets)) + 2) > _saving(buckets)


def _learning(sandbox: Sandbox, attempt: Callable[[Sandbox, list[Bucket]], Result]) -> Result:
    """The result of an attempt that had nothing left to learn."""
    while True:
        try:
            return attempt(sandbox, sandbox.buckets())
        except Restart:
            continue


def _marks(values: list[Any]) -> tuple[Any, ...]:
    """A container that parameters share may be long."""
    return tuple([id(x) if hasattr(x, "clear") else repr(x) for x in values])
