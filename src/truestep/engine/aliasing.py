"""Refusing parameters over one memory, for steps whose own jobs would not meet them both."""

from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine.engine import Engine
from truestep.engine.job import Job, Template
from truestep.engine.stepper import name_in
from truestep.program import Builder, Program


def refuse_aliases(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Raise, naming both, if two of these parameters share memory."""
    if parameters:
        job = Job(Template(_rewriting, ("param",)), {"param": parameters}, backend="loop")
        Engine().prepare([job], partial(name_in, optimizer))


def _rewriting(dtype: torch.dtype) -> Program:
    """Checked, and never run."""
    builder = Builder()
    builder.declare("param", dtype)
    return builder.finish({"param": builder.constant(0)})
