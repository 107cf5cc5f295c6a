"""Holding Ctrl-C back while a step is half done."""

import signal
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """A context in which the first SIGINT waits until the end. A second one is not held."""

    def __enter__(self) -> None:
        self._handler: Any = None
        self._held: list[FrameType | None] = []
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held.append(frame)
        signal.signal(signal.SIGINT, self._handler)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(signal.SIGINT, self._held.pop())
