"""What a step reads before it calls its closure, which is called ahead of the recording."""

from types import CellType
from typing import Any

import numpy as np
import torch

from truestep.fuse.structure import identical
from truestep.fuse.watch.loops import is_same
from truestep.fuse.watch.notes import MISSING, Draft
from truestep.fuse.watch.run import Run


class EarlyReads:
    """The recording reads these after the closure has run, so it must not have changed them."""

    def __init__(self, run: Run) -> None:
        self._values = run.early or []
        self._elements = [(each, _elements(each)) for each in run.recorder.early or ()]
        self._containers = [
            (each.thing, _contents(each.view))
            for each in run.shadow.drafts
            if type(each) is Draft and (each.is_read or not isinstance(each.thing, dict))
        ]

    def are_likely_to_change(self) -> bool:
        """As counters and histories do. Flags, and constants of a class or module, seldom do."""
        values = [
            value
            for holder, _, value in self._values
            if type(holder) is CellType or (isinstance(holder, dict) and "__name__" not in holder)
        ]
        lists = [items for thing, items in self._containers if not isinstance(thing, dict)]
        values += [items[-1] if items else 0 for items in lists]
        return any(type(x) in (int, float) or isinstance(x, torch.Tensor) for x in values)

    def first_changed(self) -> str:
        for holder, name, value in self._values:
            if not is_same(value, _now(holder, name)):
                return repr(name)
        changed = [x for x, items in self._containers if not identical(_contents(x), items)]
        changed += [x for x, elements in self._elements if _elements(x) != elements]
        return f"a {type(changed[0]).__name__}" if changed else ""


def _now(holder: Any, name: Any) -> Any:
    if type(holder) is CellType:
        return holder.cell_contents
    if type(holder) is tuple:  # of the classes in which it was looked for
        for base in holder:
            if name in base.__dict__:
                return base.__dict__[name]
        return MISSING
    if isinstance(holder, dict):
        return dict.get(holder, name, MISSING)
    return getattr(holder, name, MISSING)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _elements(array: torch.Tensor | np.ndarray) -> bytes | str:
    return array.tobytes() if isinstance(array, np.ndarray) else repr(array.item())
