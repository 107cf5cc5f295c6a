"""An update on the real tensors of a cohort: the job for the engine, and the state afterwards."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np
import torch

from truestep.engine import Job
from truestep.fuse.cohorts import Cohort, State
from truestep.fuse.exploration import Paths
from truestep.fuse.forms import FLOATS, Branch, Build, Leaf, Tree, same
from truestep.fuse.stage import Stage
from truestep.fuse.symbols import Ledger
from truestep.fuse.updates import Route, Update, update_for
from truestep.torch_internals.recording import references, sharers

Allocate = Callable[[torch.Tensor, Build], torch.Tensor]


def allocate(parameter: torch.Tensor, build: Build) -> torch.Tensor:
    """Memory for a new tensor of the state; the program fills it."""
    if build.shape is not None:
        return torch.empty(build.shape, dtype=build.dtype, device=build.device)
    order = torch.contiguous_format if build.contiguous else torch.preserve_format
    return torch.empty_like(parameter, dtype=build.dtype, memory_format=order)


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


class Task:
    """Ask for the `job`, have the engine run it, and then `settle`."""

    def __init__(self, cohort: Cohort, paths: Paths, ledger: Ledger, routed: bool = False) -> None:
        """With `routed`, the program says which path each row took, even if that is no matter."""
        self.cohort = cohort
        self.paths = paths
        routed = any(routed or not same(ending.values, paths[0].values) for ending in paths[1:])
        outlines = tuple([ending.outline for ending in paths])
        self.update: Update = update_for(ledger, cohort.form, outlines, routed)
        self.arguments = {
            name: paths[path].scalars[place] for name, path, place in self.update.arguments
        }
        self.columns: list[list[Any]] = []
        self._replaced: set[int] = set()  # columns with tensors that the state does not hold yet

    def starts_state(self, which: int) -> bool:
        """Whether it gives its parameters their first entry in one of the optimizers' state."""
        routes = self.update.routes
        return self.cohort.form.states[which] is None and all(r.states[which] for r in routes)

    def job(self, scratch: Scratch, allocate: Allocate = allocate) -> Job | None:
        """None if there is nothing to compute. No value that the user can see is changed."""
        cohort, update = self.cohort, self.update
        for index in update.reused:
            self._unshare(index)
        made = [[allocate(p, build) for p in cohort.parameters] for build in update.made]
        self.columns = cohort.columns + made
        if update.is_idle:
            return None
        used, columns = update.program.slot_index, {"param": cohort.parameters}
        for index, name in enumerate(update.names):
            if name in used:
                column = self.columns[index]
                columns[name] = scratch.cells(column) if type(column[0]) in FLOATS else column
        return Job(update.program, columns, self.arguments)

    def _unshare(self, index: int) -> None:
        """The step leaves these tensors as they are, so one that someone else holds is copied."""
        column, is_grad = self.cohort.columns[index], index == 1 and self.cohort.form.has_grad
        most_references, most_sharers = _unshared(is_grad)
        shared = list(sharers(column)), list(references(column)) if index else [0] * len(column)
        if max(shared[0]) <= most_sharers and max(shared[1]) <= most_references:
            return
        self._replaced.add(index)
        for row, parameter in enumerate(self.cohort.parameters):
            if shared[0][row] > most_sharers or shared[1][row] > most_references:
                copy = column[row].detach().clone()
                if index == 0:
                    parameter.data = copy
                else:
                    column[row] = copy
                if is_grad:
                    parameter.grad = copy

    def taken(self, results: torch.Tensor | None) -> list[int]:
        """The path of each row, where the task is routed."""
        if results is None or self.update.route_result is None:
            return [0] * len(self.cohort.places)
        return results[:, self.update.route_result].long().tolist()

    def settle(self, results: torch.Tensor | None, states: Sequence[State]) -> tuple[Any, ...]:
        """Give each parameter the state of the path that it took.

        Returns a parameter for which Python would have raised, with the error's class and text.
        """
        update = self.update
        table = np.empty((0, 0)) if results is None else results.cpu().numpy().T
        taken = None if update.route_result is None else table[update.route_result]
        if taken is None or (taken == taken[0]).all():
            path = 0 if taken is None else int(taken[0])
            _Settlement(self, self.cohort, self.columns, table, path).write(states)
        else:
            for path in np.unique(taken).astype(int).tolist():
                rows = np.flatnonzero(taken == path).tolist()
                columns = [list(map(column.__getitem__, rows)) for column in self.columns]
                cohort = self.cohort.select(rows)
                _Settlement(self, cohort, columns, table[:, rows], path).write(states)
        for result, *error in update.traps:
            if table[result].any():
                return self.cohort.parameters[int(table[result].argmax())], *error
        return ()


