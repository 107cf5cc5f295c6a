"""One run of a step: what its hooks share, and how rewritten code finds them."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import GeneratorType
from typing import Any, TypeVar

from truestep.fuse.errors import Stop
from truestep.fuse.recorder import NO_KEYWORDS, Keywords
from truestep.fuse.watch.array_drafts import ArrayDraft
from truestep.fuse.watch.deferred import Deferred, Effects
from truestep.fuse.watch.ledger import Ledger
from truestep.fuse.watch.loops import Loops, Variable
from truestep.fuse.watch.mode import WatchedMode
from truestep.fuse.watch.shadow import Shadow, Surroundings

Function = TypeVar("Function", bound=Callable[..., Any])

HOOKS: dict[str, Callable[..., Any]] = {}


class _Current(threading.local):
    run: "Run | None" = None


_current = _Current()


def hook(function: Function) -> Function:
    """Register a hook. It gets the run, the details from `rewriting`, and the stack's operands."""
    HOOKS[function.__name__] = function
    return function


@hook
def current_run(_: None) -> "Run | None":
    return _current.run


class Run:
    def __init__(
        self, recorder: WatchedMode, surroundings: Surroundings, effects: Effects, is_sample: bool
    ) -> None:
        self.recorder = recorder
        self.surroundings = surroundings
        self.effects = effects
        self.loops = Loops(recorder, is_sample)
        self.ledger = Ledger(recorder, self.loops, surroundings.sites, surroundings.measure)
        recorder.ledger = self.ledger
        self.shadow = Shadow(self.loops, surroundings)
        self.notes = self.shadow.notes
        self.optimizer: Any = None  # the optimizer whose step hooks have been called already
        self.arrays: dict[int, ArrayDraft] = {}
        # Until the closure is called, if it is known to be: each holder, name and value read.
        self.early: list[tuple[Any, Any, Any]] | None = None
        self.suppressing = 0  # how many `contextlib.suppress` it is inside
        self.deferred: list[Deferred] = []
        self.sent: list[Any] = []  # the step's own objects among their arguments
        self.performed = self.timed = 0  # how many calls and clock times of `effects` it used
        self.iterators: dict[int, int] = {}  # the step's own, and the turn that made each
        self.cells: dict[int, tuple[Any, Variable]] = {}
        self.outside_cells: set[int] = set()
        self._generators: list[weakref.ref[Any]] = []  # no WeakSet: its callback can eat Ctrl-C

    def made_iterator(self, iterator: Any) -> Any:
        """Note an iterator as the step's own. We hold no reference: dropping it ends its loop."""
        self.iterators[id(iterator)] = self.loops.turn
        if type(iterator) is GeneratorType:
            self._generators.append(weakref.ref(iterator))
        return iterator

    def invoke(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: Keywords = NO_KEYWORDS,
        is_unused: bool = False,
    ) -> Any:
        """Call something as the step would. Any hook may need that, for a special method."""
        return HOOKS["invoke"](self, function, args, kwargs, is_unused)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, _current.run = _current.run, self
        try:
            return self.invoke(function, args, kwargs)
        finally:
            try:
                self._close_generators()
            finally:
                _current.run = outer

    def _close_generators(self) -> None:
        for generator in filter(None, [reference() for reference in self._generators]):
            with suppress(Stop):
                generator.close()

    def close(self) -> None:
        """Break all reference cycles, since `held.py` counts the references to tensors."""
        shadow, counted = self.shadow, self.loops.counted
        for table in (self.notes, self.cells, self.sent, shadow.drafts, shadow.lent, counted):
            table.clear()
