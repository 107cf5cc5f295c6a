"""A process group with its device, and the small collectives of a step: checks and reductions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from truestep.errors import TruestepError
from truestep.ranks.disagreement import differences, disagreement, failed_elsewhere


@dataclass(frozen=True)
class Communicator:
    """A process group, as this rank sees it."""

    group: "dist.ProcessGroup"
    rank: int
    size: int
    device: torch.device  # where a tensor has to be for the group to send it

    @classmethod
    def of(cls, group: "dist.ProcessGroup", near: torch.device) -> "Communicator":
        """`near` is the device of the tensors that will travel."""
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # gloo takes CUDA tensors in collectives, but not in sends.
        usable = [kind for kind, name in backends.items() if kind == "cpu" or name != "gloo"]
        device = near if near.type in usable else torch.device(usable[0])
        return cls(group, dist.get_rank(group), dist.get_world_size(group), device)

    def agree(
        self,
        mark: int,
        facts: Callable[[], Mapping[str, object]],
        subject: str,
        failure: BaseException | None = None,
    ) -> None:
        """Raise on every rank unless all have the same `mark`, and none has a `failure`.

        The error lists the `facts` that differ. A rank that has failed raises its own error.
        """
        votes = torch.tensor([mark, -mark, failure is not None], device=self.device)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.group)
        highest, lowest, failed = votes.tolist()
        if failed:
            failures = self.gather(failure and f"{type(failure).__name__}: {failure}")
            if failure is None:
                raise TruestepError(failed_elsewhere(subject, dict(enumerate(failures))))
        elif highest != -lowest:
            found = self.gather({key: str(value) for key, value in facts().items()})
            lines = differences(found) or ["they did not run the same operations"]
            raise TruestepError(disagreement(subject, lines))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        found = [None] * self.size
        dist.all_gather_object(found, value, self.group)
        return found

    def combine(self, totals: torch.Tensor, folds: Sequence[str]) -> None:
        """Replace each column of float64 totals by its "add", "maximum" or "minimum" over ranks."""
        # Columns are taken one by one: an index list would go to a GPU in a copy that waits.
        columns = totals.unbind(1)
        if sums := [column for column, fold in zip(columns, folds) if fold == "add"]:
            for column, total in zip(sums, self._reduced(sums, dist.ReduceOp.SUM)):
                column.copy_(total)
        signs = {"maximum": 1, "minimum": -1}
        if extremes := [(c, signs[fold]) for c, fold in zip(columns, folds) if fold != "add"]:
            # A back end's maximum may drop a NaN, and torch's does not.
            parts = [column * sign for column, sign in extremes]
            parts += [part.isnan().to(part.dtype) for part in parts]
            values, nans = self._reduced(parts, dist.ReduceOp.MAX).chunk(2)
            for (column, sign), value, is_nan in zip(extremes, values, nans):
                column.copy_((value * sign).masked_fill(is_nan > 0, math.nan))

    def _reduced(self, vectors: list[torch.Tensor], op: Any) -> torch.Tensor:
        stacked = torch.stack(vectors).to(self.device)
        dist.all_reduce(stacked, op, self.group)
        return stacked.to(vectors[0].device)
