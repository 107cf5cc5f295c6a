"""The calls that wait until a step is taken, and the record of those that could not."""

import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from truestep.fuse.recorder import Keywords

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__  # all on one line


Frame = tuple[types.CodeType, int, dict[str, Any]]  # its code, line and globals


class Deferred(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: Keywords
    frames: tuple[Frame, ...]  # the step's that have led to the call, innermost first

    @property
    def verb(self) -> str:
        if getattr(self.function, "__module__", None) == "logging":
            return "logs"
        return {"print": "prints", "warn": "warns"}.get(self.function.__name__, "writes")

    def __call__(self) -> Any:
        """Make the call from frames like the step's, so that a warning or a log names its line."""
        call = self.function, self.args, self.kwargs
        for code, line, namespace in self.frames:
            relay = RELAY.replace(
                co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=line
            )
            call = types.FunctionType(relay, namespace), call, {}
        return call[0](*call[1])


class Effects:
    """The calls, clock times and locks of all runs of one step. Exit `locks` when it is over."""

    def __init__(self, may_perform: bool) -> None:
        self.may_perform = may_perform
        self.performs = False  # whether a call has been met that cannot wait
        self.is_rehearsing = False  # whether a sample may have effects, which nobody will apply
        self.performed: list[tuple[Any, Any, Exception | None]] = []  # site, result and error
        self.times: list[Any] = []
        self.locks = ExitStack()
        self._held: set[Any] = set()

    def release(self) -> None:
        self.locks.close()
        self._held.clear()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        self.is_rehearsing = True
        try:
            yield
        finally:
            self.is_rehearsing = False

    def hold(self, manager: Any) -> Any:
        """Keep a lock until the step's changes are made, and return a context in its place."""
        if type(manager) not in _LOCKS:
            return None
        if manager not in self._held:
            self.locks.enter_context(manager)
            self._held.add(manager)
        return nullcontext(True)
