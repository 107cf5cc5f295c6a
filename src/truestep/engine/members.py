"""The parameters that one back end runs one program on, together."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from truestep.backends.batch import Integers
from truestep.engine.alike import Alike
from truestep.engine.fit import Fit
from truestep.engine.job import Job
from truestep.program import ELEMENTS, Axes
from truestep.program.stages import Fold


class Members:
    """The parameters are in the order of their jobs, and within a job in that job's order."""

    def __init__(self, jobs: Sequence[Job], groups: list[Alike], backend: str, reason: str) -> None:
        self.backend, self.reason = backend, reason
        self.fits = [group.fit for group in groups]
        self.fit = self.fits[0]  # for what all have in common: the program and the devices
        counts = [len(group.members) for group in groups]
        owners = np.repeat([group.job for group in groups], counts)
        numbers = np.concatenate([group.members for group in groups])
        order = np.lexsort((numbers, owners))
        known, firsts, nths = np.unique(owners[order], return_index=True, return_inverse=True)
        # For each of its jobs: where that job's members lie here, and their numbers in the job.
        self.spans = dict(zip(known.tolist(), map(slice, firsts, [*firsts[1:], None])))
        self.numbers: dict[int, list[int]] = {
            job: numbers[order[span]].tolist() for job, span in self.spans.items()
        }
        # For each member: its tensors' places in the survey, its job among `spans`, and its fit.
        self.places = np.concatenate([group.places for group in groups])[order]
        self.jobs = nths.astype(np.int64)
        self.fit_numbers = np.repeat(range(len(groups)), counts)[order]
        self.starts = self._for_each(lambda fit: fit.start)
        self.whole_sizes = self.whole_counts(jobs, ELEMENTS)

    def _for_each(self, number: Callable[[Fit], int]) -> Integers:
        return np.array(list(map(number, self.fits)), dtype=np.int64)[self.fit_numbers]

    def sizes(self, axes: Axes) -> Integers:
        """How many places each member has over `axes`, on this rank."""
        return self._for_each(lambda fit: math.prod(axes.shape(fit.shape, fit.start)))

    def whole_counts(self, jobs: Sequence[Job], axes: Axes) -> Integers:
        """The same on all ranks together."""
        counts = self.sizes(axes)
        for job, span in self.spans.items():
            if pieces := jobs[job].pieces:
                counts[span] = [pieces.whole_count(member, axes) for member in self.numbers[job]]
        return counts

    def parameters(self, jobs: Sequence[Job]) -> Iterator[torch.Tensor]:
        return (jobs[job].parameters[n] for job, numbers in self.numbers.items() for n in numbers)

    def written_places(self) -> Integers:
        """Where the tensors that the program writes are in the survey."""
        program = self.fit.program
        return self.places[:, [program.slot_index[name] for name, _ in program.stores]]

    def tensors(self, jobs: Sequence[Job], name: str) -> list[torch.Tensor]:
        """A slot's tensor for each member."""
        found: list[torch.Tensor] = []
        for job, numbers in self.numbers.items():
            given = jobs[job].tensors[name]
            found += given * len(numbers) if len(given) == 1 else map(given.__getitem__, numbers)
        return found

    def folded_results(self, totals: Mapping[Fold, torch.Tensor]) -> torch.Tensor:
        """Members x results, for a program whose results are all totals of folds."""
        program = self.fit.program
        found = torch.stack([totals[program.nodes[n].attribute] for n in program.results])
        return found.expand(len(self.places), -1)
