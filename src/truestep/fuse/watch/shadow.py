"""The world as one run of the step sees it: the real one, under the step's own writes."""

from typing import Any, Protocol

import torch

from truestep.fuse.errors import Place, Site, current_place
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch.ledger import Measure
from truestep.fuse.watch.loops import Loops, Owners
from truestep.fuse.watch.notes import BASES, LONG, Draft, Note, base_of, copy_of


class Surroundings(Protocol):
    """What the sandbox knows about the optimizer, and keeps from one run of a step to the next."""

    copies: dict[int, tuple[Any, Any]]  # by id: a container and its contents as first seen

    sites: set[Site]  # see `ledger.py`
    branching: set[Site]  # see `either.py`
    measure: Measure

    takes_ranges: bool
    has_taken_a_range: bool

    def recognise(self, container: Any) -> Note | None:
        """The note for a list of parameters or a part of their state."""

    def meet(self, optimizer: torch.optim.Optimizer, state: Any) -> None:
        """The step has read an optimizer's `state`."""

    def meet_groups(self, groups: Any) -> None:
        """The step has read an optimizer's `param_groups`."""

    def is_in_order(self, state: Any) -> bool:
        """Whether the parameters in an optimizer's state stand as they do in the groups."""

    def has_attributes(self) -> bool:
        """Whether any gradient or tensor of the state has attributes of its own."""


class Shadow:
    """The notes of one run. An object without one counts as from outside, which is always safe."""

    def __init__(self, loops: Loops, surroundings: Surroundings) -> None:
        self.notes: dict[int, Note] = {}
        self.drafts: list[Draft] = []
        self.lent: list[Any] = []  # so that no id is used twice
        # Values that live in no dict: in slots, cells and classes. By the holder's id and a name.
        self.places: dict[tuple[int, str], tuple[Any, Any]] = {}
        self.has_changed_classes = False
        # By its id, the line at which an object was put into one from outside.
        self.stored_at: dict[int, Place] = {}
        self._loops = loops
        self._surroundings = surroundings

    def add(self, note: Note) -> Any:
        self.notes[id(note.thing)] = note
        return note.thing

    def fresh(self, thing: Any, owners: Owners | None = None) -> Any:
        self.notes[id(thing)] = Note(self._loops, thing, owners)
        return thing

    def note(self, container: Any) -> Note:
        return self.notes.get(id(container)) or self._meet(container)

    def note_stored(self, value: Any) -> None:
        if type(value) not in PLAIN:
            self.stored_at[id(value)] = current_place()

    def is_fresh(self, thing: Any) -> bool:
        return type(self.notes.get(id(thing))) is Note

    def _meet(self, container: Any) -> Note:
        note = self._surroundings.recognise(container)
        if note is None and not isinstance(container, BASES):
            note = Note(self._loops, container)  # a tuple
            note.born = None
        elif note is None:
            copies, base = self._surroundings.copies, None
            if id(container) in copies:
                base = copies[id(container)][1]
            elif base_of(container).__len__(container) <= LONG:
                copies[id(container)] = container, (base := copy_of(container))
            self.drafts.append(note := Draft(self._loops, container, base))
        self.notes[id(container)] = note
        return note

    def lend(self, note: Note, copy: Any = None) -> Any:
        """A container's view, or a copy of it, for native code, which may hand it back."""
        view = note.live() if copy is None else copy
        self.notes[id(view)] = note
        self.lent.append(view)
        return view

    def changed_ids(self) -> set[int]:
        """Of the objects from outside that the step has written to."""
        written = (draft for draft in self.drafts if draft.is_written())
        return {id(draft.thing) for draft in written} | {holder for holder, _ in self.places}

    def real(self, thing: Any) -> Any:
        """The object that a view or a copy stands for."""
        note = self.notes.get(id(thing))
        return thing if note is None else getattr(note, "real", note.thing)
