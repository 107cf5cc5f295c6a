"""Adam under the maximum norm (Kingma and Ba 2015)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import decayed, zeros


def adamax(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    step = state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay)
    exp_avg = state["exp_avg"] = state["exp_avg"].lerp(grad, 1 - beta1)
    exp_inf = state["exp_inf"] = torch.maximum(state["exp_inf"] * beta2, grad.abs() + eps)
    return param.addcdiv(-lr / (1 - beta1**step) * exp_avg, exp_inf)


class Adamax(RuleOptimizer):
    """Adam that scales by the largest recent gradient, in place of the root mean square.

    A drop-in for `torch.optim.Adamax`. For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w = w - lr * m / (1 - beta1**t) / u

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m` and `u` forget, as `(beta1, beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Adamax([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Kingma and Ba 2015, https://arxiv.org/abs/1412.6980
    """

    rule = staticmethod(adamax)
    _limits = COMMON

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0} | zeros(param, "exp_avg", "exp_inf")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[ExtrasAndFused],
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach,
            maximize=maximize, differentiable=differentiable, capturable=capturable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
