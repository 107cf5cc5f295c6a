"""Sorting parameters into buckets, whose members a step should treat alike.

This runs at every step on all parameters, so it works on whole lists, in `map` and `zip`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from truestep.engine import PLAIN_TYPES, StateShare
from truestep.engine.survey import prefetch_gradients
from truestep.fuse.errors import Site, Unfusable
from truestep.fuse.graph import SharedGraph
from truestep.fuse.layouts import LayoutSorter, unfusable_tensor
from truestep.fuse.shapes import Guesses
from truestep.fuse.storage import Form, StoredGroup, Viewer
from truestep.fuse.structure import (
    CONTAINERS,
    FLOATS,
    GRAD,
    PARAM,
    PARAM_FIELD,
    PLAIN,
    Container,
    Field,
    KeyPath,
    Leaf,
    StateStructure,
    Table,
    TensorSpec,
    containers,
    grouped,
    keys_of,
    pick,
    slot_name,
)
from truestep.fuse.symbols import CPU
from truestep.program import CELL, Axes
from truestep.torch_internals.distributed import is_dtensor
from truestep.trace import ShapeUse

MOST_NODES = 200_000

# The other lists of a `Table`: each parameter's place in its group; and with storage options, the
# dicts of which the table has views, and the number of each one's form.
PLACE, REAL, FORM = ("place",), ("real",), ("form",)

State = dict[Any, Any]

_FLOAT = (TensorSpec(torch.float64, CPU, (), True), CELL)
_grad = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


@dataclass
class Bucket:
    """Parameters of one group, with one structure and equal plain values. They are its members."""

    group: int
    structure: StateStructure
    graph: SharedGraph
    values: list[Any]
    requires_grad: tuple[bool, bool]  # of the parameters, and of their gradients
    places: list[int]  # of each member in the group
    tensors: list[list[Any]]  # for each field
    containers: Table  # of the state, by their `origin`
    stored: StoredGroup | None = None

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self.tensors[PARAM_FIELD]

    def select(self, members: Sequence[int]) -> "Bucket":
        return replace(
            self,
            places=pick(self.places, members),
            tensors=[pick(items, members) for items in self.tensors],
            containers={path: pick(items, members) for path, items in self.containers.items()},
        )


class Member(NamedTuple):
    bucket: Bucket
    offset: int  # among the bucket's members

    @property
    def position(self) -> tuple[int, int]:
        return self.bucket.group, self.bucket.places[self.offset]


class Bucketer:
    """Serves one optimizer, and keeps what recordings have learnt of its step."""

    def __init__(self) -> None:
        self.shape_use = ShapeUse.NONE
        self.guesses = Guesses()
        self.viewer: Viewer | None = None  # for the next `sort`
        # Where the step keeps floats, and one-element tensors, that it computes from data.
        self.float_paths: set[KeyPath] = set()
        self.cell_paths: set[KeyPath] = set()
        self.opened: set[KeyPath] = set()  # the containers inside the state that it looks into
        self.branching: set[Site] = set()  # see `watch/either.py`
        self.container_ids: set[int] = set()  # of all in the buckets of the last `sort`
        self._shared: set[int] = set()  # those of them that are in several places
        self._graphs: dict[tuple[Any, ...], SharedGraph] = {}
        self._layouts = LayoutSorter(self.guesses)

    def is_overgrown(self) -> bool:
        """A step whose program never stops changing would otherwise fill the memory."""
        return sum(len(graph.nodes) + 100 for graph in self._graphs.values()) > MOST_NODES

    def sort(
        self,
        groups: Sequence[list[torch.Tensor]],
        states: Sequence[State],
        share: StateShare | None,
    ) -> list[Bucket]:
        """A container that is in several places is no part of any, but a value that they share."""
        self._shared = set()
        while True:
            buckets = self._sort(groups, states, share)
            lists = [items for bucket in buckets for items in bucket.containers.values()]
            ids = list(map(id, chain.from_iterable(lists)))
            self.container_ids = set(ids)
            if len(ids) == len(self.container_ids):
                return buckets
            self._shared.update(key for key, count in Counter(ids).items() if count > 1)

    def _is_closed(self, path: KeyPath, item: Any) -> bool:
        return type(item) is not tuple and len(path) > 1 and path not in self.opened

    def _sort(
        self,
        groups: Sequence[list[torch.Tensor]],
        states: Sequence[State],
        share: StateShare | None,
    ) -> list[Bucket]:
        buckets: list[Bucket] = []
        # A tensor's hash is a Python function.
        by_id = [dict(zip(map(id, state), state.values())) for state in states]
        for group, parameters in enumerate(groups):
            if not parameters:
                continue
            prefetch_gradients(parameters)
            table: Table = {
                PLACE: list(range(len(parameters))),
                PARAM: list(parameters),
                GRAD: list(map(_grad, parameters)),
            }
            for which, state in enumerate(by_id):
                table[which,] = list(map(state.get, map(id, parameters)))
            roots = [(which,) for which in range(len(states))]
            pending: list[KeyPath] = [*roots, GRAD, PARAM]
            if self.viewer:
                table[REAL] = [{} if entries is None else entries for entries in table[0,]]
                table[0,], table[FORM] = self.viewer.views(group, parameters, table[0,])
                pending.append(FORM)
            for alike in self._split(table, pending):
                buckets += self._buckets(group, alike, roots, share)
        return buckets

    def _split(self, table: Table, pending: list[KeyPath]) -> Iterator[Table]:
        """Split a table until each of its lists is uniform, opening containers on the way."""
        while pending:
            path = pending[-1]
            items = table[path]
            keys = self._sort_keys(table, path)
            if keys is not None and len(groups := grouped(keys)) > 1:
                for members in groups:
                    part = {key: pick(cells, members) for key, cells in table.items()}
                    yield from self._split(part, list(pending))
                return
            pending.pop()
            is_own = type(items[0]) in CONTAINERS and id(items[0]) not in self._shared
            if is_own and not self._is_closed(path, items[0]):
                contents = map(dict.values, items) if type(items[0]) is dict else items
                cells, names = list(chain.from_iterable(contents)), keys_of(items[0])
                for place, name in enumerate(names):
                    table[(*path, name)] = cells[place :: len(names)]
                    pending.append((*path, name))
        yield table

    def _sort_keys(self, table: Table, path: KeyPath) -> Iterable[Hashable] | None:
        """What tells the items of a list apart; None if it is plain that nothing does."""
        items = table[path]
        kind, kinds = type(items[0]), list(map(type, items))
        if kinds.count(kind) < len(kinds):
            return kinds
        if issubclass(kind, torch.Tensor):
            if kind not in PLAIN_TYPES and not is_dtensor(items[0]):
                raise unfusable_tensor(table, path, f"is a {kind.__name__}, a tensor subclass")
            return _tensor_keys(path, items)
        if kind in FLOATS and path in self.float_paths:
            return None
        if self._shared and not self._shared.isdisjoint(map(id, items)):
            return [key if key in self._shared else 0 for key in map(id, items)]
        if kind in CONTAINERS and self._is_closed(path, items[0]):
            return None
        if kind is dict:
            alike = list(chain.from_iterable(items)) == list(items[0]) * len(items)
            return None if alike else map(tuple, items)
        if kind in CONTAINERS:
            items = [(len(item), getattr(item, "maxlen", None)) for item in items]
        elif kind not in PLAIN:
            reason = f"it keeps a {kind.__name__} as {slot_name(path)}"
            raise Unfusable(reason, parameter=table[PARAM][0])
        return None if items.count(items[0]) == len(items) else items

    def _buckets(
        self, group: int, table: Table, roots: list[Any], share: StateShare | None
    ) -> Iterator[Bucket]:
        """Those of a uniform table, whose tensors may still differ in their layout."""
        parameter, grad = table[PARAM][0], table[GRAD][0]
        if any(type(table[root][0]) not in (dict, type(None)) for root in roots):
            raise Unfusable("a parameter's state is not a dict", parameter=parameter)
        if any(id(table[root][0]) in self._shared for root in roots):
            raise Unfusable("two parameters have one dict as their state", parameter=parameter)
        paths: list[KeyPath] = [PARAM] if grad is None else [PARAM, GRAD]
        values: list[Any] = []
        trees = tuple(
            [None if table[r][0] is None else self._tree(table, r, paths, values) for r in roots]
        )
        tensors = [path for path in paths if type(table[path][0]) not in FLOATS]
        stored = self.viewer.stored(table[FORM][0]) if self.viewer else None
        for specs, members in self._layouts.sort(table, tensors, share, self.shape_use):
            found = dict(zip(tensors, specs))
            if stored:
                found = {path: _as_seen(stored.form, path, *found[path], table) for path in found}
            fields = tuple([self._field(path, found.get(path)) for path in paths])
            key = (fields, torch.get_default_dtype())
            if key not in self._graphs:
                shape = tuple(table[PARAM][members[0] if members else 0].shape)
                self._graphs[key] = SharedGraph(fields, shape)
            bucket = Bucket(
                group,
                StateStructure(fields, grad is not None, trees),
                self._graphs[key],
                values,
                (parameter.requires_grad, grad is not None and grad.requires_grad),
                table[PLACE],
                [table[path] for path in paths],
                {each.origin: table[each.origin] for each in containers(trees)}
                | ({REAL: table[REAL]} if stored else {}),
                stored,
            )
            yield bucket if members is None else bucket.select(members)

    def _field(self, path: KeyPath, tensor: tuple[TensorSpec, Axes | None] | None) -> Field:
        spec, axes = tensor or _FLOAT
        from_data = tensor is None or axes not in (CELL, None) or path in self.cell_paths
        return Field(slot_name(path), path, spec, axes, tensor is None, from_data)

    def _tree(self, table: Table, path: KeyPath, paths: list[KeyPath], values: list[Any]) -> Any:
        """The first member's tree at `path`. Its fields go to `paths`, the rest to `values`."""
        item = table[path][0]
        kind = type(item)
        if kind in CONTAINERS and id(item) not in self._shared:
            if self._is_closed(path, item):
                return Container(kind, (), (), None, path, True)
            keys, origin = keys_of(item), None if kind is tuple else path
            children = tuple([self._tree(table, (*path, key), paths, values) for key in keys])
            return Container(kind, keys, children, getattr(item, "maxlen", None), origin)
        if kind in CONTAINERS or (
            kind in PLAIN and not (kind in FLOATS and path in self.float_paths)
        ):
            values.append(item)
            return Leaf("value", len(values) - 1)
        paths.append(path)
        return Leaf("field", len(paths) - 1)


def _as_seen(
    form: Form, path: KeyPath, spec: TensorSpec, axes: Axes | None, table: Table
) -> tuple[TensorSpec, Axes | None]:
    """A tensor in the dtype that the step knows it by, however it is stored."""
    parameter = table[PARAM][0]
    if path in (PARAM, GRAD):
        return spec._replace(dtype=form.seen) if spec.dtype == parameter.dtype else spec, axes
    is_own = path[:-1] == (0,) and parameter.ndim
    if is_own and (spec.holds_values or (path[1], path[1]) not in form.sources):
        return spec._replace(dtype=form.dtype_of(path[1])), axes
    return spec, axes


def _tensor_keys(path: KeyPath, items: list[torch.Tensor]) -> Iterable[Hashable] | None:
    if path not in (PARAM, GRAD):
        return None
    flags = list(map(_requires_grad, items))
    if path == PARAM and any(map(vars, items)):
        return zip(flags, map(_attributes, map(vars, items)))
    return None if flags.count(flags[0]) == len(flags) else flags


def _attributes(attributes: dict[str, Any]) -> Any:
    return tuple([(k, type(v), v if type(v) in PLAIN else id(v)) for k, v in attributes.items()])
