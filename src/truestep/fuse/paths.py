"""Recording every path through a step, and checking recordings against each other."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from truestep.fuse.buckets import Member
from truestep.fuse.errors import (
    BETWEEN_PARAMETERS,
    COUPLED,
    SHARED_BRANCH,
    NeedsRealParameters,
    NeedsValues,
    Unfusable,
    line_at,
)
from truestep.fuse.sandbox import Observed, Sandbox
from truestep.fuse.structure import same
from truestep.fuse.symbols import Choices
from truestep.fuse.traces import Paths, Trace
from truestep.fuse.watch.changes import Changes

MOST_PATHS = 32
_SPARE_QUESTIONS = 4  # beyond two for each group


class Recording(NamedTuple):
    paths: list[Paths]  # for each member
    changes: Changes
    inserted: list[list[Any]]  # see `Observed`; from the run that has most
    is_question: bool = False


def explore(sandbox: Sandbox, members: Sequence[Member], real: bool) -> Recording:
    """All paths through the step. Those that lead to a total come first, and give its value."""
    for _ in range(2 * len(sandbox.groups) + _SPARE_QUESTIONS):
        recording = _explore(sandbox, members, real)
        if not recording.is_question:
            return recording
        sandbox.queries.answer([(m, not real, p) for m, p in zip(members, recording.paths)])
    raise NeedsValues(BETWEEN_PARAMETERS)


def _explore(sandbox: Sandbox, members: Sequence[Member], real: bool) -> Recording:
    """Run the step until each member has taken each of its paths, depth first."""
    paths: list[Paths] = [[] for _ in members]
    untried: list[list[Choices]] = [[()] for _ in members]
    first, inserted, shared, private = None, [], set[Any](), set[Any]()
    while first is None or any(untried):
        fresh = [todo.pop() if todo else None for todo in untried]
        # A member that is done repeats its first path, which must not depend on the others'.
        choices = [p[0].effects.choices if new is None else new for new, p in zip(fresh, paths)]
        run = sandbox.run(members, choices, real)
        first = first or run
        inserted.append(run.inserted)
        if first.is_question != run.is_question:
            raise NeedsRealParameters(COUPLED, line_at(sandbox.branch_place))
        if not first.changes.equals(run.changes):
            raise _shares_a_branch(first.changes, run.changes, line_at(sandbox.branch_place))
        is_mixed = not (shared.isdisjoint(run.private) and private.isdisjoint(run.shared))
        shared, private = shared | run.shared, private | run.private
        if first.log != run.log or is_mixed or _moved(first) != _moved(run):
            raise NeedsRealParameters(COUPLED, line_at(sandbox.branch_place))
        for new, trace, taken, todo in zip(fresh, run.traces, paths, untried):
            if not (trace.equals(taken[0]) if new is None else _follows(trace, new, taken)):
                raise Unfusable(BETWEEN_PARAMETERS, line_at(sandbox.branch_place))
            if new is not None:
                taken.append(trace)
                made = trace.effects.choices
                todo += [(*made[:depth], True) for depth in range(len(new), len(made))]
                if len(taken) + len(todo) > MOST_PATHS:
                    raise NeedsValues(
                        f"it has more than {MOST_PATHS} paths that depend on the data",
                        line_at(sandbox.branch_place),
                    )
    most = max(inserted, key=lambda keys: sum(map(len, keys)))
    return Recording(paths, first.changes, most, first.is_question)


def _moved(run: Observed) -> list[tuple[int, int]]:
    """The parameters that a run has taken out of a state and put back, at its end."""
    return [
        key.position
        for which, keys in enumerate(run.inserted)
        for key in keys
        if type(key) is Member and key.bucket.structure.states[which] is not None
    ]


def _shares_a_branch(one: Changes, other: Changes, line: str) -> Unfusable:
    if not Changes(one.edits, [], None).equals(Changes(other.edits, [], None)):
        return NeedsValues(SHARED_BRANCH, line)
    for calls in zip_longest(one.output, other.output):
        if not Changes([], [], calls[0]).equals(Changes([], [], calls[1])):
            verb = (calls[0] or calls[1]).verb
            return NeedsValues(f"it {verb} something that depends on a branch on the data", line)
    return NeedsValues("what it returns depends on a branch on the data", line)


def _follows(trace: Trace, choices: Choices, taken: Paths) -> bool:
    """Whether a run met the same conditions as one before it, up to where it turned off."""
    depth, branches = len(choices), trace.effects.branches
    if not depth or len(branches) < depth:
        return not depth
    expected = (*branches[: depth - 1], (branches[depth - 1][0], False))
    # The merged program has that common part once, so it must have used the same numbers too.
    count = trace.forks[depth - 1]
    return any(
        earlier.effects.branches[:depth] == expected
        and earlier.forks[:depth] == trace.forks[:depth]
        and same(earlier.scalars[:count], trace.scalars[:count])
        for earlier in taken
    )


def confirm(
    sandbox: Sandbox, members: Sequence[Member], wanted: Sequence[Trace], changes: Changes
) -> bool:
    """Whether the real parameters end as expected, with each on a path of its own."""
    run = sandbox.run(members, [trace.effects.choices for trace in wanted], real=True)
    return agree(run.traces, wanted) and run.changes.equals(changes)


def agree(left: Sequence[Trace], right: Sequence[Trace]) -> bool:
    return len(left) == len(right) and all(map(Trace.equals, left, right))
