"""Finding two tensors that share memory, where a step would write one of them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import Integers
from truestep.engine.alike import Alike
from truestep.engine.layout import Layout
from truestep.program import SHARED


class OverlapCheck:
    """The tensors of a step that have addresses, by their place in the survey."""

    def __init__(self, groups: Sequence[Alike], count: int) -> None:
        self._layouts: list[Layout] = []
        kinds, extents = np.zeros((2, count), dtype=np.int64)
        written = np.zeros(count, dtype=np.bool_)
        for group in groups:
            program = group.fit.program
            layouts = [group.fit.layouts[name] for name in program.slot_index]
            kinds[group.places] = np.arange(len(layouts)) + len(self._layouts)
            extents[group.places] = [x.extent if x.addressable else 0 for x in layouts]
            # A shared slot may be in many jobs. It is written last, from a copy.
            written[group.places] = [
                slot.name in program.written and slot.axes is not SHARED for slot in program.slots
            ]
            self._layouts += layouts
        self._places = places = np.flatnonzero(extents)
        self._kinds, self._extents, self._written = kinds[places], extents[places], written[places]
        self._order = np.arange(len(places))

    def clash(self, pointers: Integers) -> tuple[int, int] | None:
        starts = pointers.take(self._places)
        # Most tensors stay where they were, and a stable sort is quick on what is nearly in order.
        self._order = order = self._order.take(starts.take(self._order).argsort(kind="stable"))
        ordered = starts.take(order)
        ends = ordered + self._extents.take(order)
        if not (ordered[1:] < ends[:-1]).any():
            return None
        # Ranges meet, but read-only tensors may, and interleaved views need share no element.
        written = self._written[order]
        after_any = ordered[1:] < np.maximum.accumulate(ends)[:-1]
        after_written = ordered[1:] < np.maximum.accumulate(ends * written)[:-1]
        for later in np.flatnonzero(after_written | (after_any & written[1:])) + 1:
            meets = (ends[:later] > ordered[later]) & (written[:later] | written[later])
            for earlier in np.flatnonzero(meets):
                pair = sorted((order[earlier], order[later]))
                first, second = (self._as_array(i, starts[i]) for i in pair)
                if np.shares_memory(first, second):
                    return int(self._places[pair[0]]), int(self._places[pair[1]])
        return None

    def _as_array(self, index: int, address: int) -> NDArray[Any]:
        """An array with a tensor's addresses, for numpy's exact test. It is never read."""
        layout = self._layouts[self._kinds[index]]
        size = layout.dtype.itemsize
        interface = {
            "version": 3,
            "data": (int(address), True),
            "typestr": f"|V{size}",
            "shape": layout.shape,
            "strides": tuple(stride * size for stride in layout.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))
