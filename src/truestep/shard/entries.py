"""Finding and replacing the tensors in an optimizer's state, however they are nested."""

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truestep.checkpoint import StoredTensor

Path = tuple[Any, ...]
"""Which of the `tables`, and then keys and indices."""
Table = dict[Any, Any]


def wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it holds, as Lookahead does."""
    found = [optimizer]
    for each in found:
        inner = (value for value in vars(each).values() if isinstance(value, Optimizer))
        found += [value for value in inner if not any(value is known for known in found)]
    return found


def tables(optimizer: Optimizer) -> list[Table]:
    states = (getattr(each, "state", None) for each in wrapped(optimizer))
    return list({id(state): state for state in states if isinstance(state, dict)}.values())


def count_elements(states: Iterable[Table]) -> int:
    """Of the tensors that are not nested. It is quick enough for every step."""
    dicts = [each for state in states for each in state.values() if type(each) is dict]
    values = chain.from_iterable(map(dict.values, dicts))
    return sum([value.numel() for value in values if type(value) is Tensor])


def leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Every tensor in a value, real or stored."""
    if isinstance(value, Tensor | StoredTensor):
        yield path, value
    elif isinstance(value, dict) or type(value) in (list, tuple, deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))


def replaced(value: Any, path: Path, change: Callable[[Path, Any], Any]) -> Any:
    """The value in new containers, since a state dict that someone holds shares the old ones."""
    if isinstance(value, Tensor | StoredTensor):
        return change(path, value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = replaced(item, (*path, key), change)
        return result
    if type(value) not in (list, tuple, deque):
        return value
    items = [replaced(item, (*path, index), change) for index, item in enumerate(value)]
    return deque(items, value.maxlen) if type(value) is deque else type(value)(items)


def entries_of(states: Iterable[Table], parameter: Tensor) -> Iterator[tuple[Path, Any]]:
    for which, state in enumerate(states):
        yield from leaves(state.get(parameter), (which,))


def beside_state(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that an optimizer reaches in other ways than as a parameter's state."""
    for each in wrapped(optimizer):
        parameters = [p for group in each.param_groups for p in group["params"]]
        attributes = [value for name, value in vars(each).items() if name != "state"]
        shared = [v for k, v in getattr(each, "state", {}).items() if not isinstance(k, Tensor)]
        yield from (leaf for _, leaf in leaves([attributes, shared], ()))
        yield from (p.grad for p in parameters if p.is_leaf and p.grad is not None)


def aliased(states: Mapping[Tensor, list[Any]], others: Iterable[Tensor] = ()) -> set[int]:
    """The ids of the entries that share elements with another entry, or with one of `others`."""
    entries = [leaf for found in states.values() for leaf in found if leaf.numel() > 1]
    counts = Counter(map(_memory, entries))
    taken = set(map(_memory, others))
    return {id(leaf) for leaf in entries if counts[_memory(leaf)] > 1 or _memory(leaf) in taken}


def _memory(leaf: Any) -> object:
    is_plain = isinstance(leaf, Tensor) and not (leaf.is_sparse or leaf.is_meta)
    return (leaf.device, leaf.data_ptr()) if is_plain and leaf.numel() else id(leaf)
