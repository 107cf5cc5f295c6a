"""From an optimizer's next step to tasks: the quick recording, and the checks around it.

The quick recording runs the step on two stand-ins for each bucket. A full recording runs it on all
parameters, either to check the quick one, or in its place once such a check has failed.
"""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from truestep.errors import TruestepError, warn
from truestep.fuse.buckets import Bucket, Bucketer, Member
from truestep.fuse.changes import Changes
from truestep.fuse.errors import (
    BETWEEN_PARAMETERS,
    NeedsRealParameters,
    Paused,
    Restart,
    Unfusable,
    Unrepeatable,
)
from truestep.fuse.numbers import Patches
from truestep.fuse.paths import Paths, Recording, agree, confirm, explore
from truestep.fuse.sandbox import Sandbox
from truestep.fuse.snapshot import Snapshot
from truestep.fuse.structure import identical
from truestep.fuse.tasks import Task

CHECK_INTERVAL = 256  # steps
CHECK_BUDGET = 4096  # parameters times paths; above it, a check follows only some of the paths

Result = TypeVar("Result")

_RANDOM = "it draws random numbers"
_TELLS_APART = "it tells parameters apart"
_ONE_AT_A_TIME = threading.RLock()  # a run changes and restores settings of the whole process


class RecordedStep(NamedTuple):
    """Nothing has changed yet. To take the step, run the tasks and `commit`."""

    tasks: list[Task]
    changes: Changes
    sandbox: Sandbox


