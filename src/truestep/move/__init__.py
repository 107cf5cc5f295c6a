"""Moves and conversions that keep tied weights tied."""

from truestep.move.keeping import keep_ties
from truestep.move.moving import materialize, move

__all__ = ["keep_ties", "materialize", "move"]
