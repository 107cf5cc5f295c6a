"""What kind of step an optimizer is about to take, found without effect and without gradients."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from truestep.fuse.exploration import Recording, agree, confirm
from truestep.fuse.planner import Gradients, Planner, everyone, record_stand_ins, settled
from truestep.fuse.stage import Knowledge, Stage
from truestep.fuse.stops import Unfusable
from truestep.program import schedule
from truestep.torch_internals.recording import step_hooks_hidden, without_hook_calls


class Reach(enum.IntEnum):
    """What the update of an element depends on."""

    ELEMENT = 0  # the same element of the parameter, its gradient and its state
    REDUCTIONS = 1  # and numbers that are made of all of the parameter's elements
    TENSOR = 2  # anything in the parameter's own tensors
    UNKNOWN = 3  # other parameters, or it could not be shown that it does not


class Finding(NamedTuple):
    reach: Reach
    reason: str = ""  # why it is not the next lower, from TENSOR on
    tells_apart: bool = False  # whether the step needs to see all parameters in their groups


def examine(optimizer: Optimizer, step: Callable[[], Any] | None = None) -> Finding:
    """Record the next step as if each parameter that requires a gradient had one."""
    unfused = getattr(optimizer, "_unfused", type(optimizer)).step
    unhooked = without_hook_calls(unfused) or unfused
    step = step or (lambda: unhooked(optimizer))
    gradients = [
        [p.detach() if p.requires_grad and p.grad is None else p.grad for p in group["params"]]
        for group in optimizer.param_groups
    ]
    with step_hooks_hidden(optimizer):
        try:
            planner = Planner()
            programs = {
                task.update.program for task in planner.plan(optimizer, step, gradients).tasks
            }
        except Unfusable as unfusable:
            obstacle = str(unfusable.obstacle)
        else:
            reduces = any(schedule(program).reductions for program in programs)
            return Finding(Reach(int(reduces)), tells_apart=bool(planner.in_full))
        doubt = _doubt_of_independence(optimizer, step, gradients)
    return Finding(Reach.UNKNOWN, doubt) if doubt else Finding(Reach.TENSOR, obstacle)


def _doubt_of_independence(
    optimizer: Optimizer, step: Callable[[], Any], gradients: Gradients
) -> str:
    """Empty if each parameter gets the same calls, on its own data, among few others or all."""

    def attempt(stage: Stage, cohorts: list[Any]) -> str:
        few = record_stand_ins(stage, cohorts, twins=False)
        assert few is not None
        paths = [each for cohort, each in zip(cohorts, few.paths) for _ in cohort.places]
        turns = range(max(map(len, paths), default=1))
        # And the last on its own, for there may be as many cohorts as parameters.
        alone = record_stand_ins(stage, cohorts[-1:], twins=False)
        assert alone is not None
        if confirm(stage, everyone(cohorts), Recording(paths, few.changes), turns) and all(
            map(agree, alone.paths, few.paths[-1:])
        ):
            return ""
        return "a parameter's update depends on which others there are"

    try:
        stage = Stage(optimizer, Knowledge(), step, follows_all=True)
        doubt: str = settled(stage, gradients, attempt)
    except Unfusable as unfusable:
        return str(unfusable.obstacle)
    return doubt
