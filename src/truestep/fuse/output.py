"""Intercepting prints, warnings and logs, which must not come from a branch that nothing takes."""

import builtins
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def intercept_output(listener: Callable[[str], object]) -> Iterator[None]:
    """Call `listener` before this thread prints, warns or logs. Other threads go on as before."""
    thread = threading.get_ident()
    real_print, real_warn, real_handle = builtins.print, warnings.warn, logging.Logger.handle

    def notify(verb: str) -> None:
        if threading.get_ident() == thread:
            listener(verb)

    def print(*args: Any, **kwargs: Any) -> None:
        notify("prints")
        real_print(*args, **kwargs)

    def warn(
        message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kw: Any
    ) -> None:
        notify("warns")
        real_warn(message, category, max(stacklevel, 1) + 1, *args, **kw)

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        notify("logs")
        real_handle(logger, record)

    try:
        _install(print, warn, handle)
        yield
    finally:
        _install(real_print, real_warn, real_handle)


def _install(*functions: Any) -> None:
    builtins.print, warnings.warn, logging.Logger.handle = functions  # type: ignore[method-assign]
