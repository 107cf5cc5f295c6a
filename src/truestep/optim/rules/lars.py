"""Momentum with a learning rate set by each tensor's own norm (You et al. 2017)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, positive
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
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
    """LARS, for large batches: momentum, with a learning rate set by each tensor's norm.

    For weights `w` with gradient `g`, a step is::

        r = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w))
        b = momentum * b + lr * r * (g + weight_decay * w)
        w = w - b

    The norms are those of one tensor, and if either is 0, `r` is 1. As in the paper, the learning
    rate is inside the momentum, and every tensor is adapted, biases too.

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        momentum: How slowly `b` forgets.
        weight_decay: The L2 penalty.
        trust_coefficient: How far a tensor may move in one step, as a fraction of its norm.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Lars([weight], lr=1.0, trust_coefficient=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.8000])

    Reference:
        You et al. 2017, https://arxiv.org/abs/1708.03888
    """

    rule = staticmethod(lars)
    _limits = COMMON | {"trust_coefficient": positive("trust_coefficient value")}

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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr, momentum=momentum, weight_decay=weight_decay,
            trust_coefficient=trust_coefficient,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
