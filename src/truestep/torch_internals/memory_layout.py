"""Where torch keeps a tensor's description in memory, for checks that run as native code.

Nothing is assumed: each field is found by its value in tensors made for the purpose, and a pointer
is followed only once torch has confirmed where it leads.
"""

import ctypes
import sys
from typing import NamedTuple

import torch

INLINE_DIMENSIONS = 5

_DTYPES = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.complex64, torch.complex128, torch.int64, torch.int32, torch.uint8, torch.bool),
    *(torch.int16, torch.int8),
)


class MemoryLayout(NamedTuple):
    """Offsets in 8-byte words."""

    impl: int  # in the Python object
    storage: int  # this and the next six are in the TensorImpl
    version: int
    dimensions: int  # then the sizes, and then the strides, INLINE_DIMENSIONS of each
    offset: int
    numel: int
    kind: int  # two bytes of dtype, and three of device
    keys: int
    data: int  # this and the next are in the StorageImpl
    capacity: int  # then eight one-byte flags, of which the last six ask for care with the pointer
    counter: int  # in the version counter
    grad: int  # in the autograd record, whose address follows that of the storage
    python_object: int  # in the TensorImpl; only ever prefetched, so it may be a guess
    item_sizes: dict[int, int]  # by dtype code


def find() -> MemoryLayout | None:
    """This torch's layout, or None if it is not of the expected form."""
    if sys.implementation.name != "cpython" or sys.byteorder != "little" or sys.maxsize < 2**32:
        return None
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            return _find()
    except (ValueError, AttributeError, RuntimeError):
        return None


def _find() -> MemoryLayout:
    probe = torch.zeros(1009, dtype=torch.float32).as_strided((3, 5, 7), (101, 17, 2), 13)
    storage = probe.untyped_storage()
    impl = _words(id(probe), 4).index(probe._cdata)
    fields = _words(probe._cdata, 14)
    in_storage = _words(storage._cdata, 9)
    dimensions = next((i for i in range(11) if fields[i : i + 4] == [3, 3, 5, 7]), -1)
    offset = dimensions + 1 + 2 * INLINE_DIMENSIONS
    kind, keys = offset + 2, offset + 3
    _expect(dimensions > 0)
    fields = _words(probe._cdata, keys + 1)
    _expect(fields[offset - INLINE_DIMENSIONS : offset - 2] == [101, 17, 2])
    _expect(fields[offset : offset + 2] == [13, 105])
    _expect(fields[keys] == torch._C._dispatch_keys(probe).raw_repr())

    # Only the storage and the version counter are equal in a view and its base, and differ in an
    # unrelated tensor.
    first = torch.zeros(1)
    second, unrelated = first.detach(), torch.zeros(1)
    a, b, c = (_words(tensor._cdata, dimensions) for tensor in (first, second, unrelated))
    place = fields.index(storage._cdata)
    (version,) = (i for i in range(2, dimensions) if a[i] == b[i] != c[i] and i != place)
    for _ in range(7):
        torch.autograd.graph.increment_version(first)
    counter = [word & 0xFFFFFFFF for word in _words(a[version], 3)].index(first._version)

    unrelated.grad = first
    record = _words(unrelated._cdata, place + 2)[place + 1]
    _expect(c[place + 1] == 0 and record != 0)
    grad = _words(record, 12).index(first._cdata)

    samples = [torch.empty(1, dtype=dtype) for dtype in _DTYPES]
    item_sizes = {_words(t._cdata, keys)[kind] & 0xFFFF: t.element_size() for t in samples}
    _expect(len(item_sizes) == len(_DTYPES) and max(item_sizes) < 256)
    return MemoryLayout(
        *(impl, place, version, dimensions, offset, offset + 1, kind, keys),
        in_storage.index(storage.data_ptr()),
        in_storage.index(storage.nbytes()),
        counter,
        grad,
        next((i for i, word in enumerate(fields) if word & ~1 == id(probe)), version),
        item_sizes,
    )


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of the writes to a tensor and its views."""
    return tensor._version


def version_or_zero(tensor: torch.Tensor) -> int:
    """The same, and 0 for a tensor made in inference mode, which has no such count."""
    return 0 if tensor.is_inference() else version_of(tensor)


def special_tensors() -> list[torch.Tensor]:
    """Tensors whose memory may not be used as it stands: negated lazily, and copy-on-write."""
    return [torch._neg_view(torch.ones(4)), torch._lazy_clone(torch.ones(4))]


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("torch's tensors are laid out differently")
