"""Tensors that have more than one name, and values that have more than one place."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.names.walk import named_tensors
from truestep.strides import is_expanded


def ties(model: nn.Module) -> list[tuple[str, ...]]:
    """List the tied weights: the names of each tensor that `model` registers more than once.

    Example:
        >>> model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        >>> model[1].weight = model[0].weight
        >>> ts.ties(model)
        [('0.weight', '1.weight')]
    """
    return [names for names, _ in distinct(named_tensors(model)) if len(names) > 1]


def distinct(named: Mapping[str, Tensor]) -> list[tuple[tuple[str, ...], Tensor]]:
    """Each tensor object once, with all of its names, in the order of their first names."""
    names: dict[int, list[str]] = {}
    for name, tensor in named.items():
        names.setdefault(id(tensor), []).append(name)
    return [(tuple(group), named[group[0]]) for group in names.values()]


def conflicts(
    groups: Iterable[Sequence[str]], named: Mapping[str, Tensor]
) -> list[tuple[str, str]]:
    """Pairs of tied names whose values differ: the first that is in `named`, and a later one."""
    present = ([name for name in group if name in named] for group in groups)
    return [
        (group[0], name)
        for group in present
        for name in group[1:]
        if not same_values(named[group[0]], named[name])
    ]


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether either could stand for the other. NaN equals NaN; meta tensors hold nothing."""
    if first is second:
        return True
    if (first.shape, first.dtype, first.is_meta) != (second.shape, second.dtype, second.is_meta):
        return False
    if first.is_meta:
        return True
    first, second = first.detach(), second.detach().to(first.device)
    if first.layout != torch.strided or second.layout != torch.strided:
        first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or bool(
        ((first == second) | ((first != first) & (second != second))).all()
    )


def write(target: Tensor, values: Tensor) -> None:
    """`copy_`, for expanded tensors too (such as position ids), whose elements share memory."""
    if target.layout == torch.strided and is_expanded(target):
        index = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
        target, values = target[index], values[index]
    target.copy_(values)
