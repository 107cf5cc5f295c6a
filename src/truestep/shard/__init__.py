"""State across ranks: each holds a share of an optimizer's state, and all hold the weights.

A rank's *share* is all that it holds. Its *piece* of a tensor may be any part of the *whole*, none
and all included. Read in this order:

- `optimizer`: `ts.shard`, and the methods that it gives an optimizer.
- `sharding`: the object behind them, which the engine calls in the course of a step.
- `partition`, `planning`: which rank holds what, and how that is chosen.
- `declared`: what the step's programs say of the state, which decides where it can be cut.
- `state`, `entries`: finding the pieces in `optimizer.state`, and moving them between ranks.
- `even_shares`: a step that is a program, on pieces that cut through tensors.
- `whole_tensors/`: any other step, with each operation on the rank that has its tensors.
- `votes`, `facts`: how the ranks check that they are taking the same step.
- `joining`: the steps of a rank that has run out of inputs, under torch's `Join`.
- `state_dicts`, `gather_on_use`: the whole state, for code that knows nothing of pieces.
"""

from truestep.shard.optimizer import shard

__all__ = ["shard"]
