"""What hyperparameters and forms may be, and the errors that torch raises when they are not."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from truestep.precision import Precision


class Limit(NamedTuple):
    allows: Callable[[Any], Any]
    message: Callable[[Any], str]


def non_negative(title: str) -> Limit:
    return Limit(lambda x: x >= 0, lambda x: f"Invalid {title}: {x}")


def positive(title: str) -> Limit:
    return Limit(lambda x: x > 0, lambda x: f"Invalid {title}: {x}")


def beta_limits(count: int) -> dict[str, Limit]:
    def message(values: Any) -> str:
        if len(values) != count:
            return f"Invalid betas: {values}. This optimizer takes {count} of them."
        index = next(i for i, beta in enumerate(values) if not 0 <= beta < 1)
        return f"Invalid beta parameter at index {index}: {values[index]}"

    return {"betas": Limit(lambda x: len(x) == count and all(0 <= b < 1 for b in x), message)}


LEARNING_RATE = {"lr": non_negative("learning rate")}
COMMON = LEARNING_RATE | {
    "eps": non_negative("epsilon value"),
    "weight_decay": non_negative("weight_decay value"),
    "momentum": non_negative("momentum value"),
    **beta_limits(2),
}


def check(group: Mapping[str, Any], limits: Mapping[str, Limit], is_new: bool) -> None:
    """Raise for a value outside its limit, or for options that exclude each other.

    A tensor's value is read only in a new group, because a step must not wait for a device.
    """
    for name, limit in limits.items():
        if name not in group:
            continue
        value = group[name]
        if type(value) not in (float, int):
            items = value if isinstance(value, (tuple, list)) else [value]
            tensors = [item for item in items if isinstance(item, torch.Tensor)]
            if any(tensor.numel() != 1 for tensor in tensors):
                raise ValueError(f"Tensor {name} must be 1-element")
            if tensors and (not is_new or any(tensor.is_meta for tensor in tensors)):
                continue
        try:
            # A schedule that ends at 0 can round to just below it, which torch accepts.
            is_allowed = limit.allows(abs(value) if name == "lr" and not is_new else value)
        except TypeError as error:
            hint = " YAML may read 1e-3 as text; write 1.0e-3." if isinstance(value, str) else ""
            raise TypeError(f"Invalid {name}: {value!r} has the wrong type.{hint}") from error
        if not is_allowed:
            raise ValueError(limit.message(value))
    if group.get("fused") and group.get("differentiable"):
        raise RuntimeError("`fused` does not support `differentiable`")
    if group.get("fused") and group.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    precision = Precision.of(group)
    if group.get("differentiable"):
        for name, is_on in {
            "stochastic_rounding": precision.rounds,
            "master_weights='split'": precision.splits,
            f"state_dtype={group.get('state_dtype')!r}": precision.is_narrow,
        }.items():
            if is_on:
                raise ValueError(f"{name} excludes differentiable; turn one of them off.")


def check_numbers(numbers: Mapping[str, float]) -> None:
    if any(map(math.isnan, numbers.values())):
        name = next(name for name, value in numbers.items() if math.isnan(value))
        raise ValueError(f"Invalid {name} value: nan")
