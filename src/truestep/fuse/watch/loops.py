"""Watching a step's loops over a sample of its parameters, for whatever would not hold for all.

The sample has the first and the last parameter of each bucket, in their real order. A list with an
item for each knows its `owners`, and a loop over such a list has a **turn** for each. The
parameters left out get what their bucket's two have got, provided that

- a parameter's tensors and state are changed only in its own turn, or by a foreach call;
- its identity and position are never looked at;
- at most one turn of a loop changes what the turns share, as a flag or a cache does. Any parameter
  then meets shared values that one of its bucket's two has met, and has left alone.
  Adding to a total is no such change; see `ledger.py`;
- a loop that is left early has computed nothing;
- what the turns share is the same whichever way the branches on data go: see `log`.

A step that breaks a rule **pays**: it is recorded on all parameters, or runs as it is.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from truestep.fuse.errors import (
    CARRIES,
    LEAVES_EARLY,
    POSITION,
    NeedsRealParameters,
    Place,
    current_place,
)
from truestep.fuse.recorder import EVERY_OWNER, Recorder
from truestep.fuse.structure import PLAIN, same
from truestep.fuse.symbols import Owner
from truestep.fuse.watch.reasons import (
    ADDS_KEYS,
    AFTER_BRANCH,
    CHANGES_SHARED,
    INTERLEAVED,
    PART_OF_LIST,
)

Owners = list[Owner | None]  # None for an item that is no parameter's

UNKNOWN: Any = object()


class Loop:
    __slots__ = ("adds_keys", "changed_in", "computed", "first_turn", "repeats")

    def __init__(self, first_turn: int, computed: int) -> None:
        self.first_turn = first_turn
        self.computed = computed  # `Recorder.computed` as the loop began
        self.changed_in = 0  # the turn that has changed something shared
        self.adds_keys = False  # whether it has done so by adding a key to a dict
        self.repeats: set[int] = set()  # the turns of parameters that are the last of their bucket


class Variable:
    """A local or enclosing variable, which is shared only if a turn reads before it assigns."""

    __slots__ = ("changed_in", "exposed_in", "name", "touched_in", "value", "written_in")

    def __init__(self, name: str) -> None:
        self.name = name
        self.value = UNKNOWN
        self.written_in = self.exposed_in = 0  # the latest such turn
        self.changed_in: list[int] = []
        self.touched_in = 0


class Loops:
    """With all parameters in the run, no list has owners, and nothing here has any effect."""

    def __init__(self, recorder: Recorder, is_sample: bool) -> None:
        self.is_sample = is_sample
        self.loop: Loop | None = None
        self.turn = 0  # numbered through the run; 0 outside of the loops
        self.owner: Owner | None = None  # whose turn it is
        self.log: list[Any] = []  # all that one turn has learnt from others, or the step from turns
        # Variables, by loop and name, that turns share, and that turns change without sharing. One
        # that is of each kind on some branch would be both where parameters branch differently.
        self.shared: set[tuple[int, str]] = set()
        self.private: set[tuple[int, str]] = set()
        self.counted: dict[int, Owners] = {}  # by the length that `len` has given
        self.change_place: Place = None  # of the last change to something shared
        # The `Ledger` sets these. `continues` says whether a new value only adds to the old one,
        # and `before_paying` may restart the run with a counter taken for a total.
        self.continues: Callable[[Any, Any], bool] | None = None
        self.before_paying: Callable[[], object] | None = None
        self._recorder = recorder
        self._turns = 0
        recorder.focus = None if is_sample else EVERY_OWNER
        recorder.on_scalar_write = self._wrote_scalar

    def pay(self, reason: str) -> None:
        if self.is_sample:
            self._recorder.stop(reason, NeedsRealParameters)

    def pay_after_a_branch(self) -> None:
        """The step reads what a parameter's turn has left, outside of that turn."""
        if self._recorder.has_branched:
            self.pay(AFTER_BRANCH)

    def note_computing(self) -> None:
        self._recorder.computed += 1

    def over(self, items: Iterable[Any], owners: Owners) -> Iterator[Any]:
        if self.loop is not None:
            self.pay(INTERLEAVED)
        self.require_whole_buckets(owners)
        recorder = self._recorder
        loop = self.loop = Loop(self._turns + 1, recorder.computed)
        try:
            for item, owner in zip(items, owners):
                self.turn = self._turns = self._turns + 1
                self.owner = recorder.focus = owner
                if owner is not None and owner.first is not None:
                    loop.repeats.add(self.turn)
                yield item
                if self.loop is not loop:
                    self.pay(INTERLEAVED)
            self._end()
        finally:
            if self.loop is loop:
                self.leave()

    def leave(self) -> None:
        """End the loop early, as `break` or `return` does."""
        loop = self.loop
        if loop is not None:
            self.log.append(self.turn - loop.first_turn)
            if self._recorder.computed != loop.computed or loop.changed_in not in (0, self.turn):
                self._recorder.fail(LEAVES_EARLY, NeedsRealParameters)
            self._end()

    def _end(self) -> None:
        self.loop = self.owner = self._recorder.focus = None
        self.turn = 0

    def require_whole_buckets(self, owners: Owners) -> None:
        counts = Counter(owners)
        for owner, count in counts.items():
            if owner is not None and owner.twin is not None and counts[owner.twin] != count:
                self.pay(PART_OF_LIST)

    def count(self, owners: Owners) -> int:
        """How long such a list would be with all parameters."""
        self.require_whole_buckets(owners)
        self.log.append(count := _full_length(owners))
        self.counted[count] = owners[:]
        return count

    def differs(self, old: Any, new: Any) -> bool:
        """Whether this turn changes something shared by replacing its value."""
        return not (
            is_same(old, new) or (self.turn and self.continues and self.continues(old, new))
        )

    def changed(self, turn: int, value: Any = None, reason: str = CHANGES_SHARED) -> None:
        """Something shared has changed in this turn, which may be over."""
        loop = self.loop
        if loop is not None and turn >= loop.first_turn:
            if loop.changed_in not in (0, turn) or turn in loop.repeats:
                if self.before_paying is not None:
                    self.before_paying()
                self.pay(CHANGES_SHARED if reason is ADDS_KEYS and not loop.adds_keys else reason)
            loop.changed_in, self.change_place = turn, current_place()
            loop.adds_keys |= reason is ADDS_KEYS
            self.log.append(summary(value))

    def _wrote_scalar(self, born: Owner | None) -> None:
        """The step writes to a real tensor of one element, which it has made if `born` is set."""
        if born is None and self._recorder.focus is EVERY_OWNER:
            self.pay(CHANGES_SHARED)
        if born is None or born not in (self.owner, EVERY_OWNER):
            self.changed(self.turn)
            self.note_computing()

    def read(self, variable: Variable, value: Any) -> None:
        variable.value, turn = value, self.turn
        if variable.written_in != turn:
            if variable.written_in:
                self.log.append(summary(value))
            variable.exposed_in = turn or variable.exposed_in
        self._settle(variable)

    def wrote(self, variable: Variable, value: Any) -> None:
        if self.turn:
            old, is_exposed = variable.value, variable.exposed_in == self.turn
            if self.differs(old, value) if is_exposed else not is_same(old, value):
                variable.changed_in.append(self.turn)
        variable.value, variable.written_in = value, self.turn
        self._settle(variable)

    def _settle(self, variable: Variable) -> None:
        if self.loop is None:
            return
        first = self.loop.first_turn
        if variable.changed_in and variable.changed_in[-1] >= first:
            self.private.add((first, variable.name))
        if variable.touched_in < first:
            variable.touched_in = self.turn
        elif variable.touched_in != self.turn and variable.exposed_in >= first:
            self.shared.add((first, variable.name))
            self.private.discard((first, variable.name))
            while variable.changed_in:
                self.changed(variable.changed_in.pop(), reason=CARRIES)


