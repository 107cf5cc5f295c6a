"""What each torch call does while a step is recorded."""

from truestep.fuse.calls import arithmetic, compounds, copies, questions, views  # noqa: F401
from truestep.fuse.calls.routing import dispatch

__all__ = ["dispatch"]
