"""The differences between two checkpoints, by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from truestep.checkpoint.state_dicts import state_dict_of
from truestep.checkpoint.storage.memory import CHUNK
from truestep.checkpoint.storage.nested import children, identical
from truestep.checkpoint.storage.source import Entry, Progress, Source
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.tools.summary import brief

_ABSENT: Any = object()


@dataclass
class Difference:
    name: str
    first: str | None
    second: str | None
    """Each side in brief, or None if it has nothing under this name."""
    detail: str = ""


def differences(
    first: Source, second: Source, progress: Progress | None = None
) -> list[Difference]:
    for source in (first, second):
        source.verify(everything=True, progress=progress)
    one, other = dict(first.every_entry()), dict(second.every_entry())
    pairs: list[tuple[str, Any, Any]] = []
    for key in one | other:
        if key in one and key in other:
            pairs += _leaves(key, *_comparable(one[key], other[key]))
        else:
            pairs.append((key, _alone(one.get(key)), _alone(other.get(key))))
    done, total = 0, sum(left.nbytes for _, left, _ in pairs if isinstance(left, StoredTensor))
    found = []
    for name, left, right in pairs:
        if not identical(left, right):
            was, now = (None if side is _ABSENT else brief(side) for side in (left, right))
            found.append(Difference(name, was, now, _distance(left, right)))
        if progress and isinstance(left, StoredTensor):
            done += left.nbytes
            progress(done, total)
    return found


def _alone(entry: Entry | None) -> Any:
    if entry is None:
        return _ABSENT
    return entry.state if entry.kind == "value" else f"<{entry.kind}>"


def _comparable(first: Entry, second: Entry) -> list[Any]:
    """The two states in one layout, without what depends only on the format or on an order."""
    if first.kind != second.kind:
        states = [state_dict_of(first), state_dict_of(second)]
        if "optimizer" in (first.kind, second.kind):
            states = [_without_names(state) for state in states]
        return states
    if first.kind != "optimizer":
        return [first.state, second.state]
    states = [dict(first.state), dict(second.state)]
    for state in states:  # The order of a group's parameters is no difference.
        state["groups"] = [
            {**group["options"], "parameters": dict.fromkeys(group["parameters"], "in this group")}
            for group in state["groups"]
        ]
        state["parameters"] = {
            name: record["shape"] for name, record in state["parameters"].items()
        }
    return states


def _without_names(state: Any) -> Any:
    if isinstance(state, list):
        return [_without_names(item) for item in state]
    if isinstance(state, dict):
        return {k: _without_names(v) for k, v in state.items() if k != "param_names"}
    return state


def _leaves(name: str, left: Any, right: Any) -> Iterator[tuple[str, Any, Any]]:
    one, other = dict(children(left)), dict(children(right))
    are_dicts = isinstance(left, dict) and isinstance(right, dict)
    if are_dicts or (type(left) is type(right) and (one or other)):
        for key in one | other:
            yield from _leaves(f"{name}/{key}", one.get(key, _ABSENT), other.get(key, _ABSENT))
    else:
        yield name, left, right


def _distance(left: Any, right: Any) -> str:
    are_tensors = isinstance(left, StoredTensor) and isinstance(right, StoredTensor)
    if not are_tensors or left.shape != right.shape or not left.shape or not left.numel():
        return ""
    wide = torch.complex128 if left.dtype.is_complex or right.dtype.is_complex else torch.float64
    count, largest = 0, torch.zeros((), dtype=torch.float64)
    size = CHUNK // wide.itemsize
    for one, other in zip(*(stored.read().flatten().split(size) for stored in (left, right))):
        try:
            a, b = one.to(wide), other.to(wide)
        except RuntimeError:  # torch cannot convert packed dtypes, such as two floats in a byte.
            return ""
        if one.dtype == other.dtype:  # By their bits, because as numbers -0.0 equals 0.0.
            unlike = (one.view(torch.uint8) != other.view(torch.uint8)).view(len(one), -1).any(1)
        else:
            unlike = (a != b) & ~(a.isnan() & b.isnan())
        count += int(unlike.sum())
        gaps = a - b
        if one.dtype == other.dtype == torch.int64:  # Rounding must not hide a small gap.
            gaps = gaps.where(gaps.abs() > 2**52, (one - other).double())
        largest = largest.maximum(gaps.abs().where(unlike, 0).max())
    return f"{count:,} of {left.numel():,} values differ, by at most {float(largest):.3g}"
