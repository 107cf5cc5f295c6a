"""Copying many small tensors again and again, without a call for each."""

from collections.abc import Callable

import torch

from truestep.backends import GENERATED
from truestep.engine.engine import Engine, forced_backend
from truestep.engine.job import Job
from truestep.engine.survey import native_layouts
from truestep.program import Built, Program
from truestep.ranks.transfer import plain_copier
from truestep.trace import Graph

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def copier(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> Callable[[], None]:
    """A function that copies each source to its target, for as long as none gets other memory."""
    # The native checks answer only for many ordinary tensors, and only where LLVM is installed.
    takes_kernel = forced_backend() in (None, *GENERATED) and native_layouts(targets + sources)
    if not (takes_kernel and all(t.is_cpu and t.dtype in _DTYPES for t in targets + sources)):
        return plain_copier(targets, sources)
    job = Job(Built(_copy, ("param",)), {"param": targets, "source": sources})
    return Engine().prepare([job], lambda _: "a piece that travels").run


def _copy(dtype: torch.dtype) -> Program:
    graph = Graph()
    graph.declare("param", dtype)
    return graph.finish({"param": graph.tensor("source", dtype).node})
