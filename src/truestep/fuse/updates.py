"""One program from all paths through a step, and what is to become of the state on each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from truestep.fuse.endings import Outline
from truestep.fuse.forms import Branch, Build, Form, Leaf, Path, Tree, leaves, title
from truestep.fuse.symbols import Ledger
from truestep.program import Kind, Program, held_as


class Route(NamedTuple):
    """One path's state. Its leaves are "column", "alias", "result" and "value"."""

    states: tuple[Branch | None, ...]
    kinds: dict[int, type]  # of each result
    drops_grad: bool


@dataclass(frozen=True, eq=False)
class Update:
    """Columns are numbered: the form's entries, and then the tensors that have to be `made`."""

    program: Program
    names: tuple[str, ...]  # of each column
    made: tuple[Build, ...]
    reused: tuple[int, ...]  # columns whose memory takes what the step puts in a new tensor
    routes: tuple[Route, ...]  # for each path
    route_result: int | None  # which result says the path, where the program has to
    traps: tuple[tuple[int, type[Exception], str], ...]  # results that say Python would raise
    arguments: tuple[tuple[str, int, int], ...]  # each one's name, path and place in its scalars
    floats: frozenset[Path]  # where the state gets floats that come from data
    keeps_grad: bool  # whether the state holds the gradient itself

    @cached_property
    def identity(self) -> int:
        """Equal for updates that do the same, though from states of other forms."""
        return hash((self.program, *(route.states for route in self.routes)))

    @property
    def is_idle(self) -> bool:
        return not self.program.stores and not self.program.results


def update_for(ledger: Ledger, form: Form, outlines: tuple[Outline, ...], routed: bool) -> Update:
    """`routed` says that the paths leave different plain values in the state."""
    key = (form.states, outlines, routed)
    update: Update | None = ledger.updates.get(key)
    if update is None:
        update = ledger.updates[key] = _Merger(ledger, form, outlines).update(routed)
    return update


