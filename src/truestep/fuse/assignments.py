"""An update on the real tensors of a bucket: its jobs for the engine, and the state afterwards."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np
import torch

from truestep.engine import Job, Plan
from truestep.engine.share import WHOLE_SLOTS
from truestep.fuse.buckets import Bucket, Member, State
from truestep.fuse.held import HeldMemory, note_reused, refuse_written_aliases
from truestep.fuse.merging import merge
from truestep.fuse.orders import reorder
from truestep.fuse.stored_members import StoredMembers
from truestep.fuse.structure import (
    FLOATS,
    PLAIN,
    Container,
    Leaf,
    TensorSpec,
    Tree,
    containers,
    pick,
    same,
)
from truestep.fuse.traces import Paths
from truestep.parts import parts_for
from truestep.program import Program
from truestep.torch_internals.distributed import is_dtensor

ShardOf = Callable[[torch.Tensor], torch.Tensor]  # this rank's piece of a parameter

_exhaust: Callable[[Iterator[Any]], object] = partial(deque, maxlen=0)


class Scratch:
    """The 0-d tensors in which floats of the state reach a program. They serve step after step."""

    def __init__(self) -> None:
        self._buffer = np.empty(0)
        self._cells: list[torch.Tensor] = []
        self._used = 0

    def clear(self) -> None:
        self._used = 0

    def cells(self, floats: list[float]) -> list[torch.Tensor]:
        if self._used + len(floats) > len(self._cells):
            self._buffer = np.empty(2 * (self._used + len(floats)))
            self._cells = list(torch.from_numpy(self._buffer).unbind())
        start, self._used = self._used, self._used + len(floats)
        self._buffer[start : self._used] = floats
        return self._cells[start : self._used]


class Assignment:
    """Make its `job` while it is `bound`, run that, `collect` it, and then `write_states`."""

    def __init__(self, bucket: Bucket, paths: Paths, foresees_path: bool = False) -> None:
        self.bucket = bucket
        self.paths = paths
        self.foresees_path = foresees_path and len(paths) > 1
        self.arguments: dict[str, float] = {}
        self._merge(frozenset())
        self.stored = StoredMembers(bucket, self.update, self.arguments) if bucket.stored else None
        self.tensors = bucket.tensors
        self.copied: set[int] = set()  # the slots with tensors that the state does not hold yet
        self.held: HeldMemory | None = None
        self._is_sharded = False
        self.results: torch.Tensor | None = None  # members x results, once the job has run

    def _merge(self, keeps: frozenset[int]) -> None:
        bucket, paths = self.bucket, self.paths
        reports_path = any(not same(t.values, paths[0].values) for t in paths[1:])
        shape = tuple(bucket.parameters[0].shape)
        self.update = merge(
            bucket.graph, bucket.structure, shape, paths, reports_path, self.foresees_path, keeps
        )
        for name, path, place in self.update.arguments:
            self.arguments[name] = paths[path].scalars[place]

    def bind(self, held: HeldMemory, shard_of: ShardOf | None) -> None:
        """Find memory for all that the update writes. No value that the user can see is changed."""
        if keeps := held.fields_to_keep(shard_of is not None):
            self._merge(keeps)
        self.held, self.copied = held, held.set_aside()
        self._is_sharded = shard_of is not None
        self.tensors = list(self.bucket.tensors)
        piece = shard_of or (lambda parameter: parameter)
        parameters, stored = self.bucket.parameters, self.stored

        def make(spec: TensorSpec) -> list[torch.Tensor]:
            return [_allocate(piece(parameter), spec) for parameter in parameters]

        self.copied |= stored.convert(self.tensors, piece) if stored else set()
        for slot, spec in enumerate(self.update.allocated, len(self.tensors)):
            if self.update.names[slot] in WHOLE_SLOTS:
                self.tensors.append([_allocate(parameter, spec) for parameter in parameters])
            else:
                self.tensors.append(stored.allocate(slot, spec, make) if stored else make(spec))

    def job(self, program: Program, scratch: Scratch) -> Job:
        tensors = {"param": self.bucket.parameters}
        for name, items in zip(self.update.names, self.tensors):
            if name in program.slot_index:
                tensors[name] = scratch.cells(items) if type(items[0]) in FLOATS else items
        if self.stored:
            program = self.stored.fit(program, self.tensors, tensors)
        return Job(program, tensors, self.arguments)

    def reorder(self) -> None:
        """After the kernel; see `orders.py`. Sharded and encoded state has a layout of ours."""
        finals = self.update.finals
        if self._is_sharded or self.stored or not any(final.reordered for final in finals):
            return
        for member, path in enumerate(self.outcome()[0].tolist()):
            reorder([items[member] for items in self.tensors], finals[path].reordered)

    def outcome(self) -> tuple[np.ndarray, np.ndarray]:
        """Each member's path and results. If no result says, all paths leave the same state."""
        count, place = len(self.bucket.places), self.update.path_result
        numbers = np.empty((count, 0)) if self.results is None else self.results.cpu().numpy()
        return np.zeros(count, int) if place is None else numbers[:, place].astype(int), numbers


@contextmanager
def bound(assignments: Sequence[Assignment], shard_of: ShardOf | None) -> Iterator[None]:
    """For making and checking the jobs. If that fails, every tensor has its own memory again."""
    memories = [HeldMemory(each.bucket, each.update, each.stored) for each in assignments]
    refuse_written_aliases(memories)
    try:
        for assignment, held in zip(assignments, memories):
            assignment.bind(held, shard_of)
        yield
    except BaseException:
        for held in memories:
            held.cancel()
        raise


