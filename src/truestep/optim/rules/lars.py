"""Momentum with a learning rate set by each tensor's own norm (You et al. 2017)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.optim.limits import COMMON, Limit
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import add_scaled, decayed, trust_ratio, zeros


def lars(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, momentum: Scalar, weight_decay: Scalar, trust_coefficient: Scalar,
) -> Tensor:  # fmt: skip
    weight_norm, grad_norm = param.norm().double(), grad.norm().double()
    # The ratio is 1 where either norm is 0, however large the weight decay.
    bound = torch.where(grad_norm > 0, grad_norm + weight_decay * weight_norm, 0)
    local_lr = lr * trust_ratio(trust_coefficient * weight_norm, bound)
    param, grad = decayed(param, grad, lr, weight_decay)
    velocity = add_scaled(state["momentum_buffer"] * momentum, grad, local_lr)
    state["momentum_buffer"] = velocity
    return param - velocity


class Lars(RuleOptimizer):
    """LARS as its paper has it, with the options of `RuleOptimizer`.

    With r = trust_coefficient * |w| / (|g| + weight_decay * |w|) for each tensor,
    v <- momentum * v + lr * r * (g + weight_decay * w), and w <- w - v.
    """

    rule = staticmethod(lars)
    _limits = COMMON | {
        "trust_coefficient": Limit(lambda x: x > 0, "Invalid trust_coefficient value: {}".format)
    }

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return zeros(param, "momentum_buffer")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust_coefficient: float = 1e-3,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr, momentum=momentum, weight_decay=weight_decay,
            trust_coefficient=trust_coefficient,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
