"""Finding the tensors that share memory, wholly or in part."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.engine import describe
from truestep.engine.survey import survey


def meeting_ranges(lists: list[list[Tensor]]) -> list[list[tuple[int, int]]]:
    """Groups of tensors whose ranges of addresses meet, each as its list and its place there."""
    found, firsts = survey(lists), np.cumsum([0, *map(len, lists)])

    def located(indices: NDArray[Any]) -> list[tuple[int, int]]:
        which = firsts.searchsorted(indices, "right") - 1
        return list(zip(which.tolist(), (indices - firsts[which]).tolist()))

    _, samples, kinds = np.unique(found.numbers, return_index=True, return_inverse=True)
    extents = np.array([describe(lists[i][j])[0].extent for i, j in located(samples)])[kinds]
    order = np.flatnonzero((found.pointers != 0) & (extents != 0))
    order = order[found.pointers[order].argsort()]
    starts = found.pointers[order]
    meets = starts[1:] < np.maximum.accumulate(starts + extents[order])[:-1]
    edges = np.flatnonzero(np.diff(meets, prepend=False, append=False)).reshape(-1, 2)
    return [sorted(located(order[first : last + 1])) for first, last in edges.tolist()]


def share_elements(first: Tensor, second: Tensor) -> bool:
    """For two whose ranges meet. Views that are interleaved need share none."""
    if first.data_ptr() == second.data_ptr():
        return True
    arrays = []
    for each, start in map(describe, (first, second)):
        size = each.dtype.itemsize
        interface = {
            "version": 3,
            "data": (start, True),
            "typestr": f"|V{size}",
            "shape": each.shape,
            "strides": tuple(stride * size for stride in each.strides),
        }
        arrays.append(np.asarray(SimpleNamespace(__array_interface__=interface)))  # never read
    return np.shares_memory(arrays[0], arrays[1])
