"""Snapshots of an optimizer after each step, and the bounds within which two runs are the same."""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from truestep.engine import with_inner
from truestep.torch_internals.optimizers import FORM_OPTIONS

Snapshot = dict[tuple[str, str], Any]  # by tensor and key

_FLOAT32_EPS = torch.finfo(torch.float32).eps
FLOAT64_ERROR = 1e-12
ERROR_WITHOUT_FLOAT64 = 64  # in units of eps, for an optimizer that fails in float64


@dataclass(frozen=True)
class Difference:
    tensor: str
    key: str  # "data", "grad", or a key of the tensor's state
    step: int
    description: str

    def __str__(self) -> str:
        return f"{self.key} of {self.tensor} differs at step {self.step}: {self.description}"


class _Values(NamedTuple):
    kind: str  # its type, and a tensor's dtype and shape
    eps: float
    numbers: np.ndarray


def take_snapshot(
    optimizer: Optimizer, tensors: dict[str, torch.nn.Parameter], by_value: bool = False
) -> Snapshot:
    """With `by_value`, it does not matter whether a number is an int, a float or a tensor."""
    snapshot: Snapshot = {}
    note = partial(_note, snapshot, by_value)
    inner = [(f"{type(each).__name__}.", each) for each in with_inner(optimizer)[1:]]
    for name, tensor in tensors.items():
        for prefix, each in [("", optimizer), *inner]:
            for key, value in each.state.get(tensor, {}).items():
                note(name, f"{prefix}{key}", value)
        note(name, "data", tensor)
        note(name, "grad", tensor.grad)
    for index, group in enumerate(optimizer.param_groups):
        for key in group.keys() - {"params", *FORM_OPTIONS}:
            note(f"group {index}", key, group[key])
    return snapshot


def _note(snapshot: Snapshot, by_value: bool, name: str, key: str, value: Any) -> None:
    is_tensor = isinstance(value, torch.Tensor)
    eps = torch.finfo(value.dtype).eps if is_tensor and value.is_floating_point() else 0.0
    if by_value and (value.ndim == 0 if is_tensor else type(value) in (int, float)):
        snapshot[name, key] = _Values("a number", eps, np.array([float(value)]))
    elif is_tensor:
        dense = value.to_dense() if value.is_sparse else value
        dense = dense.float() if dense.dtype == torch.bfloat16 else dense
        numbers = dense.numpy(force=True).astype(np.float64).ravel()
        snapshot[name, key] = _Values(f"{value.dtype} {tuple(value.shape)}", eps, numbers)
    elif isinstance(value, float):  # numpy's float64 too
        snapshot[name, key] = _Values(f"a {type(value).__name__}", 0.0, np.array([value]))
    elif isinstance(value, (dict, list, tuple, deque)):
        snapshot[name, key] = f"a {type(value).__name__} of {len(value)}"
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        for index, (label, item) in enumerate(pairs):
            inner = f"{key}[{label if isinstance(label, str) else index!r}]"
            _note(snapshot, by_value, name, inner, item)
    else:
        plain = value is None or isinstance(value, (int, str))
        snapshot[name, key] = repr(value) if plain else f"a {type(value).__name__}"


def movement(start: dict[str, torch.Tensor], end: Snapshot) -> np.ndarray:
    """Of all the weights, as one vector."""
    moves = [end[name, "data"].numbers - old.cpu().numpy().ravel() for name, old in start.items()]
    return np.concatenate(moves)


def holds_narrow_tensors(snapshot: Snapshot) -> bool:
    return any(isinstance(v, _Values) and v.eps > FLOAT64_ERROR for v in snapshot.values())


def is_identical(left: Snapshot, right: Snapshot) -> bool:
    def bits(value: Any) -> Any:
        return value.numbers.tobytes() if isinstance(value, _Values) else value

    return left.keys() == right.keys() and all(bits(left[k]) == bits(right[k]) for k in left)


def _distance(left: np.ndarray, right: np.ndarray) -> float:
    """The largest difference. NaN is as far as can be from anything but NaN."""
    if left is right or left.tobytes() == right.tobytes():
        return 0.0
    largest = float(abs(left - right).max())
    if math.isnan(largest):
        equal = (left == right) | (np.isnan(left) & np.isnan(right))
        largest = float(np.where(equal, 0.0, abs(left - right)).max())
    return math.inf if math.isnan(largest) else largest


class _Measure(NamedTuple):
    step: int
    scale: float  # the largest value
    plain: float  # the errors of the two runs
    fused: float
    slack: float  # as a share of the largest value
    is_single: bool


def compare(
    plain: list[Snapshot], fused: list[Snapshot], exact: list[Snapshot] | None, wide: bool = False
) -> tuple[list[Difference], dict[str, tuple[float, float]]]:
    """The first difference for each tensor and key, and the largest errors of the weights.

    `exact` is the float64 run that the two are measured against. `wide` says that they are float64.
    """
    prefix = "in float64, " if wide else ""
    found: list[Difference] = []
    of_form: list[Difference] = []  # last, so that a renamed key does not hide a wrong weight
    measures: dict[tuple[str, str], list[_Measure]] = {}
    for step, (expected, actual) in enumerate(zip(plain, fused), 1):
        for place in [*expected, *(place for place in actual if place not in expected)]:
            want, got = expected.get(place, "nothing"), actual.get(place, "nothing")
            if place[0].startswith("group") and not (place in expected and place in actual):
                continue  # two classes need not have the same options
            kinds = [getattr(each, "kind", each) for each in (want, got)]
            if kinds[0] != kinds[1]:
                text = f"{prefix}it is {kinds[1]}, not {kinds[0]}"
                of_form.append(Difference(*place, step, text))
            elif isinstance(want, _Values):
                truth = exact[step - 1].get(place) if exact else None
                measures.setdefault(place, []).append(_measure(step, want, got, truth, wide))
    for place, series in measures.items():
        # One step's error may be small by luck, so the plain run is held to its worst step. A
        # single number is lucky far more often, so there the same key of other tensors counts too.
        samples = list(series)
        if series[0].is_single:
            peers = (m for (_, key), each in measures.items() if key == place[1] for m in each)
            samples += [m for m in peers if m.is_single]
        shares = [m.plain / m.scale for m in samples if m.scale and m.plain < math.inf]
        worst = max(shares, default=0)
        for m in series:
            allowed = 2 * max(m.plain, worst * m.scale) + m.slack * m.scale
            if m.fused > allowed:
                text = f"{prefix}its error is {m.fused:.3g}, where {allowed:.3g} is allowed"
                found.append(Difference(*place, m.step, text))
                break
    errors = {
        name: (max(m.plain for m in series), max(m.fused for m in series))
        for (name, key), series in measures.items()
        if key == "data"
    }
    return found + of_form, errors


def _measure(step: int, want: _Values, got: _Values, truth: Any, wide: bool) -> _Measure:
    eps = max(want.eps, _FLOAT32_EPS)
    has_truth = isinstance(truth, _Values) and truth.numbers.shape == want.numbers.shape
    numbers = truth.numbers if has_truth else want.numbers
    scale = float(abs(numbers).max(initial=0.0))
    if not math.isfinite(scale):
        scale = float(abs(numbers[np.isfinite(numbers)]).max(initial=0.0))
    slack = FLOAT64_ERROR if wide else eps if has_truth else ERROR_WITHOUT_FLOAT64 * eps
    errors = _distance(want.numbers, numbers), _distance(got.numbers, numbers)
    return _Measure(step, scale, *errors, slack, numbers.size == 1)
