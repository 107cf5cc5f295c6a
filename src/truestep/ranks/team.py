"""The ranks of a process group, and the small exchanges by which they stay of one mind."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from truestep.errors import TruestepError

_LINES_SHOWN = 20


@dataclass(frozen=True)
class Team:
    group: "dist.ProcessGroup"
    rank: int
    size: int
    device: torch.device  # where a tensor has to be for the group to send it

    @classmethod
    def of(cls, group: "dist.ProcessGroup", near: torch.device) -> "Team":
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
            raise TruestepError("\n  ".join([f"The ranks disagree in {subject}:", *lines]))

    def gather(self, value: Any) -> list[Any]:
        found = [None] * self.size
        dist.all_gather_object(found, value, self.group)
        return found

    def combine(self, totals: torch.Tensor, folds: Sequence[str]) -> None:
        """Replace each column of float64 totals by its "add", "maximum" or "minimum" over ranks."""
        sums = [k for k, fold in enumerate(folds) if fold == "add"]
        if sums:
            part = totals[:, sums].to(self.device).contiguous()
            dist.all_reduce(part, dist.ReduceOp.SUM, self.group)
            totals[:, sums] = part.to(totals.device)
        if extremes := [k for k, fold in enumerate(folds) if fold != "add"]:
            signs = totals.new_tensor([-1 if folds[k] == "minimum" else 1 for k in extremes])
            values = totals[:, extremes] * signs
            # A back end's maximum may drop a NaN, and torch's does not.
            part = torch.stack([values, values.isnan().to(values.dtype)]).to(self.device)
            dist.all_reduce(part, dist.ReduceOp.MAX, self.group)
            values, is_nan = part.to(totals.device)
            totals[:, extremes] = (values * signs).masked_fill(is_nan > 0, math.nan)


def digest(*parts: object) -> int:
    """A number that is equal on all ranks for values that print alike."""
    text = repr(parts).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")


def differences(facts: Sequence[Mapping[str, str]]) -> list[str]:
    """A line for each fact that is not the same on all ranks."""
    lines = []
    for key in dict.fromkeys(key for own in facts for key in own):
        ranks: dict[str, list[int]] = {}
        for rank, own in enumerate(facts):
            ranks.setdefault(own.get(key, "absent"), []).append(rank)
        if len(ranks) > 1:
            sides = (f"{value} on {name_ranks(where)}" for value, where in ranks.items())
            lines.append(f"{key}: {'; '.join(sides)}")
    more = len(lines) - _LINES_SHOWN
    return lines[:_LINES_SHOWN] + [f"and {more} more"] * (more > 0)


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def failed_elsewhere(subject: str, failures: Mapping[int, str | None]) -> str:
    ranks = [rank for rank, failure in failures.items() if failure]
    return f"{subject[0].upper()}{subject[1:]} failed on {name_ranks(ranks)}. {failures[ranks[0]]}"
