"""What a step is going to do, collected before anything changes."""

from functools import cached_property
from itertools import repeat
from operator import is_

import torch
from torch.optim import Optimizer

from truestep.engine import Job, StateShare, name_in
from truestep.optim.direct import DirectCall
from truestep.optim.state import (
    Entries,
)
from truestep.precision import noise
from truestep.precision.keeper import Changes


class Draft:
    """A step's jobs, calls of the rule and new state. Until it runs, the optimizer is as it was.

    With a `share` the state is pieces, and the step is jobs if at all possible. With `direct`, a
    reason, it is calls of the rule.
    """

    def __init__(
        self, optimizer: Optimizer, share: StateShare | None, strict: bool, direct: str = ""
    ) -> None:
        self.optimizer, self.share, self.strict, self.direct = optimizer, share, strict, direct
        self.jobs: list[Job] = []
        self.calls: list[DirectCall] = []
        self.checks: list[Job] = []  # of the tensors of those calls
        self.new_state: list[tuple[torch.Tensor, Changes]] = []

    def name(self, param: torch.Tensor) -> str:
        return name_in(self.optimizer, param)

    def states(self, params: list[torch.Tensor]) -> list[Entries]:
        """Each one's entries, without a tensor's own hash, which is a call into Python."""
        state = self.optimizer.state
        if len(state) == len(params) and all(map(is_, state, params)):
            return list(state.values())
        return list(map(self._states_by_id.get, map(id, params), repeat({})))

    @cached_property
    def _states_by_id(self) -> dict[int, Entries]:
        return dict(zip(map(id, self.optimizer.state), self.optimizer.state.values()))

    def new_state_in_order(self) -> list[tuple[torch.Tensor, Changes]]:
        """In that of the parameters, as torch makes it and as `states` finds it quickest."""
        return sorted(self.new_state, key=lambda pair: self._positions[id(pair[0])])

    def identity(self, param: torch.Tensor) -> int | bytes:
        return noise.identity(param, self._positions[id(param)], len(self._positions))

    @cached_property
    def _positions(self) -> dict[int, int]:
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        return {id(param): position for position, param in enumerate(params)}
