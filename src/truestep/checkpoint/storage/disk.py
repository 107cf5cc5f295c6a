"""Opening, syncing and locking files and folders, as far as the operating system allows."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from truestep.errors import DamagedCheckpointError, TruestepError

if sys.platform != "win32":
    import fcntl

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


def open_regular(path: Path) -> BinaryIO:
    """Open a file of a checkpoint, and never wait on a pipe or a device that stands in for it."""
    try:
        descriptor = os.open(
            path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        )
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except OSError as error:
        raise TruestepError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise damaged(path, "it is not a regular file")
    return open(descriptor, "rb", buffering=0)


def damaged(path: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path} is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint."
    )


def sync(folder: Path) -> None:
    """Make the folder's list of names durable, where the system has a way to."""
    with _descriptor(folder) as descriptor:
        if descriptor is not None:
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make saves to one folder take turns, or each would clear away the other's files."""
    with _descriptor(folder) as descriptor:
        if descriptor is None:
            yield
            return
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:  # Closing is not enough: a forked data loader holds the descriptor too.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _descriptor(folder: Path) -> Iterator[int | None]:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Always so on Windows.
        descriptor = None
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only if the writing succeeds."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        sync(path.parent)
    except OSError as error:
        raise TruestepError(
            f"Could not write {path}: {error.strerror or error}. Check the folder's permissions "
            "and its free space."
        ) from error
