"""Live tensors that are sharded over ranks, as the pieces that are saved and loaded."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from truestep.checkpoint.storage.regions import Box, Region, Shape, Span
from truestep.ranks import Cut, CutTensor
from truestep.strides import memory_order
from truestep.torch_internals.distributed import is_dtensor, local_box, local_part

NO_BLOCK = "a DTensor whose part on a rank is not one block of it; redistribute it first"


@dataclass(frozen=True, eq=False)
class Piece:
    """Stands for a tensor of `shape` in a save, when this rank holds only `region` of it."""

    data: Tensor
    shape: Shape
    region: Region
    order: Shape | None = None  # of the whole tensor's dimensions in memory


def is_sharded(value: Any) -> bool:
    return isinstance(value, CutTensor) or is_dtensor(value)


def is_live_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | CutTensor)


def local_piece(value: Any) -> Piece | None:
    """This rank's part of a `CutTensor` or a DTensor. None if no region describes it."""
    if isinstance(value, CutTensor):
        cut = value.cut
        order = memory_order(cut.empty(cut.shape, value.dtype, "meta")) if cut.order else None
        return Piece(value.data, cut.shape, region_of(cut, value.rank), order)
    if (box := local_box(value)) is None:
        return None
    local = local_part(value)
    if not local.numel():
        return Piece(local.new_empty(0), tuple(value.shape), Span(0, 0))
    return Piece(local, tuple(value.shape), Box(*box))


def piece_to_write(value: Any) -> Piece | Tensor | None:
    """As `local_piece`, without what a lower rank writes. A replicated DTensor is a plain one."""
    piece = local_piece(value)
    if piece is None or not is_dtensor(value):
        return piece
    replicated = [placement.is_replicate() for placement in value.placements]
    if all(replicated) and local_part(value).shape == value.shape:
        return local_part(value)
    coordinate = value.device_mesh.get_coordinate() or ()
    if any(at and is_copy for at, is_copy in zip(coordinate, replicated)):
        return Piece(piece.data.new_empty(0), piece.shape, Span(0, 0))
    return piece


def region_of(cut: Cut, rank: int) -> Region:
    """What a rank holds of a tensor that `ts.shard` has cut."""
    (start, stop), shape = cut.span(rank), cut.shape_on(rank)
    if start == stop or (cut.order is None and shape != cut.shape):
        return Span(start, stop)
    along = cut.order[0] if cut.order else 0
    return Box(tuple(start * (dim == along) for dim in range(len(shape))), shape)
