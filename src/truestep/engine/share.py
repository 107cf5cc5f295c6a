"""What `ts.shard`, which lies in a higher layer, offers to each part of a step."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from truestep.engine.job import Job, Stepped
from truestep.program import REDUCTIONS, Program
from truestep.ranks import Communicator

# The slots, beside "param", whose tensors every rank has whole. `fuse/held.py` makes the old ones.
WHOLE_SLOTS = ("grad", "old grad", "old grad.data", "old param")


class StepShare(Protocol):
    """What the step driver calls, in this order."""

    def begin(self, groups: list[Stepped]) -> None:
        """The gradients exist. Afterwards every parameter that has one has its piece."""

    def skip(self) -> None:
        """The step ends here."""

    def cut(self, jobs: list[Job]) -> list[Job]:
        """Jobs on whole parameters and gradients and on pieces of state, as jobs on pieces."""

    def agree(self, written: Sequence[tuple[int, str]] | None) -> None:
        """The last point at which a rank may fail. These slots of these jobs will be written.

        With None the jobs only measure, and the step goes on afterwards.
        """

    def exchange(self) -> None:
        """The jobs have run: give every rank what the others have written."""


class StateShare(Protocol):
    """What the code that creates or describes state asks about this rank's pieces."""

    def piece(self, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's part of a parameter. Its state is shaped as if that were all of it."""

    def own_part(self, parameter: torch.Tensor, key: str, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a new tensor for a parameter's state."""

    def whole_like(self, parameter: torch.Tensor, entry: torch.Tensor) -> torch.Tensor | None:
        """A tensor shaped as the whole, if this entry of a parameter's state is a piece."""

    def cut_whole_entries(self) -> bool:
        """Cut any whole tensors that the user has put into the state. True if there were some."""


class AverageShare(Protocol):
    """What an attached EMA needs to cut its own averages."""

    comm: Communicator

    def replicated(self, tensors: Sequence[torch.Tensor]) -> list[bool]:
        """Which of a model's tensors are the same on all ranks, and can be cut."""


class Share(StepShare, AverageShare, Protocol):
    """This rank's part of an optimizer. The optimizer's own `step` calls the methods here."""

    @property
    def state(self) -> StateShare: ...

    def use_pieces(self, programs: Iterable[tuple[Program | None, list[torch.Tensor]]]) -> bool:
        """The step has these programs, each for some parameters. Cut the state as they declare.

        True if the pieces have changed, so that the jobs must be made anew.
        """

    def run_whole(self, step: Callable[[], Any], reason: str) -> Any:
        """The step has no jobs. Call it, whatever torch code it is, as if all state were here."""

    def inside(self) -> AbstractContextManager[object]:
        """In here `state[p]` holds pieces. Outside, a subclass's own code sees whole tensors."""

    def outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure that `run_whole`'s step may call, to compute on this rank's own data."""


@dataclass(frozen=True, eq=False)
class Combining:
    """The `Combine` for tensors that are cut among the ranks of each of these communicators."""

    comms: tuple[Communicator, ...]
    dims: tuple[int | None, ...]  # the dimension that each one cuts; None for flat pieces

    def __call__(self, totals: torch.Tensor, reductions: Sequence[str]) -> None:
        for comm in self.comms:
            comm.combine(totals, [REDUCTIONS[name].fold for name in reductions])

    def over(self, removed: Collection[int] | None) -> "Combining | None":
        """For a reduction over these dimensions, or over all. None if it crosses no cut."""
        pairs = zip(self.comms, self.dims)
        crossed = [pair for pair in pairs if removed is None or pair[1] in (None, *removed)]
        return combining(*zip(*crossed)) if crossed else None


_combinings: "WeakValueDictionary[object, Combining]" = WeakValueDictionary()


def combining(comms: tuple[Communicator, ...], dims: tuple[int | None, ...]) -> Combining:
    """One object for equal arguments, so that its identity tells which tensors combine alike."""
    return _combinings.setdefault((comms, dims), Combining(comms, dims))
