"""One safetensors file: streamed out with a checksum for each block, and read back by range."""

import json
import os
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from truestep.checkpoint.storage.disk import damaged, open_regular
from truestep.checkpoint.storage.memory import CHUNK, stream
from truestep.checkpoint.storage.source import Progress
from truestep.checkpoint.storage.stored import StoredTensor

BLOCK = 1 << 20
_WRITE_BEHIND = 16 << 20

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write(
    path: Path, tensors: Mapping[str, Tensor | StoredTensor], progress: Progress | None = None
) -> tuple[dict[str, Any], dict[str, int]]:
    """Write a new file durably. Returns its record for the manifest, and each tensor's offset."""
    # The format allows no gaps, so the widest elements go first and all stay aligned.
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.numel() * tensor.dtype.itemsize
        code, shape = _describe(tensor)
        header[key] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    prefix = len(text).to_bytes(8, "little") + text

    values = (tensors[key] for key in keys)
    views = (stream(t.read() if isinstance(t, StoredTensor) else t) for t in values)
    written = 0
    with open(path, "xb") as file, _Checksums(len(prefix) + end) as checksums:
        for view in _joined(chain([memoryview(prefix)], chain.from_iterable(views))):
            checksums.add(view)
            before, written = written, written + file.write(view)
            if before // _WRITE_BEHIND != written // _WRITE_BEHIND:
                _write_behind(file)
            if progress:
                progress(written, len(prefix) + end)
        file.flush()
        os.fsync(file.fileno())
    record = {"size": len(prefix) + end, "crc32": checksums.text()}
    return record, {key: len(prefix) + header[key]["data_offsets"][0] for key in keys}


def _write_behind(file: BinaryIO) -> None:
    """Start writing out what is cached, and release the pages that have been written out.

    The same few pages then serve the whole file. Otherwise a save claims its own size in page
    cache, which takes longer than the writing and pushes the training data out.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def has_code(dtype: torch.dtype) -> bool:
    """Whether any reader of safetensors gets tensors of this type back as they are."""
    return dtype in _CODES


def _describe(tensor: Tensor | StoredTensor) -> tuple[str, tuple[int, ...]]:
    dtype, shape = tensor.dtype, tuple(tensor.shape)
    if dtype in _CODES:
        return _CODES[dtype], shape
    if dtype.is_complex and dtype.to_real() in _CODES:
        return _CODES[dtype.to_real()], (*shape, 2)
    return "U8", (*shape, dtype.itemsize)


def _joined(views: Iterable[memoryview]) -> Iterator[memoryview]:
    """The same bytes with small views joined, since each costs a system call and a hand-over."""
    small = bytearray()
    for view in views:
        is_small = len(view) < BLOCK // 4
        if is_small:
            small += view
        if small and (not is_small or len(small) >= BLOCK):
            yield memoryview(small)
            small = bytearray()
        if not is_small:
            yield view
    yield memoryview(small)


class _Checksums:
    """The CRC-32 of each block of a stream, worked out beside the thread that writes it."""

    def __init__(self, size: int) -> None:
        # A background save leaves the other cores to training, and may outlive the thread pools.
        beside = size > CHUNK and threading.current_thread() is threading.main_thread()
        self._pool = ThreadPoolExecutor(1) if beside else None
        self._pending: deque[Future[None]] = deque()
        self._sums: list[int] = []
        self._room = 0  # the bytes that the last block still lacks

    def __enter__(self) -> "_Checksums":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()

    def add(self, view: memoryview) -> None:
        if self._pool:
            try:
                self._pending.append(self._pool.submit(self._add, view))
            except RuntimeError:  # The interpreter is exiting: this is a save in an atexit hook.
                self._pool.shutdown()
                self._pool = None
        if not self._pool:
            self._add(view)
        elif len(self._pending) > 2:
            self._pending.popleft().result()

    def text(self) -> str:
        for future in self._pending:
            future.result()
        return "".join(f"{value:08x}" for value in self._sums)

    def _add(self, view: memoryview) -> None:
        while view:
            if not self._room:
                self._sums.append(0)
                self._room = BLOCK
            part, view = view[: self._room], view[self._room :]
            self._sums[-1] = zlib.crc32(part, self._sums[-1])
            self._room -= len(part)


class DataFile:
    """Reads byte ranges of a data file, and hands out none whose blocks have not been verified."""

    def __init__(self, path: Path, size: int, crc32: str) -> None:
        self.path, self.size = path, size
        self._sums = bytes.fromhex(crc32)
        if type(size) is not int or len(self._sums) != 4 * -(-size // BLOCK):
            raise ValueError(f"{path.name} has not one checksum for each block")
        self.expected: set[int] = set()
        self._verified: set[int] = set()
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()

    def open(self) -> BinaryIO:
        with self._lock:
            if self._file is None:
                self._file = open_regular(self.path)
                if (size := os.fstat(self._file.fileno()).st_size) != self.size:
                    raise damaged(self.path, f"it has {size:,} bytes instead of {self.size:,}")
            return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def unverified(self, offset: int, length: int) -> set[int]:
        blocks = range(offset // BLOCK, -(-(offset + length) // BLOCK)) if length else ()
        return set(blocks) - self._verified

    def expect(self, offset: int, length: int) -> None:
        self.expected |= self.unverified(offset, length)

    def verify(self, blocks: Iterable[int]) -> None:
        buffer = memoryview(bytearray(min(BLOCK, self.size)))
        for block in blocks:
            start = block * BLOCK
            view = buffer[: self.size - start]
            self._fill(view, start)
            if zlib.crc32(view).to_bytes(4, "big") != self._sums[4 * block : 4 * block + 4]:
                where = f"bytes {start:,} to {start + len(view):,}"
                raise damaged(self.path, f"{where} do not match their checksum")
            self._verified.add(block)

    def read_into(self, view: memoryview, offset: int) -> None:
        if blocks := self.unverified(offset, len(view)):
            self.verify(sorted(blocks))
        self._fill(view, offset)

    def _fill(self, view: memoryview, offset: int) -> None:
        file = self._file or self.open()
        while view:
            try:
                if hasattr(os, "preadv"):
                    count = os.preadv(file.fileno(), [view[: 1 << 30]], offset)
                else:
                    with self._lock:
                        file.seek(offset)
                        count = file.readinto(view[: 1 << 30])  # type: ignore[attr-defined]
            except OSError as error:
                raise damaged(self.path, f"reading it failed ({error.strerror})") from error
            if not count:
                raise damaged(self.path, f"it ends at byte {offset:,} of {self.size:,}")
            view, offset = view[count:], offset + count
