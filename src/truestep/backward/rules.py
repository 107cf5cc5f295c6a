"""The buckets of a built-in optimizer, or of a user's rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from truestep.backward.memory import Memory
from truestep.backward.refusals import refusal
from truestep.engine import Step, Stepped
from truestep.optim import RuleOptimizer
from truestep.torch_internals.distributed import is_dtensor, local_part, spec_of, with_local_part


class RuleBuckets:
    def __init__(self, optimizer: RuleOptimizer, step: Step, memory: Memory) -> None:
        self._optimizer, self._step, self._memory = optimizer, step, memory
        self._places = {
            id(p): (number, place)
            for number, group in enumerate(optimizer.param_groups)
            for place, p in enumerate(group["params"])
        }
        if optimizer._planner.takes_shared:
            name = type(optimizer).__name__
            raise refusal(f"{name} sums over all parameters before it updates the first")
        self._rehearse()

    def _rehearse(self) -> None:
        """Plan and check the step without gradients, so that bad state is refused up front.

        Planning makes the state that is missing, so one parameter stands for the stateless ones
        that are like it, and only once.
        """
        optimizer, memory = self._optimizer, self._memory
        with_state = {id(p) for p, entries in optimizer.state.items() if entries}
        groups: list[Stepped] = []
        new_kinds = set()
        for number, group in enumerate(optimizer.param_groups):
            params = []
            for p in filter(lambda p: p.requires_grad, group["params"]):
                if id(p) not in with_state:
                    kind = number, p.shape, p.dtype
                    if kind in memory.passed or kind in new_kinds:
                        continue
                    new_kinds.add(kind)
                params.append(p)
            groups.append((params, list(map(self._stand_in, params))))
        draft = optimizer._plan(groups)
        for call in draft.calls:
            if "cannot be traced" in call.reason:
                raise refusal(f"{call.reason}, so it may depend on the order of the parameters")
        draft.check(memory.checker)
        memory.passed |= new_kinds

    def _stand_in(self, param: Tensor) -> Tensor:
        """A gradient of zeros that takes no memory."""
        local = local_part(param)
        key = local.shape, local.dtype, local.device, is_dtensor(param) and spec_of(param)
        if key not in self._memory.stand_ins:
            zeros = torch.zeros((), dtype=local.dtype, device=local.device).expand(local.shape)
            self._memory.stand_ins[key] = with_local_part(param, zeros)
        return self._memory.stand_ins[key]

    def run(self, parameters: list[Tensor]) -> None:
        groups: list[Stepped] = [([], []) for _ in self._optimizer.param_groups]
        for p in sorted(parameters, key=lambda p: self._places[id(p)]):
            params, grads = groups[self._places[id(p)][0]]
            params.append(p)
            grads.append(p.grad)  # type: ignore[arg-type]
        optimizer, step = self._optimizer, self._step
        draft = optimizer._plan(groups)
        optimizer._check(draft)
        step.prepare(draft.jobs)
        step.has_run = True  # A rule that is called directly writes ahead of the jobs.
        optimizer._run(step, draft)

    def finish(self, rest: list[Tensor], before_changes: Callable[[], None]) -> None:
        if rest:
            self.run(rest)

    def abandon(self) -> None:
        pass  # Each bucket has been given its state already.
