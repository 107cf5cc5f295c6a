"""Live tensors that are spread over ranks, as the pieces that are saved and loaded."""

from typing import Any

from truestep.checkpoint.storage.memory import memory_order
from truestep.checkpoint.storage.regions import Box, Piece, Region, Span
from truestep.ranks import Cut, CutTensor
from truestep.torch_internals.distributed import is_dtensor, local_box, local_part

NO_BLOCK = "a DTensor whose part on a rank is not one block of it; redistribute it first"


def is_sharded(value: Any) -> bool:
    return isinstance(value, CutTensor) or is_dtensor(value)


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


def is_replica(value: Any) -> bool:
    """Whether a lower rank holds this very part of a DTensor, and so is the one to write it."""
    if not is_dtensor(value):
        return False
    place = value.device_mesh.get_coordinate() or ()
    return any(at and placement.is_replicate() for at, placement in zip(place, value.placements))


def region_of(cut: Cut, rank: int) -> Region:
    (start, stop), shape = cut.span(rank), cut.shape_on(rank)
    if start == stop or (cut.order is None and shape != cut.shape):
        return Span(start, stop)
    along = cut.order[0] if cut.order else 0
    return Box(tuple(start * (dim == along) for dim in range(len(shape))), shape)
