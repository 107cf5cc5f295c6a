"""Telling which of many dicts have been changed, without looking into them.

Up to Python 3.12 a dict has a version number, which every change renews. Reading those of a large
model is many times as quick as comparing the dicts' contents. In Python 3.13 setting an attribute
no longer renews the version of the object's `__dict__`, and 3.14 has no versions.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.addresses import Scattered

HAS_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)

_VERSION_AT = object.__basicsize__ + 8  # after the number of items


class Edits:
    """Watches dicts, and keeps them alive.

    The first `owned` are the `__dict__` of objects. An object can be given another, so a change in
    the number of references to one of those counts as a change too.
    """

    def __init__(self, dicts: Sequence[dict[str, Any]], owned: int) -> None:
        self._dicts = dicts
        addresses = np.fromiter(map(id, dicts), np.int64, len(dicts))
        addresses = np.append(addresses + _VERSION_AT, addresses[:owned])
        order = addresses.argsort()  # Memory is quicker to read in order.
        self._places = order % len(dicts)
        self._versions = Scattered(addresses[order], np.int64)
        self._known = self._found = self._versions.read().tobytes()

    def __reduce__(self) -> Any:
        raise TypeError("Edits holds addresses, which a copy cannot use.")

    def changed(self) -> list[int]:
        """The places of the dicts that have changed since the start, or the last `accept`."""
        self._found = self._versions.read().tobytes()
        if self._found == self._known:
            return []
        found, known = (np.frombuffer(each, np.int64) for each in (self._found, self._known))
        return sorted(set(self._places[found != known].tolist()))

    def accept(self) -> None:
        """The changes that were last reported do not matter."""
        self._known = self._found
