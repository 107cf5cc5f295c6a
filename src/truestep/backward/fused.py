"""The buckets of a fused optimizer.

Its `step` also does things once for all parameters, such as counting in a group, so it cannot be
called for each bucket. It is recorded once, before backward, as if every trainable parameter had a
gradient. Each bucket runs its part of the recording's kernels, and all changes to Python objects
wait until the end. If some parameters have had no gradient by then, the step is recorded again as
it really was, and must turn out to do the same to the parameters that were stepped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.backward.memory import Memory
from truestep.backward.refusals import refusal
from truestep.engine import Step, stepper_of
from truestep.errors import TruestepError
from truestep.fuse.assignments import Assignment, collect, write_states
from truestep.fuse.errors import Unfusable
from truestep.fuse.fusing import call_of_step
from truestep.fuse.paths import agree
from truestep.fuse.planner import RecordedStep
from truestep.fuse.stepper import FusedStepper, described
from truestep.fuse.structure import GRAD_FIELD, PARAM_FIELD
from truestep.program import SHARED, Program

_DEPENDS_ON_OTHERS = "its update of a parameter depends on which others have a gradient"


class FusedBuckets:
    def __init__(self, optimizer: Optimizer, step: Step, memory: Memory) -> None:
        stepper = stepper_of(optimizer)
        assert isinstance(stepper, FusedStepper)
        self._optimizer, self._stepper, self._step = optimizer, stepper, step
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._expected = [p for p in self._parameters if p.requires_grad or p.grad is not None]
        self._stepped: list[Tensor] = []
        self._done: list[Assignment] = []
        self._is_committed = False
        try:
            self._use(self._record(self._expected))
        except Unfusable as unfusable:
            raise refusal(self._why(unfusable)) from unfusable.__cause__
        # The step may count the gradients, for instance. Better to learn that now than at the end.
        recorded = self._recorded
        if recorded.paid_for not in memory.passed:
            try:
                is_independent = self._record_alike(self._expected[1::2], self._expected[1::2])
            except Unfusable:  # It may need every gradient, and get them all.
                is_independent = recorded
            if not is_independent:
                raise refusal(f"{self._title}: {_DEPENDS_ON_OTHERS}")
            memory.passed.add(recorded.paid_for)

    @property
    def _title(self) -> str:
        return f"{type(self._optimizer).__name__}.step cannot be taken in parts"

    def _why(self, unfusable: Unfusable) -> str:
        return f"{self._title}: {described(self._optimizer, unfusable)}"

    def _record(self, with_gradients: list[Tensor]) -> RecordedStep:
        with _as_if(self._parameters, with_gradients):
            recorded = self._stepper.record_ahead(call_of_step(self._optimizer))
        for assignment in recorded.assignments:
            if assignment.foresees_path or _joins_parameters(assignment.update.program):
                raise Unfusable("it needs all gradients before it updates the first parameter")
            if assignment.bucket.structure.has_grad:
                tensors = assignment.bucket.tensors[GRAD_FIELD]
                tensors[:] = [None] * len(tensors)
        return recorded

    def _record_alike(self, present: list[Tensor], compared: list[Tensor]) -> RecordedStep | None:
        """The step with only these gradients, if it treats the `compared` as was expected."""
        expected = self._recorded
        for is_last in (False, True):
            found = self._record(present)
            old, new = _places(expected), _places(found)
            pairs = {(old[id(p)][0], new[id(p)][0]) for p in compared}
            if all(a.bucket.graph is b.bucket.graph and agree(a.paths, b.paths) for a, b in pairs):
                return found
            if not is_last:  # What a first recording has learnt changes the form of later ones.
                expected = self._record(self._expected)
        return None

    def _use(self, recorded: RecordedStep) -> None:
        self._recorded, self._places = recorded, _places(recorded)

    def run(self, parameters: list[Tensor]) -> None:
        members: dict[Assignment, list[int]] = defaultdict(list)
        for parameter in parameters:
            assignment, member = self._places[id(parameter)]
            members[assignment].append(member)
        assignments = [_take(assignment, sorted(own)) for assignment, own in members.items()]
        try:
            prepared = self._stepper.prepare_part(
                self._step, self._recorded._replace(assignments=assignments)
            )
        except Unfusable as unfusable:
            raise refusal(self._why(unfusable)) from unfusable.__cause__
        self._step.run()
        self._stepped += parameters
        self._done += assignments
        collect(assignments, prepared)
        for assignment in assignments:
            if assignment.bucket.structure.has_grad and not assignment.update.keeps_grad:
                freed = [None] * len(assignment.bucket.places)
                assignment.bucket.tensors[GRAD_FIELD] = assignment.tensors[GRAD_FIELD] = freed

    def finish(self, rest: list[Tensor], before_changes: Callable[[], None]) -> None:
        present = self._stepped + rest
        if set(map(id, present)) != set(map(id, self._expected)):
            before_changes()
            try:
                found = self._record_alike(present, self._stepped)
            except Unfusable as unfusable:
                raise refusal(self._why(unfusable)) from unfusable.__cause__
            if found is None:
                raise TruestepError(f"{self._title}: {_DEPENDS_ON_OTHERS}.")
            self._use(found)
        # A step may also change a parameter without a gradient, or make its state.
        stepped = set(map(id, self._stepped))
        if others := [p for p in self._parameters if id(p) not in stepped]:
            self.run(others)
        self._commit()
        self._stepper.conclude(self._optimizer, self._recorded)

    def abandon(self) -> None:
        if not self._is_committed:
            self._commit()

    def _commit(self) -> None:
        recorded, self._is_committed = self._recorded, True
        recorded.changes.apply()
        write_states(self._done, recorded.sandbox.states, recorded.inserted)


def _joins_parameters(program: Program) -> bool:
    stores_shared = any(program.slot(name).axes is SHARED for name in program.written)
    return stores_shared or any(node.op == "fold" for node in program.nodes)


def _places(recorded: RecordedStep) -> dict[int, tuple[Assignment, int]]:
    """Each parameter's assignment and its offset there, by the parameter's id."""
    return {
        id(parameter): (assignment, member)
        for assignment in recorded.assignments
        for member, parameter in enumerate(assignment.bucket.parameters)
    }


def _take(assignment: Assignment, members: list[int]) -> Assignment:
    """Some members of an assignment, with their real gradients.

    They are moved, since a state tensor that anything else holds is copied before a write.
    """
    bucket = assignment.bucket.select(members)
    for field, tensors in enumerate(assignment.bucket.tensors):
        for member in members if field != PARAM_FIELD else ():
            tensors[member] = None
    if bucket.structure.has_grad:
        bucket.tensors[GRAD_FIELD] = [parameter.grad for parameter in bucket.parameters]
    return Assignment(bucket, assignment.paths)


@contextmanager
def _as_if(parameters: list[Tensor], with_gradients: Iterable[Tensor]) -> Iterator[None]:
    """In here just these have a gradient. A recording reads no values, so a view will do."""
    wanted, before = set(map(id, with_gradients)), [p.grad for p in parameters]
    try:
        for p, grad in zip(parameters, before):
            if id(p) not in wanted:
                p.grad = None
            elif grad is None:
                dtype = getattr(p, "grad_dtype", None) or p.dtype
                p.grad = p.detach() if dtype == p.dtype else torch.empty_like(p, dtype=dtype)
        yield
    finally:
        for p, grad in zip(parameters, before):
            p.grad = grad
