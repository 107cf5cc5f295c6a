"""Averages of a model's weights, matched by name."""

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
