"""Keeping the updates that are too small for a 16-bit number: random rounding, and masters."""

import torch

from truestep.precision.terms import Term


def round_randomly(value: Term, dtype: torch.dtype, noise: Term) -> Term:
    """A float32 at one of its two neighbours in `dtype`, without bias.

    Which one is decided by `noise`, 32 random bits.
    """
    bits = value.bits()
    if dtype == torch.bfloat16:
        rounded = (bits + (noise >> 16)).as_float()
        return rounded.where(value.is_nan(), value).apply("chop")
    limits = torch.finfo(dtype)
    spacing = (bits & 0x7F800000).as_float().max(limits.smallest_normal) * limits.eps
    steps = value / spacing
    below = steps.apply("floor")
    is_up = (noise >> 8).to(torch.float32) * 2.0**-24 < steps - below
    rounded = (below + is_up.to(torch.float32)) * spacing
    return value.where(value.apply("abs") < torch.inf, rounded)


def whole_master(weights: Term, dtype: torch.dtype, master: Term) -> Term:
    """Whatever else has written the weights, such as a load, wins over their master."""
    rounded = Term(master.builder, master.builder.convert(master.node, dtype))
    return weights.where(rounded.equals(weights), master)


def join(weights: Term, remainder: Term) -> Term:
    """The float32 master of bfloat16 weights.

    Where something else has written a 0 or an infinity, a stale remainder could make it NaN.
    """
    master = (weights.bits() + remainder).as_float()
    return master.where(master.is_nan(), weights)


def split(master: Term) -> tuple[Term, Term]:
    """The nearest bfloat16, with ties away from zero, and the low 16 bits as a signed remainder."""
    bits = master.bits().where(master.is_nan(), 0x7FC00000)
    return (bits + 0x8000).as_float().apply("chop"), bits
