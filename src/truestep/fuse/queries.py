"""Passes over the tensors that store nothing, and tell a recording what the data holds.

One kind finds the terms of totals while the step is recorded. The other checks afterwards that
Python would raise for no parameter, and that every assumption about a branch holds.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.engine import Job, Refused
from truestep.errors import TruestepError
from truestep.fuse.assignments import Assignment, Scratch
from truestep.fuse.buckets import Bucket, Member
from truestep.fuse.errors import (
    CARRIES,
    COUPLED,
    NeedsRealParameters,
    Question,
    StepRaised,
    Unexpected,
    Unfusable,
    refusal,
)
from truestep.fuse.recorder import Recorder
from truestep.fuse.structure import Container, Leaf, pick, same
from truestep.fuse.symbols import Owner, Term
from truestep.fuse.traces import Effects, Paths, Trace
from truestep.fuse.traps import ASSUMPTIONS
from truestep.fuse.watch.ledger import Answers
from truestep.program import Program
from truestep.torch_internals.modes import without_modes

RunJobs = Callable[[list[Job]], list[torch.Tensor]]  # it gives each job's members x results

NO_TERMS = Trace(Effects(), [], [])


class _Result(NamedTuple):
    """One result of one job, as a trace has asked for it."""

    mark: tuple[int, int]  # which query, and which of its results
    scalars: list[float]
    places: list[int]  # of the parameters in their group, in order
    values: list[float]

    def values_at(self, places: list[int]) -> list[float] | None:
        if places == self.places:
            return self.values
        offsets = [bisect_left(self.places, place) for place in places]
        if offsets[-1] < len(self.places) and pick(self.places, offsets) == places:
            return pick(self.values, offsets)
        return None


class Queries:
    """Serves all runs of one step, so that no number is measured twice."""

    def __init__(self, run_jobs: RunJobs | None, scratch: Scratch) -> None:
        self._run_jobs, self._scratch = run_jobs, scratch
        self.has_data = run_jobs is not None  # not so before the gradients exist
        self._count = 0
        self._results: dict[tuple[Any, ...], list[_Result]] = {}  # by `_key`
        self.unanswered: dict[Owner, Trace] = {}

    # The terms of totals.

    def measure(self, recorder: Recorder, terms: list[Term]) -> Answers:
        """The run goes on with the numbers, unless they depend on branches that it has guessed.

        Then it ends with a `Question`, whose paths must all be recorded for `answer`.
        """
        answers = {term: found for term in terms if (found := self._known(term))}
        unknown: dict[Owner, list[Term]] = {}
        for term in terms:
            if term not in answers:
                unknown.setdefault(term.owner, []).append(term)
        if not unknown:
            return answers
        self.unanswered = traces = {owner: _asking(own) for owner, own in unknown.items()}
        if any(owner.twin and not _agree(t, traces.get(owner.twin)) for owner, t in traces.items()):
            recorder.stop(CARRIES, NeedsRealParameters)
        if any(trace.effects.branches for trace in traces.values()):
            recorder.stop(COUPLED, Question)
        self.unanswered = {}
        try:
            self.answer([(o.member, len(o.places) > 1, [t]) for o, t in traces.items()])
        except Unfusable as error:
            recorder.stop(error.reason, type(error))
        except Exception as error:  # which the step must not catch
            recorder.abandon(error)
        return answers | self.measure(recorder, [term for term in terms if term not in answers])

    def answer(self, asked: Sequence[tuple[Member, bool, Paths]]) -> None:
        """Given members, whether each stands for its whole bucket, and the paths to their terms."""
        alike: dict[Any, tuple[Bucket, Paths, list[int]]] = {}
        for (bucket, offset), is_whole, paths in asked:
            if len({len(trace.effects.numbers) for trace in paths}) > 1:
                raise NeedsRealParameters(COUPLED)
            if paths[0].effects.numbers and not (is_whole and offset):
                key = (id(bucket), *[(trace.effects, repr(trace.scalars)) for trace in paths])
                offsets = alike.setdefault(key, (bucket, paths, []))[2]
                offsets += range(len(bucket.places)) if is_whole else [offset]
        assignments = [
            Assignment(
                bucket if len(offsets) == len(bucket.places) else bucket.select(sorted(offsets)),
                paths,
            )
            for bucket, paths, offsets in alike.values()
        ]
        assignments.sort(key=lambda each: (each.bucket.group, each.bucket.places[0]))
        tables = self._run(assignments, [each.update.program for each in assignments])
        self._count += 1
        for assignment, table in zip(assignments, tables):
            bucket = assignment.bucket
            values = table.T.tolist()
            for trace in assignment.paths:
                for place, (node, _) in enumerate(trace.effects.numbers):
                    result = _Result(
                        (self._count, place), trace.scalars, bucket.places, values[place]
                    )
                    key = _key(bucket, node, trace.effects.branches[: trace.values[place]])
                    self._results.setdefault(key, []).append(result)

    def _known(self, term: Term) -> tuple[object, list[float]] | None:
        owner = term.owner
        branches = tuple(owner.branches.items())[: term.branches]
        key, scalars = _key(owner.member.bucket, term.node, branches), owner.scalars[: term.scalars]
        for result in reversed(self._results.get(key, ())):
            values = result.values_at(owner.places)
            if values is not None and _start_alike(result.scalars, scalars):
                return result.mark, values
        return None

    # The check of a recorded step.

    def precheck(self, assignments: Sequence[Assignment]) -> list[list[int]]:
        """Raises unless the programs do what Python would. Returns the path that each member takes.

        That is 0 where an assignment does not foresee paths.
        """
        if not self.has_data:
            return []
        checked = [each for each in assignments if each.update.precheck]
        programs: list[Any] = [each.update.precheck for each in checked]
        tables = dict(zip(checked, self._run(checked, programs))) if checked else {}
        # After a wrong assumption, the other results mean nothing.
        wrong = [
            tables[each][:, place] != 0
            for each in checked
            for place, failure in enumerate(each.update.failures)
            if failure in ASSUMPTIONS
        ]
        if any(place.any() for place in wrong):
            raise Unexpected(is_unanimous=all(place.all() for place in wrong))
        for assignment, table in tables.items():
            _refuse_failures(assignment, table[:, : len(assignment.update.failures)])
        return [
            tables[each][:, -1].astype(int).tolist()
            if each.foresees_path
            else [0] * len(each.bucket.places)
            for each in assignments
        ]

    def _run(self, assignments: list[Assignment], programs: list[Program]) -> list[np.ndarray]:
        if self._run_jobs is None:
            raise Unfusable("it needs all gradients before it updates the first parameter")
        with without_modes():
            self._scratch.clear()
            jobs = [
                each.job(program, self._scratch) for each, program in zip(assignments, programs)
            ]
            try:
                return [table.cpu().numpy() for table in self._run_jobs(jobs)]
            except Refused as error:
                raise refusal(error) from None


def _key(bucket: Bucket, node: int, branches: tuple[Any, ...]) -> tuple[Any, ...]:
    return bucket.group, bucket.graph, node, branches


def _asking(terms: list[Term]) -> Trace:
    """The trace of a step that only hands back some of one parameter's numbers.

    Its values say how many branches lead to each.
    """
    owner, places = terms[0].owner, tuple(range(len(terms)))
    effects = NO_TERMS.effects._replace(
        branches=tuple(owner.branches.items())[: max(term.branches for term in terms)],
        states=(Container(list, places, tuple([Leaf("number", place) for place in places])),),
        numbers=tuple([(term.node, float) for term in terms]),
    )
    scalars = owner.scalars[: max(term.scalars for term in terms)]
    return Trace(effects, scalars, [term.branches for term in terms], owner.forks)


def _agree(one: Trace, other: Trace | None) -> bool:
    return (
        other is not None
        and one.effects == other.effects
        and _start_alike(one.scalars, other.scalars)
    )


def _start_alike(one: list[float], other: list[float]) -> bool:
    """The arguments that a term needs are among the first of both."""
    return same(one[: len(other)], other[: len(one)])


def _refuse_failures(assignment: Assignment, results: np.ndarray) -> None:
    """Leave the step to the original, which raises, if a precheck says that it would."""
    for offset, place in np.argwhere(results)[:1].tolist():
        error, message, _ = assignment.update.failures[place]
        parameter = assignment.bucket.parameters[offset]
        if error is TruestepError:  # Python does not raise, but no kernel can follow it
            raise Unfusable(message, parameter=parameter)
        raise StepRaised(message, parameter=parameter) from error(message)
