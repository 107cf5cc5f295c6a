"""The order in which a program visits a parameter's elements."""

import torch


def places(like: torch.Tensor, is_row_major: bool = False) -> torch.Tensor:
    """Each element's place, by default in the order of `like`'s memory."""
    order = list(range(like.ndim)) if is_row_major else memory_order(like.stride())
    counted = torch.arange(like.numel(), device=like.device).view([like.shape[d] for d in order])
    return counted.permute([order.index(d) for d in range(like.ndim)])


def memory_order(strides: tuple[int, ...]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda d: -strides[d])
