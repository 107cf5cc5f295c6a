"""One program from the traces of all paths through a step, and the state that each path leaves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch

from truestep.fuse.graph import SharedGraph
from truestep.fuse.structure import (
    GRAD_FIELD,
    PARAM_FIELD,
    KeyPath,
    Leaf,
    Shape,
    StateStructure,
    TensorSpec,
    Tree,
    Trees,
    leaves,
    slot_name,
)
from truestep.fuse.symbols import ROW_MAJOR, Order, Reshape
from truestep.fuse.synonyms import Renaming, Synonyms, find_synonyms, hold
from truestep.fuse.traces import Effects, Trace
from truestep.fuse.traps import INEXACT, Failure
from truestep.program import CELL, Program, compute_dtype

Branches = tuple[tuple[int, bool], ...]

# Stands beside the fields for the memory of `Effects.lost_grad`. It is last in a list of fates.
LOST_GRAD = -1

_MOST_VARIANTS = 4  # of one update, each of which is compiled; see `synonyms.py`


class FinalState(NamedTuple):
    """What one path leaves. A leaf is a "slot", its "alias", a "result" or a plain "value"."""

    states: Trees
    result_types: dict[int, type]
    drops_grad: bool
    # Each replaced or rebound field whose old memory the step goes on using, and in which slot.
    homes: tuple[tuple[int, int], ...]
    # What becomes of the tensors themselves; see `Effects`.
    rebound: tuple[int, ...]
    moved: tuple[int, ...]
    loses_grad: bool
    # Each slot that the original step may lay out otherwise, with its `TensorInfo.order`.
    reordered: tuple[tuple[int, Order], ...]


@dataclass(frozen=True, eq=False)
class Update:
    """Slots are numbered: the structure's fields, and then the tensors to be `allocated`."""

    program: Program
    names: tuple[str, ...]  # of each slot
    allocated: tuple[TensorSpec, ...]
    # The slots that are overwritten where the step leaves their memory as it is: it puts a new
    # tensor in their place, or gives them other `.data`.
    replaced: frozenset[int]
    rebound: frozenset[int]
    # For `held.py`: the fields whose old memory the step writes to; those of them whose memory
    # then leaves its place; the reshapes that are taken for copies; `Memory.used_after` on any
    # path; and the slots asked for, in which the program leaves what the old memory should hold.
    written: frozenset[int]
    written_and_given_up: frozenset[int]
    copying: frozenset[tuple[int, Reshape]]
    used_after: tuple[int, ...]
    old_slots: dict[int, int]
    finals: tuple[FinalState, ...]  # for each path
    path_result: int | None  # which result says the path, where the program has to
    # A program that stores nothing. It has a result for each failure, which says whether Python
    # would raise; and then, if that was asked for, one that says the path.
    precheck: Program | None
    failures: tuple[Failure, ...]
    arguments: tuple[tuple[str, int, int], ...]  # each one's name, path and place in its scalars
    float_paths: frozenset[KeyPath]  # where the state gets floats that come from data
    cell_paths: frozenset[KeyPath]  # and one-element tensors that do, or may have
    keeps_grad: bool  # whether the state holds the gradient itself

    @property
    def is_idle(self) -> bool:
        return not self.program.stores and not self.program.results


def merge(
    graph: SharedGraph,
    structure: StateStructure,
    parameter: Shape,
    paths: Sequence[Trace],
    reports_path: bool,
    foresees_path: bool,
    keeps: frozenset[int] = frozenset(),
) -> Update:
    """The program reports each member's path if asked to, or if the structure depends on it.

    `keeps` are the fields that get one of the `old_slots`.
    """
    effects = tuple([trace.effects for trace in paths])
    key = (structure.states, len(parameter), effects, reports_path, foresees_path, keeps)
    known: list[tuple[Synonyms, Update]] = graph.updates.setdefault(key, [])
    for synonyms, update in known:
        if hold(synonyms, paths):
            return update
    synonyms = find_synonyms(graph, paths) if len(known) < _MOST_VARIANTS else ()
    merger = _Merger(graph, structure, parameter, effects, Renaming(graph, synonyms))
    known.append((synonyms, merger.update(reports_path, foresees_path, keeps)))
    return known[-1][1]


class _Fate(NamedTuple):
    """What one path does with the memory that a field had before the step."""

    field: int
    node: int | None  # what it writes to it
    home: int | None  # the slot that has this memory afterwards


