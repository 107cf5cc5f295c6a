"""What a step reads before it calls its closure, which is called ahead of the recording."""

from types import CellType
from typing import Any

import torch

from truestep.fuse.structure import identical
from truestep.fuse.watch.loops import is_same
from truestep.fuse.watch.notes import MISSING
from truestep.fuse.watch.run import Run


class EarlyReads:
    """They are read again after the closure, so it must not have changed them."""

    def __init__(self, run: Run) -> None:
        self._values = run.early or []
        drafts = [each for each in run.shadow.drafts if not isinstance(each.thing, dict)]
        self._lists = [(each.thing, list(each.view)) for each in drafts]

    def are_likely_to_change(self) -> bool:
        """As counters and histories do. Flags, and the constants of a module, seldom do."""
        values = [
            x
            for holder, _, x in self._values
            if type(holder) is CellType or "__name__" not in holder
        ]
        values += [item for _, items in self._lists for item in items[-1:] or [0]]
        return any(type(x) in (int, float) or isinstance(x, torch.Tensor) for x in values)

    def first_changed(self) -> str:
        for holder, name, value in self._values:
            if not is_same(value, _now(holder, name)):
                return repr(name)
        changed = (thing for thing, items in self._lists if not identical(list(thing), items))
        return next((f"a {type(thing).__name__}" for thing in changed), "")


def _now(holder: Any, name: Any) -> Any:
    return holder.cell_contents if type(holder) is CellType else dict.get(holder, name, MISSING)
