"""Getting tables to the device without waiting for it, inside a CUDA graph's capture too.

No table is ever written twice. A changed one goes to new memory, on the stream that will read it,
and torch's allocators reuse the old memory only in that stream's order.
"""

import ctypes
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

from truestep.backends.batch import Uncapturable

# Pinned memory is set aside for this many captures of a step, and this many bytes at least.
CAPTURES = 32
RESERVE = 1 << 22


class Cuda:
    """All that this back end asks of CUDA itself. Ask it within `selected()`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Interpreted(Cuda):
    """The host, in the place of a device."""

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def stream(self) -> int:
        return 0

    def capturing(self) -> bool:
        return False

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def driver(device: torch.device) -> Cuda:
    return Cuda(device) if device.type == "cuda" else Interpreted(device)


class Reserve:
    """Pinned memory for the tables of captured steps, which every replay copies again.

    It cannot be allocated during a capture. Nothing says when a graph dies, so what was taken is
    never given back.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._taken: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def provide(self, cuda: Cuda, size: int) -> None:
        """Outside a capture: make room for later captures of a table of this size."""
        wanted = max(CAPTURES * size, RESERVE // 2)
        if self._free.numel() < wanted:
            with self._lock:
                self._free = cuda.pinned(2 * wanted)

    def take(self, size: int) -> torch.Tensor:
        with self._lock:
            if self._free.numel() < size:
                raise Uncapturable(
                    "earlier captures have used up the pinned memory for its tables. Run one step "
                    "outside a capture first."
                )
            self._taken.append(self._free[:size])
            self._free = self._free[-(-size // 16) * 16 :]
            return self._taken[-1]


_reserve = Reserve()


class Upload:
    """The device's copy of an array that changes now and then."""

    def __init__(self, cuda: Cuda, dtype: torch.dtype) -> None:
        self._cuda = cuda
        self._dtype = dtype
        self.stream: int | None = None  # that of the last `of`; None if that was in a capture
        self._sent: tuple[int, bytes] | None = None
        self._copy = torch.empty(0, dtype=dtype, device="cpu")

    def of(self, array: NDArray[Any]) -> torch.Tensor:
        """For kernels that are launched next on the current stream."""
        cuda = self._cuda
        data = array.tobytes() or bytes(self._dtype.itemsize)
        if cuda.capturing():
            # The copy becomes part of the graph, into the graph's own memory. So a replay depends
            # on nothing that a later step replaces, and a later step on nothing never replayed.
            self.stream = None
            return self._send(data, _reserve.take(len(data)))
        _reserve.provide(cuda, len(data))
        self.stream = cuda.stream()
        wanted = (self.stream, data)
        if wanted != self._sent:
            self._copy = self._send(data, cuda.pinned(len(data)))
            self._sent = wanted
        return self._copy

    def _send(self, data: bytes, pinned: torch.Tensor) -> torch.Tensor:
        ctypes.memmove(pinned.data_ptr(), data, len(data))
        return pinned.view(self._dtype).to(self._cuda.device, non_blocking=True, copy=True)
