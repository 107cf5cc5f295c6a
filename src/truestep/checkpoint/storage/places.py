"""A file or a folder, wherever it lies: the few operations that checkpoints need of a store."""

import errno
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from truestep.checkpoint.storage import disk
from truestep.errors import TruestepError

PATIENCE = 15.0
"""Seconds for which a client of a network file system may lag behind another one's writes."""

_WRITE_BEHIND = 16 << 20
_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::.*://)")
_FOLDED_URL = re.compile(r"(s3a?|gc?s|abfss?|az|hdfs|hf|https?|memory|oss|r2|s?ftp):(?=[/\\])")

StrPath = str | os.PathLike[str]
Write = Callable[[bytes | memoryview], object]


class Place(ABC):
    """It prints as its path or URL. A failure is an `OSError`, except where a method says so."""

    name: str
    can_rename = True
    """False if it is known beforehand that `rename` does nothing."""
    requests = 1
    """How many requests are best under way at once."""

    @property
    @abstractmethod
    def parent(self) -> "Place": ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Place": ...

    @abstractmethod
    def for_caller(self) -> Path | str:
        """What a user passes to get this place again."""

    def absolute(self) -> "Place":
        return self

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    def is_file(self) -> bool:
        """It looks twice, or a folder that is pruned meanwhile would count as a file."""
        return self.exists() and not self.is_folder() and self.exists()

    def is_dangling(self) -> bool:
        """Whether it is a link to nothing."""
        return False

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def modified(self) -> float:
        """When it was last written, in seconds by the store's own clock."""

    @abstractmethod
    def children(self) -> dict[str, "Place"]:
        """What a folder holds just now. One that does not exist holds nothing."""

    @abstractmethod
    def read(self, limit: int | None = None) -> bytes:
        """The first bytes of a file, or all. A failure is explained as by `disk.reading`."""

    @abstractmethod
    def create(self, size: int) -> AbstractContextManager[Write]:
        """Write a new file of about `size` bytes. It is durable when the context has ended."""

    @abstractmethod
    def reserve(self) -> AbstractContextManager[Write]:
        """Create an empty file, and give the function that fills it durably, once."""

    @abstractmethod
    def upload(self, content: bytes) -> None:
        """Write or replace a file in one go. An object store shows the old one or the new one."""

    @abstractmethod
    def rename(self, target: "Place") -> bool:
        """Replace `target` in one step. False, with nothing done, if the store cannot."""

    @abstractmethod
    def unlink(self) -> bool:
        """Delete a file if it is there. True only if the store vouches that this call did it."""

    @abstractmethod
    def make(self) -> list["Place"]:
        """Create a folder and its parents. Returns those that are new, innermost first."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Delete the folder if it is empty. This never raises."""

    def sync(self) -> None:  # noqa: B027
        """Make a folder's list of names durable."""


class Local(Place):
    """A path of the operating system, which may be on a network file system or another mount."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name

    def __str__(self) -> str:
        return str(self.path)

    @property
    def parent(self) -> "Local":
        return Local(self.path.parent)

    def __truediv__(self, name: str) -> "Local":
        return Local(self.path / name)

    def for_caller(self) -> Path:
        return self.path

    def absolute(self) -> "Local":
        return Local(self.path.absolute())

    def exists(self) -> bool:
        """Whether the path exists.

        An NFS client caches "no such file" for some seconds, so a miss is checked against a
        listing.
        """
        for _ in polling(PATIENCE):
            with _unless_gone():
                return bool(os.lstat(self.path))
            try:
                if not self.name or self.name not in self.parent._names():
                    return False
            except PermissionError:
                return False
        raise OSError(errno.EIO, f"the file system lists {self.name}, but does not find it")

    def is_folder(self) -> bool:
        return self.exists() and self.path.is_dir()

    def is_dangling(self) -> bool:
        return (target := self.link_target()) is not None and not Local(target).exists()

    def link_target(self) -> Path | None:
        """Where it leads in the end, if it is a symbolic link."""
        return Path(os.path.realpath(self.path)) if os.path.islink(self.path) else None

    def size(self) -> int:
        return self.path.stat().st_size

    def modified(self) -> float:
        return self.path.stat().st_mtime

    def children(self) -> dict[str, Place]:
        return {name: self / name for name in self._names()}

    def _names(self) -> list[str]:
        with _unless_gone():
            return os.listdir(self.path) if self.exists() else []
        return []

    def open(self) -> BinaryIO:
        with disk.reading(self):
            self.exists()  # It waits until a remembered miss has expired.
            return disk.open_regular(self.path)

    def read(self, limit: int | None = None) -> bytes:
        with disk.reading(self), self.open() as file:
            return file.read(-1 if limit is None else limit)

    @contextmanager
    def create(self, size: int) -> Iterator[Write]:
        written = 0

        def write(view: bytes | memoryview) -> None:
            nonlocal written
            before, written = written, written + file.write(view)
            if before // _WRITE_BEHIND != written // _WRITE_BEHIND:
                _write_behind(file)

        with open(self.path, "xb") as file:
            yield write
            _finish(file)

    @contextmanager
    def reserve(self) -> Iterator[Write]:
        # It stays open, because the mount of an object store may write each file only once.
        with open(self.path, "xb") as file:
            yield lambda content: _finish(file, content)

    def upload(self, content: bytes) -> None:
        with open(self.path, "wb") as file:
            _finish(file, content)

    def rename(self, target: Place) -> bool:
        return disk.rename(self.path, Path(target.for_caller()))

    def unlink(self) -> bool:
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        return True

    def make(self) -> list[Place]:
        if self.is_folder():
            return []
        new = self.parent.make() if self.name else []
        try:
            self.path.mkdir()
        except FileExistsError:  # Another process was quicker.
            if not self.is_folder() and self.exists():
                raise
            return new
        self.parent.sync()
        return [self, *new]

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def sync(self) -> None:
        disk.sync(self.path)


def place_of(path: StrPath | Place, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place that a user's path or fsspec URL stands for."""
    if isinstance(path, Place):
        return path
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, but got {type(storage_options).__name__}")
    text = os.fspath(path)
    if _URL.match(text):
        from truestep.checkpoint.storage.remote import connect

        return connect(text, storage_options or {})
    if (folded := _FOLDED_URL.match(text)) and not os.path.isdir(folded[0]):
        raise TruestepError(
            f"The path that begins with {folded[0]}/ looks like a URL that has lost a slash, as "
            f'pathlib.Path makes it. Pass a string that begins with "{folded[0]}//".'
        )
    expanded = os.path.expanduser(text)
    # A job that has been saving under a folder called "~" must still find its checkpoints.
    is_literal = expanded != text and os.path.exists(text) and not os.path.exists(expanded)
    return Local(Path(text if is_literal else expanded))


def polling(seconds: float) -> Iterator[None]:
    """Yields at once, and then after growing pauses until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.25)
        yield


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not (disk.is_gone(error) or isinstance(error, NotADirectoryError)):
            raise


def _finish(file: BinaryIO, content: bytes | memoryview = b"") -> None:
    file.write(content)
    file.flush()
    disk.make_durable(file.fileno())
    file.close()


def _write_behind(file: BinaryIO) -> None:
    """Start writing out what is cached, and release the pages that have been written out.

    The same few pages then serve the whole file. Otherwise a save claims its own size in page
    cache, which takes longer than the writing and pushes the training data out.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
