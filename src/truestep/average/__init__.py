"""Averages of a model's weights, matched by name."""

from truestep.average.averaged_model import NameMatchedAveragedModel
from truestep.average.ema import EMA, follow_move

__all__ = ["EMA", "NameMatchedAveragedModel", "follow_move"]
