"""Sorting parameters into cohorts, whose members a step should treat alike.

This runs at every step on all parameters, so it works on whole columns, in `map` and `zip`.
"""

import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.engine import Share
from truestep.engine.layout import PLAIN_TYPES, Layout, describe
from truestep.engine.survey import expect_gradients, survey
from truestep.fuse.forms import (
    CONTAINERS,
    FLOATS,
    PLAIN,
    Branch,
    Build,
    Entry,
    Form,
    Leaf,
    Path,
    Tree,
    keys_of,
    title,
)
from truestep.fuse.stops import Unfusable
from truestep.program import Kind
from truestep.torch_internals.distributed import is_dtensor, local_part

PARAM, GRAD, PLACE = ("param",), ("grad",), ("place",)
SORTINGS_KEPT = 64

Table = dict[Path, list[Any]]
State = dict[Any, Any]

_grad = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class Detail(enum.IntEnum):
    """How much of a parameter's shape the step looks at."""

    NONE = 0
    DIMENSIONS = 1
    SHAPE = 2


@dataclass
class Cohort:
    """Parameters of one group with one form and equal plain values. Each list has one item each."""

    group: int
    places: list[int]  # in the group
    form: Form
    values: list[Any]
    columns: list[list[Any]]  # for each entry of the form
    states: list[list[State | None]]  # for each optimizer
    grad_requires_grad: bool = False

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.columns[0]

    def select(self, rows: Sequence[int]) -> "Cohort":
        return replace(
            self,
            places=_pick(self.places, rows),
            columns=[_pick(column, rows) for column in self.columns],
            states=[_pick(column, rows) for column in self.states],
        )


class _Sorting(NamedTuple):
    builds: list[tuple[Build, Kind | None]]
    rows: list[int] | None  # None for all


class Sorter:
    """Remembers what it has learnt of the step, and how the layouts were sorted before."""

    def __init__(self) -> None:
        self.detail = Detail.NONE
        self._share: Share | None = None
        self.floats: set[Path] = set()  # where the step keeps floats that it computes from data
        self._sortings: dict[tuple[Any, ...], list[_Sorting]] = {}

    def sort(
        self,
        groups: Sequence[list[torch.Tensor]],
        states: Sequence[State],
        share: Share | None = None,
    ) -> list[Cohort]:
        cohorts: list[Cohort] = []
        self._share = share
        # A tensor's hash is a Python function.
        by_id = [dict(zip(map(id, state), state.values())) for state in states]
        for group, parameters in enumerate(groups):
            if not parameters:
                continue
            expect_gradients(parameters)
            table: Table = {
                PLACE: list(range(len(parameters))),
                PARAM: list(parameters),
                GRAD: list(map(_grad, parameters)),
            }
            for which, state in enumerate(by_id):
                table[which,] = list(map(state.get, map(id, parameters)))
            pending = [(which,) for which in range(len(states))]
            for alike in self._refine(table, [*pending, GRAD, PARAM]):
                cohorts += self._by_layout(group, alike, len(states))
        return cohorts

    def _refine(self, table: Table, pending: list[Path]) -> Iterator[Table]:
        """Split a table until all of its columns are uniform, opening containers on the way."""
        while pending:
            path = pending[-1]
            column = table[path]
            marks = self._marks(path, column)
            if marks is not None and len(groups := _groups(marks)) > 1:
                for rows in groups:
                    part = {key: _pick(cells, rows) for key, cells in table.items()}
                    yield from self._refine(part, list(pending))
                return
            pending.pop()
            if type(column[0]) in CONTAINERS:
                contents = map(dict.values, column) if type(column[0]) is dict else column
                cells, keys = list(chain.from_iterable(contents)), keys_of(column[0])
                for place, key in enumerate(keys):
                    table[(*path, key)] = cells[place :: len(keys)]
                    pending.append((*path, key))
        yield table

    def _marks(self, path: Path, column: list[Any]) -> Iterable[Hashable] | None:
        """What tells the items of a column apart; None if it is plain that nothing does."""
        kind = type(column[0])
        kinds = list(map(type, column))
        if kinds.count(kind) < len(kinds):
            return kinds
        if issubclass(kind, torch.Tensor):
            return _tensor_marks(path, column)
        if kind in FLOATS and path in self.floats:
            return None
        if kind is dict:
            alike = list(chain.from_iterable(column)) == list(column[0]) * len(column)
            return None if alike else map(tuple, column)
        if kind in CONTAINERS:
            column = [(len(item), getattr(item, "maxlen", None)) for item in column]
        elif kind not in PLAIN:
            raise Unfusable(f"it keeps a {kind.__name__} as {title(path)}")
        return None if column.count(column[0]) == len(column) else column

    def _by_layout(self, group: int, table: Table, optimizers: int) -> Iterator[Cohort]:
        has_grad = table[GRAD][0] is not None
        paths: list[Path] = [PARAM, GRAD] if has_grad else [PARAM]
        values: list[Any] = []
        trees = [
            None if table[which,][0] is None else self._tree(table, (which,), paths, values)
            for which in range(optimizers)
        ]
        if not all(tree is None or getattr(tree, "kind", None) is dict for tree in trees):
            raise Unfusable("a parameter's state is not a dict")
        tensors = [path for path in paths if type(table[path][0]) not in FLOATS]
        for builds, rows in self._sort_layouts(tensors, [table[path] for path in tensors]):
            found = dict(zip(tensors, builds))
            entries = tuple(
                [
                    Entry(title(path), path, *found[path])
                    if path in found
                    else Entry(title(path), path, _FLOAT, Kind.CELL, is_float=True)
                    for path in paths
                ]
            )
            cohort = Cohort(
                group,
                table[PLACE],
                Form(entries, has_grad, tuple(trees)),  # type: ignore[arg-type]
                values,
                [table[path] for path in paths],
                [table[which,] for which in range(optimizers)],
                has_grad and table[GRAD][0].requires_grad,
            )
            yield cohort if rows is None else cohort.select(rows)

    def _tree(self, table: Table, path: Path, paths: list[Path], values: list[Any]) -> Tree:
        item = table[path][0]
        kind = type(item)
        if kind in CONTAINERS:
            keys = keys_of(item)
            children = tuple([self._tree(table, (*path, key), paths, values) for key in keys])
            return Branch(kind, keys, children, getattr(item, "maxlen", None))
        if kind in PLAIN and not (kind in FLOATS and path in self.floats):
            values.append(item)
            return Leaf("value", len(values) - 1)
        paths.append(path)
        return Leaf("entry", len(paths) - 1)

    def _sort_layouts(self, paths: list[Path], columns: list[list[Any]]) -> list[_Sorting]:
        numbers = survey(columns).numbers
        key = (self.detail, len(columns), numbers.tobytes())
        if key not in self._sortings:
            if len(self._sortings) >= SORTINGS_KEPT + len(columns[0]):
                self._sortings.clear()
            self._sortings[key] = self._sort_anew(paths, columns, numbers.reshape(len(columns), -1))
        return self._sortings[key]

    def _sort_anew(
        self, paths: list[Path], columns: list[list[Any]], numbers: np.ndarray
    ) -> list[_Sorting]:
        alike: dict[tuple[Any, Any], list[int]] = {}
        for rows in _groups(map(tuple, numbers.T.tolist())):
            layouts = [self._whole(column[rows[0]], columns[0][rows[0]]) for column in columns]
            builds = tuple(_build(path, found, layouts[0]) for path, found in zip(paths, layouts))
            shape = layouts[0].shape
            seen = shape if layouts[0].numel <= 1 else (None, len(shape), shape)[self.detail]
            alike.setdefault((builds, seen), []).extend(rows)
        return [
            _Sorting(list(builds), sorted(rows) if len(alike) > 1 else None)
            for (builds, _), rows in alike.items()
        ]

    def _whole(self, tensor: torch.Tensor, parameter: torch.Tensor) -> Layout:
        """A step sees whole tensors, though this rank may hold only pieces of them."""
        if is_dtensor(tensor):
            layout, whole = describe(local_part(tensor))[0], tensor
        else:
            layout = describe(tensor)[0]
            whole = self._share and self._share.whole_like(parameter, tensor)  # type: ignore[assignment]
        return (
            layout
            if whole is None
            else layout._replace(shape=tuple(whole.shape), strides=whole.stride())
        )


