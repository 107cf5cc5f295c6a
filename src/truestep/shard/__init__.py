"""State across ranks: each holds a share of an optimizer's state, and all hold the weights."""

from truestep.shard.optimizer import shard

__all__ = ["shard"]
