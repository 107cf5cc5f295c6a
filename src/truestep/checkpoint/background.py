"""Saves that go on beside training. There is one at a time, and its failure is always reported."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from truestep.errors import TruestepError


class PendingSave:
    """A save that is being written in the background."""

    def __init__(self, path: object, write: Callable[[], None]) -> None:
        self._path, self._process = path, os.getpid()  # A forked child has no such thread.
        self._error: BaseException | None = None
        self._reported = self._has_ended = False
        self._thread = threading.Thread(target=self._run, args=(write,), name="truestep-save")

    def wait(self) -> None:
        """Block until the checkpoint is on disk. Raises if the save has failed."""
        self._join()
        if self._error is not None:
            self._reported = True
            message = f"The background save to {self._path} failed. {self._error}"
            raise TruestepError(message) from self._error

    def done(self) -> bool:
        """Whether the checkpoint is on disk. Raises if the save has failed."""
        if self._is_running():
            return False
        self.wait()
        return True

    def _is_running(self) -> bool:
        return not self._has_ended and self._process == os.getpid()

    def _join(self) -> None:
        """Wait for the writing thread by polling.

        `Thread.join` will not do: before Python 3.13, an exception inside it marks a running thread
        as ended. Nor will a lock, since a signal handler may interrupt this wait and then wait too.
        """
        while self._is_running():
            time.sleep(0.002)

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._error = error
            print(f"truestep: the background save to {self._path} failed. {error}", file=sys.stderr)
        finally:
            self._has_ended = True


_pending: list[PendingSave] = []


def start_in_background(path: object, write: Callable[[], None]) -> PendingSave:
    pending = PendingSave(path, write)
    pending._thread.start()
    _pending.append(pending)
    _join_before_pools_close()
    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process():
        from multiprocessing.util import Finalize

        # Such a process leaves without running atexit hooks.
        Finalize(None, _finish_at_exit, exitpriority=0)
    return pending


@cache
def _join_before_pools_close() -> None:
    """An object store's client needs thread pools, which close before `atexit` hooks run."""
    import concurrent.futures.thread  # noqa: F401  # Its hook comes first, and so runs after ours.

    with suppress(RuntimeError):  # The interpreter is exiting already.
        threading._register_atexit(_join_pending)  # type: ignore[attr-defined]


def _join_pending() -> None:
    for pending in list(_pending):
        pending._join()


def finish_pending() -> None:
    """Wait for the save in progress, and raise its failure unless someone has seen it."""
    while _pending:
        pending = _pending[0]
        pending._join()
        with suppress(ValueError):
            _pending.remove(pending)
        if not pending._reported:
            pending.wait()


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish_pending()
    except TruestepError as error:
        print(f"truestep: exiting with status 1. {error}", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)  # An exception in an exit hook does not change the exit status.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending.clear)
