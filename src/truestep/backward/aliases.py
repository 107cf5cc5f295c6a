"""Finding weights that backward has yet to read, although their gradients are complete.

An earlier layer may have saved `weight.detach()`, `weight.data` or a frozen tensor on the same
memory. Such a weight is stepped when backward ends.
"""

from collections import defaultdict
from functools import cached_property
from typing import Any

from torch import Tensor

from truestep.engine import PLAIN_TYPES, describe
from truestep.torch_internals.autograd import SHOWS_SAVED_TENSORS, saved_in_graph, tensors_saved
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.recording import shares_storage


class Aliases:
    """Serves one call of backward. It searches the graph only once a weight has an alias."""

    def __init__(self, losses: Any) -> None:
        self._losses = losses

    def are_read_later(self, parameter: Tensor) -> bool:
        if type(parameter) not in PLAIN_TYPES or not shares_storage([parameter]):
            return False
        if not SHOWS_SAVED_TENSORS:
            return True
        start, end = _span(parameter)
        for place in self._places.get(storage_id(parameter), ()):
            for other_start, other_end in map(_span, tensors_saved(place)):
                if start < other_end and other_start < end:
                    return True
        return False

    @cached_property
    def _places(self) -> dict[int | None, list[Any]]:
        """For each storage, the places in the graph where a tensor on it is saved."""
        found = defaultdict(list)
        for place in saved_in_graph(self._losses):
            for tensor in tensors_saved(place):
                if type(tensor) in PLAIN_TYPES:
                    found[storage_id(tensor)].append(place)
        return found


def _span(tensor: Tensor) -> tuple[int, int]:
    """Its first and its last byte, as places in its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + describe(tensor)[0].extent
