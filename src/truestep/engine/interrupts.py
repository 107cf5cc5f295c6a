"""Holding Ctrl-C back while a step is half done."""

import _signal  # `signal` converts each handler to an enum, which is a tenth of a small step
from types import FrameType
from typing import Any


class Uninterrupted:
    """A context in which the first SIGINT waits until the end. A second one is not held."""

    def __enter__(self) -> None:
        self._held: list[FrameType | None] = []
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        try:
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._hold)
        except ValueError:  # only the main thread is interrupted
            self._handler = None

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held.append(frame)
        _signal.signal(_signal.SIGINT, self._handler)

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held:
                self._handler(_signal.SIGINT, self._held.pop())
