"""Different tensors that are views of one storage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from truestep.errors import TruestepError
from truestep.names.tying import distinct
from truestep.strides import byte_range, reach
from truestep.torch_internals.conversion import storage_id

# These compilers treat every tensor as a value: a write to one input never reaches another.
_DEVICES_WITHOUT_VIEWS = "lazy", "xla"


class Placement(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        return self.offset + reach(self.shape, self.strides)


@dataclass(frozen=True)
class Views:
    """Where some tensors lie in one storage, each under its first name."""

    placements: dict[str, Placement]
    obstacle: str | None
    """Why the same views cannot be made of a converted storage, if they cannot."""

    @property
    def start(self) -> int:
        return min(placement.offset for placement in self.placements.values())

    @property
    def length(self) -> int:
        return max(placement.end for placement in self.placements.values()) - self.start

    def span(self, member: Tensor) -> Tensor:
        """The stretch of the storage that holds them all, as a flat tensor."""
        return member.detach().as_strided((self.length,), (1,), self.start)

    def over(self, span: Tensor) -> dict[str, Tensor]:
        """The same views of another flat tensor."""
        if obstacle := self.obstacle or _device_obstacle(span.device):
            self.refuse(obstacle)
        shift = span.storage_offset() - self.start
        return {
            name: span.as_strided(shape, strides, offset + shift).detach()
            for name, (shape, strides, offset) in self.placements.items()
        }

    def refuse(self, reason: str) -> NoReturn:
        raise TruestepError(
            f"{', '.join(self.placements)} are views of one storage, and cannot stay so: {reason}. "
            "Register one tensor and take the views in forward(), or clone them to let them part."
        )


def find_views(named: Mapping[str, Tensor]) -> list[Views]:
    """Each storage that several different tensors lie in."""
    storages: dict[int, dict[str, Tensor]] = {}
    for names, tensor in distinct(named):
        if (storage := storage_id(tensor)) is not None:
            storages.setdefault(storage, {})[names[0]] = tensor
    return [
        Views({name: _placement(t) for name, t in members.items()}, _obstacle([*members.values()]))
        for members in storages.values()
        if len(members) > 1
    ]


def overlapping(named: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> set[str]:
    """The names of the tensors that are among `others`, or lie over the memory of one of them."""
    identities = set(map(id, others.values()))
    spans: dict[int, list[tuple[int, int]]] = {}
    for tensor in others.values():
        if (storage := storage_id(tensor)) is not None:
            spans.setdefault(storage, []).append(byte_range(tensor))

    def overlaps(tensor: Tensor) -> bool:
        if (storage := storage_id(tensor)) not in spans:
            return False
        start, end = byte_range(tensor)
        return any(start < other_end and other < end for other, other_end in spans[storage])

    return {name for name, tensor in named.items() if id(tensor) in identities or overlaps(tensor)}


def _placement(tensor: Tensor) -> Placement:
    return Placement(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _obstacle(members: list[Tensor]) -> str | None:
    if len({member.dtype for member in members}) > 1:
        return "they read it as different dtypes"
    if any(member.is_conj() or member.is_neg() for member in members):
        return "one is a conjugated or negated view"
    return _device_obstacle(members[0].device)


def _device_obstacle(device: torch.device) -> str | None:
    if device.type in _DEVICES_WITHOUT_VIEWS:
        return f"tensors on the {device.type} device do not share memory"
    return None
