"""Cutting a program into stages, each of which a back end can run.

A back end runs a *flat* program: one whose values are elements or scalars. A stage is a flat
program with a domain, the axes whose places it visits as its elements. A value of fewer axes
reaches it as a slot with strides of 0.

A stage cannot compute a fold, a reduction that keeps some axes or runs over another domain, or a
value of rows or columns other than its own. An earlier stage makes those, and leaves them in small
temporaries. Elements are never kept: they are computed again, or read from where they were stored.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import torch

from truestep.program.axes import CELL, ELEMENTS, SHARED, Axes
from truestep.program.builder import Builder, fits, needed
from truestep.program.ir import Program, Slot, compute_dtype
from truestep.program.operations import REDUCTIONS
from truestep.program.verify import InvalidProgram

Fold = tuple[str, str]  # the name of a reduction, and a key


@dataclass(frozen=True, eq=False)
class Stage:
    """Its program's results are `gives`, then `shares`, then those of the whole program."""

    program: Program
    domain: Axes
    gives: tuple[Fold, ...] = ()  # the folds that it has each parameter's term for
    shares: tuple[str, ...] = ()  # the shared slots that it has new values for


@dataclass(frozen=True, eq=False)
class Stages:
    """A program's stages in order, and the slots that they have and the program has not."""

    stages: list[Stage]
    temporaries: dict[str, Slot] = field(default_factory=dict)
    folds: dict[str, Fold] = field(default_factory=dict)  # the slots that hold a fold's total
    counts: dict[str, Axes] = field(default_factory=dict)  # the temporaries that hold a `numel`


@lru_cache(maxsize=1024)
def cut(program: Program) -> Stages:
    is_flat = (
        not program.dimension_counts
        and not program.samples
        and not any(n.op == "fold" or (n.op in REDUCTIONS and n.attribute) for n in program.nodes)
        and not any(program.slot(name).axes is SHARED for name in program.written)
    )
    return Stages([Stage(program, ELEMENTS)]) if is_flat else _Cutter(program).all_stages()


def only_folds(program: Program) -> bool:
    """Whether all of a program's results are totals of folds, which need no stage of their own."""
    return all(program.nodes[number].op == "fold" for number in program.results)