class _Merger:
    def __init__(
        self,
        graph: SharedGraph,
        structure: StateStructure,
        parameter: Shape,
        paths: Sequence[Effects],
        renamed: Renaming,
    ) -> None:
        self._graph = graph
        self._structure = structure
        self._parameter = parameter  # the shape of one of the bucket
        self._paths = paths
        self._renamed = renamed
        self._allocated: dict[tuple[KeyPath, TensorSpec], int] = {}
        self._replaced: set[int] = set()
        self._rebound = frozenset(field for effects in paths for field in effects.rebound)
        self._results: dict[KeyPath, int] = {}
        self._stores: list[dict[int, int]] = []  # for each path, the node of each slot
        self._numbers: list[dict[int, int]] = []  # for each path, the node of each result
        self._fates: list[list[_Fate]] = []  # for each path, that of each field

    def update(self, reports_path: bool, foresees_path: bool, keeps: frozenset[int]) -> Update:
        graph = self._graph
        finals = tuple(map(self._final_state, self._paths))
        displaced = self._rebound | self._replaced | {LOST_GRAD}
        finals = tuple(
            final._replace(homes=_homes(fates, displaced))
            for final, fates in zip(finals, self._fates)
        )
        writes = [fate for fates in self._fates for fate in fates if fate.node is not None]
        given_up = [x for x in writes if x.field in displaced and x.home != x.field]
        olds = [old for effects in self._paths for old in effects.old_memories]
        old_slots = {field: self._old_slot(field) for field in sorted(keeps)}
        names = self._declare_slots()
        stores = {}
        for slot in sorted({slot for stores in self._stores for slot in stores}):
            old = graph.loads[slot] if slot < len(graph.loads) else None
            held = compute_dtype(graph.slots[names[slot]].dtype)
            stores[names[slot]] = self._merged([s.get(slot, old) for s in self._stores], held)
        results = [self._merged([n.get(r) for n in self._numbers]) for r in self._results.values()]
        reports_path = reports_path or any(final != finals[0] for final in finals)
        path = self._merged([graph.constant(path) for path in range(len(finals))])
        results += [path] * reports_path
        program = graph.finish(stores, results)

        failures = tuple(dict.fromkeys(trap.failure for p in self._paths for trap in p.traps))
        failures = tuple(sorted(failures, key=INEXACT.__eq__))  # Python's own errors first
        tests = [
            self._merged([self._fails(p, failure) for p in self._paths]) for failure in failures
        ]
        precheck = graph.finish({}, tests + [path] * foresees_path)

        kept = [found for final in finals for found in leaves(final.states)]
        tensors = [(path, place) for path, (tag, place) in kept if tag in ("slot", "alias")]
        cells = {name for name, node in stores.items() if node in graph.from_data}
        # What is only read is no counter, and an earlier step may have made it from data.
        cells |= {slot.name for slot in program.slots + precheck.slots if slot.name not in stores}
        cells = {name for name in cells if graph.slots[name].axes is CELL}
        return Update(
            program=program,
            names=tuple(names),
            allocated=tuple(spec for _, spec in self._allocated),
            replaced=frozenset(self._replaced),
            rebound=self._rebound,
            written=frozenset(fate.field for fate in writes),
            written_and_given_up=frozenset(fate.field for fate in given_up),
            copying=frozenset((old.field, each) for old in olds for each in old.reshapes),
            used_after=tuple(reduce(or_, x) for x in zip(*(p.used_after for p in self._paths))),
            old_slots=old_slots,
            finals=finals,
            path_result=len(results) - 1 if reports_path else None,
            precheck=precheck if precheck.results else None,
            failures=failures,
            arguments=tuple(map(self._source, program.arguments + precheck.arguments)),
            float_paths=frozenset(self._results),
            cell_paths=frozenset(path for path, slot in tensors if names[slot] in cells),
            keeps_grad=self._structure.has_grad and any(c == GRAD_FIELD for _, c in tensors),
        )

    def _old_slot(self, index: int) -> int:
        place = GRAD_FIELD if index == LOST_GRAD else index
        field = self._structure.fields[place]
        slot = self._allocate((f"old {field.name}" + ".data" * (index == LOST_GRAD),), field.spec)
        for stores, fates in zip(self._stores, self._fates):
            node = self._graph.loads[place] if fates[index].node is None else fates[index].node
            assert isinstance(node, int) and field.axes is not None
            stores[slot] = self._graph.narrowed(node, field.axes)
        return slot

    def _allocate(self, path: KeyPath, spec: TensorSpec) -> int:
        number = self._allocated.setdefault((path, spec), len(self._allocated))
        return len(self._structure.fields) + number

    def _declare_slots(self) -> list[str]:
        names = [field.name for field in self._structure.fields]
        for path, spec in self._allocated:
            name = slot_name(path)
            while name in names:
                name += "'"
            names.append(name)
            self._graph.slots[name] = spec.slot(name, self._parameter)
        return names

    def _final_state(self, effects: Effects) -> FinalState:
        """It also notes the path's stores and numbers."""
        found = leaves(effects.states)
        if effects.replaces_grad or (effects.lost_grad and GRAD_FIELD in self._rebound):
            self._replaced.add(GRAD_FIELD)
        kept = {leaf.place for _, leaf in found if leaf.tag in ("field", "alias")}
        slots = self._slots_for_new_tensors(effects, found, kept)
        self._note_fates(effects, kept, slots)
        stores = {field: node for field, node in enumerate(effects.written) if node is not None}
        stores |= {slot: effects.new_tensors[new][0] for new, slot in slots.items()}
        numbers, types, results = {}, {}, {}
        for path, leaf in found:
            if leaf.tag == "number":
                results[leaf.place] = result = self._results.setdefault(path, len(self._results))
                numbers[result], types[result] = effects.numbers[leaf.place]
        self._stores.append(stores)
        self._numbers.append(numbers)

        def relabel(leaf: Leaf) -> Leaf:
            if leaf.tag in ("field", "new"):
                return Leaf("slot", slots[leaf.place] if leaf.tag == "new" else leaf.place)
            return Leaf("result", results[leaf.place]) if leaf.tag == "number" else leaf

        states = tuple(tree and _mapped(tree, relabel) for tree in effects.states)
        objects = effects.rebound, effects.moved, bool(effects.lost_grad)
        reordered = tuple(self._reordered(effects, slots))
        return FinalState(states, types, effects.drops_grad, (), *objects, reordered)

    def _reordered(self, effects: Effects, slots: dict[int, int]) -> Iterator[tuple[int, Order]]:
        """Reused memory keeps its strides, and new memory is contiguous or like the parameter."""
        fields = self._structure.fields
        specs = [field.spec for field in fields] + [spec for _, spec in self._allocated]
        for leaf, order in dict(effects.orders).items():
            slot = slots[leaf.place] if leaf.tag == "new" else leaf.place
            spec, is_new = specs[slot], slot >= len(fields)
            is_contiguous = spec.contiguous or (is_new and specs[PARAM_FIELD].contiguous)
            if spec.shape is None and order != (ROW_MAJOR if is_contiguous else slot):
                yield slot, order

    def _note_fates(self, effects: Effects, kept: set[int], slots: dict[int, int]) -> None:
        stays = kept | set(range(self._structure.first_state_field - effects.drops_grad))
        fates = [
            _Fate(i, node, i if i in stays else None) for i, node in enumerate(effects.written)
        ]

        def slot_of(home: Leaf | None) -> int | None:
            if home is None or (home.tag == "alias" and home.place not in stays):
                return None
            return slots[home.place] if home.tag == "new" else home.place

        for field, node, home, _ in effects.old_memories:
            fates[field] = _Fate(field, node, slot_of(home))
            if field not in effects.rebound:
                self._replaced.add(field)
        lost = effects.lost_grad if GRAD_FIELD in effects.rebound else None
        self._fates.append(
            [*fates, _Fate(LOST_GRAD, lost and lost.node, slot_of(lost and lost.home))]
        )

    def _slots_for_new_tensors(
        self, effects: Effects, found: list[tuple[KeyPath, Leaf]], kept: set[int]
    ) -> dict[int, int]:
        """A new tensor takes the memory of one that the step drops: under its own key, or any."""
        fields = self._structure.fields
        free = [
            index
            for index in range(self._structure.first_state_field, len(fields))
            if index not in kept and index not in self._rebound and not fields[index].is_float
        ]
        slots: dict[int, int] = {}
        for anywhere in (False, True):
            for path, (tag, new) in found:
                if tag != "new" or new in slots:
                    continue
                spec = effects.new_tensors[new][1]
                fitting = [i for i in free if fields[i].spec.can_hold(spec)]
                if fitting := [i for i in fitting if anywhere or fields[i].path == path]:
                    slots[new] = fitting[0]
                    free.remove(fitting[0])
                    self._replaced.add(fitting[0])
                elif anywhere:
                    slots[new] = self._allocate(path, spec)
        return slots

    def _fails(self, effects: Effects, failure: Failure) -> int:
        node = self._graph.constant(False, torch.bool)
        for trap in effects.traps:
            if trap.failure is failure:
                node = self._graph.apply("or", node, trap.condition(self._graph))
        return node

    def _merged(self, nodes: Sequence[int | str | None], dtype: torch.dtype = torch.float64) -> int:
        """The node that is each path's own where that path is taken. None fits anything."""
        options = [
            (effects.branches, self._graph.convert(self._renamed(node), dtype))
            for effects, node in zip(self._paths, nodes)
            if isinstance(node, int)
        ]
        return self._choose(options, 0)

    def _choose(self, options: list[tuple[Branches, int]], depth: int) -> int:
        if len(options) == 1:
            return options[0][1]
        yes = [(branches, node) for branches, node in options if branches[depth][1]]
        no = [(branches, node) for branches, node in options if not branches[depth][1]]
        if not yes or not no:
            return self._choose(options, depth + 1)
        condition = self._renamed(yes[0][0][depth][0])
        return self._graph.select(
            condition, self._choose(yes, depth + 1), self._choose(no, depth + 1)
        )

    def _source(self, argument: str) -> tuple[str, int, int]:
        """Reads the name that `Owner.argument_at` has made."""
        prefix, _, place = argument.partition("#")
        choices = tuple(letter == "y" for letter in prefix)
        path = next(i for i, p in enumerate(self._paths) if p.choices[: len(choices)] == choices)
        return argument, path, int(place)


def _homes(fates: list[_Fate], displaced: frozenset[int]) -> tuple[tuple[int, int], ...]:
    return tuple((x.field, x.home) for x in fates if x.field in displaced and x.home is not None)


def _mapped(tree: Tree, change: Callable[[Leaf], Leaf]) -> Any:
    if isinstance(tree, Leaf):
        return change(tree)
    return tree._replace(children=tuple(_mapped(child, change) for child in tree.children))