class StepPlanner:
    """Serves one optimizer."""

    def __init__(self, always_in_full: bool = False) -> None:
        self.in_full = "it was asked for" if always_in_full else ""  # why each step is, if it is
        self._audits = always_in_full
        self._bucketer = Bucketer()
        self._patches = Patches()
        self._steps = 0  # that have been taken
        self._checked_at = 0  # the step of the last full recording
        self._certain_until = 0  # that of the last one that followed every path
        self._turn = 0
        self._parameters: list[list[torch.Tensor]] = []
        self._fingerprint: int | None = None
        # What checks have seen: each update, on the parameters with these ids; and shared changes.
        self._verified: defaultdict[Any, set[int]] = defaultdict(set)
        self._changed_places: set[Any] = set()

    def plan(self, optimizer: Optimizer, step: Callable[[], Any]) -> RecordedStep:
        """Raises `Unfusable` or `Paused`."""
        if self._bucketer.is_overgrown():
            self._bucketer = Bucketer()
            self._verified.clear()
        bucketer = self._bucketer
        recorded = _record(Sandbox(optimizer, step, bucketer, self._patches), self._plan)
        bucketer.shape_use = recorded.sandbox.shape_use
        known = len(bucketer.cell_paths)
        for task in recorded.tasks:
            bucketer.float_paths |= task.update.float_paths
            bucketer.cell_paths |= task.update.cell_paths
        if len(bucketer.cell_paths) > known:
            # A tensor that was taken for a counter, as after a load, has had no traps.
            fields = (field for task in recorded.tasks for field in task.bucket.structure.fields)
            if any(field.path in bucketer.cell_paths and not field.from_data for field in fields):
                return self.plan(optimizer, step)
        return recorded

    def pauses_at_start(self, optimizer: Optimizer, step: Callable[[], Any]) -> bool | None:
        """Whether a step raises `Pause` before it does anything else; None if it never does."""

        def attempt(sandbox: Sandbox, buckets: list[Bucket]) -> None:
            sandbox.run([Member(bucket, 0) for bucket in buckets], [()] * len(buckets), real=False)

        try:
            _record(Sandbox(optimizer, step, self._bucketer, self._patches), attempt)
        except Paused as pause:
            return pause.at_start
        return None

    def audit(self, recorded: RecordedStep, results: Sequence[torch.Tensor | None]) -> bool:
        """Once the jobs have run: whether the step does the same on the paths that were taken.

        That one parameter's branches do not affect another can only be sampled beforehand.
        """
        tasks = recorded.tasks
        if not self._audits or all(len(task.paths) == 1 for task in tasks):
            return True
        taken = [
            [task.paths[path]]
            for task, table in zip(tasks, results)
            for path in task.paths_taken(table).tolist()
        ]
        members, expected = (
            _all_members([t.bucket for t in tasks]),
            Recording(taken, recorded.changes),
        )
        try:
            with _exclusive():
                return confirm(recorded.sandbox, members, expected, range(1))
        except (Unfusable, Restart, Paused):
            return False

    def commit(self, recorded: RecordedStep) -> None:
        recorded.sandbox.commit(recorded.changes)
        self._steps += 1

    def note_end_of_step(self, optimizer: Optimizer) -> None:
        """So that the next step can see what others have changed in between."""
        try:
            self._fingerprint = Snapshot(optimizer).fingerprint()
        except Unfusable:
            self._fingerprint = None

    def count_original_step(self) -> None:
        self._steps += 1
        self._checked_at = self._certain_until = self._steps
        self._fingerprint = None

    def _plan(self, sandbox: Sandbox, buckets: list[Bucket]) -> RecordedStep:
        disturbed = self._is_disturbed(sandbox)
        quick = None
        # Until a step has been fused, stand-ins go first: native code cannot write to them.
        if not self.in_full or self._fingerprint is None:
            quick = _record_stand_ins(sandbox, buckets)
        if quick is None or self.in_full:
            sandbox.refuse_escaped_stand_ins()
            if not self.in_full:
                _require_repeatable(sandbox, buckets)
            recorded = self._plan_in_full(sandbox, buckets)
            self.in_full = self.in_full or _TELLS_APART
            return recorded

        tasks = list(map(Task, buckets, quick.paths))
        places = quick.changes.places()
        is_new = not (places <= self._changed_places and all(map(self._is_verified, tasks)))
        is_due = self._steps + 1 - self._checked_at >= CHECK_INTERVAL
        if not (is_new or is_due or disturbed) or self._check(sandbox, tasks, quick.changes):
            self._changed_places |= places
            return RecordedStep(tasks, quick.changes, sandbox)

        _require_repeatable(sandbox, buckets)
        self.in_full = _TELLS_APART
        if self._certain_until < self._steps and disturbed:
            self.in_full += f", as was seen when it was changed before step {self._steps + 1}"
        elif self._certain_until < self._steps:
            self._report_doubt(certain=not is_new)
        return self._plan_in_full(sandbox, buckets)

    def _check(self, sandbox: Sandbox, tasks: list[Task], changes: Changes) -> bool:
        """Whether a full recording agrees with the quick one."""
        sandbox.refuse_escaped_stand_ins()
        paths = [task.paths for task in tasks for _ in task.bucket.places]
        members, turns = _all_members([task.bucket for task in tasks]), self._turns(paths)
        try:
            if not confirm(sandbox, members, Recording(paths, changes), turns):
                return False
        except NeedsRealParameters:
            return False
        self._checked_at = self._steps + 1
        if all(len(task.paths) <= len(turns) for task in tasks):
            self._certain_until = self._checked_at
        for task in tasks:
            self._verified[_signature(task)].update(map(id, task.bucket.parameters))
        return True

    def _is_disturbed(self, sandbox: Sandbox) -> bool:
        """Whether someone has changed the parameters or the optimizer since the last step."""
        old, new = self._parameters, sandbox.groups
        if len(old) == len(new) and all(map(identical, old, new)):
            return sandbox.fingerprint != self._fingerprint
        seen = set()
        for parameter in (p for parameters in new for p in parameters):
            if id(parameter) in seen:
                raise Unfusable("a parameter is listed twice", parameter=parameter)
            seen.add(id(parameter))
        self._parameters = [list(parameters) for parameters in new]
        self._verified.clear()
        self._changed_places, self._fingerprint = set(), None
        return True

    def _plan_in_full(self, sandbox: Sandbox, buckets: list[Bucket]) -> RecordedStep:
        members = _all_members(buckets)
        recording = explore(sandbox, members, real=True)
        # So far all parameters have branched in step with each other.
        branches = any(len(paths) > 1 for paths in recording.paths)
        if branches and not confirm(sandbox, members, recording, self._turns(recording.paths)):
            raise Unfusable(BETWEEN_PARAMETERS)
        alike: dict[Any, tuple[Bucket, Paths, list[int]]] = {}
        for (bucket, row), paths in zip(members, recording.paths):
            key = (id(bucket), *[(t.effects, repr(t.scalars), repr(t.values)) for t in paths])
            alike.setdefault(key, (bucket, paths, []))[2].append(row)
        tasks = [
            Task(bucket.select(rows), paths, reports_path=self._audits)
            for bucket, paths, rows in alike.values()
        ]
        return RecordedStep(tasks, recording.changes, sandbox)

    def _turns(self, paths: list[Paths]) -> range:
        """As many as it takes to follow every path, within the budget. The next check goes on."""
        count = min(max(map(len, paths), default=1), max(CHECK_BUDGET // max(len(paths), 1), 1))
        self._turn += count
        return range(self._turn - count, self._turn)

    def _is_verified(self, task: Task) -> bool:
        if task.update.is_idle and not task.bucket.structure.has_grad:
            return True
        return self._verified[_signature(task)].issuperset(map(id, task.bucket.parameters))

    def _report_doubt(self, certain: bool) -> None:
        message = (
            "This optimizer's step has begun to tell its parameters apart, and ts.fuse cannot say "
            f"when: steps {self._certain_until + 1} to {self._steps}, counted since ts.fuse, "
            "treated alike parameters alike and may differ from the original's. All further steps "
            "are recorded in full. To repeat those steps exactly, pass record_in_full=True to "
            "ts.fuse."
        )
        if certain:
            raise TruestepError(f"{message} This step was not taken.")
        warn(message)


@contextmanager
def _exclusive() -> Iterator[None]:
    """What a run makes stays alive until its end, so collecting garbage would only cost time."""
    with _ONE_AT_A_TIME:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


def _record(sandbox: Sandbox, attempt: Callable[[Sandbox, list[Bucket]], Result]) -> Result:
    """The result of an attempt that had nothing left to learn, and drew no random number."""
    snapshot = sandbox.snapshot
    with _exclusive():
        buckets = sandbox.buckets()
        first = snapshot.random_states()
        try:
            # If numbers are drawn only during the first of two attempts, another thread drew them.
            for is_repeat in (False, True):
                before = snapshot.random_states() if is_repeat else first
                while True:
                    try:
                        result = attempt(sandbox, buckets)
                        break
                    except Restart:
                        buckets = sandbox.buckets()
                if not snapshot.has_drawn_since(before):
                    return result
        except (Unfusable, Paused):
            if not snapshot.has_drawn_since(first):
                raise
        snapshot.rewind(first)
    raise Unfusable(_RANDOM)


def _record_stand_ins(sandbox: Sandbox, buckets: list[Bucket]) -> Recording | None:
    """The paths of each bucket; None if stand-ins will not do, or its first and last disagree."""
    ends = [sorted({0, len(bucket.places) - 1}) for bucket in buckets]
    members = [Member(bucket, row) for bucket, rows in zip(buckets, ends) for row in rows]
    try:
        recording = explore(sandbox, members, real=False)
    except NeedsRealParameters:
        return None
    found = iter(recording.paths)
    paths = [[next(found) for _ in rows] for rows in ends]
    if not all(agree(*pair) for pair in paths if len(pair) == 2):
        return None
    return Recording([pair[0] for pair in paths], recording.changes)


def _require_repeatable(sandbox: Sandbox, buckets: list[Bucket]) -> None:
    """Recordings disagree. Make sure that it is the parameters that they disagree about."""
    members = [Member(bucket, 0) for bucket in buckets]
    states = sandbox.snapshot.random_states()
    try:
        first, second = (sandbox.run(members, [()] * len(members), real=True) for _ in range(2))
    except NeedsRealParameters:
        return
    if sandbox.snapshot.has_drawn_since(states):
        raise Unfusable(_RANDOM)
    if not (agree(first.traces, second.traces) and first.changes.equals(second.changes)):
        raise Unrepeatable(
            "it does something else each time that it runs, so it depends on state that a "
            "recording cannot undo; that state may now be a few steps ahead"
        )


def _signature(task: Task) -> Any:
    """A check holds only while this is the same.

    A scalar of 0, as at the start of a warm-up, can hide a factor that differs by parameter; and
    stand-ins that are as many as the parameters hide a step that counts them.
    """
    zeros = tuple(map(bool, task.arguments.values()))
    return task.update.identity, zeros, len(task.bucket.places) > 2


def _all_members(buckets: list[Bucket]) -> list[Member]:
    return [Member(bucket, row) for bucket in buckets for row in range(len(bucket.places))]
