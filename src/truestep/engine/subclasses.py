"""The classes that `ts.fuse` and `ts.shard` derive from an optimizer's own."""

import functools
import weakref
from collections.abc import Callable
from typing import Any


def one_for_each_class(derive: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """As `functools.cache`, but a class that nobody uses can go, with all that its methods hold."""
    # A subclass keeps its base alive, so the base's id is not reused while it is a key.
    known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(derive)
    def subclass_of(base: Any) -> Any:
        found = known.get(id(base))
        return known.setdefault(id(base), derive(base)) if found is None else found

    return subclass_of
