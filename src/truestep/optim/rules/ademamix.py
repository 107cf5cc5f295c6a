"""AdamW with a second, much slower average of the gradient (Pagliardini et al. 2025)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, Limit, beta_limits, non_negative
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import add_scaled, decayed, moments, zeros

_STEPS = Limit(lambda x: x is None or x > 0, "Invalid number of warm-up steps: {}".format)


def ademamix(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], alpha: Scalar, eps: Scalar, weight_decay: Scalar,
    alpha_warmup: Scalar, beta3_warmup: Scalar,
) -> Tensor:  # fmt: skip
    beta1, beta2, beta3 = betas
    step = state["step"] = state["step"] + 1
    if alpha_warmup is not None:
        alpha = alpha * (step / alpha_warmup).clamp(max=1)
    if beta3_warmup is not None:
        # The half-life, which is proportional to 1 / log(beta), grows linearly.
        first, last = (1 / (torch.zeros_like(step) + beta).log() for beta in (beta1, beta3))
        done = (step / beta3_warmup).clamp(max=1)
        beta3 = (1 / ((1 - done) * first + done * last)).exp()
    param, grad = decayed(param, grad, lr, weight_decay, decoupled=True)
    exp_avg, exp_avg_sq = moments(state, grad, beta1, beta2)
    exp_avg_slow = state["exp_avg_slow"] = state["exp_avg_slow"].lerp(grad, 1 - beta3)

    mixed = add_scaled(exp_avg / (1 - beta1**step), exp_avg_slow, alpha)
    return param.addcdiv(-lr * mixed, exp_avg_sq.sqrt() / (1 - beta2**step).sqrt() + eps)


class AdEMAMix(RuleOptimizer):
    """AdamW with a second, much slower average of the gradient.

    For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        s = beta3 * s + (1 - beta3) * g
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        w = (1 - lr * weight_decay) * w - lr * (m_hat + alpha * s) / (sqrt(v_hat) + eps)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m`, `v` and `s` forget.
        alpha: The weight of the slow average.
        eps: Keeps the denominator away from 0.
        weight_decay: How fast the weights shrink toward 0.
        alpha_warmup: The number of steps over which `alpha` grows from 0.
        beta3_warmup: The number of steps over which `beta3` grows from `beta1`.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.AdEMAMix([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Pagliardini et al. 2025, https://arxiv.org/abs/2409.03137
    """

    rule = staticmethod(ademamix)
    _limits = COMMON | {
        **beta_limits(3),
        "alpha": non_negative("alpha value"),
        "alpha_warmup": _STEPS,
        "beta3_warmup": _STEPS,
    }

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0} | zeros(param, "exp_avg", "exp_avg_sq", "exp_avg_slow")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Scalar, Scalar, Scalar] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        eps: float = 1e-8,
        weight_decay: float = 0,
        alpha_warmup: int | None = None,
        beta3_warmup: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, alpha=alpha, eps=eps, weight_decay=weight_decay,
            alpha_warmup=alpha_warmup, beta3_warmup=beta3_warmup,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
