"""Giving every rank all pieces by all-gathers of a bounded buffer, which is what suits NCCL.

Each rank's pieces lie end to end in one row of a table, and a round gathers some of the table's
columns. The equal pieces that consecutive ranks have of one tensor are a *band*: one rectangle of
the table, which one strided copy unpacks. So the number of calls depends on the tensors, and not on
the number of ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import sub
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.ranks.communicator import Communicator
from truestep.ranks.cuts import Cut
from truestep.torch_internals.foreach import copy_all

BUCKET = 1 << 27
"""The bytes of one round, over all ranks. The buffer exists only during an exchange."""
CALL = 1 << 22
"""About how many bytes could travel in the time that one more collective takes."""

_ALIGNMENT = 16

Part = tuple[Cut, Tensor]
"""A whole tensor, with any strides, of which this rank has the values of its own piece."""


class _Band(NamedTuple):
    first: int  # the rank of the first row
    rows: Tensor  # a view of the whole tensor, with a row for each rank
    start: int  # the first byte in each of the table's rows

    @property
    def stop(self) -> int:
        return self.start + self.rows.shape[1] * self.rows.itemsize


class _Copies:
    """Copies, grouped by kind: one odd pair in a list would make a GPU copy them one by one."""

    def __init__(self) -> None:
        self._lists: dict[object, tuple[list[Tensor], list[Tensor]]] = {}

    def add(self, target: Tensor, source: Tensor) -> None:
        is_dense = target.is_contiguous() and source.is_contiguous()
        kind = target.dtype, target.device, source.device, is_dense
        targets, sources = self._lists.setdefault(kind, ([], []))
        targets.append(target)
        sources.append(source)

    def run(self) -> None:
        for targets, sources in self._lists.values():
            copy_all(targets, sources)


class _Round(NamedTuple):
    table: Tensor
    source: Tensor | int  # this rank's row for an all-gather, or the rank that broadcasts
    packing: _Copies
    unpacking: _Copies


class Gathering:
    """A fixed exchange on one device, to be run any number of times. It holds its tensors.

    Where a few ranks have most of the bytes, each of them broadcasts instead.
    """

    def __init__(self, comm: Communicator, parts: Iterable[Part], device: torch.device) -> None:
        self._comm = comm
        self._before, self._after = _Copies(), _Copies()
        bands, ends = [], [0] * comm.size
        for cut, whole in parts:
            for first, rows in _equal_pieces(cut, self._line(cut.in_order(whole.detach()))):
                ranks = slice(first, first + len(rows))
                bands.append(band := _Band(first, rows, max(ends[ranks])))
                ends[ranks] = [band.stop + -band.stop % _ALIGNMENT] * len(rows)
        own = [band for band in bands if 0 <= comm.rank - band.first < len(band.rows)]
        self.bytes_sent = (comm.size - 1) * sum(band.stop - band.start for band in own)

        owners, width = comm.size - ends.count(0), max(ends)
        tables: list[tuple[range, list[_Band], int]] = [(range(comm.size), bands, width)]
        if width * comm.size > sum(ends) + owners * CALL:
            by_owner: dict[int, list[_Band]] = {}
            for band in bands:
                for rank, row in enumerate(band.rows.split(1), band.first):
                    by_owner.setdefault(rank, []).append(_Band(rank, row, band.start))
            tables = [(range(r, r + 1), found, ends[r]) for r, found in by_owner.items()]
        self._room = max(len(ranks) * min(width, _step(ranks)) for ranks, _, width in tables)
        buffer = torch.empty(self._room, dtype=torch.uint8, device=device)
        self._rounds = [each for table in tables for each in self._rounds_of(buffer, *table)]
        self._memory = buffer.untyped_storage()
        self._memory.resize_(0)

    def run(self) -> None:
        """Collective. Nothing here waits for the device."""
        group = self._comm.group
        self._memory.resize_(self._room)
        with torch.no_grad():
            self._before.run()
            for table, source, packing, unpacking in self._rounds:
                packing.run()
                if isinstance(source, int):
                    dist.broadcast(table, group=group, group_src=source)
                else:
                    all_gather(table, source, group)
                unpacking.run()
            self._after.run()
        self._memory.resize_(0)

    def _line(self, tensor: Tensor) -> Tensor:
        """Its elements in one dimension. A tensor with gaps goes through a copy."""
        if not tensor.is_contiguous():
            gaps, tensor = tensor, torch.empty_like(tensor, memory_format=torch.contiguous_format)
            self._before.add(tensor, gaps)
            self._after.add(gaps, tensor)
        return tensor.view(-1)

    def _rounds_of(
        self, buffer: Tensor, ranks: range, bands: Sequence[_Band], width: int
    ) -> Iterator[_Round]:
        rank, step = self._comm.rank, _step(ranks)
        for left in range(0, width, step):
            right = min(left + step, width)
            flat = buffer[: len(ranks) * (right - left)]
            table, packing, unpacking = flat.view(len(ranks), -1), _Copies(), _Copies()
            for band in bands:
                start, stop = max(band.start, left), min(band.stop, right)
                if start >= stop:
                    continue
                rows, top, own = band.rows, band.first - ranks.start, rank - band.first
                slot = table[top : top + len(rows), start - left : stop - left].view(rows.dtype)
                part = rows.narrow(1, (start - band.start) // rows.itemsize, slot.shape[1])
                if 0 <= own < len(rows):
                    packing.add(slot[own], part[own])
                if len(rows) > 1:
                    unpacking.add(part, slot)
                elif own:
                    unpacking.add(part[0], slot[0])
            source = table[rank] if len(ranks) == self._comm.size else ranks.start
            yield _Round(flat, source, packing, unpacking)


def all_gather(table: Tensor, row: Tensor, group: "dist.ProcessGroup") -> None:
    """`all_gather_into_tensor`, under the name that this version of torch has for it."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(table, row, group)


def _step(ranks: range) -> int:
    """The bytes of each row in one round."""
    return max(BUCKET // len(ranks) // _ALIGNMENT, 1) * _ALIGNMENT


def _equal_pieces(cut: Cut, line: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each run of ranks whose pieces are equally long: its first rank, and the pieces as rows."""
    unit, index = len(line) // cut.bounds[-1], 0
    for length, run in groupby(map(sub, cut.bounds[1:], cut.bounds)):
        count = len(list(run))
        if length:
            start, stop = cut.bounds[index] * unit, cut.bounds[index + count] * unit
            yield cut.first + index, line[start:stop].view(count, -1)
        index += count
