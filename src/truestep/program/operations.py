"""The one table that describes each operation for all back ends."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch


class Operation(NamedTuple):
    """An elementwise operation.

    In `llvm`, `{t}` is the type of the last input, `{s}` its suffix in an intrinsic's name, and
    `{b}` and `{i}` the bool and int32 types of its shape; earlier lines may define `{v}.name`.
    A bare `@name` is a function of the C maths library. `triton` is an expression.
    """

    torch: Callable[..., torch.Tensor]
    llvm: str
    triton: str
    predicate: bool = False
    integer: bool = False  # whether its inputs are int32


class Reduction(NamedTuple):
    """A float64 scalar from all elements: `fold` over them, from `start`, in a fixed order."""

    fold: str
    start: float
    squares: bool = False


def _intrinsic(name: str, arity: int = 1) -> str:
    operands = ", ".join(f"{{t}} {{{index}}}" for index in range(arity))
    return f"call {{t}} @llvm.{name}.{{s}}({operands})"


def _library(function: Callable[..., torch.Tensor], name: str, arity: int = 1) -> Operation:
    operands = ", ".join(f"{{{index}}}" for index in range(arity))
    return Operation(function, f"@{name}", f"libdevice.{name}({operands})")


def _integer(function: Callable[..., torch.Tensor], llvm: str, triton: str) -> Operation:
    """`llvm` is an instruction's name, or a whole call."""
    text = llvm if llvm.startswith("call") else f"{llvm} {{t}} {{0}}, {{1}}"
    return Operation(function, text, triton, llvm.startswith("icmp"), integer=True)


def _shift_in_zeros(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return (x >> count) & ~(torch.full_like(count, -2) << (31 - count))


OPERATIONS: dict[str, Operation] = {
    "add": Operation(torch.add, "fadd {t} {0}, {1}", "{0} + {1}"),
    "sub": Operation(torch.sub, "fsub {t} {0}, {1}", "{0} - {1}"),
    "mul": Operation(torch.mul, "fmul {t} {0}, {1}", "{0} * {1}"),
    "div": Operation(torch.div, "fdiv {t} {0}, {1}", "divide({0}, {1})"),
    # a * b + c, rounded once.
    "fma": Operation(
        lambda a, b, c: torch.addcmul(c, a, b), _intrinsic("fma", 3), "tl.fma({0}, {1}, {2})"
    ),
    "neg": Operation(torch.neg, "fneg {t} {0}", "{0} * -1.0"),
    "abs": Operation(torch.abs, _intrinsic("fabs"), "tl.abs({0})"),
    "sqrt": Operation(torch.sqrt, _intrinsic("sqrt"), "square_root({0})"),
    "floor": Operation(torch.floor, _intrinsic("floor"), "tl.floor({0})"),
    "ceil": Operation(torch.ceil, _intrinsic("ceil"), "tl.ceil({0})"),
    "trunc": Operation(torch.trunc, _intrinsic("trunc"), "libdevice.trunc({0})"),
    "rint": Operation(torch.round, _intrinsic("rint"), "libdevice.rint({0})"),
    "copysign": Operation(
        torch.copysign, _intrinsic("copysign", 2), "libdevice.copysign({0}, {1})"
    ),
    # Both hand on a NaN.
    "maximum": Operation(
        torch.maximum, _intrinsic("maximum", 2), "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})"
    ),
    "minimum": Operation(
        torch.minimum, _intrinsic("minimum", 2), "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})"
    ),
    # A float32 without the low 16 bits, which a bfloat16 lacks. A NaN must be a quiet one.
    "chop": Operation(
        lambda x: (x.view(torch.int32) & -65536).view(torch.float32),
        "{v}.bits = bitcast {t} {0} to {i}\n"
        "{v}.high = and {i} {v}.bits, splat (i32 -65536)\n"
        "bitcast {i} {v}.high to {t}",
        "({0}.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)",
    ),
    "pow": _library(torch.pow, "pow", 2),
    "atan2": _library(torch.atan2, "atan2", 2),
    "fmod": _library(torch.fmod, "fmod", 2),
    "exp": _library(torch.exp, "exp"),
    "expm1": _library(torch.expm1, "expm1"),
    "log": _library(torch.log, "log"),
    "log1p": _library(torch.log1p, "log1p"),
    "log2": _library(torch.log2, "log2"),
    "log10": _library(torch.log10, "log10"),
    "sin": _library(torch.sin, "sin"),
    "cos": _library(torch.cos, "cos"),
    "tanh": _library(torch.tanh, "tanh"),
    "atan": _library(torch.atan, "atan"),
    "erf": _library(torch.erf, "erf"),
    "lt": Operation(torch.lt, "fcmp olt {t} {0}, {1}", "{0} < {1}", predicate=True),
    "le": Operation(torch.le, "fcmp ole {t} {0}, {1}", "{0} <= {1}", predicate=True),
    "eq": Operation(torch.eq, "fcmp oeq {t} {0}, {1}", "{0} == {1}", predicate=True),
    "ne": Operation(torch.ne, "fcmp une {t} {0}, {1}", "{0} != {1}", predicate=True),
    "and": Operation(torch.logical_and, "and {t} {0}, {1}", "{0} & {1}", predicate=True),
    "or": Operation(torch.logical_or, "or {t} {0}, {1}", "{0} | {1}", predicate=True),
    "xor": Operation(torch.logical_xor, "xor {t} {0}, {1}", "{0} ^ {1}", predicate=True),
    "not": Operation(torch.logical_not, "icmp eq {t} {0}, zeroinitializer", "{0} == 0", True),
    "select": Operation(torch.where, "select {b} {0}, {t} {1}, {t} {2}", "tl.where({0}, {1}, {2})"),
    # Integers wrap around, and a shift is by 0 to 31. `shr` shifts zeros in, and `sar` the sign.
    "iadd": _integer(torch.add, "add", "{0} + {1}"),
    "isub": _integer(torch.sub, "sub", "{0} - {1}"),
    "imul": _integer(torch.mul, "mul", "{0} * {1}"),
    "iand": _integer(torch.bitwise_and, "and", "{0} & {1}"),
    "ior": _integer(torch.bitwise_or, "or", "{0} | {1}"),
    "ixor": _integer(torch.bitwise_xor, "xor", "{0} ^ {1}"),
    "shl": _integer(torch.bitwise_left_shift, "shl", "{0} << {1}"),
    "shr": _integer(
        _shift_in_zeros, "lshr", "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)"
    ),
    "sar": _integer(torch.bitwise_right_shift, "ashr", "{0} >> {1}"),
    "imax": _integer(torch.maximum, _intrinsic("smax", 2), "tl.maximum({0}, {1})"),
    "imin": _integer(torch.minimum, _intrinsic("smin", 2), "tl.minimum({0}, {1})"),
    "ilt": _integer(torch.lt, "icmp slt", "{0} < {1}"),
    "ieq": _integer(torch.eq, "icmp eq", "{0} == {1}"),
}

REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction("add", 0.0),
    "sum_squares": Reduction("add", 0.0, squares=True),
    "max": Reduction("maximum", -math.inf),
    "min": Reduction("minimum", math.inf),
}
