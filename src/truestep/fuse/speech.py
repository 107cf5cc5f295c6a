"""Keeping a step from reporting on a branch that no parameter may take."""

import builtins
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overheard(listener: Callable[[str], object]) -> Iterator[None]:
    """Call `listener` before this thread prints, warns or logs. Other threads go on as before."""
    thread = threading.get_ident()
    real_print, real_warn, real_handle = builtins.print, warnings.warn, logging.Logger.handle

    def hear(verb: str) -> None:
        if threading.get_ident() == thread:
            listener(verb)

    def print(*args: Any, **kwargs: Any) -> None:
        hear("prints")
        real_print(*args, **kwargs)

    def warn(
        message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kw: Any
    ) -> None:
        hear("warns")
        real_warn(message, category, max(stacklevel, 1) + 1, *args, **kw)

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        hear("logs")
        real_handle(logger, record)

    _install(print, warn, handle)
    try:
        yield
    finally:
        _install(real_print, real_warn, real_handle)


def _install(*functions: Any) -> None:
    builtins.print, warnings.warn, logging.Logger.handle = functions  # type: ignore[method-assign]
