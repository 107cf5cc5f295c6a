"""Threads for file and checksum work, which releases the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
_MAX_THREADS = 8


def _cores() -> int:
    """How many threads to use: at least two, so that disk work overlaps with checksums.

    torch's number of threads is no guide, because torchrun sets it to 1.
    """
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(usable or 1, 2)


def run_all(work: Callable[[T], object], items: Iterable[T], threads: int | None = None) -> None:
    """Call `work` on every item, in any order. The first error stops the rest, and is raised."""
    waiting = deque(items)
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    count = min(threads or _cores(), _MAX_THREADS, len(waiting))
    helpers = []
    with suppress(RuntimeError):  # From Python 3.12 on, no thread starts once the exit has begun.
        for _ in range(count - 1):
            helper = threading.Thread(target=drain, daemon=True)
            helper.start()
            helpers.append(helper)
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
