"""Finding the tensors of an optimizer's state, in the optimizers that it wraps too."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint import tensors_in
from truestep.engine import PLAIN_TYPES, with_inner

Path = tuple[Any, ...]
"""Which of the `tables`, and then keys and indices."""
Table = dict[Any, Any]


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that is neither sparse nor of a subclass."""
    return type(value) in PLAIN_TYPES and value.layout == torch.strided


def tables(optimizer: Optimizer) -> list[Table]:
    """`optimizer.state`, and those of the optimizers that it wraps."""
    states = (getattr(each, "state", None) for each in with_inner(optimizer))
    return list({id(state): state for state in states if isinstance(state, dict)}.values())


def count_elements(states: Iterable[Table]) -> int:
    """Of the tensors that are not nested. It is quick enough for every step."""
    dicts = [each for state in states for each in state.values() if isinstance(each, dict)]
    values = chain.from_iterable(map(dict.values, dicts))
    return sum([value.numel() for value in values if type(value) is Tensor])


def entries_of(states: Iterable[Table], parameter: Tensor) -> Iterator[tuple[Path, Any]]:
    for which, state in enumerate(states):
        yield from tensors_in(state.get(parameter), (which,))


def beside_state(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that an optimizer reaches in other ways than as a parameter's state."""
    for each in with_inner(optimizer):
        parameters = [p for group in each.param_groups for p in group["params"]]
        attributes = [value for name, value in vars(each).items() if name != "state"]
        shared = [v for k, v in getattr(each, "state", {}).items() if not isinstance(k, Tensor)]
        yield from (leaf for _, leaf in tensors_in([attributes, shared]))
        yield from (p.grad for p in parameters if p.is_leaf and p.grad is not None)


def aliased(tensors: Iterable[Any], others: Iterable[Tensor]) -> set[int]:
    """The ids of the entries that share elements with another entry, or with one of `others`."""
    entries = [leaf for leaf in tensors if leaf.numel() > 1]
    counts = Counter(map(_memory, entries))
    taken = set(map(_memory, others))
    return {id(leaf) for leaf in entries if counts[_memory(leaf)] > 1 or _memory(leaf) in taken}


def _memory(leaf: Any) -> object:
    has_address = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_meta
    return (leaf.device, leaf.data_ptr()) if has_address and leaf.numel() else id(leaf)