class Position:
    """An index from `enumerate` or `range`, good only for lists with the same owners."""

    __slots__ = ("loops", "made_at", "owners", "place")

    def __init__(self, loops: Loops, owners: Owners, place: int, made_at: Place) -> None:
        self.loops, self.owners, self.place, self.made_at = loops, owners, place, made_at

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __lt__(self, other: Any) -> bool:
        """The sample is in the real order, so its positions can be sorted."""
        if type(other) is not Position or other.owners != self.owners or self.loops.turn:
            self._pay()
        return bool(self.place < other.place)

    def _pay(self, *_: Any) -> NoReturn:
        self.loops.pay(POSITION)
        raise AssertionError

    __getattr__ = __index__ = __int__ = __float__ = __bool__ = __hash__ = __repr__ = _pay
    __eq__ = __ne__ = __le__ = __gt__ = __ge__ = __format__ = __array__ = _pay


def is_same(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple and old is not new:
        return len(old) == len(new) and all(map(is_same, old, new))
    return old is new or (type(old) in PLAIN and same(old, new))


def summary(value: Any) -> Any:
    """As much of a value as can be compared between runs."""
    if type(value) in (tuple, list) and len(value) <= 64:
        return [each if type(each) in PLAIN else type(each) for each in value]
    return value if type(value) in PLAIN else type(value)


def positions(loops: Loops, owners: Owners) -> Sequence[Position]:
    owners, made_at = owners[:], current_place()
    return [Position(loops, owners, place, made_at) for place in range(len(owners))]


def is_uniform(items: Any, owners: Owners) -> bool:
    """Whether a plain list has one value for each of the parameters that these stand for."""
    return len(items) == _full_length(owners) and all(is_same(items[0], item) for item in items)


def _full_length(owners: Owners) -> int:
    return sum([1 if owner is None else owner.stands_for for owner in owners])
