"""The quick recording, on the first and the last parameter of each bucket.

A branch on the data may change what the parameters share, or raise, as a guard against NaN does. No
sample can stand for that. So the recording **assumes** that all parameters go the same way there,
and a query checks that they do.
"""

from operator import attrgetter
from typing import Any

from truestep.fuse.assignments import Assignment
from truestep.fuse.buckets import Bucket, Member
from truestep.fuse.errors import (
    CARRIES,
    EFFECT_IN_LOOP,
    LEAVES_EARLY,
    NeedsRealParameters,
    Obstacle,
    Reason,
    Site,
    Unexpected,
    Unfusable,
    line_at,
)
from truestep.fuse.paths import Recording, agree, explore
from truestep.fuse.sandbox import Sandbox

_MOST_ASSUMPTIONS = 4


def record_quickly(
    sandbox: Sandbox, buckets: list[Bucket], likely: dict[Site, bool]
) -> tuple[Recording, list[Assignment]] | Obstacle:
    """The step, prechecked, or else what was first in the way.

    `likely` keeps the assumptions that have held, which are tried before their opposites.
    """
    assumed, first, may_turn = sandbox.assumed, None, True
    assumed.clear()
    remaining: list[Obstacle] = []  # those that no further assumption could remove
    while True:
        try:
            quick = _record_sample(sandbox, buckets)
        except Unfusable as error:
            obstacle = Obstacle.of(error)
            first = obstacle if first is None or obstacle.reason == EFFECT_IN_LOOP else first
            if not (sandbox.suspect and _may_follow_from_a_branch(obstacle)):
                remaining.append(obstacle)
            elif sandbox.queries.has_data and len(assumed) < _MOST_ASSUMPTIONS:
                site, outcome = sandbox.suspect
                assumed[site] = likely.get(site, not outcome)
                continue
        else:
            assignments = list(map(Assignment, buckets, quick.paths))
            try:
                sandbox.queries.precheck(assignments)
            except Unexpected as unexpected:
                if not unexpected.is_unanimous:  # so the branch itself is in the way
                    may_turn, remaining = False, []
            else:
                likely |= assumed
                return quick, assignments
        if not (may_turn and len(assumed) == 1):
            assumed.clear()
            assert first is not None
            return first._replace(root=_root(remaining))
        assumed |= {site: not outcome for site, outcome in assumed.items()}
        may_turn = False


def _root(obstacles: list[Obstacle]) -> tuple[str, str] | None:
    """They are from both sides of a guard. The side that prints or leaves is seldom taken."""
    roots = [x for x in obstacles if x.line and (x.kind is NeedsRealParameters or x.needs_values)]
    roots.sort(key=lambda each: each.reason in (EFFECT_IN_LOOP, LEAVES_EARLY))
    return (roots[0].reason, roots[0].line) if roots else None


def _may_follow_from_a_branch(obstacle: Obstacle) -> bool:
    is_of_data = obstacle.needs_values or obstacle.may_be_a_wrong_guess
    return is_of_data or (
        isinstance(obstacle.reason, Reason) and obstacle.reason.may_follow_a_branch
    )


def _record_sample(sandbox: Sandbox, buckets: list[Bucket]) -> Recording:
    """The paths of each bucket, whose first and last must agree."""
    try:
        recording = explore(sandbox, sample(buckets), real=False)
    except NeedsRealParameters as error:
        if not sandbox.has_taken_a_range:
            raise
        sandbox.takes_ranges = False  # it may have been that long by chance
        try:
            recording = explore(sandbox, sample(buckets), real=False)
        except NeedsRealParameters:
            raise error from None
    found, paths = iter(recording.paths), []
    for bucket in buckets:
        paths.append(next(found))
        if len(bucket.places) > 1 and not agree(paths[-1], next(found)):
            raise NeedsRealParameters(CARRIES, line_at(sandbox.change_place))
    return Recording(paths, recording.changes, list(map(_with_those_left_out, recording.inserted)))


def pays_for_effects(sandbox: Sandbox, buckets: list[Bucket]) -> bool:
    """Whether a sample would do but for them."""
    try:
        with sandbox.effects.rehearsing():
            _record_sample(sandbox, buckets)
    except Unfusable:
        return False
    return True


def _with_those_left_out(sampled: list[Any]) -> list[Any]:
    """All parameters of the buckets, in the order that a sample has come in: stretch by stretch."""
    keys: list[Any] = []
    stretch: list[Member] = []
    buckets: dict[int, Bucket] = {}
    waiting = 0  # how many buckets of the stretch lack their second
    for key in sampled:
        (stretch if type(key) is Member else keys).append(key)
        if type(key) is Member:
            waiting += -1 if id(key.bucket) in buckets else len(key.bucket.places) > 1
            buckets[id(key.bucket)] = key.bucket
        if stretch and waiting <= 0:
            descends = stretch[0].position > stretch[-1].position
            keys += sorted(
                all_members([*buckets.values()]), key=attrgetter("position"), reverse=descends
            )
            stretch, buckets, waiting = [], {}, 0
    return keys


def sample(buckets: list[Bucket]) -> list[Member]:
    return [Member(b, offset) for b in buckets for offset in sorted({0, len(b.places) - 1})]


def all_members(buckets: list[Bucket]) -> list[Member]:
    return [Member(bucket, offset) for bucket in buckets for offset in range(len(bucket.places))]
