"""Two ways to keep the updates that are too small for a 16-bit weight."""

import hashlib
from collections.abc import Container
from typing import Any

import torch

from truestep.program import HALF_DTYPES, OPERATIONS
from truestep.program.noise import noise, places
from truestep.trace import Priority, Value

MASTER = "master"  # the state key of the float32 weights
STREAM = "rounding_stream"  # the state key of the seed for the next stochastic rounding


def state_dtype(param_dtype: torch.dtype, master_weights: bool) -> torch.dtype:
    return torch.float32 if master_weights and param_dtype in HALF_DTYPES else param_dtype


def extra_key(master_weights: bool, stochastic_rounding: bool, taken: Container[str]) -> str | None:
    """Where the option that is on keeps its state, given the keys of the rule's own."""
    key = MASTER if master_weights else STREAM if stochastic_rounding else None
    return f"truestep.{key}" if key is not None and key in taken else key


def first_stream(seed: int, position: int) -> int:
    """Where a parameter's seeds begin: far from any other's, and exact in float64 for good."""
    digest = hashlib.sha256(f"{seed} {position}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 12


def round_stochastically(value: Any, like: Any, seed: Any) -> Any:
    """A float32 `value` at one of its two neighbours in `like`'s dtype, unbiased."""
    if isinstance(value, Value):
        graph = value.graph
        nodes = graph.apply("binade", value.node), graph.node("noise", (seed.node,), torch.float32)
        binade, uniform = (Value(graph, n, torch.float32, Priority.DIMENSIONED) for n in nodes)
    else:
        binade, uniform = OPERATIONS["binade"].torch(value), noise(seed, places(like))  # type: ignore[assignment]
    limits = torch.finfo(like.dtype)
    spacing = binade.clamp(min=limits.smallest_normal) * limits.eps
    steps = value / spacing
    below = steps.floor()
    rounded = (below + (uniform < steps - below).float()) * spacing
    return torch.where(value.isfinite(), rounded, value)
