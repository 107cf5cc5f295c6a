"""Averages of a model's weights, matched by name."""

from truestep.average.averaged_model import NameMatchedAveragedModel

__all__ = ["NameMatchedAveragedModel"]
