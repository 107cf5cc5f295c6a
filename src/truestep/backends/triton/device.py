"""The functions that generated kernels call."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from truestep.backends.triton.tables import LANES
from truestep.program.ir import BLOCK

# Triton too decides this once, as it is imported.
INTERPRETED: bool = triton.knobs.runtime.interpret

BLOCKS, BLOCK_SIZE = tl.constexpr(LANES // BLOCK), tl.constexpr(BLOCK)

FUNCTIONS: dict[str, Any] = {}


def device_function(function: Callable[..., Any]) -> Any:
    # The interpreter can call plain Python, and does so many times as fast.
    FUNCTIONS[function.__name__] = function if INTERPRETED else triton.jit(function)
    return FUNCTIONS[function.__name__]


@device_function
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, which Triton's `/` is only in float64."""
    if x.dtype == tl.float64:  # noqa: SIM108
        quotient = x / y
    else:
        quotient = tl.div_rn(x, y)
    return quotient


@device_function
def square_root(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:  # noqa: SIM108
        root = tl.sqrt(x)
    else:
        root = tl.sqrt_rn(x)
    return root


@device_function
def from_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@device_function
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even. In integers, so that the interpreter runs what the GPU runs."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(x != x, 0x7FC0, rounded).to(tl.uint16)


@device_function
def block_max(x: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(x, [BLOCKS, BLOCK_SIZE])
    largest = tl.max(blocks, 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(largest, [BLOCKS, BLOCK_SIZE]), [BLOCKS * BLOCK_SIZE])


@device_function
def member_of(
    chunk: tl.tensor, table: tl.tensor, width: tl.constexpr, members: tl.tensor
) -> tl.tensor:
    """The last member that begins at or before a chunk, by bisection."""
    low = members * 0
    high = members
    while high - low > 1:
        middle = (low + high) >> 1
        begun = tl.load(table + middle * width) <= chunk
        low = tl.where(begun, middle, low)
        high = tl.where(begun, high, middle)
    return low


@device_function
def follow(walk: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The offsets of a strided tensor's elements; see `tables.Field`."""
    index = tl.load(walk) + index * tl.load(walk + 1)
    walk += 2
    offset = index * 0
    size = tl.load(walk)
    while size != 0:
        offset += index % size * tl.load(walk + 1)
        index = index // size
        walk += 2
        size = tl.load(walk)
    return offset + index * tl.load(walk + 1)


@device_function
def fold_add(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis)


@device_function
def fold_maximum(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Hands on a NaN, which `tl.max` drops."""
    poison = tl.sum(tl.where(x != x, x, 0.0), axis)
    return tl.where(poison != poison, poison, tl.max(tl.where(x != x, 0.0, x), axis))


@device_function
def fold_minimum(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return fold_maximum(x * -1.0, axis) * -1.0
