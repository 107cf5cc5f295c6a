"""What a run knows about an object: where it comes from, and what reading or writing it means.

A container is never used directly. `read` and `write` give the one to use in its place, which is
of the built-in type that it derives from, so no method of a subclass runs unseen.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from truestep.fuse.errors import CARRIES, NEIGHBOUR
from truestep.fuse.recorder import Recorder
from truestep.fuse.structure import PLAIN, KeyPath, identical
from truestep.fuse.symbols import Owner
from truestep.fuse.watch.loops import Loops, Owners
from truestep.fuse.watch.reasons import CHANGES_LIST, CHANGES_SHARED, WHOLE_STATE

BASES: tuple[Any, ...] = (OrderedDict, defaultdict, dict, list, set, deque)
MISSING: Any = object()  # in the place of an item or attribute that is deleted, or is not there
LONG = 1024  # items, above which a container is not copied until it has to be


def base_of(thing: Any) -> Any:
    kind = type(thing)
    return kind if kind in BASES else next(base for base in BASES if issubclass(kind, base))


def copy_of(thing: Any) -> Any:
    base = base_of(thing)
    if base is type(thing):
        return thing.copy()
    if base is defaultdict:
        return defaultdict(thing.default_factory, dict.items(thing))
    if base is deque:
        return deque(deque.__iter__(thing), thing.maxlen)
    return base(base.items(thing) if issubclass(base, dict) else base.__iter__(thing))


class Note:
    """The note on an object that the step has made. One made in a turn is that parameter's own."""

    __slots__ = ("appended_in", "born", "loops", "owners", "thing", "view", "written_in")

    def __init__(self, loops: Loops, thing: Any, owners: Owners | None = None) -> None:
        self.loops = loops
        self.thing = self.view = thing
        self.owners = owners  # of the items, where they are parameters' things
        self.born: Owner | None = loops.owner
        self.written_in = loops.turn
        self.appended_in = 0

    def read(self) -> Any:
        if self.born is not None and self.born is not self.loops.owner:
            self._share()
        return self.view

    def write(self, changes: bool = True, value: Any = None, reason: str = CHANGES_SHARED) -> Any:
        view, loops = self.read(), self.loops
        if changes and loops.turn:
            if self.born is None:
                loops.changed(loops.turn, value, reason)
            if self.written_in != loops.turn:
                loops.note_computing()
            self.written_in = loops.turn
        return view

    def live(self) -> Any:
        """As `read`, for an iterator, which must see later writes."""
        return self.read()

    def additions(self) -> Any:
        """An empty container that takes what is added, where `write` would have to copy much."""
        return None

    def _share(self) -> None:
        """What one turn has made is used outside of that turn."""
        owner, self.born = self.born, None
        if type(self.view) is list and not PLAIN.issuperset(map(type, self.view)):
            self.owners = [owner] * len(self.view)
            self.appended_in = self.written_in
        else:
            self.loops.pay_after_a_branch()
            self.loops.changed(self.written_in, reason=CARRIES)


class Draft(Note):
    """The note on a container from outside. All runs of a step start from one copy, the `base`."""

    __slots__ = ("added", "base", "is_read")

    def __init__(self, loops: Loops, thing: Any, base: Any) -> None:
        super().__init__(loops, thing)
        self.born, self.written_in = None, 0
        self.base = base  # None while it is long and has not been copied
        self.view = thing if base is None else base
        self.added: Any = None
        self.is_read = False  # as a whole, and not just by key

    def read(self) -> Any:
        self.is_read = True
        return self.view if not self.added else self.copied()

    def write(self, changes: bool = True, value: Any = None, reason: str = CHANGES_SHARED) -> Any:
        self.copied()
        return super().write(changes, value, reason)

    def live(self) -> Any:
        view = self.read()
        return view if self.base is None else self.copied()

    def additions(self) -> Any:
        if self.base is None and self.added is None:
            base = base_of(self.thing)
            self.added = {} if issubclass(base, dict) else set() if base is set else []
        return self.added

    def is_written(self) -> bool:
        if self.base is None or self.view is self.base:
            return bool(self.added)
        old, new = (x.values() if isinstance(x, dict) else x for x in (self.base, self.view))
        return not identical([*self.base, *old], [*self.view, *new])

    def copied(self) -> Any:
        if self.base is None:
            self.view = self.base = copy_of(self.thing)
        if self.view is self.base:
            view = self.view = self.base.copy()
            (view.update if isinstance(view, (dict, set)) else view.extend)(self.added or ())
            self.added = None
        return self.view


class Parameters(Note):
    """The note on a list of parameters from outside. The step sees the run's inputs in it."""

    __slots__ = ("recorder",)

    def __init__(
        self, loops: Loops, recorder: Recorder, thing: Any, view: Any, owners: Owners | None
    ) -> None:
        super().__init__(loops, thing, owners)
        self.view, self.born, self.recorder = view, None, recorder

    def write(self, changes: bool = True, value: Any = None, reason: str = CHANGES_SHARED) -> Any:
        self.loops.pay(CHANGES_LIST)
        self.recorder.stop(CHANGES_LIST)


class States(Draft):
    """The note on an optimizer's `state`. Its base has only the items that are no parameter's."""

    __slots__ = ("inserted",)

    def __init__(self, loops: Loops, thing: Any, base: Any) -> None:
        super().__init__(loops, thing, base)
        self.view = base.copy()
        self.inserted: list[Any] = []  # the keys that the step has added, in order

    def read(self) -> Any:
        self.loops.pay(WHOLE_STATE)
        return self.view

    def write(self, changes: bool = True, value: Any = None, reason: str = CHANGES_SHARED) -> Any:
        return self.read()

    def live(self) -> Any:
        return self.read()


class Owned(Note):
    """The note on a container in a parameter's state. `thing` is a copy with stand-ins in it."""

    __slots__ = ("owner", "path", "real")

    def __init__(self, loops: Loops, thing: Any, owner: Owner, path: KeyPath, real: Any) -> None:
        super().__init__(loops, thing)
        self.born = self.owner = owner
        self.path, self.real = path, real

    def read(self) -> Any:
        if self.loops.owner is not self.owner:
            self.loops.pay(NEIGHBOUR) if self.loops.turn else self.loops.pay_after_a_branch()
        return self.view

    def write(self, changes: bool = True, value: Any = None, reason: str = CHANGES_SHARED) -> Any:
        if self.loops.owner is not self.owner:
            self.loops.pay(NEIGHBOUR)
        self.loops.note_computing()
        return self.view


class Closed(Owned):
    """The same for one that no run has looked into. It is not copied, so it may be long."""

    __slots__ = ("added", "open")

    def __init__(
        self, loops: Loops, thing: Any, owner: Owner, path: KeyPath, open: Callable[[KeyPath], Any]
    ) -> None:
        super().__init__(loops, thing, owner, path, thing)
        self.open = open  # which ends the run
        self.added: list[Any] = []

    def read(self) -> Any:
        return self.open(self.path)

    def write(self, changes: bool = True, value: Any = None, reason: str = CHANGES_SHARED) -> Any:
        return self.open(self.path)

    def additions(self) -> Any:
        if type(self.thing) not in (list, deque):
            return None
        super().write()
        return self.added
