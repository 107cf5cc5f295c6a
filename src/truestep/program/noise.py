"""The `noise` node: random numbers that depend only on a seed and the element's place.

The place counts elements of the whole tensor in the order of the parameter's memory. So neither
the thread count nor a split over ranks changes the numbers. With 32-bit unsigned arithmetic, and
a seed that is a whole number in [0, 2**53):

    key   = mix(mix(seed >> 32) ^ seed)
    bits  = mix(mix(place + key) ^ key ^ (place >> 32))
    noise = (bits >> 8) / 2**24
"""

import torch

# mix(x) is, for each pair, x ^= x >> shift and then x *= factor.
MIX = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))

_LOW = 0xFFFFFFFF


def noise(seed: torch.Tensor, place: torch.Tensor) -> torch.Tensor:
    """The definition above in plain torch, for an int64 `place`."""
    seed = seed.to(torch.int64)
    key = _mix(_mix(seed >> 32) ^ (seed & _LOW))
    bits = _mix(_mix((place + key) & _LOW) ^ key ^ (place >> 32))
    return (bits >> 8).to(torch.float32) * 2.0**-24


def places(like: torch.Tensor) -> torch.Tensor:
    """Each element's place in the order of `like`'s memory."""
    order = memory_order(like.stride())
    counted = torch.arange(like.numel(), device=like.device).view([like.shape[d] for d in order])
    return counted.permute([order.index(d) for d in range(like.ndim)])


def memory_order(strides: tuple[int, ...]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda d: -strides[d])


def _mix(x: torch.Tensor) -> torch.Tensor:
    for shift, factor in MIX:
        x = ((x ^ (x >> shift)) * factor) & _LOW
    return x
