"""Bringing each of some tensors together on one rank, and handing its parts back afterwards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.ranks.communicator import Communicator
from truestep.ranks.cuts import Shape
from truestep.torch_internals.foreach import copy_all

Box = tuple[Shape, Shape]
"""The offsets and sizes of a block of a tensor."""

# For each rank, the tensors that go to it or come from it: a number and a block of that tensor.
_Routes = list[list[tuple[int, Box]]]


@dataclass(frozen=True, eq=False)
class Spread:
    """The block of a tensor that each rank holds. Ranks without any element are left out."""

    comm: Communicator
    boxes: Mapping[int, Box]


def block(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(*box))]


class Collecting:
    """Tensors of one dtype and device, each with an owner. Each direction is one all-to-all."""

    def __init__(self, spreads: Sequence[Spread], owners: Sequence[int]) -> None:
        comm = self._comm = spreads[0].comm
        # Replicas all need the result, but only one of them has to send its block.
        self._sent, self._collected, self._returned, self._received = (
            _Routes([] for _ in range(comm.size)) for _ in range(4)
        )
        for number, (spread, owner) in enumerate(zip(spreads, owners)):
            nearest_last = sorted(spread.boxes, key=lambda rank: -abs(rank - owner))
            senders = {spread.boxes[rank]: rank for rank in nearest_last}
            for rank, box in spread.boxes.items():
                is_sender = senders[box] == rank
                if rank == comm.rank:
                    self._sent[owner] += [(number, box)] * is_sender
                    self._received[owner].append((number, box))
                if owner == comm.rank:
                    self._collected[rank] += [(number, box)] * is_sender
                    self._returned[rank].append((number, box))

    def collect(self, parts: Sequence[Tensor], wholes: Mapping[int, Tensor]) -> None:
        """Collective. Fill the `wholes` that this rank owns, given its `parts` of all tensors."""
        sources = [parts[number] for route in self._sent for number, _ in route]
        targets = [block(wholes[n], box) for route in self._collected for n, box in route]
        self._exchange(sources, self._sent, targets, self._collected, parts[0])

    def hand_back(self, wholes: Mapping[int, Tensor], parts: Sequence[Tensor]) -> None:
        """Collective. The reverse of `collect`."""
        sources = [block(wholes[n], box) for route in self._returned for n, box in route]
        targets = [parts[number] for route in self._received for number, _ in route]
        self._exchange(sources, self._returned, targets, self._received, parts[0])

    def _exchange(
        self, sources: list[Tensor], to: _Routes, targets: list[Tensor], of: _Routes, like: Tensor
    ) -> None:
        sent, received = (
            [sum(math.prod(sizes) for _, (_, sizes) in route) for route in routes]
            for routes in (to, of)
        )
        outgoing = torch.empty(sum(sent), dtype=like.dtype, device=like.device)
        if sources:
            copy_all(_laid_out(outgoing, sources), sources)
        incoming = self._comm.all_to_all(outgoing, sent, received)
        if targets:
            copy_all(targets, _laid_out(incoming, targets))


def _laid_out(line: Tensor, like: list[Tensor]) -> list[Tensor]:
    runs = line.split([tensor.numel() for tensor in like])
    return [run.view(tensor.shape) for run, tensor in zip(runs, like)]
