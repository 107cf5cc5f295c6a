"""Sending pieces from their owners to the other ranks: large ones in place, small ones packed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.ranks.communicator import Communicator
from truestep.ranks.cuts import Cut, CutTensor
from truestep.torch_internals.foreach import copy_all

LARGE = 1 << 18
"""From this many bytes on, a piece travels by itself."""
PACKED = 1 << 22
"""The bytes of all ranks' packs in one round, but that each may hold `LARGE`."""
IN_FLIGHT = 1 << 28
"""The bytes of large pieces in one round. It bounds the copies of those that need one."""

_CHUNK = 1 << 24
_ALIGNMENT = 16

Segment = tuple[int, Tensor]
"""An owner, and the tensor that it sends or that this rank receives into, with any strides."""


class _Message(NamedTuple):
    """One send of an owner: a pack of small pieces, or a large piece."""

    owner: int
    tensors: list[Tensor]
    buffer: Tensor | None  # the bytes sent; None for a large piece that needs a temporary copy
    slots: list[Tensor]  # where the tensors lie in a pack


class Transfer:
    """A fixed exchange, to be run any number of times. It holds its tensors.

    All ranks list an owner's segments in the same order, with the same shapes. With
    `receivers`, only those ranks receive, and the others need to list only their own.
    """

    def __init__(
        self,
        comm: Communicator,
        segments: Iterable[Segment],
        receivers: Sequence[int] | None = None,
        in_flight: int = IN_FLIGHT,
    ) -> None:
        self._in_flight = in_flight
        self._comm = comm
        everyone = range(comm.size) if receivers is None else receivers
        self._peers = [rank for rank in everyone if rank != comm.rank]
        by_owner: dict[int, list[Tensor]] = {}
        for owner, tensor in segments:
            travels = bool(self._peers) if owner == comm.rank else comm.rank in everyone
            if travels and tensor.numel():
                by_owner.setdefault(owner, []).append(tensor.detach())
        per_owner = [list(self._rounds_of(owner, by_owner[owner])) for owner in sorted(by_owner)]
        self._rounds = [
            [message for messages in batch for message in messages]
            for batch in zip_longest(*per_owner, fillvalue=())
        ]
        own = by_owner.get(comm.rank, ())
        self.bytes_sent = len(self._peers) * sum(tensor.nbytes for tensor in own)

    def run(self) -> None:
        """Collective among the owners and the receivers."""
        rank = self._comm.rank
        with torch.no_grad():
            for messages in self._rounds:
                sends, receives, arrivals = [], [], []
                for owner, tensors, buffer, slots in messages:
                    if buffer is None:
                        slots = [self._staging(tensors[0])]
                        buffer = _bytes(slots[0])
                    if owner == rank:
                        copy_all(slots, tensors[: len(slots)])
                        sends += [self._operation(dist.isend, buffer, p) for p in self._peers]
                    else:
                        receives.append(self._operation(dist.irecv, buffer, owner))
                        arrivals.append((tensors[: len(slots)], slots))
                # gloo starts a send only once it has heard that the other side is ready.
                for work in dist.batch_isend_irecv(receives + sends):
                    work.wait()
                for targets, sources in arrivals:
                    copy_all(targets, sources)

    def _operation(self, call: object, buffer: Tensor, peer: int) -> "dist.P2POp":
        return dist.P2POp(call, buffer, group=self._comm.group, group_peer=peer)  # type: ignore[arg-type]

    def _staging(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=self._comm.device)

    def _rounds_of(self, owner: int, tensors: list[Tensor]) -> Iterator[list[_Message]]:
        """One owner's messages, round by round. Its packs take turns in one buffer."""
        size, device = self._comm.size, self._comm.device
        packs = _batches([t for t in tensors if t.nbytes < LARGE], max(PACKED // size, LARGE))
        large_batches = _batches(
            [s for t in tensors if t.nbytes >= LARGE for s in _chunks(t)], self._in_flight // size
        )
        room = max((sum(map(_padded, pack)) for pack in packs), default=0)
        buffer = torch.zeros(room, dtype=torch.uint8, device=device)
        nothing: list[Tensor] = []
        for pack, large in zip_longest(packs, large_batches, fillvalue=nothing):
            slots, end = [], 0
            for tensor in pack:
                slots.append(
                    buffer[end : end + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                )
                end += _padded(tensor)
            messages = [_Message(owner, pack, buffer[:end], slots)] if pack else []
            for tensor in large:
                is_plain = not (tensor.is_conj() or tensor.is_neg())
                in_place = _is_on(tensor, device) and tensor.is_contiguous() and is_plain
                messages.append(_Message(owner, [tensor], _bytes(tensor) if in_place else None, []))
            yield messages


def assemble(
    comm: Communicator,
    tensors: Sequence[CutTensor],
    receivers: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> list[Tensor]:
    """The whole tensors, on `device` or beside their pieces. Only receivers get any."""
    is_receiver = receivers is None or comm.rank in receivers
    wholes, segments = [], []
    for tensor in tensors:
        cut, data = tensor.cut, tensor.data.detach()
        if not is_receiver:
            segments.append((comm.rank, cut.in_order(data)))
            continue
        whole = cut.empty(cut.shape, data.dtype, device or data.device)
        cut.piece(whole, comm.rank).copy_(data)
        segments += [(owner, cut.in_order(cut.piece(whole, owner))) for owner in cut.owners]
        wholes.append(whole)
    Transfer(comm, segments, receivers).run()
    return wholes


def recut(comm: Communicator, tensor: CutTensor, new: Cut) -> Tensor:
    """Collective. This rank's piece of the same tensor under another cut."""
    old, data, rank = tensor.cut, tensor.data.detach(), comm.rank
    if old.order != new.order:  # The new pieces are not runs of the old ones' elements.
        found = assemble(comm, [tensor], new.owners)
        return new.copy_of_piece(found[0] if found else data, rank)

    def elements(cut: Cut, piece: Tensor, start: int, stop: int) -> Tensor:
        line = cut.in_order(piece) if cut.order else piece.reshape(-1)
        return line[start - cut.span(rank)[0] : stop - cut.span(rank)[0]]

    own = new.empty(new.shape_on(rank), data.dtype, data.device)
    for receiver in new.owners:
        segments = []
        for owner in old.owners if receiver == rank else [rank]:
            starts, stops = zip(old.span(owner), new.span(receiver))
            span = max(starts), min(stops)
            if span[0] >= span[1]:
                continue
            if owner == receiver:
                elements(new, own, *span).copy_(elements(old, data, *span))
            else:
                here = elements(old, data, *span) if owner == rank else elements(new, own, *span)
                segments.append((owner, here))
        Transfer(comm, segments, [receiver]).run()
    return own


def _batches(tensors: list[Tensor], limit: int) -> list[list[Tensor]]:
    batches: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if _padded(tensor) > room:
            batches.append([])
            room = limit
        batches[-1].append(tensor)
        room -= _padded(tensor)
    return batches


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    """Parts that fill the rounds evenly, so that no rank waits for another's one huge tensor."""
    return tensor.split(max(1, _CHUNK * len(tensor) // tensor.nbytes))


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _bytes(tensor: Tensor) -> Tensor:
    """Bytes travel on any back end, which not every dtype does."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