_FLOAT = Build(torch.float64, torch.device("cpu"), (), True)


def _tensor_marks(path: Path, column: list[torch.Tensor]) -> Iterable[Hashable] | None:
    if type(column[0]) not in PLAIN_TYPES and not is_dtensor(column[0]):
        raise Unfusable(f"{_title(path)} is a {type(column[0]).__name__}, a tensor subclass")
    if path not in (PARAM, GRAD):
        return None
    flags = list(map(_requires_grad, column))
    if path == PARAM and any(map(vars, column)):
        return zip(flags, map(_attributes, map(vars, column)))
    return None if flags.count(flags[0]) == len(flags) else flags


def _attributes(attributes: dict[str, Any]) -> Any:
    return tuple([(k, type(v), v if type(v) in PLAIN else id(v)) for k, v in attributes.items()])


def _build(path: Path, layout: Layout, param: Layout) -> tuple[Build, Kind | None]:
    if layout.fault or layout.oddity:
        raise Unfusable(f"{_title(path)} {(layout.fault or layout.oddity).split(',')[0]}")
    if layout.dtype.is_complex:
        raise Unfusable(f"{_title(path)} is complex")
    expected, contiguous = 1, True
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides)):
        contiguous &= size == 1 or stride == expected
        expected *= size
    if layout.shape == param.shape and layout.device == param.device:
        return Build(layout.dtype, layout.device, None, contiguous), Kind.ELEMENTS
    kind = Kind.CELL if layout.numel == 1 else None
    return Build(layout.dtype, layout.device, layout.shape, contiguous), kind


def _title(path: Path) -> str:
    return {PARAM: "a parameter", GRAD: "a gradient"}.get(path) or title(path)


def _groups(marks: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for row, mark in enumerate(marks):
        groups.setdefault(mark, []).append(row)
    return list(groups.values())


def _pick(column: list[Any], rows: Sequence[int]) -> list[Any]:
    return list(map(column.__getitem__, rows))
