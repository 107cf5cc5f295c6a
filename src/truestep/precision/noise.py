"""Random bits that depend only on a parameter's counter and on the element's place.

So neither the thread count, nor a split over ranks, nor a resume changes them. The counter, which
is called the stream, is a whole number in [0, 2**53), and all arithmetic is on 32 bits.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from truestep.precision.terms import Term
from truestep.torch_internals.distributed import is_dtensor

_FACTORS = (0x21F0AAAD, 0x735A2D97)
_SLICE = 1 << 13  # elements that are hashed at a time


class Places:
    """The positions of an optimizer's parameters, from which their streams begin."""

    def __init__(self, groups: Sequence[Mapping[str, Any]]) -> None:
        self._groups = groups

    @cached_property
    def by_id(self) -> dict[int, int]:
        params = (param for group in self._groups for param in group["params"])
        return {id(param): position for position, param in enumerate(params)}

    def first_stream(self, seed: int, param: torch.Tensor) -> int:
        """It is far from any other parameter's, and stays exact in float64.

        Parameters that each have an optimizer all have position 0. They are told apart by what
        is equal on all replicas of a model, and does not change when the gradient is scaled.
        """
        digest = hashlib.sha256(f"{seed} {self.by_id[id(param)]}".encode())
        if len(self.by_id) == 1:
            names = [name for group in self._groups for name in group.get("param_names", ())]
            digest.update(f"{names} {tuple(param.shape)}".encode())
            for part in _slices(param):
                digest.update(part.float().numpy().data)
            for part in _slices(param.grad):
                digest.update(part.signbit().diff().numpy().data)
        return int.from_bytes(digest.digest()[:8], "little") >> 12


def _slices(tensor: Any) -> Iterator[torch.Tensor]:
    """All elements in row-major order, on the CPU. For a DTensor this is collective."""
    if tensor is None or tensor.is_meta or not tensor.numel():
        return
    whole = (tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()).to_dense()
    if type(whole) is torch.Tensor:  # A fake tensor has no values, for instance.
        whole = torch.view_as_real(whole.resolve_conj()) if whole.is_complex() else whole
        yield from (part.cpu().contiguous() for part in whole.flatten().split(_SLICE))


def dither(stream: Term, index: int) -> Term:
    """Bits that, as a fraction of 2**32, advance by an irrational number at each step.

    Rounding errors then cancel within a few steps, where those of independent draws add up. Each
    tensor that a step rounds has an `index`, and with it a number of its own.
    """
    low, high = _halves(stream)
    place = Term(stream.builder, stream.builder.node("place", (), torch.int32))
    spread = place * _FACTORS[0] + _mix(high)
    # The golden ratio, the silver ratio and so on: the numbers that fractions approach most slowly.
    advance = (math.sqrt((index + 1) ** 2 + 4) - (index + 1)) / 2
    return spread * spread + low * (int(advance * 2**32) | 1)


def _halves(whole: Term) -> tuple[Term, Term]:
    high = (whole * 2.0**-32).apply("floor")
    low = (whole - high * 2.0**32 - 2.0**31).to(torch.int32) ^ 0x80000000
    return low, high.to(torch.int32)


def _mix(x: Term) -> Term:
    x = (x ^ (x >> 16)) * _FACTORS[0]
    x = (x ^ (x >> 15)) * _FACTORS[1]
    return x ^ (x >> 15)
