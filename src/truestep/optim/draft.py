"""What a step is going to do, collected before anything changes."""

from functools import cached_property
from itertools import repeat
from operator import is_

import torch
from torch.optim import Optimizer

from truestep.engine import Engine, Job, Outcome, StateShare, name_in
from truestep.optim.direct import DirectCall
from truestep.optim.state import Entries
from truestep.precision.keeper import Changes
from truestep.precision.noise import Places


class Draft:
    """A step's jobs, calls of the rule and new state. Until it runs, the optimizer is as it was.

    With a `share`, the state holds this rank's pieces, and jobs are preferred even to a loop that
    was asked for. If `direct` gives a reason, the rule is called directly on every parameter.
    """

    def __init__(
        self, optimizer: Optimizer, share: StateShare | None, strict: bool, direct: str = ""
    ) -> None:
        self.optimizer, self.share, self.strict, self.direct = optimizer, share, strict, direct
        self.jobs: list[Job] = []
        self.calls: list[DirectCall] = []
        self.checks: list[Job] = []  # of the tensors of those calls
        self.new_state: list[tuple[torch.Tensor, Changes]] = []
        self.places = Places(optimizer.param_groups)

    def name(self, param: torch.Tensor) -> str:
        return name_in(self.optimizer, param)

    def states(self, params: list[torch.Tensor]) -> list[Entries]:
        """Each one's entries. It avoids hashing the tensors, which is a call into Python."""
        state = self.optimizer.state
        if len(state) == len(params) and all(map(is_, state, params)):
            return list(state.values())
        return list(map(self._states_by_id.get, map(id, params), repeat({})))

    @cached_property
    def _states_by_id(self) -> dict[int, Entries]:
        return dict(zip(map(id, self.optimizer.state), self.optimizer.state.values()))

    def new_state_in_order(self) -> list[tuple[torch.Tensor, Changes]]:
        """In the order of the parameters, as torch makes it and as `states` finds it quickest."""
        return sorted(self.new_state, key=lambda pair: self.places.by_id[id(pair[0])])

    def check(self, engine: Engine) -> None:
        """Check the calls' tensors together with those of the jobs, whose memory they may share."""
        jobs = [job.on("loop", "it is only checked") for job in self.jobs]
        engine.prepare(self.checks + jobs, self.name)

    def outcomes(self) -> list[Outcome]:
        """Those of the calls, for `ts.explain`."""
        return [Outcome(call.param, call.param.numel(), "loop", call.reason) for call in self.calls]
