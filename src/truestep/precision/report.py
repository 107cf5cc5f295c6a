"""How a state is stored, for `ts.explain`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.precision.eager import local
from truestep.precision.keys import encoded
from truestep.precision.options import dtype_name

_SEVERAL = "several tensors"
_CODES = {torch.int8: "8-bit, signed", torch.uint8: "8-bit, non-negative"}


@dataclass(frozen=True)
class StateReport:
    """The tensors under one key that are stored alike, without counters."""

    key: str
    encoding: str  # "8-bit, signed", "8-bit, non-negative" or the name of a dtype
    tensors: int
    bytes: int  # on this rank
    reason: str  # why `state_dtype` has left them alone


def state_reports(states: Iterable[tuple[Any, Mapping[Any, str]]]) -> tuple[StateReport, ...]:
    """Given each parameter's entries, and the reasons that were noted for them."""
    alike: dict[tuple[str, str, str], list[int]] = {}
    for entries, reasons in states:
        for key, encoding, size in _stored(entries) if isinstance(entries, dict) else ():
            reason = "it is a container" if encoding == _SEVERAL else reasons.get(key, "")
            alike.setdefault((str(key), encoding, reason), []).append(size)
    return tuple(
        StateReport(key, encoding, len(sizes), sum(sizes), reason)
        for (key, encoding, reason), sizes in alike.items()
    )


def _stored(entries: dict[Any, Any]) -> Iterator[tuple[Any, str, int]]:
    sizes = {key: _bytes(value) for key, value in entries.items()}
    for key, (codes, scales) in encoded(entries).items():
        size = sizes.pop(codes, 0) + sizes.pop(scales, 0)
        yield key, _CODES.get(getattr(entries.get(codes), "dtype", torch.bool), "damaged"), size
    for key, size in sizes.items():
        if size:
            yield key, dtype_name(getattr(entries[key], "dtype", _SEVERAL)), size


def _bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return local(value).numel() * value.itemsize if value.ndim else 0
    items = value.values() if isinstance(value, dict) else value
    return sum(map(_bytes, items)) if isinstance(value, dict | list | tuple) else 0
