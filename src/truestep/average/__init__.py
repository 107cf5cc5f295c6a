"""Averages of a model's weights, matched by name. Read in this order:

- `ema`: the public `EMA`, which only coordinates the others.
- `store`: the averaged tensors, and how they follow the model's names, devices and shards.
- `schedule`: when an update is due, and with what decay.
- `rule`, `updating`: the update as a program, and the jobs that run it.
- `attaching`: how an optimizer's step triggers that.
- `applying`, `packing`: `applied()`, and state dicts.
- `averaged_model`: the drop-in for torch's class, which must keep torch's storage and arithmetic.
- `adoption`: what both kinds of average do when the model's ties or names change.
"""

from truestep.average.applying import refuse_if_applied
from truestep.average.averaged_model import NameMatchedAveragedModel
from truestep.average.ema import EMA, follow_move
from truestep.average.packing import pack, unpack
from truestep.average.schedule import Decay

__all__ = [
    "EMA",
    "Decay",
    "NameMatchedAveragedModel",
    "follow_move",
    "pack",
    "refuse_if_applied",
    "unpack",
]
