"""What each torch call does while a step is recorded.

`dispatch` finds a call's handler in the `table`, which the other files fill. Handlers deal with
shapes, aliasing and mutation. The values come from `truestep.trace`: an elementwise function or a
reduction that is lowered there needs nothing here.
"""

from truestep.fuse.calls import arithmetic, composites, copies, kernels, queries, views  # noqa: F401
from truestep.fuse.calls.dispatch import RecordingMode

__all__ = ["RecordingMode"]
