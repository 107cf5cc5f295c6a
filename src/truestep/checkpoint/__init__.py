"""State across time: checkpoints that come back whole, by name, or not at all."""

from truestep.checkpoint.history import latest
from truestep.checkpoint.loading import load
from truestep.checkpoint.saving import save

__all__ = ["latest", "load", "save"]