class _Merger:
    def __init__(self, ledger: Ledger, form: Form, outlines: Sequence[Outline]) -> None:
        self._ledger = ledger
        self._form = form
        self._outlines = outlines
        self._made: dict[tuple[Path, Build], int] = {}
        self._reused: set[int] = set()
        self._results: dict[Path, int] = {}
        self._stores: list[dict[int, int]] = []  # for each path, by column
        self._numbers: list[dict[int, int]] = []  # for each path, by result
        self._selections: dict[tuple[int, int, int], int] = {}

    def update(self, routed: bool) -> Update:
        ledger, entries = self._ledger, self._form.entries
        routes = tuple(map(self._route, self._outlines))
        names = [entry.name for entry in entries]
        for path, build in self._made:
            name = title(path)
            while name in names:
                name += "'"
            names.append(name)
            ledger.declare(name, build.dtype, Kind.ELEMENTS if build.shape is None else Kind.CELL)

        stores = {}
        for column in sorted({column for stores in self._stores for column in stores}):
            old = ledger.loads[column] if column < len(entries) else None
            held = held_as(ledger.slots[names[column]].dtype)
            stores[names[column]] = self._merged([s.get(column, old) for s in self._stores], held)
        results = [self._merged([n.get(r) for n in self._numbers]) for r in self._results.values()]
        traps = []
        for error in dict.fromkeys(trap[1:] for each in self._outlines for trap in each.traps):
            traps.append((len(results), *error))
            results.append(self._merged([self._sprung(each, error) for each in self._outlines]))
        routed = routed or any(route != routes[0] for route in routes)
        if routed:
            results.append(self._merged([ledger.constant(path) for path in range(len(routes))]))
        program = ledger.finish(stores, results)
        kept = [leaf for route in routes for _, leaf in _all_leaves(route.states)]
        return Update(
            program,
            tuple(names),
            tuple(build for _, build in self._made),
            tuple(sorted(self._reused)),
            routes,
            len(results) - 1 if routed else None,
            tuple(traps),
            tuple(map(self._source, program.arguments)),
            frozenset(self._results),
            self._form.has_grad and (Leaf("column", 1) in kept or Leaf("alias", 1) in kept),
        )

    def _route(self, outline: Outline) -> Route:
        found = list(_all_leaves(outline.states))
        stores = {index: node for index, node in enumerate(outline.finals) if node is not None}
        self._reused.update(outline.rebound)
        homes = self._homes(outline, found)
        stores |= {column: outline.news[new][0] for new, column in homes.items()}
        numbers, kinds, results = {}, {}, {}
        for path, leaf in found:
            if leaf.tag == "number":
                results[leaf.place] = result = self._results.setdefault(path, len(self._results))
                numbers[result], kinds[result] = outline.numbers[leaf.place]
        self._stores.append(stores)
        self._numbers.append(numbers)

        def relabel(leaf: Leaf) -> Leaf:
            if leaf.tag in ("entry", "new"):
                return Leaf("column", homes[leaf.place] if leaf.tag == "new" else leaf.place)
            return Leaf("result", results[leaf.place]) if leaf.tag == "number" else leaf

        states = tuple(tree and _mapped(tree, relabel) for tree in outline.states)
        return Route(states, kinds, outline.drops_grad)  # type: ignore[arg-type]

    def _homes(self, outline: Outline, found: list[tuple[Path, Leaf]]) -> dict[int, int]:
        """The column of each new tensor: that of one which the step drops, where one fits."""
        entries = self._form.entries
        kept = {leaf.place for _, leaf in found if leaf.tag in ("entry", "alias")}
        free = [
            index
            for index in range(1 + self._form.has_grad, len(entries))
            if index not in kept and not entries[index].is_float
        ]
        homes: dict[int, int] = {}
        for anywhere in (False, True):
            for path, (tag, new) in found:
                if tag != "new" or new in homes:
                    continue
                build = outline.news[new][1]
                fitting = [i for i in free if entries[i].build[:3] == build[:3]]
                if fitting := [i for i in fitting if anywhere or entries[i].path == path]:
                    homes[new] = fitting[0]
                    free.remove(fitting[0])
                    self._reused.add(fitting[0])
                elif anywhere:
                    homes[new] = len(entries) + self._made.setdefault(
                        (path, build), len(self._made)
                    )
        return homes

    def _sprung(self, outline: Outline, error: tuple[type[Exception], str]) -> int:
        node = self._ledger.constant(False, torch.bool)
        for trap in outline.traps:
            node = self._ledger.apply("or", node, trap[0]) if trap[1:] == error else node
        return node

    def _merged(self, nodes: Sequence[int | str | None], dtype: torch.dtype = torch.float64) -> int:
        """The node that is each path's own where that path is taken. None fits anything."""
        choices = [
            (outline.forks, self._ledger.convert(node, dtype))
            for outline, node in zip(self._outlines, nodes)
            if isinstance(node, int)
        ]
        return self._choose(choices, 0)

    def _choose(self, choices: list[tuple[tuple[tuple[int, bool], ...], int]], depth: int) -> int:
        if len(choices) == 1:
            return choices[0][1]
        yes = [choice for choice in choices if choice[0][depth][1]]
        no = [choice for choice in choices if not choice[0][depth][1]]
        if not yes or not no:
            return self._choose(choices, depth + 1)
        condition = yes[0][0][depth][0]
        return self._select(condition, self._choose(yes, depth + 1), self._choose(no, depth + 1))

    def _select(self, condition: int, yes: int, no: int) -> int:
        """Choose as early as can be, so that what both branches do is done once."""
        if yes == no:
            return yes
        ledger, key = self._ledger, (condition, yes, no)
        if key not in self._selections:
            a, b = ledger.nodes[yes], ledger.nodes[no]
            pairs = list(zip(a.inputs, b.inputs))
            alike = (a.op, a.attribute) == (b.op, b.attribute) and all(
                ledger.nodes[i].dtype == ledger.nodes[j].dtype for i, j in pairs
            )
            if pairs and alike and ledger.varies(yes) and ledger.varies(no):
                inputs = tuple([self._select(condition, i, j) for i, j in pairs])
                self._selections[key] = ledger.node(a.op, inputs, a.dtype, a.attribute)
            else:
                self._selections[key] = ledger.apply("select", condition, yes, no)
        return self._selections[key]

    def _source(self, argument: str) -> tuple[str, int, int]:
        mark, _, place = argument.partition("#")
        marks = ["".join("ny"[choice] for _, choice in each.forks) for each in self._outlines]
        return (
            argument,
            next(i for i, each in enumerate(marks) if each.startswith(mark)),
            int(place),
        )


def _all_leaves(states: Sequence[Branch | None]) -> list[tuple[Path, Leaf]]:
    return [found for which, tree in enumerate(states) for found in leaves(tree, (which,))]


def _mapped(tree: Tree, change: Callable[[Leaf], Leaf]) -> Tree:
    if isinstance(tree, Leaf):
        return change(tree)
    return tree._replace(children=tuple(_mapped(child, change) for child in tree.children))
