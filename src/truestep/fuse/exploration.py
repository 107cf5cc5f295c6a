"""Recording every path through a step, and checking recordings against each other."""

from collections.abc import Sequence
from typing import NamedTuple

from truestep.fuse.changes import Changes
from truestep.fuse.endings import Ending
from truestep.fuse.stage import Actor, Script, Stage
from truestep.fuse.stops import BETWEEN_PARAMETERS, Unfusable

MOST_PATHS = 32

Paths = list[Ending]


class Recording(NamedTuple):
    paths: list[Paths]  # for each actor
    changes: Changes


def explore(stage: Stage, actors: Sequence[Actor], real: bool) -> Recording:
    """Run the step until each actor has taken each of its paths, depth first."""
    paths: list[Paths] = [[] for _ in actors]
    untried: list[list[Script]] = [[()] for _ in actors]
    changes = None
    while changes is None or any(untried):
        fresh = [scripts.pop() if scripts else None for scripts in untried]
        scripts = [taken[0].script if new is None else new for new, taken in zip(fresh, paths)]
        run = stage.run(actors, scripts, real)
        if changes is not None and not changes.equals(run.changes):
            raise Unfusable("a branch on one parameter's data changes what all of them share")
        changes = run.changes
        for script, ending, taken, todo in zip(fresh, run.endings, paths, untried):
            if not (ending.equals(taken[0]) if script is None else _follows(ending, script, taken)):
                raise Unfusable(BETWEEN_PARAMETERS)
            if script is not None:
                taken.append(ending)
                whole = ending.script
                todo += [(*whole[:depth], True) for depth in range(len(script), len(whole))]
                if len(taken) + len(todo) > MOST_PATHS:
                    raise Unfusable(f"it has more than {MOST_PATHS} paths that depend on the data")
    return Recording(paths, changes)


def _follows(ending: Ending, script: Script, taken: Paths) -> bool:
    """Whether a run met the same conditions as those before it, up to where it left them."""
    if not script:
        return True
    *common, (condition, _) = ending.outline.forks[: len(script)] or [(-1, False)]
    expected = (*common, (condition, False))
    return len(expected) == len(script) and any(
        earlier.outline.forks[: len(script)] == expected for earlier in taken
    )


def confirm(stage: Stage, actors: Sequence[Actor], expected: Recording, turns: range) -> bool:
    """Whether the real parameters, with neighbours on different paths, end as expected.

    At each turn every actor moves on to its next path.
    """
    for turn in turns:
        wanted = [paths[(i + turn) % len(paths)] for i, paths in enumerate(expected.paths)]
        run = stage.run(actors, [ending.script for ending in wanted], real=True)
        if not (
            all(map(Ending.equals, run.endings, wanted)) and run.changes.equals(expected.changes)
        ):
            return False
    return True


def agree(left: Paths, right: Paths) -> bool:
    return len(left) == len(right) and all(map(Ending.equals, left, right))
