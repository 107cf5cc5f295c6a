"""Adam with its early variance rectified (Liu et al. 2020)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import decayed, moments, zeros


def radam(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar,
    decoupled_weight_decay: bool,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    step = state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay, decoupled_weight_decay)
    exp_avg, exp_avg_sq = moments(state, grad, beta1, beta2)

    rho_inf = torch.zeros_like(step) + (2 / (1 - beta2) - 1)
    rho = rho_inf - 2 * step * beta2**step / (1 - beta2**step)
    tractable = rho > 5
    # Before that the rectifier is unused, but a NaN in it would still reach a derivative.
    rho, rho_inf = rho.clamp(min=5), rho_inf.clamp(min=5)
    rectifier = ((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)).sqrt()

    plain = exp_avg / (1 - beta1**step) * lr
    adaptive = (exp_avg_sq.sqrt() + eps).reciprocal() * (1 - beta2**step).sqrt()
    return param - torch.where(tractable, plain * adaptive * rectifier, plain)


class RAdam(RuleOptimizer):
    """Adam with a built-in warm-up: it trusts `v` only once that has seen enough gradients.

    A drop-in for `torch.optim.RAdam`. For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        m_hat = m / (1 - beta1**t)
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        if rho > 5:
            r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            w = w - lr * r * m_hat * sqrt(1 - beta2**t) / (sqrt(v) + eps)
        else:
            w = w - lr * m_hat

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m` and `v` forget, as `(beta1, beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        decoupled_weight_decay: Shrink the weights as AdamW does, in place of the L2 penalty.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.RAdam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8000, -1.6000])

    Reference:
        Liu et al. 2020, https://arxiv.org/abs/1908.03265
    """

    rule = staticmethod(radam)
    _limits = COMMON

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0} | zeros(param, "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[ExtrasAndFused],
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize,
            capturable=capturable, differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
