"""From an optimizer's next step to tasks: the quick recording, and the guards around it."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.errors import TruestepError, TruestepWarning
from truestep.fuse.changes import Changes
from truestep.fuse.cohorts import Cohort
from truestep.fuse.exploration import Paths, Recording, agree, confirm, explore
from truestep.fuse.stage import Actor, Knowledge, Paused, Stage, identical
from truestep.fuse.stops import BETWEEN_PARAMETERS, Again, Unfusable, Unlike, Unrepeatable
from truestep.fuse.tasks import Task

CHECK_INTERVAL = 256  # steps
CHECK_BUDGET = 4096  # parameters times paths; above it, a check follows only some of the paths


class Plan(NamedTuple):
    """Nothing has changed yet. To take the step, run the tasks and `commit`."""

    tasks: list[Task]
    changes: Changes
    stage: Stage
    checked: bool  # whether every parameter was recorded


class Planner:
    """Serves one optimizer."""

    def __init__(self, always_in_full: bool = False) -> None:
        self.in_full = "it was asked for" if always_in_full else ""  # why each step is, if it is
        self._audits = always_in_full
        self._knowledge = Knowledge()
        self._steps = 0
        self._unchecked = 0  # steps since the last full recording
        self._turn = 0
        self._parameters: list[list[torch.Tensor]] = []
        self._fingerprint: int | None = None
        # What checks have seen: each update, on the parameters with these ids; and shared changes.
        self._verified: defaultdict[Any, set[int]] = defaultdict(set)
        self._effects: set[Any] = set()

    def plan(self, optimizer: Optimizer, step: Callable[[], Any]) -> Plan:
        """Raises `Unfusable`."""
        if self._knowledge.is_overgrown():
            self._knowledge = Knowledge()
            self._verified.clear()
        stage = Stage(optimizer, self._knowledge, step)
        plan: Plan = _settled(stage, self._plan)
        self._knowledge.sorter.detail = stage.detail
        for task in plan.tasks:
            self._knowledge.sorter.floats |= task.update.floats
        return plan

    def pauses_at_once(self, optimizer: Optimizer, step: Callable[[], Any]) -> bool | None:
        """Whether a step raises `Pause` before it does anything else; None if it never does."""

        def attempt(stage: Stage, cohorts: list[Cohort]) -> None:
            stage.run([Actor(cohort, 0) for cohort in cohorts], [()] * len(cohorts), real=False)

        try:
            _settled(Stage(optimizer, self._knowledge, step), attempt)
        except Paused as pause:
            return pause.untouched
        return None

    def audit(self, plan: Plan, results: Sequence[torch.Tensor | None]) -> bool:
        """Once the jobs have run: whether the step does the same on the branches that were taken.

        That branches are independent can only be sampled beforehand.
        """
        if not self._audits or all(len(task.paths) == 1 for task in plan.tasks):
            return True
        taken = [
            [task.paths[path]]
            for task, table in zip(plan.tasks, results)
            for path in task.taken(table)
        ]
        actors = _everyone([task.cohort for task in plan.tasks])
        try:
            return confirm(plan.stage, actors, Recording(taken, plan.changes), range(1))
        except (Unfusable, Again, Paused):
            return False

    def commit(self, plan: Plan) -> None:
        plan.stage.commit(plan.changes)
        self._steps += 1
        self._unchecked = 0 if plan.checked else self._unchecked + 1

    def remember(self, plan: Plan) -> None:
        """Note the surroundings as the step leaves them, to see what others do before the next."""
        self._fingerprint = plan.stage.fingerprint_now()

    def count_original_step(self) -> None:
        self._steps += 1
        self._unchecked, self._fingerprint = 0, None

    def _plan(self, stage: Stage, cohorts: list[Cohort]) -> Plan:
        disturbed = self._is_disturbed(stage)
        try:
            # Until a step has been fused, stand-ins go first: native code cannot write to them.
            trusted = self.in_full and self._fingerprint is not None
            quick = None if trusted else _record_stand_ins(stage, cohorts)
        except Unlike:
            quick = None
        if quick is None or self.in_full:
            stage.refuse_strays()
            if not self.in_full:
                _require_repeatable(stage, cohorts)
            plan = self._plan_in_full(stage, cohorts)
            self.in_full = self.in_full or "it tells parameters apart"
            return plan
        ledger = self._knowledge.ledger
        tasks = [Task(cohort, paths, ledger(cohort)) for cohort, paths in zip(cohorts, quick.paths)]
        effects = quick.changes.places()
        is_new = not (effects <= self._effects and all(map(self._is_verified, tasks)))
        if not (is_new or disturbed or self._unchecked + 1 >= CHECK_INTERVAL):
            return Plan(tasks, quick.changes, stage, checked=False)

        stage.refuse_strays()
        actors = _everyone(cohorts)
        paths = [task.paths for task in tasks for _ in task.cohort.places]
        try:
            confirmed = confirm(stage, actors, Recording(paths, quick.changes), self._turns(paths))
        except Unlike:
            confirmed = False
        if confirmed:
            self._effects |= effects
            for task in tasks:
                self._verified[_signature(task)].update(map(id, task.cohort.parameters))
            return Plan(tasks, quick.changes, stage, checked=True)
        _require_repeatable(stage, cohorts)
        self.in_full = "it tells parameters apart"
        if self._unchecked and not disturbed:
            self._report_doubt(certain=not is_new)
        elif self._unchecked:
            self.in_full += f", as was seen when it was changed before step {self._steps + 1}"
        return self._plan_in_full(stage, cohorts)

    def _is_disturbed(self, stage: Stage) -> bool:
        """Whether someone has changed the parameters or the surroundings since the last step."""
        old, new = self._parameters, stage.groups
        if len(old) == len(new) and all(map(identical, old, new)):
            return stage.fingerprint != self._fingerprint
        if len({id(p) for parameters in new for p in parameters}) < sum(map(len, new)):
            raise Unfusable("a parameter is listed twice")
        self._parameters = [list(parameters) for parameters in new]
        self._verified.clear()
        self._effects, self._fingerprint = set(), None
        return True

    def _plan_in_full(self, stage: Stage, cohorts: list[Cohort]) -> Plan:
        actors = _everyone(cohorts)
        recording = explore(stage, actors, real=True)
        alike: dict[Any, tuple[Cohort, Paths, list[int]]] = {}
        for (cohort, member), paths in zip(actors, recording.paths):
            key = (id(cohort), *[(e.outline, repr(e.scalars), repr(e.values)) for e in paths])
            alike.setdefault(key, (cohort, paths, []))[2].append(member)
        tasks = [
            Task(cohort.select(members), paths, self._knowledge.ledger(cohort), self._audits)
            for cohort, paths, members in alike.values()
        ]
        # So far all parameters have branched in step with each other.
        branches = any(len(paths) > 1 for paths in recording.paths)
        if branches and not confirm(stage, actors, recording, self._turns(recording.paths)):
            raise Unfusable(BETWEEN_PARAMETERS)
        return Plan(tasks, recording.changes, stage, checked=True)

    def _turns(self, paths: list[Paths]) -> range:
        count = min(max(map(len, paths), default=1), max(CHECK_BUDGET // max(len(paths), 1), 1))
        self._turn += count
        return range(self._turn - count, self._turn)

    def _is_verified(self, task: Task) -> bool:
        if task.update.is_idle and not task.cohort.form.has_grad:
            return True
        return self._verified[_signature(task)].issuperset(map(id, task.cohort.parameters))

    def _report_doubt(self, certain: bool) -> None:
        first, last = self._steps - self._unchecked + 1, self._steps
        self._unchecked = 0
        message = (
            f"This optimizer's step has begun to tell its parameters apart, and ts.fuse cannot say "
            f"when: steps {first} to {last}, counted since ts.fuse, treated alike parameters alike "
            f"and may differ from the original's. All further steps are recorded in full. To "
            f"repeat those steps exactly, pass record_in_full=True to ts.fuse."
        )
        if certain:
            raise TruestepError(f"{message} This step was not taken.")
        warnings.warn(message, TruestepWarning, stacklevel=2)


def _settled(stage: Stage, attempt: Callable[..., Any]) -> Any:
    """The result of recordings that had nothing left to learn, and drew no random number."""
    surroundings, cohorts = stage.surroundings, stage.sort()
    first = surroundings.random_states()
    try:
        for is_repeat in (False, True):
            before = surroundings.random_states() if is_repeat else first
            while True:
                try:
                    result = attempt(stage, cohorts)
                    break
                except Again:
                    cohorts = stage.sort()
            # If numbers were drawn only once, it was by another thread.
            if not surroundings.has_drawn_since(before):
                return result
    except (Unfusable, Paused):
        if not surroundings.has_drawn_since(first):
            raise
    surroundings.rewind(first)
    raise Unfusable("it draws random numbers")


def _record_stand_ins(stage: Stage, cohorts: list[Cohort]) -> Recording | None:
    """The paths of each cohort, unless its first and its last member disagree."""
    ends = [sorted({0, len(cohort.places) - 1}) for cohort in cohorts]
    actors = [Actor(cohort, member) for cohort, pair in zip(cohorts, ends) for member in pair]
    recording = explore(stage, actors, real=False)
    found = iter(recording.paths)
    paths = [[next(found) for _ in pair] for pair in ends]
    if not all(agree(*pair) for pair in paths if len(pair) == 2):
        return None
    return Recording([pair[0] for pair in paths], recording.changes)


def _require_repeatable(stage: Stage, cohorts: list[Cohort]) -> None:
    """Recordings disagree. Make sure that it is the parameters that they disagree about."""
    actors = [Actor(cohort, 0) for cohort in cohorts]
    states = stage.surroundings.random_states()
    try:
        first, second = (stage.run(actors, [()] * len(actors), real=True) for _ in range(2))
    except Unlike:
        return
    if stage.surroundings.has_drawn_since(states):
        raise Unfusable("it draws random numbers")
    if not (agree(first.endings, second.endings) and first.changes.equals(second.changes)):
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
    return task.update.identity, zeros, len(task.cohort.places) > 2


def _everyone(cohorts: list[Cohort]) -> list[Actor]:
    return [Actor(cohort, member) for cohort in cohorts for member in range(len(cohort.places))]
