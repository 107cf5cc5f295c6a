"""Places behind an fsspec URL. Retries and time-outs are the business of the store's client."""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from truestep.checkpoint.storage import disk
from truestep.checkpoint.storage.places import Local, Place, Write
from truestep.checkpoint.storage.saves import DATA_FILE
from truestep.errors import TruestepError

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs"}
_PART = 50 << 20
_MAX_PARTS = 9_000  # S3 takes a file in at most 10,000.
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/]*@")


def connect(url: str, options: Mapping[str, Any]) -> Place:
    try:
        store, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        protocols = re.findall(r"(\w+)://", url)
        package = next((_PACKAGES[name] for name in protocols if name in _PACKAGES), None)
        remedy = f"Install it with `pip install {package}`." if package else str(error)
        raise TruestepError(
            f"{_shown(url)} needs {package or 'a package'}, which truestep does not bring. {remedy}"
        ) from error
    except Exception as error:
        raise TruestepError(
            f"Cannot open {_shown(url)}: {error}. Check the URL and storage_options."
        ) from error
    if isinstance(store, LocalFileSystem):
        return Local(Path(path))
    # Of a chain such as "simplecache::s3://bucket/run", the first link with a path is the place.
    end = url.find("::", url.index("://"))
    while end >= 0 and url.count("[", 0, end) > url.count("]", 0, end):  # within an IPv6 address
        end = url.find("::", end + 2)
    head, tail = (url, "") if end < 0 else (url[:end], url[end:])
    return Remote(store, path.rstrip("/"), re.sub(r"(?<![:/])/+$", "", head), tail)


class Remote(Place):
    def __init__(self, store: Any, path: str, url: str, tail: str, listed: Any = None) -> None:
        # A cache such as "simplecache::" hides whether its store has folders, and keeps a replaced
        # file for good. So it only serves reads of data files, whose names are never used again.
        self._cached = store
        while isinstance(store, CachingFileSystem):
            store = store.fs
        self._store, self._path, self._url, self._tail = store, path, url, tail
        self._listed = listed  # what the folder's listing has said of it
        self.name = path.rpartition("/")[2]
        # fsspec's own `mv` is a copy and a deletion. A store that has a rename overrides it.
        self.can_rename = type(store).mv is not fsspec.AbstractFileSystem.mv
        self.requests = 8 if self._cached.async_impl else 1  # Others are seldom safe for threads.

    def __str__(self) -> str:
        return _shown(self.for_caller())

    @property
    def parent(self) -> "Remote":
        path, slash, _ = self._path.rpartition("/")
        if not slash and "/" not in self._store.root_marker:  # a bucket
            return self
        return Remote(self._cached, path, self._url.rpartition("/")[0], self._tail)

    def __truediv__(self, name: str) -> "Remote":
        return self._child(name, None)

    def _child(self, name: str, listed: Any) -> "Remote":
        path = f"{self._path}/{name}" if self._path else self._store.root_marker + name
        url = f"{self._url.removesuffix('/')}/{name}"
        return Remote(self._cached, path, url, self._tail, listed)

    def for_caller(self) -> str:
        return self._url + self._tail

    def exists(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(self._info())
        return False

    def is_folder(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(self._info()["type"] == "directory")
        return False

    def size(self) -> int:
        return int(self._info()["size"])

    def _info(self) -> Any:
        if self._listed:
            return self._listed
        with self._afresh():
            return self._store.info(self._path)

    def modified(self) -> float:
        with self._afresh():
            return float(self._store.modified(self._path).timestamp())

    def children(self) -> dict[str, Place]:
        try:
            with self._afresh():
                listing = self._store.ls(self._path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A file lists itself, and so does the empty object that some tools make for a folder.
        inside = [item for item in listing if item["name"].strip("/") != self._path.strip("/")]
        named = {item["name"].rstrip("/").rpartition("/")[2]: item for item in inside}
        return {
            name: self._child(name, item)
            for name, item in named.items()
            if name not in ("", ".", "..")
        }

    def read(self, limit: int | None = None) -> bytes:
        with disk.reading(self), self._afresh():
            if limit is None:
                return bytes(self._store.cat_file(self._path))
            # S3 refuses any range of an empty file.
            return (
                bytes(self._store.cat_file(self._path, start=0, end=limit)) if self.size() else b""
            )

    def read_range(self, start: int, stop: int) -> bytes:
        store = self._cached if DATA_FILE.fullmatch(self.name) else self._store
        with disk.reading(self), _as_os_errors():
            content = bytes(store.cat_file(self._path, start=start, end=stop))
        if len(content) != stop - start:
            raise TruestepError(
                f"Cannot read {self}: a request for {stop - start:,} bytes got {len(content):,}. "
                "The store must serve ranges."
            )
        return content

    @contextmanager
    def create(self, size: int) -> Iterator[Write]:
        def write(view: bytes | memoryview) -> None:
            with _as_os_errors():
                file.write(view)

        options = {"block_size": size // _MAX_PARTS} if size > _PART * _MAX_PARTS else {}
        with _as_os_errors():
            file = self._store.open(self._path, "wb", **options)
        try:
            yield write
            with _as_os_errors():
                file.close()
        except BaseException:
            with suppress(Exception):  # Closing would publish the part that has been written.
                try:
                    file.discard()
                finally:
                    file.closed = True
            raise

    @contextmanager
    def reserve(self) -> Iterator[Write]:
        self.upload(b"")
        yield lambda content: self.upload(bytes(content))

    def upload(self, content: bytes) -> None:
        with _as_os_errors():
            self._store.pipe_file(self._path, content)

    def rename(self, target: Place) -> bool:
        assert isinstance(target, Remote)
        if self.can_rename:
            with _as_os_errors():
                self._store.mv(self._path, target._path)
        return self.can_rename

    def unlink(self) -> bool:
        with suppress(FileNotFoundError), _as_os_errors():
            self._store.rm_file(self._path)
        return False

    def make(self) -> list[Place]:
        # An object store has no folders, and its client would create the bucket.
        if not self.can_rename or self.is_folder():
            return []
        with _as_os_errors():
            self._store.makedirs(self._path, exist_ok=True)
        return [self]

    def remove_if_empty(self) -> None:
        with suppress(Exception):
            if self.can_rename and self.parent is not self and not self.children():
                self._store.rmdir(self._path)

    @contextmanager
    def _afresh(self) -> Iterator[None]:
        """Drop fsspec's cached listings, which never expire and decide whether a file exists."""
        with _as_os_errors():
            self._store.invalidate_cache(self._path)
            self._store.invalidate_cache(self._path.rpartition("/")[0])
            yield


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Convert the store client's own errors, such as for a lost connection, to `OSError`."""
    try:
        yield
    except (OSError, TruestepError, MemoryError):
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error


def _shown(url: str) -> str:
    return _PASSWORD.sub(r"\1:***@", url)
