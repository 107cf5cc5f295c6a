"""What hyperparameters and forms may be, and the errors that torch raises when they are not."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Limit(NamedTuple):
    allows: Callable[[Any], Any]
    complaint: Callable[[Any], str]


def non_negative(title: str) -> Limit:
    return Limit(lambda x: x >= 0, lambda x: f"Invalid {title}: {x}")


def _bad_beta(betas: Any) -> str:
    index = next(i for i, beta in enumerate(betas) if not 0 <= beta < 1)
    return f"Invalid beta parameter at index {index}: {betas[index]}"


LEARNING_RATE = {"lr": non_negative("learning rate")}
COMMON = LEARNING_RATE | {
    "eps": non_negative("epsilon value"),
    "weight_decay": non_negative("weight_decay value"),
    "momentum": non_negative("momentum value"),
    "betas": Limit(lambda betas: all(0 <= beta < 1 for beta in betas), _bad_beta),
}


def check_values(group: Mapping[str, Any], limits: Mapping[str, Limit], reading: bool) -> None:
    """Raise for a value outside its limit. Tensors are looked into only when `reading`."""
    for name, limit in limits.items():
        if name not in group:
            continue
        value = group[name]
        if type(value) not in (float, int):
            items = value if isinstance(value, (tuple, list)) else [value]
            tensors = [item for item in items if isinstance(item, torch.Tensor)]
            if any(tensor.numel() != 1 for tensor in tensors):
                raise ValueError(f"Tensor {name} must be 1-element")
            if tensors and (not reading or any(tensor.is_meta for tensor in tensors)):
                continue
        # A schedule that ends at 0 can round to just below it, which torch accepts.
        if not limit.allows(abs(value) if name == "lr" and not reading else value):
            raise ValueError(limit.complaint(value))


def check_numbers(numbers: Mapping[str, float]) -> None:
    if any(map(math.isnan, numbers.values())):
        name = next(name for name, value in numbers.items() if math.isnan(value))
        raise ValueError(f"Invalid {name} value: nan")


def check_forms(group: Mapping[str, Any]) -> None:
    if group.get("fused") and group.get("differentiable"):
        raise RuntimeError("`fused` does not support `differentiable`")
    if group.get("fused") and group.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if group.get("stochastic_rounding"):
        for other in ("master_weights", "differentiable"):
            if group.get(other):
                raise ValueError(f"stochastic_rounding excludes {other}; turn one of them off.")