class _Cutter:
    """Early stages make what later ones wait for. Other work joins them if that saves a read."""

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, program.nodes
        self.made = Stages([])
        self.at_hand: dict[int, str] = {}  # the nodes that a slot holds by now
        self.stores = dict(program.stores)  # still to be made, as are the next two
        self.results = [] if only_folds(program) else list(program.results)
        self.folds = [n for n, node in enumerate(self.nodes) if node.op == "fold"]
        self.open_folds: list[int] = []  # given, but still waiting for other programs
        self.skip = [] if program.skip is None else [program.skip]

    def all_stages(self) -> Stages:
        while awaited := self._awaited():
            ready = [n for n in awaited if not self._blockers(self._sources(n), self._home(n))]
            domain = min(map(self._home, ready), key=_smallest_first)
            if domain is CELL:
                self._end_folds(ready)
                continue
            roots = [n for n in ready if self._home(n) is domain]
            is_last = not any(self._home(n) is domain for n in awaited if n not in roots)
            self._add(domain, roots, self._worth_storing(domain, roots, is_last))
        self._store_the_rest()
        return self.made

    # What waits for what.

    def _home(self, number: int) -> Axes:
        """The domain of the stage that makes a node for later ones."""
        node = self.nodes[number]
        if node.op in REDUCTIONS:
            return node.span[0]
        return CELL if node.op == "fold" else self.program.axes[number]

    def _sources(self, number: int) -> tuple[int, ...]:
        node = self.nodes[number]
        if number in self.open_folds:
            return ()
        return node.inputs if node.op == "fold" or node.op in REDUCTIONS else (number,)

    def _domain_of(self, name: str) -> Axes:
        axes = self.program.slot(name).axes
        return ELEMENTS if axes.is_scalar else axes

    def _stores_over(self, domain: Axes) -> dict[str, int]:
        slot = self.program.slot
        return {name: n for name, n in self.stores.items() if slot(name).axes is domain}

    def _is_foreign(self, number: int, domain: Axes) -> bool:
        node, axes = self.nodes[number], self.program.axes[number]
        if node.op in REDUCTIONS:
            return node.span != (domain, CELL)
        return node.op == "fold" or (axes.is_partial and axes is not domain and node.op != "load")

    def _blockers(self, roots: Iterable[int], domain: Axes) -> list[int]:
        """What a stage over `domain` would need an earlier stage for, to compute `roots`."""
        foreign = {n for n in range(len(self.nodes)) if self._is_foreign(n, domain)}
        used = needed(self.nodes, roots, [*foreign, *self.at_hand])
        return [n for n in used if n in self.open_folds or (n in foreign and n not in self.at_hand)]

    def _awaited(self) -> list[int]:
        pending = self._blockers([*self.results, *self.skip, *self.folds], ELEMENTS)
        for name, number in self.stores.items():
            pending += self._blockers([number], self._domain_of(name))
        found: set[int] = set()
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                pending += self._blockers(self._sources(number), self._home(number))
        return sorted(found)

    def _reads(self, roots: Iterable[int], at_hand: dict[int, str]) -> set[str]:
        """The slots whose old values `roots` are computed from."""
        used = (n for n in needed(self.nodes, roots, at_hand) if n not in at_hand)
        return {self.nodes[n].attribute for n in used if self.nodes[n].op == "load"}

    def _reductions(self, roots: Iterable[int]) -> list[int]:
        used = needed(self.nodes, roots, self.at_hand)
        return [n for n in used if self.nodes[n].op in REDUCTIONS and n not in self.at_hand]

    # Choosing what goes into a stage.

    def _end_folds(self, ready: list[int]) -> None:
        if any(number in self.folds for number in ready):
            self._add(CELL, [], {})
            return
        unfinished = {self.nodes[n].attribute for n in self.folds}
        ended = [n for n in ready if self.nodes[n].attribute not in unfinished] or ready
        self.open_folds = [n for n in self.open_folds if n not in ended]

    def _worth_storing(self, domain: Axes, roots: list[int], is_last: bool) -> dict[str, int]:
        """The stores to make beside `roots`. Where a program may skip, all stores come last."""
        own = self._stores_over(domain)
        ready = {name: n for name, n in own.items() if not self._blockers([n], domain)}
        if domain is ELEMENTS and not (is_last and ready == own):
            read = self._reads(roots, self.at_hand)
            ready = {
                name: n
                for name, n in ready.items()
                if self._reads([n], self.at_hand) <= read and not self._reductions([n])
            }
        return {} if self.skip else ready

    def _store_the_rest(self) -> None:
        """Samples read elements, which read rows and columns, so they are stored in that order."""
        domains = dict.fromkeys([ELEMENTS, *map(self._domain_of, self.stores)])
        for domain in [*sorted(domains, key=_readers_first), CELL]:
            stores, cells = self._stores_over(domain), self._stores_over(CELL)
            wanted = [*cells.values(), *self.results]
            roots = self._reductions(wanted)
            if stores or (roots and domain is ELEMENTS) or (wanted and domain is CELL):
                left = self.stores.keys() - {*stores, *cells, *self._stores_over(SHARED)}
                is_last = not left and (domain is ELEMENTS or not roots)
                made = roots if domain is ELEMENTS else []
                self._add(domain, made, stores, is_late=True, is_last=is_last)
        if self.stores:  # Shared slots, which a stage that may skip cannot give values for.
            assert self.stores == self._stores_over(SHARED)
            self.skip = []
            self._add(CELL, [], {}, is_late=True, is_last=True)

    def _add(
        self,
        domain: Axes,
        roots: list[int],
        stores: dict[str, int],
        is_late: bool = False,
        is_last: bool = False,
    ) -> None:
        """A stage that makes `roots`, and those `stores` whose old values no later stage needs.

        Only a stage that `is_late` obeys the program's skip. The one that `is_last` also stores
        the cells and gives the results.
        """
        skip = self.skip if is_late else []
        results, shares = [], {}
        if is_last:
            results, self.results = self.results, []
            stores = stores | self._stores_over(CELL)
            shares = {} if skip else self._stores_over(SHARED)
        reduced = [n for n in self._reductions(roots) if self.nodes[n].span[1] is CELL]
        gives = [
            n
            for n in self.folds
            if set(self._blockers(self._sources(n), CELL)) <= set(reduced)  # nothing more to make
        ]
        self.folds = [n for n in self.folds if n not in gives]
        totals = {n: f"{'.'.join(self.nodes[n].attribute)}.fold" for n in gives}
        while True:
            left = {k: n for k, n in self.stores.items() if k not in stores and k not in shares}
            later = [*left.values(), *self.results, *self.folds, *self.skip]
            kept = {n: f"v{n}." for n in [*roots, *self._reductions([*roots, *stores.values()])]}
            at_hand = self.at_hand | totals | kept | self._reloadable(stores)
            clashes = self._reads(later, at_hand) & stores.keys()
            if is_last or not clashes:
                break
            stores = {k: n for k, n in stores.items() if k not in clashes}

        used = needed(self.nodes, later, at_hand)
        exports = {n: name for n, name in kept.items() if n in used and at_hand[n] == name}
        lowering = _Lowering(self, domain)
        flat = lowering.finish(stores, exports, gives, shares, results, skip)
        folds = tuple(self.nodes[n].attribute for n in gives)
        self.made.stages.append(Stage(flat, domain, folds, tuple(shares)))
        self.made.folds.update(zip(totals.values(), folds))
        self.at_hand |= exports | totals | self._reloadable(stores)
        self.open_folds += gives
        self.stores = left

    def _reloadable(self, stores: dict[str, int]) -> dict[int, str]:
        slots = self.program.named_slots
        return {
            n: name
            for name, n in stores.items()
            if self.program.axes[n] is slots[name].axes
            and fits(self.nodes[n], slots[name].dtype, slots)
        }


