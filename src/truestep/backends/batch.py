"""What the engine hands to a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.errors import TruestepError
from truestep.program import Program

Integers = NDArray[np.int64]

# Called after each pass that reduces, with this process's totals (tensors x reductions, float64)
# and the name of each reduction. It replaces them, in place, with those of the whole tensors.
Combine = Callable[[torch.Tensor, Sequence[str]], None]

WARM_UP = "Run two steps before the capture, as in torch's warm-up."


class Unavailable(TruestepError):
    """A back end cannot run a program here; the message says why."""


class Uncapturable(TruestepError):
    """A CUDA graph is being captured, and its replays would not repeat this step."""

    def __str__(self) -> str:
        return f"This step cannot be captured in a CUDA graph: {super().__str__()}"


class Walk(NamedTuple):
    """How to visit a tensor in its parameter's order: sizes and strides, outermost first.

    A stride of 0 repeats a row's or a column's value. The batch's element `i` is the walk's
    `first + i * step`.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    step: int = 1
    first: int = 0


@dataclass(frozen=True, eq=False)
class Batch:
    """One stage on many parameters of one device, its members: all that holds from step to step.

    Elements are visited in the order of the parameter's memory. A slot's tensor is dense in that
    order, unless `walks` has its (member, slot index). A complex tensor counts as real pairs.
    """

    program: Program
    device: torch.device
    sizes: Integers  # elements here; may be 0
    starts: Integers  # the place of the first of them in the whole tensor, when that is cut
    whole_sizes: Integers
    jobs: Integers  # for each member, which of `Operands.arguments` it takes
    walks: dict[tuple[int, int], Walk]
    host_slots: frozenset[str]  # cells that lie on the CPU although `device` is another


class Operands(NamedTuple):
    """What a batch runs on at one step. It has been checked, and nothing written overlaps."""

    pointers: Integers  # members x slots; the same object for as long as no address changes
    arguments: list[list[float]]  # in the order of `program.arguments`
    tensors: Callable[[str], list[torch.Tensor]]  # a slot's tensor for each member
    combine: Combine | None
    recorded: bool = False  # torch's operations may be replayed, so the host must read no tensor


class Launch(Protocol):
    """A batch made ready by a back end. It holds none of the caller's tensors."""

    def run(self, operands: Operands) -> torch.Tensor | None:
        """Run all passes. Returns a new members x results float64 tensor, if there are results."""

    def source(self) -> str:
        """The generated code."""
