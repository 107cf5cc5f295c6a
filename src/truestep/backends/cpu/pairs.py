"""bfloat16 vectors loaded and stored as 32-bit pairs, which takes half the instructions on AVX2.

The even elements come first among the lanes, and the odd ones after them. So a pass does this only
if all of its tensors are bfloat16, and it has no reduction, whose order the lanes decide.
"""

import sys
from collections.abc import Sequence

import torch

from truestep.backends.cpu import jit
from truestep.backends.cpu.assembly import LANES, Assembly, integers
from truestep.program import Pass, Program

ORDER = (*range(0, LANES, 2), *range(1, LANES, 2))  # the element in each lane

_PAIRS = f"<{LANES // 2} x i32>"
_HALVES = f"<{LANES} x i16>"


def suits(program: Program, work: Pass) -> bool:
    slots = {*work.loads.values(), *(name for name, _ in work.stores)}
    return (
        "avx512f" not in jit.features()
        and sys.byteorder == "little"
        and all(program.slot(name).dtype == torch.bfloat16 for name in slots)
        and not work.reductions
        and not program.has_blocks
    )


def load(out: Assembly, pointer: str) -> str:
    pairs = out.emit(f"load {_PAIRS}, ptr {pointer}, align 1")
    even = out.emit(f"shl {_PAIRS} {pairs}, splat (i32 16)")
    odd = out.emit(f"and {_PAIRS} {pairs}, splat (i32 -65536)")
    return out.convert("bitcast", _pick(out, _PAIRS, even, odd, range(LANES)), "i32", "float")


def store(out: Assembly, pointer: str, value: str, is_exact: bool) -> None:
    """Rounded to nearest, ties to even. A quiet NaN stays one, and arithmetic gives no other."""
    bits, words = out.convert("bitcast", value, "float", "i32"), out.shaped("i32")
    even = _pick(out, words, bits, "poison", range(LANES // 2))
    odd = _pick(out, words, bits, "poison", range(LANES // 2, LANES))
    lowered = out.emit(f"lshr {_PAIRS} {even}, splat (i32 16)")
    if is_exact:
        out.line(f"store {_HALVES} {_alternate(out, lowered, odd)}, ptr {pointer}, align 1")
        return
    raised = out.emit(f"shl {_PAIRS} {odd}, splat (i32 16)")
    high, low = _alternate(out, lowered, odd), _alternate(out, even, raised)
    # Above one half, or at it with an odd high part.
    rest = out.integer("or", low, out.integer("and", high, 1, "i16"), "i16")
    up = out.convert("zext", out.integer("icmp ugt", rest, 0x8000, "i16"), "i1", "i16")
    # The two NaNs whose bits are all ones must not carry.
    rounded = _call(out, "umax", _call(out, "sadd.sat", high, up), high)
    out.line(f"store {_HALVES} {rounded}, ptr {pointer}, align 1")


def _call(out: Assembly, intrinsic: str, first: str, second: str) -> str:
    operands = f"{_HALVES} {first}, {_HALVES} {second}"
    return out.emit(f"call {_HALVES} @llvm.{intrinsic}.v{LANES}i16({operands})")


def _alternate(out: Assembly, first: str, second: str) -> str:
    """The low halves of `first`'s words, between the high halves of `second`'s."""
    first, second = (out.emit(f"bitcast {_PAIRS} {each} to {_HALVES}") for each in (first, second))
    return _pick(out, _HALVES, first, second, [i + LANES * (i % 2) for i in range(LANES)])


def _pick(out: Assembly, kind: str, first: str, second: str, lanes: Sequence[int]) -> str:
    mask = f"<{len(lanes)} x i32> {integers(lanes)}"
    return out.emit(f"shufflevector {kind} {first}, {kind} {second}, {mask}")
