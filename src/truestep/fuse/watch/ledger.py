"""The totals of one run of a step: which operations add to one, and what it comes to.

`total + x`, with `x` from a parameter, looks just like `eps + x`. So a run treats it as that
parameter's own arithmetic, until the result meets another parameter's number. The instruction is
then noted as a **site** that accumulates, and the step is recorded anew.

On a sample, a total stands for all parameters if the first and the last of each bucket have added
like items, and no turn has looked at the total while its loop was still adding to it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from truestep.errors import TruestepError
from truestep.fuse.errors import (
    CARRIES,
    NEIGHBOUR,
    NeedsValues,
    RaisedOnGuess,
    Restart,
    Site,
    current_site,
)
from truestep.fuse.numbers import Number
from truestep.fuse.recorder import Recorder
from truestep.fuse.structure import PLAIN, pick, same
from truestep.fuse.symbols import Owner, Symbol, Term
from truestep.fuse.watch.differences import Differences
from truestep.fuse.watch.loops import Loops, Owners, summary
from truestep.fuse.watch.reasons import NOT_FINITE, UNEVEN_TOTAL, UNFINISHED, WHICH_EXTREME
from truestep.fuse.watch.totals import UNSET, Item, Link, Pending, real
from truestep.torch_internals.recording import natively

# For each term: which result of which query it is, and its value for each of its owner's places.
Answers = dict[Term, tuple[object, list[float]]]
Measure = Callable[[Recorder, list[Term]], Answers]

NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64})
COUNTABLE = NUMBERS | {Number, Pending}


class Ledger:
    def __init__(
        self, recorder: Recorder, loops: Loops, sites: set[Site], measure: Measure
    ) -> None:
        self.is_sample = loops.is_sample
        self.sites = sites  # they outlast the step
        # The real tensors whose value is still to come, by id, each with its total.
        self.tensors: dict[int, tuple[Link, torch.Tensor]] = {}
        self.differences = Differences(recorder)
        self._recorder, self._loops, self._measure = recorder, loops, measure
        self._terms: dict[tuple[Owner, int], tuple[Term, object]] = {}  # each with its loop
        self._answers: Answers = {}
        self._orders: dict[tuple[Any, ...], list[int]] = {}
        self._sum: tuple[Any, Any, Site] | None = None  # the last of plain numbers, in a turn
        self._counting: set[Site] = set()  # the sites of those that have changed something shared
        loops.continues, loops.before_paying = self._continues, self._learn_counters

    def close(self) -> None:
        self.tensors.clear()
        self._loops.continues = self._loops.before_paying = None

    # Adding.

    def link_of(self, thing: Any) -> Link | None:
        """The total that a number or a real tensor stands for, if it has no value yet."""
        if type(thing) is Pending:
            return thing.link if thing.link.value is UNSET else None
        found = self.tensors.get(id(self._recorder.draft_of(thing))) if self.tensors else None
        return found and found[0]

    def find_total(self, op: str, left: Any, right: Any) -> int | None:
        """Which operand is a total that the other is added to, if either is."""
        recorder, loops = self._recorder, self._loops
        first, second = recorder.symbol_of(left), recorder.symbol_of(right)
        if first and second:
            if first.owner is second.owner:
                return None
            self.learn(current_site())
            place = int(first.owner is (loops.owner if loops.is_sample else recorder.owner))
        elif not self.sites:
            return None
        else:
            place = int(bool(first) or not (second or self.link_of(left)))
        link = self.link_of((left, right)[place])
        if link is not None and link.op.removeprefix("swapped ") != op:
            return None
        if link is not None and loops.loop is not None and link.item.loop is loops.loop:
            self.learn(current_site())
        is_total = (link or first or second) and current_site() in self.sites
        return place if is_total else None

    def learn(self, site: Site) -> None:
        """Record the step anew, unless it is known that this instruction adds to a total."""
        if site not in self.sites:
            self.sites.add(site)
            self._recorder.stop("it adds to a total", Restart)

    def add(self, op: str, total: Any, addend: Any, **conversion: Any) -> Link:
        """Add to a total. Both operands are numbers or tensors of one element, real or not."""
        recorder, loops = self._recorder, self._loops
        if symbol := recorder.symbol_of(addend):
            if symbol.owner is not loops.owner:
                loops.pay(NEIGHBOUR)
            loops.note_computing()
        item = self.item(addend, loops.loop)._replace(**conversion)
        return self.link(op, total, item)

    def link(self, op: str, total: Any, item: Item) -> Link:
        before: Any = self.link_of(total)
        if before is not None and before.op != op:
            before = None
        if before is None:
            first = self.item(total, item.loop)._replace(dtype=item.dtype)
            before = Link(op, UNSET, first, None, 0) if type(first.value) is Term else first.value
        self._recorder.has_guessed = True
        return Link(op, before, item, total, self._loops.turn)

    def item(self, thing: Any, loop: object, owner: Owner | None = None) -> Item:
        """The item for a number or a tensor of one element. `owner` serves a plain value."""
        symbol = self._recorder.symbol_of(thing)
        if symbol is None:
            if isinstance(thing := real(thing), torch.Tensor):
                with natively():
                    self._recorder.require_scalar(thing)
                    thing = self._recorder.present(thing).item()
            return Item(thing, owner, loop)
        is_bool = symbol.info.dtype == torch.bool
        kind = thing.kind if type(thing) is Number else bool if is_bool else symbol.info.python_type
        return Item(self.term(symbol), symbol.owner, loop, kind)

    def term(self, symbol: Symbol) -> Term:
        return self._term(symbol.owner, self._recorder.node_of(symbol))

    def _term(self, owner: Owner, node: int) -> Term:
        if (owner, node) not in self._terms:
            number = owner.graph.convert(owner.graph.as_scalar(node), torch.float64)
            term = Term(owner, number, len(owner.branches), len(owner.scalars))
            self._terms[owner, node] = term, self._loops.loop
        return self._terms[owner, node][0]

    def number(self, link: Link) -> Pending:
        return Pending(link, self.settle)

    def add_numbers(self, op: str, left: Any, right: Any) -> Pending | None:
        """The result of Python's operation, if that adds to a total."""
        place = self.find_total("add" if op == "sub" else op, left, right)
        if place is None or (op == "sub" and place):
            return None
        total, addend = (right, left) if place else (left, right)
        if op == "sub":
            return self.number(self.add("add", total, addend, scale=-1))
        op = f"swapped {op}" if place and op in ("max", "min") else op
        return self.number(self.add(op, total, addend))

    def add_plain(self, left: Any, right: Any) -> Any:
        """A sum in a turn, which may be a count of the parameters or of their elements."""
        if (site := current_site()) in self.sites and right != 0:
            return self.number(self.add("add", left, right))
        self._sum = left, (result := left + right), site
        return result

    def _continues(self, old: Any, new: Any) -> bool:
        """Whether a shared value is replaced by a total that this turn has made of it."""
        if self._sum is not None and self._sum[0] is old and self._sum[1] is new:
            self._counting.add(self._sum[2])
        last = self.link_of(new)
        for link in last.open_links() if last else ():
            if link.turn != self._loops.turn:
                break
            link.item = link.item._replace(owner=self._loops.owner)  # so a plain one counts too
            if link.source is old:
                # A number's type cannot be seen without its value, but a tensor's can.
                return type(new) is Pending or self._are_alike(old, new)
        return False

    def _are_alike(self, old: Any, new: torch.Tensor) -> bool:
        if type(old) is Pending or not isinstance(old, torch.Tensor):
            return False
        with natively():
            info = self._recorder.describe(old)
            return (info.dtype, info.device, info.shape) == (new.dtype, new.device, new.shape)

    def _learn_counters(self) -> None:
        for site in self._counting:
            self.learn(site)

    # Values.

    def note_difference(self, left: Any, right: Any) -> None:
        if self._answers:
            self.differences.note(left, right)

    def settle(self, last: Link) -> Any:
        """A total's value."""
        if last.value is not UNSET:
            return last.value
        if self._recorder.is_closed:
            raise TruestepError(
                "This number stood for a total over the parameters while ts.fuse recorded a step, "
                "and it has no value. Keep float(total), or use the optimizer unfused."
            )
        loops, links = self._loops, [*last.open_links()][::-1]
        for link in links:
            if loops.loop is not None and link.item.loop is loops.loop and link.item.owner:
                if type(link.item.value) is Term:
                    loops.pay(UNFINISHED)
                link.item = link.item._replace(owner=None)  # an ordinary change, after all
                if link.op != "add" or link.item.value != 0:
                    loops.changed(link.turn, reason=UNFINISHED)
        values, start = self.expanded([link.item for link in links]), links[0].before
        start = values.pop(0) if start is UNSET else start.value if type(start) is Link else start
        loops.log.append((last.op, summary(start)))
        with natively():
            last.value = last.fold(start, values)
        is_plain = type(links[0].source) in NUMBERS and last.value is start
        if is_plain and last.dtype is not None and last.op.endswith(("max", "min")):
            self._recorder.blamed = last.place
            self._recorder.stop(WHICH_EXTREME, NeedsValues)  # it has chosen no tensor after all
        last.before = last.source = None
        return last.value

    def settle_tensor(self, tensor: torch.Tensor) -> None:
        """Give a real tensor its value, if it is a total."""
        if (link := self.link_of(tensor)) is not None:
            value = self.settle(link)
            with natively():
                self.tensors.pop(id(self._recorder.draft_of(tensor)))[1].fill_(value)

    def value_of(self, owner: Owner, node: int) -> float:
        """One parameter's number, in a run on all of them."""
        term = self._term(owner, node)
        self._ask([term])
        return self._answers[term][1][0]

    def items_of(self, things: Sequence[Any], owners: Owners | None) -> list[Item]:
        """The items for a list of numbers, or of tensors of one element."""
        whole = object()
        owners = owners or [None] * len(things)
        items = [self.item(thing, whole, owner) for thing, owner in zip(things, owners)]
        if any(item.owner is not owner for item, owner in zip(items, owners)):
            self._loops.pay(NEIGHBOUR)
        return items

    def is_over_parameters(self, things: Sequence[Any], owners: Owners | None) -> bool:
        """Whether a list has the numbers of several parameters, or would have in a larger model."""
        sources = {symbol.owner for symbol in map(self._recorder.symbol_of, things) if symbol}
        if not sources or self._recorder.is_measuring:
            return False
        if self.is_sample and owners:
            self.sites.add(current_site())  # so that a run on all parameters does the same
        return bool(owners) if self.is_sample else len(sources) > 1 or current_site() in self.sites

    def expanded(self, items: list[Item]) -> list[Any]:
        """The items' values, with those of the parameters that a sample leaves out."""
        self._ask([item.value for item in items if type(item.value) is Term])
        values: list[Any] = []
        stretch: dict[Owner, list[Item]] = {}
        unpaired = 0  # how many buckets have more items from one of their two than from the other
        for item in items:
            owner, value = item.owner, item.value
            mark = self._answers[value][0] if type(value) is Term else summary(value)
            self._loops.log.append((owner and (owner.group, owner.places[0]), mark, *item[3:]))
            if owner is None or (owner.twin is None and not stretch):
                if stretch:
                    self._loops.pay(UNEVEN_TOTAL)
                values += self._values(item)
                continue
            own, twins = stretch.setdefault(owner, []), stretch.get(owner.twin, ())  # type: ignore[arg-type]
            own.append(item)
            if owner.twin is not None:
                unpaired += (len(own) == len(twins) + 1) - (len(own) == len(twins))
            if not unpaired:
                values += self._in_order(stretch)
                stretch = {}
        if stretch:
            self._loops.pay(UNEVEN_TOTAL)
        return values

    def _in_order(self, stretch: dict[Owner, list[Item]]) -> list[Any]:
        """The values of whole buckets, whose parameters a loop meets in one direction."""
        values: list[Any] = []
        owners = []
        for owner, items in stretch.items():
            if owner.first is None:
                owners += [owner] * len(items)
                values += chain.from_iterable(map(self._values, items))
            elif not all(map(_are_twins, items, stretch[owner.first])):
                self._loops.pay(CARRIES)
        descends = next(iter(stretch)).first is not None
        if len(owners) == 1:
            return values[::-1] if descends else values
        if (key := (descends, *owners)) not in self._orders:
            ranks = np.concatenate([np.array(x.places, np.int64) + (x.group << 32) for x in owners])
            self._orders[key] = np.argsort(-ranks if descends else ranks, kind="stable").tolist()
        return pick(values, self._orders[key])

    def _values(self, item: Item) -> list[Any]:
        if type(item.value) is Term:
            found = self._answers[item.value][1]
        else:
            found = [item.value] * (1 if item.owner is None else len(item.owner.places))
        if item.dtype is None:
            return item.values(found)
        with natively():
            return item.values(found)

    def _ask(self, terms: list[Term]) -> None:
        """Measure these terms, and in the same pass those of every loop that is over."""
        if all(term in self._answers for term in terms):
            return
        loop, wanted = self._loops.loop, set(terms)
        unknown = [
            term
            for term, made_in in self._terms.values()
            if term not in self._answers and (loop is None or made_in is not loop or term in wanted)
        ]
        found = self._measure(self._recorder, unknown)
        # An unchecked trap or guard may have kept such a number from the original step.
        unchecked = (sum(values) for term, (_, values) in found.items() if term.owner.traps)
        if not (self._recorder.is_measuring or all(map(math.isfinite, unchecked))):
            self._recorder.stop(NOT_FINITE, RaisedOnGuess)
        self._answers |= found


def _are_twins(one: Item, other: Item) -> bool:
    if type(one.value) is Term and type(other.value) is Term:
        is_same = one.value.node == other.value.node
    else:
        is_same = type(one.value) in PLAIN and same(one.value, other.value)
    return is_same and one[2:] == other[2:]
