"""Sending pieces from their owners to other ranks by gloo: large ones in place, small ones packed.

Devices have `gathering` instead. NCCL would keep buffers for each pair of ranks that has sent.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.ranks.communicator import Communicator
from truestep.ranks.cuts import Cut, CutTensor
from truestep.ranks.gathering import Gathering, Part
from truestep.torch_internals.foreach import copy_all

LARGE = 1 << 18
"""From this many bytes on, a piece travels by itself."""
PACKED = 1 << 24
"""The bytes of all ranks' packs in one round. Each rank's may always hold `LARGE`."""
IN_FLIGHT = 1 << 28
"""The bytes of large pieces in one round. It bounds the copies of those that need one."""

_CHUNK = 1 << 24
_ALIGNMENT = 16

Item = TypeVar("Item")
Segment = tuple[int, Tensor]
"""An owner, and the tensor that it sends or that this rank receives into, with any strides."""
Copier = Callable[[list[Tensor], list[Tensor]], Callable[[], None]]
"""Given targets and sources, it makes a function that copies them."""


def plain_copier(targets: list[Tensor], sources: list[Tensor]) -> Callable[[], None]:
    return partial(copy_all, targets, sources)


class _Message(NamedTuple):
    """One send of an owner: a pack of small pieces, or a large piece."""

    owner: int
    tensors: list[Tensor]
    buffer: Tensor | None  # the bytes sent; None for a large piece that needs a temporary copy
    copy: Callable[[], None] | None  # of a pack: into the buffer for its owner, out for the others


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
        copier: Copier = plain_copier,
    ) -> None:
        self._in_flight, self._copier, self._is_for_all = in_flight, copier, receivers is None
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
        # A copy advances its target's version, but a receive into the tensor itself does not.
        arriving = (m for messages in self._rounds for m in messages if m.owner != comm.rank)
        self._received = [m.tensors[0] for m in arriving if m.buffer is not None and not m.copy]
        self.bytes_sent = len(self._peers) * sum(tensor.nbytes for tensor in own)

    def run(self) -> None:
        """Collective among the owners and the receivers."""
        with torch.no_grad():
            for messages in self._rounds:
                self._run_round(messages)
        torch.autograd.graph.increment_version(self._received)

    def _run_round(self, messages: list[_Message]) -> None:
        rank, host = self._comm.rank, self._comm.host
        sends, receives, works, arrivals = [], [], list[Any](), []
        for owner, _, _, copy in messages:
            if copy and owner == rank:
                copy()
        for owner, tensors, buffer, copy in messages:
            if copy and owner != rank:
                arrivals.append(copy)
            if buffer is None:
                staged = torch.empty(tensors[0].shape, dtype=tensors[0].dtype, device="cpu")
                buffer = _bytes(staged)
                if owner == rank:
                    staged.copy_(tensors[0])
                else:
                    arrivals.append(plain_copier(tensors, [staged]))
            if copy and self._is_for_all:  # Packs that cross as sends take twice as long.
                works.append(dist.broadcast(buffer, group=host, group_src=owner, async_op=True))
            elif owner == rank:
                sends += [self._operation(dist.isend, buffer, peer) for peer in self._peers]
            else:
                receives.append(self._operation(dist.irecv, buffer, owner))
        # gloo starts a send only once it has heard that the other side is ready.
        works += dist.batch_isend_irecv(receives + sends) if receives or sends else ()
        for work in works:
            work.wait()
        for arrive in arrivals:
            arrive()

    def _operation(self, call: object, buffer: Tensor, peer: int) -> "dist.P2POp":
        return dist.P2POp(call, buffer, group=self._comm.host, group_peer=peer)  # type: ignore[arg-type]

    def _rounds_of(self, owner: int, tensors: list[Tensor]) -> Iterator[list[_Message]]:
        """One owner's messages, round by round. Its packs take turns in one buffer."""
        size = self._comm.size
        packs = batches(
            [t for t in tensors if t.nbytes < LARGE], _padded, max(PACKED // size, LARGE)
        )
        large_batches = batches(
            [s for t in tensors if t.nbytes >= LARGE for s in _chunks(t)],
            _padded,
            self._in_flight // size,
        )
        room = max((sum(map(_padded, pack)) for pack in packs), default=0)
        buffer = torch.zeros(room, dtype=torch.uint8, device="cpu")
        nothing: list[Tensor] = []
        for pack, large in zip_longest(packs, large_batches, fillvalue=nothing):
            slots, end = [], 0
            for tensor in pack:
                slots.append(
                    buffer[end : end + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                )
                end += _padded(tensor)
            pair = (slots, pack) if owner == self._comm.rank else (pack, slots)
            messages = [_Message(owner, pack, buffer[:end], self._copier(*pair))] if pack else []
            for tensor in large:
                is_plain = not (tensor.is_conj() or tensor.is_neg())
                in_place = tensor.is_cpu and tensor.is_contiguous() and is_plain
                messages.append(
                    _Message(owner, [tensor], _bytes(tensor) if in_place else None, None)
                )
            yield messages


@torch.inference_mode(False)  # Its buffers may serve later steps.
def spreading(
    comm: Communicator,
    parts: Sequence[Part],
    near: Iterable[Tensor] | None = None,
    copier: Copier = plain_copier,
) -> Gathering | Transfer:
    """The exchange that gives every rank all of these tensors, by the device's group or by gloo.

    The devices of the wholes decide which, or those of the tensors in `near`.
    """
    tensors = [whole for _, whole in parts] if near is None else near
    devices = [t.device for t in tensors]
    carried = sorted(filter(comm.carries, dict.fromkeys(devices)), key=lambda d: d.type == "cpu")
    if carried and comm.size > 1:
        return Gathering(comm, parts, carried[0])
    segments = [(r, cut.in_order(cut.piece(whole, r))) for cut, whole in parts for r in cut.owners]
    # Each round ends in a pause, and only pieces that need a copy are worth one.
    is_near = all(whole.is_cpu for _, whole in parts)
    return Transfer(comm, segments, in_flight=sys.maxsize if is_near else IN_FLIGHT, copier=copier)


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
        wholes.append(whole)
        if receivers is not None:
            segments += [(owner, cut.in_order(cut.piece(whole, owner))) for owner in cut.owners]
    if receivers is None:
        parts = [(tensor.cut, whole) for tensor, whole in zip(tensors, wholes)]
        spreading(comm, parts, near=[tensor.data for tensor in tensors]).run()
    else:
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


def batches(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> list[list[Item]]:
    """Consecutive items whose sizes add up to `limit` at most, or one that is larger."""
    found: list[list[Item]] = []
    room = -1
    for item in items:
        if size(item) > room:
            found.append([])
            room = limit
        found[-1].append(item)
        room -= size(item)
    return found


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    """Parts that fill the rounds evenly, so that no rank waits for another's one huge tensor."""
    return tensor.split(max(1, _CHUNK * len(tensor) // tensor.nbytes))


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _bytes(tensor: Tensor) -> Tensor:
    """Bytes travel on any back end, which not every dtype does."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
