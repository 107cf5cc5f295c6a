"""Running the stages of all of a step's programs, which wait for one another at the folds."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

import torch

from truestep.engine.fit import Refused
from truestep.engine.job import Job
from truestep.engine.launcher import Launcher
from truestep.engine.members import Members
from truestep.program import OPERATIONS, REDUCTIONS, cut
from truestep.program.evaluate import fold, scalar_device, to_device
from truestep.program.stages import Fold


class Order:
    """Each program runs as far as it can, and a fold is totalled when its last term is there."""

    def __init__(self, launchers: dict[Members, list[Launcher]]) -> None:
        self._members = list(launchers)
        self._stages = list(_in_order([list(each) for each in launchers.values()]))
        self._readers: dict[Fold, list[torch.Tensor]] = defaultdict(list)
        for members, stages in launchers.items():
            for name, each in cut(members.fit.program).folds.items():
                if any(each in stage.awaits for stage in stages):
                    self._readers[each].append(stages[0].temporaries.buffers[name])

    def run(
        self, jobs: Sequence[Job]
    ) -> tuple[list[torch.Tensor | None], dict[Fold, torch.Tensor]]:
        """Returns each program's results, and each fold's total."""
        tables: list[torch.Tensor | None] = [None] * len(self._members)
        terms: dict[Fold, list[torch.Tensor]] = {}
        totals: dict[Fold, torch.Tensor] = {}
        shared: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for number, launcher, completed in self._stages:
            if (table := launcher.run(jobs)) is None:
                continue
            stage = launcher.stage
            for result, each in enumerate(stage.gives):
                terms.setdefault(each, []).append(_fold(each[0], table, result))
            for result, name in enumerate(stage.shares, len(stage.gives)):
                for job, span in self._members[number].spans.items():
                    target = jobs[job].tensors[name][0]
                    if id(target) not in shared:
                        shared[id(target)] = target, table[span.start, result]
            if table.shape[1] > (taken := len(stage.gives) + len(stage.shares)):
                tables[number] = table[:, taken:] if taken else table
            for each in completed:
                totals[each] = total = _total(each[0], terms[each])
                for reader in self._readers.get(each, ()):
                    reader.copy_(to_device(total, reader.device))
        for target, value in shared.values():  # Last, for every stage must see the old values.
            target.detach().copy_(value)
        return tables, totals


def _in_order(queues: list[list[Launcher]]) -> Iterator[tuple[int, Launcher, list[Fold]]]:
    """Each stage with the number of its program, and the folds that are complete after it."""
    missing = Counter(each for queue in queues for it in queue for each in it.stage.gives)
    while any(queues):
        before = sum(map(len, queues))
        for number, queue in enumerate(queues):
            while queue and not any(missing[each] for each in queue[0].awaits):
                gives = queue[0].stage.gives
                missing.subtract(gives)
                yield number, queue.pop(0), [f for f in dict.fromkeys(gives) if not missing[f]]
        if sum(map(len, queues)) == before:
            keys = sorted({key for (_, key), count in missing.items() if count})
            raise Refused(
                f"The sums over all parameters {keys} each need another's total, or their own, "
                "before all their terms are known. Give each sum a name of its own."
            )


def _fold(op: str, table: torch.Tensor, result: int) -> torch.Tensor:
    if op == "sum" and table.shape[1] == 1:  # as for the gradient norm, in one call
        return table.sum()
    return fold(op, table.select(1, result))


def _total(op: str, terms: list[torch.Tensor]) -> torch.Tensor:
    if len(terms) == 1:
        return terms[0]
    device = scalar_device(next((t for t in terms if not t.is_cpu), terms[0]).device)
    combine = OPERATIONS[REDUCTIONS[op].fold].torch
    return reduce(combine, [t if t.device == device else to_device(t, device) for t in terms])
