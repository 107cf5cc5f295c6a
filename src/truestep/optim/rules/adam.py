"""Adam (Kingma and Ba 2015), AMSGrad (Reddi et al. 2018), AdamW (Loshchilov and Hutter 2019)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Extras
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import decayed, moments, zeros


def adam(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar, amsgrad: bool,
    decoupled_weight_decay: bool,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    step = state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay, decoupled_weight_decay)
    exp_avg, exp_avg_sq = moments(state, grad, beta1, beta2)
    if amsgrad:
        exp_avg_sq = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], exp_avg_sq)
    denominator = exp_avg_sq.sqrt() / (1 - beta2**step).sqrt() + eps
    return param.addcdiv(-lr / (1 - beta1**step) * exp_avg, denominator)


class Adam(RuleOptimizer):
    """Adam: momentum, scaled for each weight by the recent size of its gradient.

    A drop-in for `torch.optim.Adam`. For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        w = w - lr * m_hat / (sqrt(v_hat) + eps)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m` and `v` forget, as `(beta1, beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        amsgrad: Use the largest `v` so far in the denominator (Reddi et al. 2018).
        decoupled_weight_decay: Shrink the weights as AdamW does, in place of the L2 penalty.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Adam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Kingma and Ba 2015, https://arxiv.org/abs/1412.6980
    """

    rule = staticmethod(adam)
    _limits = COMMON

    @staticmethod
    def initial_state(param: Tensor, *, amsgrad: bool) -> dict[str, Any]:
        peak = ["max_exp_avg_sq"] if amsgrad else []
        return {"step": 0} | zeros(param, "exp_avg", "exp_avg_sq", *peak)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip
        super().__init__(params, defaults, **options)

    def _check_new(self, group: Mapping[str, Any]) -> None:
        super()._check_new(group)
        # The rule could take all of these. They are refused so that code runs on torch's class too.
        first, second = (isinstance(beta, Tensor) for beta in group["betas"])
        if first != second:
            raise ValueError("betas must be either both floats or both Tensors")
        if group["foreach"] and not group["capturable"]:
            for name in ["lr"] * isinstance(group["lr"], Tensor) + ["betas[0]"] * first:
                raise ValueError(
                    f"{name} as a Tensor is not supported for capturable=False and foreach=True"
                )


class AdamW(Adam):
    """Adam with weight decay that acts on the weights, not on the gradient.

    A drop-in for `torch.optim.AdamW`. For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        w = (1 - lr * weight_decay) * w - lr * m_hat / (sqrt(v_hat) + eps)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m` and `v` forget, as `(beta1, beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: How fast the weights shrink toward 0.
        amsgrad: Use the largest `v` so far in the denominator (Reddi et al. 2018).
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.AdamW([weight], lr=0.1, clip_grad_norm=1.0)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8990, -1.8980])

    Reference:
        Loshchilov and Hutter 2019, https://arxiv.org/abs/1711.05101
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Extras],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, foreach=foreach,
            capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=True, **options,
        )  # fmt: skip

    def _loaded_group(self, own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        return super()._loaded_group(own, saved) | {"decoupled_weight_decay": True}
