"""Numbers that are scattered over the process's memory, read or written in one numpy call."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Scattered:
    """The numbers at these addresses, whose owners the caller must keep alive.

    For a thousand 0-d tensors this is a hundred times as fast as a torch call for each.
    """

    def __init__(self, addresses: NDArray[np.int64], dtype: DTypeLike) -> None:
        low, high = int(addresses.min()), int(addresses.max())
        # An array over all that lies between the first and the last.
        step = np.dtype(dtype).itemsize
        step = 1 if (addresses % step).any() else step
        span = {
            "data": (low, False),
            "shape": ((high - low) // step + 1,),
            "strides": (step,),
            "typestr": np.dtype(dtype).str,
            "version": 3,
        }
        self._memory = np.asarray(SimpleNamespace(__array_interface__=span))
        self._index = (addresses - low) // step

    def read(self) -> NDArray[Any]:
        found: NDArray[Any] = self._memory[self._index]
        return found

    def write(self, values: Any) -> None:
        self._memory[self._index] = values