class _Lowering:
    """Copies what one stage computes into a flat program."""

    def __init__(self, cutter: _Cutter, domain: Axes) -> None:
        self.program, self.at_hand, self.made = cutter.program, cutter.at_hand, cutter.made
        self.domain = domain
        self.out = Builder()
        self.numbers: dict[int, int] = {}

    def finish(
        self,
        stores: dict[str, int],
        exports: dict[int, str],
        gives: list[int],
        shares: dict[str, int],
        results: Sequence[int],
        skip: Sequence[int],
    ) -> Program:
        flat = {self._declare(self.program.slot(k)): self._copy(n) for k, n in stores.items()}
        flat |= {name: self._export(n, name) for n, name in exports.items()}
        numbers = [self._copy(self.program.nodes[n].inputs[0]) for n in gives]
        numbers += [self._share(name, n) for name, n in shares.items()]
        numbers += map(self._copy, results)
        return self.out.finish(flat, numbers, *map(self._copy, skip))

    def _export(self, number: int, name: str) -> int:
        out, node, axes = self.out, self.program.nodes[number], self.program.axes[number]
        slot = self.made.temporaries[name] = Slot(name, node.dtype, axes)
        if node.op not in REDUCTIONS or axes is CELL:
            self._declare(slot)
            return self._copy(number)
        op = "sum" if REDUCTIONS[node.op].squares else node.op
        out.slots[name] = Slot(name, node.dtype, ELEMENTS, reduction=op)
        return out.reduce(node.op, self._copy(node.inputs[0]), ELEMENTS, ELEMENTS)

    def _share(self, name: str, number: int) -> int:
        value = self._copy(number)
        if self.program.skip is not None:
            old = self._load(self.program.slot(name))
            value = self.out.apply("select", self._copy(self.program.skip), old, value)
        return self.out.convert(value, torch.float64)

    def _declare(self, slot: Slot) -> str:
        is_broadcast = slot.axes.is_partial or slot.axes.step > 1
        axes = ELEMENTS if is_broadcast else slot.axes
        self.out.slots[slot.name] = Slot(slot.name, slot.dtype, axes, block=slot.block)
        return slot.name

    def _load(self, slot: Slot, held: torch.dtype | None = None) -> int:
        return self.out.node("load", (), held or compute_dtype(slot.dtype), self._declare(slot))

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        folds = {name: Slot(name, torch.float64, SHARED) for name in self.made.folds}
        return {**self.program.named_slots, **folds, **self.made.temporaries}

    def _copy(self, root: int) -> int:
        for n in needed(self.program.nodes, [root], [*self.at_hand, *self.numbers]):
            if n not in self.numbers:
                self.numbers[n] = self._node(n)
        return self.numbers[root]

    def _node(self, number: int) -> int:
        op, inputs, dtype, attribute = self.program.nodes[number]
        if number in self.at_hand or op == "load":
            slot = self._slots[self.at_hand.get(number, attribute)]
            if slot.block > 1 and self.domain is not ELEMENTS:
                raise InvalidProgram("A sample cannot be taken of a value that is kept in blocks.")
            return self._load(slot, dtype)
        if op == "numel" and attribute:
            name = f"numel{attribute}."
            self.made.counts[name] = attribute
            return self._load(self.made.temporaries.setdefault(name, Slot(name, dtype, CELL)))
        if op == "sample":
            return self.numbers[inputs[0]]
        if op in ("place", "block_max") and self.domain is not ELEMENTS:
            raise InvalidProgram("A sample cannot be taken of a value that is rounded at random.")
        copied = tuple(self.numbers[i] for i in inputs)
        return self.out.node(op, copied, dtype, None if op in REDUCTIONS else attribute)


def _smallest_first(domain: Axes) -> tuple[int, ...]:
    """The order of the stages that others wait for. Folds come when nothing else is left."""
    return domain is CELL, domain is ELEMENTS, domain.step > 1, sum(domain.kept or ())


def _readers_first(domain: Axes) -> tuple[int, ...]:
    return domain.step == 1, domain.is_partial, -sum(domain.kept or ())
