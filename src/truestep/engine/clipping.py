"""The global gradient norm, and the programs that clip by it and skip on it."""

import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from truestep.engine.engine import Engine
from truestep.engine.fit import Refused
from truestep.engine.job import Job, Namer
from truestep.program import SHARED, Built, Chained, Program, compute_dtype
from truestep.program.evaluate import to_device
from truestep.trace import Graph, Value

# With a dot, so that no hyperparameter can have these names.
NORM = "clipping.norm"
THRESHOLD = "clipping.threshold"
SQUARES = ("sum", "clipping.squares")


def checked_threshold(threshold: float | None) -> float | None:
    if threshold is None:
        return None
    if isinstance(threshold, bool) or not isinstance(threshold, numbers.Real) or not threshold > 0:
        raise ValueError(
            f"Invalid clip_grad_norm: {threshold!r}. It must be a number above 0; "
            "pass None for no clipping, or math.inf to measure the norm only."
        )
    return float(threshold)


def checked_norm(norm: torch.Tensor | float) -> torch.Tensor:
    """A caller's own norm, as a tensor. A tensor's value is not read, for that may mean a wait."""
    if not isinstance(norm, torch.Tensor):
        if norm < 0:
            raise ValueError(f"grad_norm must not be negative, but is {norm!r}.")
        norm = torch.tensor(norm, dtype=torch.float64, device="cpu")
    if norm.numel() != 1 or not norm.is_floating_point():
        raise ValueError(f"grad_norm must be one floating-point number, but is {norm!r}.")
    return norm


def coefficient(norm: Any, threshold: Any) -> Any:
    """What `clip_grad_norm_` multiplies the gradients by; for tensors and for traced values."""
    return torch.clamp(threshold / (norm + 1e-6), max=1.0)


def norm_job(parameters: list[torch.Tensor], gradients: list[torch.Tensor]) -> Job:
    """The job that adds these gradients' squares to the fold `SQUARES`."""
    return Job(Built(_squares, ("param",)), {"param": gradients}, owners=parameters)


def _without_sparse(job: Job) -> Job:
    values = [g.coalesce().values() if g.is_sparse else g for g in job.tensors["param"]]
    return replace(job, tensors={"param": values})


class Squares(NamedTuple):
    """The sum of some gradients' squares, in float64."""

    total: torch.Tensor
    dtype: torch.dtype  # of their norm: float32, unless they are wider

    def plus(self, other: "Squares") -> "Squares":
        total = self.total + to_device(other.total, self.total.device)
        return Squares(total, torch.promote_types(self.dtype, other.dtype))

    def norm(self) -> torch.Tensor:
        return self.total.sqrt().to(self.dtype)


def measure(engine: Engine, jobs: list[Job], name: Namer) -> Squares:
    """Run `norm_job`s."""
    try:
        plan = engine.prepare(jobs, name)
    except Refused:  # cheaper than asking every gradient at every step
        plan = engine.prepare(list(map(_without_sparse, jobs)), name)
    plan.run()
    if (total := plan.totals.get(SQUARES)) is None:
        return Squares(torch.zeros((), dtype=torch.float64, device="cpu"), torch.float32)
    wide = any(program.slots[0].dtype == torch.float64 for program in plan.programs)
    return Squares(total, torch.float64 if wide else torch.float32)


def clipped(job: Job, norm: torch.Tensor, threshold: float, rounded: bool) -> Job:
    """`job` on scaled gradients; `rounded` to their dtype, as if they were clipped in place."""
    if "grad" not in job.tensors or threshold == math.inf:
        return job
    program = Chained(Built(_scale, ("grad", NORM), (rounded,)), job.program, keep=False)
    return job.extended(program, {NORM: [norm]}, {THRESHOLD: threshold})


def guarded(job: Job, norm: torch.Tensor) -> Job:
    """`job`, storing nothing unless the norm is finite."""
    program = Chained(Built(_guard, (NORM,)), job.program)
    return job.extended(program, {NORM: [norm]}, {})


def _squares(dtype: torch.dtype) -> Program:
    graph = Graph()
    own = graph.reduce("sum_squares", graph.load("param", dtype))
    return graph.finish({}, [graph.fold(*SQUARES, own)])


def _scale(rounded: bool, dtype: torch.dtype, norm_dtype: torch.dtype) -> Program:
    graph = Graph()
    factor = coefficient(graph.tensor(NORM, norm_dtype, SHARED), graph.number(THRESHOLD))
    grad = graph.tensor("grad", dtype)
    scaled: Value = (grad if rounded else grad.to(compute_dtype(dtype))) * factor
    return graph.finish({"grad": scaled.node})


def _guard(dtype: torch.dtype) -> Program:
    graph = Graph()
    return graph.finish({}, skip=(~graph.tensor(NORM, dtype, SHARED).isfinite()).node)
