"""Random bits that depend only on a parameter's counter and on the element's place.

So neither the thread count, nor a split over ranks, nor a resume changes them. The counter, which
is called the stream, is a whole number in [0, 2**53), and all arithmetic is on 32 bits.
"""

import hashlib
import math

import torch

from truestep.precision.terms import Term

_FACTORS = (0x21F0AAAD, 0x735A2D97)
_FINGERPRINTED = 256  # elements


def first_stream(seed: int, position: int | bytes) -> int:
    """Where a parameter's stream begins: far from any other's, and exact in float64 for good."""
    digest = hashlib.sha256(f"{seed} {position!r}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 12


def identity(param: torch.Tensor, position: int, count: int) -> int | bytes:
    """What tells a parameter from others, given its position among an optimizer's `count`."""
    return position if count > 1 else _fingerprint(param, param.grad)


def _fingerprint(param: torch.Tensor, grad: torch.Tensor | None) -> bytes:
    """What tells apart parameters that each have an optimizer, and so all have position 0.

    It is equal on the replicas of a model, and does not change when the gradient is scaled.
    """
    found = [str(tuple(param.shape))]
    if type(param) in (torch.Tensor, torch.nn.Parameter) and not param.is_meta:
        found.append(str(_first(param).tolist()))
        if type(grad) is torch.Tensor and grad.layout == torch.strided:
            found.append(str(_first(grad).signbit().diff().tolist()))
    return " ".join(found).encode()


def _first(tensor: torch.Tensor) -> torch.Tensor:
    count = min(tensor.numel(), _FINGERPRINTED)
    first = tensor.detach().take(torch.arange(count, device=tensor.device))
    return first.real if first.is_complex() else first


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
