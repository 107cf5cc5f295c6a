"""Moves and conversions that keep tied weights tied.

- `moving`: `move` and `materialize`, with `conversion` for one tensor and `optimizers` for state.
- `keeping`: `keep_ties`, around other code that breaks ties.
"""

from truestep.move.keeping import keep_ties
from truestep.move.moving import materialize, move

__all__ = ["keep_ties", "materialize", "move"]