def collect(assignments: Sequence[Assignment], plan: Plan) -> None:
    """The plan of their jobs has run."""
    for job, each in enumerate(each for each in assignments if not each.update.is_idle):
        each.results = plan.results(job) if each.update.program.results else None
    for each in assignments:
        each.reorder()
        note_reused(each.update, each.tensors)
        if each.held:
            each.copied |= each.held.restore(each.update, each.tensors, each.outcome()[0].tolist())
        if each.update.old_slots:
            del each.tensors[min(each.update.old_slots.values()) :]


def write_states(
    assignments: Sequence[Assignment], states: Sequence[State], inserted: Sequence[list[Any]]
) -> None:
    """Give each parameter the Python state of the path that it took."""
    for assignment in assignments:
        taken, numbers = assignment.outcome()
        if (taken == taken[0]).all():
            _StateWriter(assignment, int(taken[0]), None, numbers).write(states)
            continue
        for path in np.unique(taken).tolist():
            members = np.flatnonzero(taken == path).tolist()
            _StateWriter(assignment, path, members, numbers[members]).write(states)
    for assignment in assignments:
        if assignment.stored:
            assignment.stored.commit(states[0])
    # New items stand in the order that the step gave them, and not in that of the assignments.
    for state, keys in zip(states, inserted):
        for new in keys:
            key = new.bucket.parameters[new.offset] if type(new) is Member else new
            if key in state:
                state[key] = state.pop(key)


class _StateWriter:
    """For the members of an assignment that took one path; None stands for all."""

    def __init__(
        self, assignment: Assignment, path: int, members: list[int] | None, results: np.ndarray
    ) -> None:
        self._bucket = assignment.bucket if members is None else assignment.bucket.select(members)
        self._tensors = (
            assignment.tensors
            if members is None
            else [pick(c, members) for c in assignment.tensors]
        )
        self._results = results
        self._final = assignment.update.finals[path]
        self._values = assignment.paths[path].values
        self._copied = assignment.copied
        self._old = {each.origin: each for each in containers(assignment.bucket.structure.states)}

    def write(self, states: Sequence[State]) -> None:
        bucket = self._bucket
        for state, old, new in zip(states, bucket.structure.states, self._final.states):
            if new is None:
                if old is not None:
                    _exhaust(map(state.__delitem__, bucket.parameters))
            elif old is not None and self._stays(old, new):
                self._edit(new)
            else:
                _exhaust(map(state.__setitem__, bucket.parameters, self._items(new)))
        if self._final.drops_grad:
            _exhaust(map(setattr, bucket.parameters, repeat("grad"), repeat(None)))

    def _edit(self, new: Container) -> None:
        """Give the containers from before the step, which others may hold, their new contents."""
        kept = new.children
        if new.origin is not None:
            old, items = self._old[new.origin], self._bucket.containers[new.origin]
            kept = old.children
            is_prefix = new.keys[: len(old.keys)] == old.keys
            if not is_prefix or (
                new.kind is not dict and not all(map(self._stays, kept, new.children))
            ):
                _exhaust(map(new.kind.clear, items))  # type: ignore[attr-defined]
                kept = ()
        for place, (key, tree) in enumerate(zip(new.keys, new.children)):
            if place < len(kept) and (new.origin is None or self._stays(kept[place], tree)):
                if isinstance(tree, Container):
                    self._edit(tree)
            elif new.kind is dict:
                _exhaust(map(setitem, items, repeat(key), self._items(tree)))
            else:
                _exhaust(map(new.kind.append, items, self._items(tree)))  # type: ignore[attr-defined]

    def _stays(self, old: Tree, new: Tree) -> bool:
        """Whether the object that was in a place is still the one for it."""
        if isinstance(old, Leaf) and isinstance(new, Leaf):
            if old.tag == new.tag == "value":
                before, after = self._bucket.values[old.place], self._values[new.place]
                return before is after or (type(before) in PLAIN and same(before, after))
            held = (old.tag, new.tag) == ("field", "slot") and old.place == new.place
            return held and new.place not in self._copied
        if isinstance(old, Leaf) or isinstance(new, Leaf) or old.origin != new.origin:
            return False
        is_alike = (old.kind, old.keys) == (new.kind, new.keys)
        return bool(old.origin) or (is_alike and all(map(self._stays, old.children, new.children)))

    def _items(self, tree: Tree) -> Iterable[Any]:
        """What a tree stands for in each member."""
        count = len(self._bucket.places)
        if isinstance(tree, Container) and tree.origin is not None:
            self._edit(tree)
            return self._bucket.containers[tree.origin]
        if isinstance(tree, Container):
            parts = zip(*map(self._items, tree.children)) if tree.children else repeat((), count)
            return map(tree.make, parts)
        if tree.tag == "value":
            return repeat(self._values[tree.place], count)
        if tree.tag == "result":
            return map(self._final.result_types[tree.place], self._results[:, tree.place].tolist())
        items = self._tensors[tree.place]
        return items if tree.tag == "slot" else map(torch.Tensor.detach, items)


def _allocate(parameter: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    """Memory for a new tensor of the state; the program fills it."""
    if spec.dims is not None and is_dtensor(parameter):
        parts = parts_for(parameter)
        # The step's own code, should it ever run, would not understand a packed tensor.
        if (form := parts.form(spec.slot("", parts.shape))) and not form.is_packed:
            return parts.zeros(form, spec.dtype, spec.device)
    if spec.shape is not None or spec.dims is not None:
        return torch.empty(spec.sizes(parameter.shape), dtype=spec.dtype, device=spec.device)
    order = torch.contiguous_format if spec.contiguous else torch.preserve_format
    return torch.empty_like(parameter, dtype=spec.dtype, memory_format=order)
