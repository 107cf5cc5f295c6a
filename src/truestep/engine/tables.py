"""What the engine works out once for given jobs and layouts: who runs where, on which addresses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from truestep.backends import GENERATED
from truestep.engine.alike import sort_members
from truestep.engine.calls import Rounds
from truestep.engine.choosing import on_back_ends
from truestep.engine.fit import Fit, Refused, slot_title
from truestep.engine.job import Job, Namer, Outcome
from truestep.engine.launcher import Launcher
from truestep.engine.order import Order
from truestep.engine.overlap import OverlapCheck
from truestep.engine.survey import Survey
from truestep.errors import TruestepError
from truestep.program.calls import has_calls


class Tables:
    """Making them checks every tensor's shape, dtype and device, and compiles what is new."""

    def __init__(
        self,
        jobs: Sequence[Job],
        found: Survey,
        name: Namer,
        forced: str | None,
        fits: dict[object, Fit],
        make_engine: Callable[[], Any],
    ) -> None:
        self._groups = list(sort_members(jobs, found.numbers, name, fits))
        calling = [group for group in self._groups if has_calls(group.fit.program)]
        others = [group for group in self._groups if not has_calls(group.fit.program)]
        self.rounds = Rounds(jobs, calling, make_engine) if calling else None
        self.launchers = dict(on_back_ends(jobs, others, forced))
        self.written = sorted({(g.job, s) for g in self._groups for s in g.fit.program.written})
        self.run = Order(self.launchers).run
        places = [each.written_places() for each in self.launchers if each.backend in GENERATED]
        self.written_by_kernels = b"".join(each.tobytes() for each in places)
        self._overlaps = OverlapCheck(self._groups, len(found.numbers))
        self._addresses: bytes | None = None

    def point_at(self, found: Survey, jobs: Sequence[Job], name: Namer) -> None:
        """Take this step's addresses, unless the step would write memory that it meets twice."""
        if found.addresses == self._addresses:
            return
        pointers = found.pointers
        if clash := self._overlaps.clash(pointers):
            pair = [self._tensor_at(place, jobs) for place in clash]
            first, second = (f"{slot_title(slot)} of {name(owner)}" for slot, owner in pair)
            # After `Refused` a caller may fall back on plain torch, which would step these twice.
            twice = all(slot == "param" for slot, _ in pair)
            raise (TruestepError if twice else Refused)(
                f"{first} and {second} share memory, which one step would update twice or read "
                "half updated. Tie weights by using one Parameter, listed once; otherwise clone() "
                "one of them."
            )
        self._addresses = None
        for launcher in chain.from_iterable(self.launchers.values()):
            launcher.point_at(pointers)
        self._addresses = found.addresses

    def _tensor_at(self, place: int, jobs: Sequence[Job]) -> tuple[str, torch.Tensor]:
        """The slot and the parameter of a place in the survey."""
        group = next(group for group in self._groups if place in group.places)
        member, slot = np.argwhere(group.places == place)[0]
        return group.fit.program.slots[slot].name, jobs[group.job].parameters[group.members[member]]

    def outcomes(self, parameters: Sequence[Sequence[torch.Tensor]]) -> Iterator[Outcome]:
        """How each member is run. `parameters` has those of each job."""
        for members, launchers in self.launchers.items():
            how = members.backend, members.reason, members.fit.program, partial(_source, launchers)
            for job, numbers in members.numbers.items():
                for number, size in zip(numbers, members.whole_sizes[members.spans[job]].tolist()):
                    yield Outcome(parameters[job][number], size, *how)


def _source(launchers: list[Launcher]) -> str:
    return "\n".join(each.launch.source() for each in launchers)
