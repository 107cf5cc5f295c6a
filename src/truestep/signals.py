"""Keeps signal handlers from running while a step, a save or a load is half done.

Python runs a handler on the main thread between any two bytecodes. A signal mask cannot stop that,
since any other thread may receive the signal. So while signals are held, each handler is replaced
by one that takes a note. A handler may also interrupt the replacing itself, and there raise, take
a step or install other handlers, which is why each function here can be repeated and re-entered.
"""

import _signal  # `signal` converts each handler to an enum, which is a tenth of a small step
import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import compress
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = tuple(sorted(_signal.valid_signals()))
_Action = ctypes.c_uint64 * 32  # room for any system's `struct sigaction`, which we never look into
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0

_main_thread = threading.main_thread().ident
_holding = False
_is_settled = False  # whether every handler has been replaced
_interruptible = False
_replaced: list["_Deferring"] = []
_pending: dict[int, tuple[Handler, FrameType | None]] = {}  # repeats merge, as in the kernel


def held(interruptible: bool = False) -> AbstractContextManager[None]:
    """Handlers wait until the outermost of these contexts ends. A second Ctrl-C does not wait.

    Nor does the first, if all open contexts are `interruptible` and it raises `KeyboardInterrupt`.
    """
    return _Context(True, interruptible)


def released() -> AbstractContextManager[None]:
    """Inside `held`: the handlers that wait run now, and others as their signals arrive."""
    return _Context(False, True)


class _Context:
    __slots__ = ("_before", "_interruptible", "_wanted", "_was_interruptible")

    def __init__(self, wanted: bool, interruptible: bool) -> None:
        self._wanted, self._interruptible = wanted, interruptible

    def __enter__(self) -> None:
        global _interruptible
        on_main = threading.get_ident() == _main_thread
        self._before, self._was_interruptible = _holding if on_main else None, _interruptible
        if on_main:
            _interruptible = self._interruptible and (_interruptible or not _holding)
            try:
                if not self._wanted:
                    _let_go()
                elif not _is_settled:
                    _hold()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        global _interruptible
        if self._before is None:
            return
        _interruptible = self._was_interruptible
        if not self._before:
            _let_go()
        elif not _holding:
            try:
                _hold()
            except BaseException:
                _hold()
                raise


class _Deferring:
    """Takes a handler's place. Whoever keeps it and calls it after the hold reaches the handler."""

    __slots__ = ("action", "handler", "number")

    def __init__(self, number: int, handler: Handler) -> None:
        self.number, self.handler, self.action = number, handler, _Action()
        _sigaction(number, None, self.action)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        cannot_wait = _interruptible and self.handler is _signal.default_int_handler
        if not _holding:
            self.handler(number, frame)
        elif cannot_wait or (number == _signal.SIGINT and number in _pending):
            try:
                _restore()  # an exception from here may cut the context's exit short
                handler, first = _pending.pop(number, (self.handler, frame))
                handler(number, first)
                self.handler(number, frame)
            except BaseException:
                _let_go()
                raise
            _hold()
        else:
            _pending[number] = self.handler, frame

    def swap(self, old: Handler, new: Handler) -> None:
        """Put `new` in the place of `old`, unless a third handler has been installed meanwhile."""
        number = self.number
        if _signal.getsignal(number) is old:
            found = _signal.signal(number, new)
            if found is not old:
                _signal.signal(number, found)
        if _signal.getsignal(number) is new:
            # `signal` has reset what `siginterrupt`, `faulthandler` or a C library had set.
            _sigaction(number, self.action, None)


def _hold() -> None:
    global _holding, _is_settled
    _holding = looks_again = True
    while looks_again:
        looks_again = False
        for number in compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
            handler = _signal.getsignal(number)
            if type(handler) is not _Deferring and callable(handler):
                looks_again |= handler is not _signal.default_int_handler  # which installs nothing
                deferring = _Deferring(number, handler)
                _replaced.append(deferring)
                deferring.swap(handler, deferring)
    _is_settled = _holding


def _restore() -> None:
    global _holding, _is_settled
    _is_settled = _holding = False
    while last := _replaced[-1:]:
        last[0].swap(last[0], last[0].handler)
        del _replaced[-1:]


def _let_go() -> None:
    try:
        _restore()
        for number in list(_pending):
            if waiting := _pending.pop(number, None):
                waiting[0](number, waiting[1])
    except BaseException:
        if _holding or _replaced or _pending:  # one handler's exception does not cancel the others
            _let_go()
        raise


def _forget() -> None:
    """In a child, the thread that forked is the main one, and no hold would ever end."""
    global _main_thread
    _main_thread = threading.get_ident()
    _pending.clear()
    _restore()


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget)
