"""A copy of a numpy array from outside, which takes the step's writes to it and to its views."""

from typing import Any

import numpy as np

Write = tuple[Any, tuple[Any, ...], dict[str, Any]]


class ArrayDraft:
    """The copy is made only when the array is read after a write, so a long history is free."""

    def __init__(self, root: np.ndarray) -> None:
        self.root = root
        self.writes: list[Write] = []  # on the real array and its views
        self.copy: np.ndarray | None = None
        self.done = 0  # how many of the writes the copy has had

    def current(self, array: np.ndarray) -> np.ndarray:
        """The real array or a view of it, as the writes have left it."""
        if self.copy is None:
            self.copy = self.root.copy("K")
        while self.done < len(self.writes):
            function, args, kwargs = self.writes[self.done]
            self.done += 1
            function(*_onto(self, args), **dict(zip(kwargs, _onto(self, tuple(kwargs.values())))))
        return moved(array, self.root, self.copy)


def root_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def moved(array: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The view of `new` that `array` is of `old`."""
    offset = array.ctypes.data - old.ctypes.data
    return np.ndarray(array.shape, array.dtype, new.ravel("K"), offset, array.strides)


def _onto(draft: ArrayDraft, thing: Any) -> Any:
    if type(thing) is tuple:
        return tuple([_onto(draft, each) for each in thing])
    is_own = isinstance(thing, np.ndarray) and root_of(thing) is draft.root
    return moved(thing, draft.root, draft.copy) if is_own else thing  # type: ignore[arg-type]