def settle(
    tasks: Sequence[Task], results: Sequence[torch.Tensor | None], stage: Stage
) -> list[tuple[Any, ...]]:
    """Settle all tasks of a step. Returns the faults that they met."""
    for which, state in enumerate(stage.states):
        # New entries go into the state in the order of the parameters, and not of the tasks.
        starting = [task.cohort for task in tasks if task.starts_state(which)]
        for group, place in sorted(
            (each.group, place) for each in starting for place in each.places
        ):
            state[stage.groups[group][place]] = {}
    faults = [task.settle(table, stage.states) for task, table in zip(tasks, results)]
    return [fault for fault in faults if fault]


class _Settlement:
    """Rows that took one path."""

    def __init__(
        self, task: Task, cohort: Cohort, columns: list[list[Any]], table: np.ndarray, path: int
    ) -> None:
        self._cohort = cohort
        self._columns = columns
        self._table = table
        self._route: Route = task.update.routes[path]
        self._values = task.paths[path].values
        self._replaced = task._replaced

    def write(self, states: Sequence[State]) -> None:
        cohort = self._cohort
        trees = zip(cohort.form.states, self._route.states)
        for state, dicts, (old, new) in zip(states, cohort.states, trees):
            if new is None:
                if old is not None:
                    _exhaust(map(state.__delitem__, cohort.parameters))
            elif old is None:
                _exhaust(map(state.__setitem__, cohort.parameters, self._items(new)))
            else:
                self._edit(dicts, old, new)
        if self._route.drops_grad:
            _exhaust(map(setattr, cohort.parameters, repeat("grad"), repeat(None)))

    def _edit(self, dicts: list[Any], old: Branch, new: Branch) -> None:
        kept: Sequence[Tree | None] = old.children
        if new.keys[: len(old.keys)] != old.keys:
            _exhaust(map(dict.clear, dicts))
            kept = ()
        for place, (key, tree) in enumerate(zip(new.keys, new.children)):
            if place >= len(kept) or not self._is_unchanged(old.children[place], tree):
                _exhaust(map(setitem, dicts, repeat(key), self._items(tree)))

    def _is_unchanged(self, old: Tree, new: Tree) -> bool:
        if isinstance(old, Leaf) and isinstance(new, Leaf):
            if old.tag == new.tag == "value":
                return same(self._cohort.values[old.place], self._values[new.place])
            held = (old.tag, new.tag) == ("entry", "column") and old.place == new.place
            return held and new.place not in self._replaced
        if isinstance(old, Leaf) or isinstance(new, Leaf):
            return False
        alike = (old.kind, old.keys, old.limit) == (new.kind, new.keys, new.limit)
        return alike and all(map(self._is_unchanged, old.children, new.children))

    def _items(self, tree: Tree) -> Iterable[Any]:
        """What a tree stands for in each row."""
        count = len(self._cohort.places)
        if isinstance(tree, Branch):
            parts = zip(*map(self._items, tree.children)) if tree.children else repeat((), count)
            return map(tree.make, parts)
        if tree.tag == "value":
            return repeat(self._values[tree.place], count)
        if tree.tag == "result":
            return map(self._route.kinds[tree.place], self._table[tree.place].tolist())
        column = self._columns[tree.place]
        return column if tree.tag == "column" else map(torch.Tensor.detach, column)


_exhaust: Callable[[Iterator[Any]], object] = partial(deque, maxlen=0)


@cache
def _unshared(is_grad: bool) -> tuple[int, int]:
    """The counts of a tensor that only its place and one column hold."""
    with torch.inference_mode(False):
        parameter, state = torch.zeros(1, device="cpu"), {"key": torch.zeros(1, device="cpu")}
        parameter.grad = torch.zeros(1, device="cpu")
    column = [parameter.grad if is_grad else state["key"]]
    shared = next(sharers(column))
    return next(references(column)), shared
