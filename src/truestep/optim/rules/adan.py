"""Nesterov momentum from the change of the gradient (Xie et al. 2024)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, beta_limits
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
from truestep.optim.rule import Scalar, State, is_set
from truestep.optim.rules.parts import moving_square, zeros


def adan(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    beta1, beta2, beta3 = betas
    step = state["step"] = state["step"] + 1
    change = torch.where(step > 1, grad - state["previous_grad"], 0)
    state["previous_grad"] = grad
    exp_avg = state["exp_avg"] = state["exp_avg"].lerp(grad, 1 - beta1)
    exp_avg_diff = state["exp_avg_diff"] = state["exp_avg_diff"].lerp(change, 1 - beta2)
    exp_avg_sq = moving_square(state, "exp_avg_sq", change * beta2 + grad, beta3)

    denominator = exp_avg_sq.sqrt() / (1 - beta3**step).sqrt() + eps
    param = param.addcdiv(-lr / (1 - beta1**step) * exp_avg, denominator)
    param = param.addcdiv(-lr * beta2 / (1 - beta2**step) * exp_avg_diff, denominator)
    return param / (1 + lr * weight_decay) if is_set(weight_decay) else param


class Adan(RuleOptimizer):
    """Adan: Adam with Nesterov momentum, taken from the change of the gradient.

    For weights `w` with gradient `g`, step `t` is::

        d, previous = g - previous, g             # d = 0 at the first step
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * d
        n = beta3 * n + (1 - beta3) * (g + beta2 * d) ** 2
        u = (m / (1 - beta1**t) + beta2 * v / (1 - beta2**t)) / (sqrt(n / (1 - beta3**t)) + eps)
        w = (w - lr * u) / (1 + lr * weight_decay)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m`, `v` and `n` forget. Each is 1 minus the paper's value.
        eps: Keeps the denominator away from 0.
        weight_decay: How fast the weights shrink toward 0.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Adan([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Xie et al. 2024, https://arxiv.org/abs/2208.06677
    """

    rule = staticmethod(adan)
    _limits = COMMON | beta_limits(3)

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0} | zeros(param, "exp_avg", "exp_avg_sq", "exp_avg_diff", "previous_grad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Scalar, Scalar, Scalar] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
