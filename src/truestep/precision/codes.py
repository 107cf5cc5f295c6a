"""Version 1 of the 8-bit format: a code for each element, and a scale for each block of 64.

`docs/format.md` defines it. Both kinds of code are steep, so a value that is far below its block's
largest keeps most of its precision. One code stands for a value that is not finite, which therefore
stays in its element. `noise` is 32 random bits; 2**31 rounds to nearest.
"""

import torch

from truestep.precision.terms import Term

SCALE_DTYPE = torch.int16

_BINADE = 1 << 23  # the difference between the bits of a float32 and of its double
_NAN = -1  # as bits
_EIGHTH = 1 << 20  # of a binade. Scales are this coarse so that they seldom change.


def decode(codes: Term, scales: Term, signed: bool) -> Term:
    return _decode_signed(codes, scales) if signed else _decode_unsigned(codes, scales)


def encode(values: Term, noise: Term, signed: bool) -> tuple[Term, Term]:
    """The codes and the scales. A value that `decode` gave keeps its code, whatever the noise."""
    return _encode_signed(values, noise) if signed else _encode_unsigned(values, noise)


# A signed value is (code * unit)**4 with the code's sign, and its scale is `unit` as a bfloat16.


def _decode_signed(codes: Term, scales: Term) -> Term:
    root = codes.to(torch.float32) * (scales << 16).as_float()
    value = (root * root) * (root * root.apply("abs"))
    return value.bits().where(codes.equals(-128), _NAN).as_float()


def _encode_signed(values: Term, noise: Term) -> tuple[Term, Term]:
    root = values.apply("abs").apply("sqrt").apply("sqrt")
    ranked = values.apply("abs").bits() + _BINADE  # overflows just for infinity and NaN
    largest = (ranked.block_max().max(_BINADE) - _BINADE).as_float().apply("sqrt").apply("sqrt")
    unit = _round_up((largest * (1 / 127)).bits())
    # The sum with 768 has the code in the bits from 14 up, and its fraction below them.
    inverse = 1 / unit.max(_BINADE).as_float()
    fixed = root.apply("copysign", values).apply("fma", inverse, 768.0).bits()
    codes = (fixed + (noise >> 18)) >> 14
    return codes.where(ranked < 0, -128), unit >> 16


# The codes 1 to 254 of a non-negative value are evenly spaced in its float32 bits, up to the top of
# the block. The spacing is the finest that reaches the block's least value. 0 is only for zero,
# because a second moment that was rounded to zero would make one update huge.

_STEPS = 253
_FINEST, _COARSEST = 13, 20  # the spacing's logarithm


def _decode_unsigned(codes: Term, scales: Term) -> Term:
    shift, top = (scales & 15) + _FINEST, (scales >> 4) << 20
    bits = (codes << shift) + (top - (shift.like(254) << shift))
    return bits.where(codes.equals(0), 0).where(codes.equals(255), _NAN).as_float()


def _encode_unsigned(values: Term, noise: Term) -> tuple[Term, Term]:
    bits = (values + 0.0).bits()  # without the sign of -0.0
    ranked = bits + _BINADE  # below _BINADE just for what is negative or not finite
    top = _round_up(ranked.block_max().max(_BINADE) - _BINADE)
    least = 0x80000000 - (0x80000000 - bits).block_max()  # zero wraps around, and so is left out
    spacing = (top - least).max(1).to(torch.float32) * (1.0001 / _STEPS)
    shift = ((spacing.bits() >> 23) - 126).max(_FINEST).min(_COARSEST)
    above = bits - (top - (shift.like(254) << shift)) + (noise >> (32 - shift))
    codes = above.apply("sar", shift).max(bits.min(1))
    return codes.where(ranked < _BINADE, _NAN), (top >> 16) | (shift - _FINEST)


def _round_up(bits: Term) -> Term:
    return (bits + (_EIGHTH - 1)) & -_EIGHTH
