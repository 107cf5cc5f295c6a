"""Which rank holds which part of a tensor. Every rank works this out alike, without talking."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.strides import dimension_order

Shape = tuple[int, ...]

# Pieces begin on whole vectors wherever a share is so large that the rounding does not show.
_ALIGNMENT = 16
_ALIGNED_SHARE = 256 * _ALIGNMENT


class Cut(NamedTuple):
    """A tensor's pieces, held by consecutive ranks from `first` on.

    Without an `order`, `bounds` count elements, and a piece is flat. A tensor that is not
    row-major has its dimensions in `order`, outermost first, and is cut along the first of them.
    A piece that is all of the tensor has its shape, and one that is none of it has the shape (0,).
    No piece of a parameter has one element, so it is never mistaken for a counter.

    A cut that `keeps_dims` has an `order`, and even its empty pieces have all dimensions.
    """

    shape: Shape
    order: Shape | None
    first: int
    bounds: tuple[int, ...]
    keeps_dims: bool = False

    @classmethod
    def whole(cls, tensor: Tensor, owner: int) -> "Cut":
        """The cut that gives all of a tensor to one rank."""
        shape, order = tuple(tensor.shape), _order(tensor)
        return cls(shape, order, owner, (0, shape[order[0]] if order else tensor.numel()))

    @classmethod
    def in_rows(cls, shape: Sequence[int], order: Sequence[int], owner: int = 0) -> "Cut":
        """As `whole`, for a tensor that is to be cut only along the dimension `order[0]`."""
        return cls(tuple(shape), tuple(order), owner, (0, shape[order[0]]), keeps_dims=True)

    @property
    def owners(self) -> list[int]:
        ranks = range(self.first, self.first + len(self.bounds) - 1)
        return [rank for rank, a, b in zip(ranks, self.bounds, self.bounds[1:]) if a < b]

    def span(self, rank: int) -> tuple[int, int]:
        """From where to where a rank's piece goes, in the unit of `bounds`."""
        index = rank - self.first
        if not 0 <= index < len(self.bounds) - 1 or self.bounds[index] == self.bounds[index + 1]:
            return 0, 0
        return self.bounds[index], self.bounds[index + 1]

    def elements(self, rank: int) -> range:
        """The places of a rank's elements, in the order of the tensor's memory."""
        start, stop = self.span(rank)
        unit = math.prod(self.shape) // self.bounds[-1]
        return range(start * unit, stop * unit)

    def shape_on(self, rank: int) -> Shape:
        start, stop = self.span(rank)
        if stop - start == self.bounds[-1]:
            return self.shape
        if self.order is None or (start == stop and not self.keeps_dims):
            return (stop - start,)
        return tuple(stop - start if d == self.order[0] else n for d, n in enumerate(self.shape))

    def needs_copy(self, tensor: Tensor) -> bool:
        """Whether the pieces of this tensor cannot be views of it."""
        return self.order is None and len(self.bounds) > 2 and not tensor.is_contiguous()

    def piece(self, tensor: Tensor, rank: int) -> Tensor:
        """A rank's piece of a whole tensor: a view, unless it `needs_copy`."""
        start, stop = self.span(rank)
        if stop - start == self.bounds[-1]:
            return tensor
        if start == stop:
            return tensor.new_empty(self.shape_on(rank))
        if self.order is None:
            return tensor.detach().reshape(-1)[start:stop]
        return tensor.detach().narrow(self.order[0], start, stop - start)

    def empty(self, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        """A new tensor for a piece or for the whole, laid out as the tensor that was cut."""
        if self.order is None or len(shape) != len(self.shape):
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.empty_permuted(shape, self.order, dtype=dtype, device=device)

    def copy_of_piece(
        self,
        tensor: Tensor,
        rank: int,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> Tensor:
        copy = self.empty(self.shape_on(rank), dtype or tensor.dtype, device or tensor.device)
        return copy.copy_(self.piece(tensor.detach(), rank))

    def in_order(self, piece: Tensor) -> Tensor:
        """A piece with its dimensions as they travel, which is contiguous if it is dense."""
        return piece.permute(self.order) if self.order and piece.numel() else piece


@dataclass(frozen=True, eq=False)
class CutTensor:
    """Stands for a whole tensor, of which this rank holds only `data`."""

    data: Tensor
    cut: Cut
    rank: int

    @classmethod
    def of_run(cls, data: Tensor, start: int, length: int) -> "CutTensor":
        """A run of a vector, where it is not known which ranks hold the rest."""
        return cls(data, Cut((length,), None, 0, (0, start, start + len(data), length)), 1)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.cut.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype


def cut_evenly(tensors: Sequence[Tensor], ranks: int) -> list[Cut]:
    """Lay tensors of two or more elements end to end, and give each rank an equal range."""
    return divide([(Cut.whole(tensor, 0), 1) for tensor in tensors], ranks)


def divide(wholes: Sequence[tuple[Cut, int]], ranks: int) -> list[Cut]:
    """As `cut_evenly`. Each whole comes with a number of elements, and is cut at its multiples."""
    total = sum(math.prod(whole.shape) for whole, _ in wholes)
    grain = _ALIGNMENT if total >= ranks * _ALIGNED_SHARE else 2
    # The longer shares come first, so that neighbours have equal pieces; see `gathering`.
    share, longer = divmod(total // grain, ranks)
    borders = [(rank * share + min(rank, longer)) * grain for rank in range(ranks)] + [total]
    cuts, offset = [], 0
    for whole, multiple in wholes:
        size, length = math.prod(whole.shape), whole.bounds[-1]
        unit = size // length
        step = math.lcm(multiple, grain if unit == 1 else unit) // unit
        first = bisect_right(borders, offset) - 1
        bounds = [0]
        for border in borders[first + 1 : bisect_right(borders, offset + size - 1)]:
            # A remainder of one element goes with the piece before it.
            bound = (border - offset + unit * step // 2) // (unit * step) * step
            bounds.append(length if (length - bound) * unit < 2 else bound)
        bounds.append(length)
        while bounds[1] == 0:
            first, bounds = first + 1, bounds[1:]
        cuts.append(whole._replace(first=first, bounds=tuple(bounds[: bounds.index(length) + 1])))
        offset += size
    return cuts


def assign_owners(sizes: Sequence[int], loads: Sequence[int]) -> list[int]:
    """An owner for each size: the largest first, to the rank that has the least so far."""
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = heap[0]
        heapq.heapreplace(heap, (load + sizes[index], owners[index]))
    return owners


def _order(tensor: Tensor) -> Shape | None:
    return None if tensor.is_contiguous() else outermost_first(tensor)


def outermost_first(tensor: Tensor) -> Shape:
    """Its dimensions in the order of its memory, with those of size 1 last."""
    return tuple(sorted(dimension_order(tensor.stride()), key=lambda d: tensor.shape[d] == 1))
