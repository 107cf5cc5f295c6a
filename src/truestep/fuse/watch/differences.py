"""Steps that subtract the last step's total from this one's, as in `norm - previous_norm`.

A total changes little in one step, so its last bits decide such a difference. Those depend on the
order of summation, and no kernel has torch's. Such a step is left to the original.
"""

from typing import Any

import numpy as np
import torch

from truestep.fuse.errors import CHANGE_OF_TOTAL, Place, current_place
from truestep.fuse.recorder import Recorder
from truestep.fuse.watch.totals import real
from truestep.torch_internals.recording import is_stand_in, natively


class Differences:
    """The pairs of numbers that one run has subtracted since it has known a total."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.pairs: dict[frozenset[float | None], Place] = {}

    def note(self, left: Any, right: Any) -> None:
        a, b = self._value(left), self._value(right)
        # `1 - beta_power` at the first step, `x - x` and `x - x / 2` only look like such a change.
        if a and b and 1 not in (a, b) and a not in (b, 2 * b):
            self.pairs[frozenset((a, b))] = current_place()

    def refuse_replacing(self, old: Any, new: Any) -> None:
        """The step keeps `new` where it had `old`."""
        if not self.pairs or old is new:
            return
        if (pair := frozenset((self._value(old), self._value(new)))) in self.pairs:
            self._recorder.blamed = self.pairs[pair]
            self._recorder.stop(CHANGE_OF_TOTAL)

    def _value(self, thing: Any) -> float | None:
        if type(thing := real(thing)) in (float, np.float64, np.float32):
            return float(thing)
        if type(thing) is not torch.Tensor or is_stand_in(thing):
            return None
        with natively():
            if thing.numel() != 1 or not thing.is_floating_point():
                return None
            return self._recorder.present(thing).item()
