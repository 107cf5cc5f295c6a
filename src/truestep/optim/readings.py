"""What a step has read from a parameter group, kept for as long as the group holds those values.

Checking and sorting a group's hyperparameters takes as long as stepping a small layer, and layer
decay makes dozens of groups. From one step to the next, a schedule changes only a float or two.
"""

import math
from collections.abc import Mapping
from itertools import compress
from operator import is_not
from typing import Any

import torch

from truestep.optim.limits import Limit
from truestep.optim.settings import Settings
from truestep.optim.traced import Hyperparameters

# Of a tensor only the identity is read, and the engine checks the rest at every step.
_IMMUTABLE = (float, int, bool, str, type(None), torch.Tensor)


class Reading:
    """The `hyperparameters` of a group that has passed its checks, and their `settings`."""

    def __init__(
        self, group: Mapping[str, Any], hyperparameters: Hyperparameters, settings: Settings
    ) -> None:
        self.hyperparameters, self.settings = hyperparameters, settings
        self._keys, self._values = list(group), list(group.values())

    def follow(self, group: Mapping[str, Any], limits: Mapping[str, Limit]) -> bool:
        """Take over any new floats. False if the group has to be read and checked anew."""
        values = list(group.values())
        if list(group) != self._keys or type(group) is not dict:
            return False
        numbers = self.hyperparameters.numbers
        for key in compress(self._keys, map(is_not, values, self._values)):
            new, old = group[key], numbers.get(key)
            # Whether a number is 0 can decide which state a rule has.
            if type(new) is not float or old is None or not (new and old) or math.isnan(new):
                return False
            if key in limits and not limits[key].allows(new):
                return False
            numbers = numbers | {key: new}
        self._values, self.hyperparameters.numbers = values, numbers
        return True


def can_keep(group: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    """Whether these hyperparameters can change only by an assignment, unlike a list of betas."""
    return type(group) is dict and all(_is_immutable(group[name]) for name in names)


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))
