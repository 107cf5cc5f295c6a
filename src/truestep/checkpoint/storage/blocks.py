"""Reading ranges of a data file, none of which is handed out before its checksums have matched."""

import os
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import IO, Any, BinaryIO

from truestep.checkpoint.storage.datafile import BLOCK, crc32
from truestep.checkpoint.storage.disk import LFS_POINTER, cause_of, damaged, reading
from truestep.checkpoint.storage.places import Local, Place
from truestep.checkpoint.storage.transfers import no_room


class DataFile(ABC):
    def __init__(self, place: Place, size: int, checksums: str) -> None:
        self.place, self.size = place, size
        self._sums = bytes.fromhex(checksums)
        if type(size) is not int or len(self._sums) != 4 * -(-size // BLOCK):
            raise ValueError(f"{place.name} has not one checksum for each block")
        self.expected: set[int] = set()
        self._verified: set[int] = set()

    @abstractmethod
    def open(self) -> object:
        """Raise unless the file is there and has its size."""

    def close(self) -> None:  # noqa: B027
        """Close the file. A later read opens it again."""

    @abstractmethod
    def verify(self, blocks: Sequence[int], will_read: bool = True) -> None:
        """Check some blocks, in rising order."""

    @abstractmethod
    def _fill(self, view: memoryview, offset: int) -> None: ...

    def unverified(self, offset: int, length: int) -> set[int]:
        blocks = range(offset // BLOCK, -(-(offset + length) // BLOCK)) if length else ()
        return set(blocks) - self._verified

    def expect(self, offset: int, length: int) -> None:
        self.expected |= self.unverified(offset, length)

    def read_into(self, view: memoryview, offset: int) -> None:
        if blocks := self.unverified(offset, len(view)):
            self.verify(sorted(blocks))
        self._fill(view, offset)

    def _check_size(self, size: int) -> None:
        if size != self.size:
            is_pointer = size < 1024 and self.place.read().startswith(LFS_POINTER)
            cause = f"it has {size:,} bytes instead of {self.size:,}"
            hint = ", and is a Git LFS pointer that `git lfs pull` replaces" * is_pointer
            raise damaged(self.place, cause + hint)

    def _check(self, block: int, content: memoryview) -> None:
        if crc32(content).to_bytes(4, "big") != self._sums[4 * block : 4 * block + 4]:
            where = f"bytes {block * BLOCK:,} to {block * BLOCK + len(content):,}"
            raise damaged(self.place, f"{where} do not match their checksum")


class LocalFile(DataFile):
    """Its blocks are read once to be checked, and again, from the page cache, to be used."""

    place: Local

    def __init__(self, place: Local, size: int, checksums: str) -> None:
        super().__init__(place, size, checksums)
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()

    def open(self) -> BinaryIO:
        with self._lock:
            if self._file is None:
                self._file = self.place.open()
                with reading(self.place):
                    self._check_size(os.fstat(self._file.fileno()).st_size)
            return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def verify(self, blocks: Sequence[int], will_read: bool = True) -> None:
        buffer = memoryview(bytearray(min(BLOCK, self.size)))
        for block in blocks:
            view = buffer[: self.size - block * BLOCK]
            self._fill(view, block * BLOCK)
            self._check(block, view)
            self._verified.add(block)

    def _fill(self, view: memoryview, offset: int) -> None:
        try:
            end = offset + _read_at(self._file or self.open(), self._lock, view, offset)
        except OSError as error:
            raise damaged(self.place, f"reading it failed ({cause_of(error)})") from error
        if end < offset + len(view):
            raise damaged(self.place, f"it ends at byte {end:,} of {self.size:,}")


class Spool:
    """A temporary file for verified blocks, so that no request can fail once a load is writing."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, content: memoryview) -> int:
        """Append the bytes, and return the offset at which they begin."""
        try:
            with self._lock:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                offset = self._file.seek(0, os.SEEK_END)
                while content:
                    content = content[self._file.write(content) :]
                return offset
        except OSError as error:
            raise no_room(error) from error

    def read_into(self, view: memoryview, offset: int) -> None:
        assert self._file is not None
        _read_at(self._file, self._lock, view, offset)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class RemoteFile(DataFile):
    """Its blocks are downloaded once, in ranges, and wait in a spool until they are used."""

    place: Any

    def __init__(self, place: Place, size: int, checksums: str, spool: Spool) -> None:
        super().__init__(place, size, checksums)
        self._spool = spool
        self._offsets: dict[int, int] = {}

    def open(self) -> None:
        with reading(self.place):
            self._check_size(self.place.size())

    def verify(self, blocks: Sequence[int], will_read: bool = True) -> None:
        for first, count in _runs(blocks):
            start, stop = first * BLOCK, min((first + count) * BLOCK, self.size)
            content = memoryview(self.place.read_range(start, stop))
            for index in range(count):
                self._check(first + index, content[index * BLOCK : (index + 1) * BLOCK])
            if will_read:
                offset = self._spool.add(content)
                self._offsets.update({first + n: offset + n * BLOCK for n in range(count)})
                self._verified.update(range(first, first + count))

    def _fill(self, view: memoryview, offset: int) -> None:
        while view:
            block, within = divmod(offset, BLOCK)
            part, view = view[: BLOCK - within], view[BLOCK - within :]
            self._spool.read_into(part, self._offsets[block] + within)
            offset += len(part)


def _runs(blocks: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first and the count of each run of neighbours, cut to the size of one request."""
    for _, run in groupby(enumerate(blocks), lambda pair: (pair[1] - pair[0], pair[0] // 16)):
        members = [block for _, block in run]
        yield members[0], len(members)


def _read_at(file: Any, lock: threading.Lock, view: memoryview, offset: int) -> int:
    """The number of bytes that were read: all of the view's, unless the file ends."""
    done = 0
    while part := view[done : done + (1 << 30)]:
        if hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [part], offset + done)
        else:
            with lock:
                file.seek(offset + done)
                count = file.readinto(part)
        if not count:
            break
        done += count
    return done
