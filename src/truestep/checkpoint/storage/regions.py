"""Parts of a tensor: the piece that one rank holds, or the range that a reader asks for."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from truestep.strides import row_major

Shape = tuple[int, ...]


class Span(NamedTuple):
    """The elements from `start` up to `stop`, counted in row-major order."""

    start: int
    stop: int

    @property
    def sizes(self) -> Shape:
        return (self.stop - self.start,)


class Box(NamedTuple):
    """The block that begins at `offsets` and has the shape `sizes`."""

    offsets: Shape
    sizes: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other))
        sizes = tuple(stop - start for start, stop in zip(starts, stops))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - o, a - o + n) for a, n, o in zip(*self, outer.offsets))


Region = Span | Box


def encode_region(region: Region) -> dict[str, Any]:
    if isinstance(region, Span):
        return {"span": list(region)}
    return {"box": [list(region.offsets), list(region.sizes)]}


def decode_region(piece: dict[str, Any]) -> Region | None:
    """The region in a piece's record, or None if the piece is the whole tensor."""
    if "span" in piece:
        return Span(*checked_sizes(piece["span"]))
    return Box(*map(checked_sizes, piece["box"])) if "box" in piece else None


def checked_sizes(numbers: Any) -> Shape:
    """Sizes or offsets from a manifest, which may hold anything."""
    for number in numbers:
        if type(number) is not int or not 0 <= number < 1 << 63:
            raise ValueError(f"{number!r} is not a size or an offset")
    return tuple(numbers)


def fits(region: Region, shape: Shape) -> bool:
    if isinstance(region, Span):
        return 0 <= region.start <= region.stop <= math.prod(shape)
    return len(region.offsets) == len(region.sizes) == len(shape) and all(
        0 <= start <= start + size <= limit for start, size, limit in zip(*region, shape)
    )


def cover_exactly(regions: Sequence[Region], shape: Shape) -> bool:
    """Whether the regions hold every element of the shape exactly once."""
    if not all(fits(region, shape) for region in regions):
        return False
    if sum(math.prod(region.sizes) for region in regions) != math.prod(shape):
        return False
    if all(isinstance(region, Span) for region in regions):
        spans = sorted(region for region in regions if region.sizes[0])
        return all(one[1] == other[0] for one, other in pairwise(spans))
    ordered = sorted(box for region in regions for box, _ in boxes(region, shape))
    open_boxes: list[Box] = []
    for box in ordered if shape else ():
        open_boxes = [b for b in open_boxes if b.offsets[0] + b.sizes[0] > box.offsets[0]]
        if any(box.overlap(other) for other in open_boxes):
            return False
        open_boxes.append(box)
    return True


def boxes(region: Region | None, shape: Shape) -> Iterator[tuple[Box, int]]:
    """The region as non-empty boxes, each with the number of elements that come before it."""
    if region is None:
        region = Box.whole(shape)
    if isinstance(region, Box):
        if math.prod(region.sizes):
            yield region, 0
        return
    position, strides = region.start, row_major(shape)
    while position < region.stop:
        left = region.stop - position
        offsets = tuple(position // stride % size for stride, size in zip(strides, shape))
        sizes: Shape = ()
        for dim, stride in enumerate(strides):
            if position % stride == 0 and stride <= left:
                count = min(left // stride, shape[dim] - offsets[dim])
                sizes = (1,) * dim + (count,) + shape[dim + 1 :]
                break
        yield Box(offsets, sizes), position - region.start
        position += math.prod(sizes)


def views(out: Tensor, region: Region | None, shape: Shape) -> Iterator[tuple[Box, Tensor]]:
    """Each of the region's `boxes`, with its view of `out`, which holds the region."""
    out = out.detach()
    for box, before in boxes(region, shape):
        if isinstance(region, Span):
            yield box, out[before : before + math.prod(box.sizes)].view(box.sizes)
        else:
            yield box, out
