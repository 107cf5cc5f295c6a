"""One safetensors file, streamed out with a checksum for each block."""

import json
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.storage.memory import CHUNK, stream
from truestep.checkpoint.storage.places import Place, place_of
from truestep.checkpoint.storage.source import Progress
from truestep.checkpoint.storage.stored import StoredTensor

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # `make gpu` installs nothing. These are the same sums, four times as slow.
    from zlib import crc32

BLOCK = 1 << 20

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
    path: Path | Place,
    tensors: Mapping[str, Tensor | StoredTensor],
    progress: Progress | None = None,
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
    written, size = 0, len(prefix) + end
    with place_of(path).create(size) as append, _Checksums(size) as checksums:
        for view in _joined(chain([memoryview(prefix)], chain.from_iterable(views))):
            checksums.add(view)
            append(view)
            written += len(view)
            if progress:
                progress(written, size)
    record = {"size": size, "crc32": checksums.text()}
    return record, {key: len(prefix) + header[key]["data_offsets"][0] for key in keys}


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
            self._sums[-1] = crc32(part, self._sums[-1])
            self._room -= len(part)
