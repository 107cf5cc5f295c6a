"""The steps that several rules share."""

import torch
from torch import Tensor

from truestep.optim.rule import Scalar, State, is_set


def zeros(param: Tensor, *keys: str) -> dict[str, Tensor]:
    return {key: torch.zeros_like(param) for key in keys}


def add_scaled(base: Tensor, term: Tensor, scale: Scalar) -> Tensor:
    """`base + scale * term`, rounded once. torch's `alpha=` would read a tensor on the host."""
    return base.addcmul(term, scale) if isinstance(scale, Tensor) else base.add(term, alpha=scale)


def decayed(
    param: Tensor, grad: Tensor, lr: Scalar, weight_decay: Scalar, decoupled: bool = False
) -> tuple[Tensor, Tensor]:
    """Weight decay: shrink the weights if `decoupled`, or else add the L2 penalty's gradient."""
    if not is_set(weight_decay):
        return param, grad
    if decoupled:
        return param * (1 - lr * weight_decay), grad
    return param, add_scaled(grad, param, weight_decay)


def moving_square(state: State, key: str, value: Tensor, decay: Scalar) -> Tensor:
    state[key] = (state[key] * decay).addcmul((1 - decay) * value, value)
    return state[key]


def moments(state: State, grad: Tensor, beta1: Scalar, beta2: Scalar) -> tuple[Tensor, Tensor]:
    """Adam's moving averages of the gradient and of its square."""
    state["exp_avg"] = state["exp_avg"].lerp(grad, 1 - beta1)
    return state["exp_avg"], moving_square(state, "exp_avg_sq", grad, beta2)


def root_mean_square(tensor: Tensor) -> Tensor:
    """In float64."""
    rms: Tensor = tensor.norm().double() / tensor.numel() ** 0.5
    return rms


def trust_ratio(weight_norm: Tensor, update_norm: Tensor) -> Tensor:
    """Their quotient in float64, or 1 where either is 0."""
    either_zero = (weight_norm == 0) | (update_norm == 0)
    above, below = (torch.where(either_zero, 1, n.double()) for n in (weight_norm, update_norm))
    return above / below
