"""Refusing parameters over one memory, for steps whose own jobs would not meet them both."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine.engine import Engine
from truestep.engine.job import Job
from truestep.engine.stepper import name_in
from truestep.program import Program
from truestep.trace import Graph


def refuse_aliases(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Raise, naming both, if two of these parameters share memory."""
    if parameters:
        job = Job(_Rewriting(), {"param": parameters}, backend="loop")
        Engine().prepare([job], partial(name_in, optimizer))


@dataclass(frozen=True)
class _Rewriting:
    """A recipe that is prepared and never run."""

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        graph = Graph()
        return graph.finish({"param": (-graph.tensor("param", dtypes["param"])).node})
