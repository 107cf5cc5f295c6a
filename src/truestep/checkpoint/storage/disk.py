"""Opening, syncing and replacing local files, as far as the file system allows."""

import errno
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from truestep.errors import DamagedCheckpointError, TruestepError

if sys.platform == "darwin":
    import fcntl

LFS_POINTER = b"version https://git-lfs"
"""How the file begins that git checks out in the place of a large one."""

_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


def open_regular(path: Path) -> BinaryIO:
    """Open a file of a checkpoint, and never wait on a pipe or a device that stands in for it."""
    with reading(path):
        descriptor = os.open(
            path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        )
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise damaged(path, "it is not a regular file")
    return open(descriptor, "rb", buffering=0)


def damaged(path: object, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path} is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint."
    )


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn an `OSError` into our errors: a missing file is damage, and anything else is not."""
    try:
        yield
    except TruestepError:
        raise
    except OSError as error:
        if is_gone(error):
            raise damaged(path, "it is missing") from None
        raise TruestepError(
            f"Cannot read {path}: {cause_of(error)}. Check the path and its permissions."
        ) from error


@contextmanager
def well_formed(path: object) -> Iterator[None]:
    """Around code that takes a file's content apart: any error means that the file is damaged."""
    try:
        yield
    except (TruestepError, MemoryError):
        raise
    except Exception as error:
        cause = f"it does not follow the format ({type(error).__name__}: {error})"
        raise damaged(path, cause) from error


def is_gone(error: OSError) -> bool:
    """Whether the file is missing. NFS reports one that another client deleted as stale."""
    return isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE


def cause_of(error: OSError) -> str:
    return str(error.strerror or error).rstrip(".")


def make_durable(descriptor: int) -> None:
    """Send a file, or a folder's list of names, to the disk, where the system has a way to."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
    if sys.platform == "darwin":  # There fsync stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Always so on Windows.
        return
    try:
        make_durable(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> bool:
    """False if the file system has no rename, as the mount of an object store may not."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only if the writing succeeds."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            if not rename(draft, path):
                shutil.copyfile(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        sync(path.parent)
    except OSError as error:
        raise TruestepError(
            f"Could not write {path}: {cause_of(error)}. Check the folder's permissions "
            "and its free space."
        ) from error
