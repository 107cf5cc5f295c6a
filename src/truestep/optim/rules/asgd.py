"""Gradient descent that also averages its weights (Polyak and Juditsky 1992)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import add_scaled, decayed


def asgd(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, lambd: Scalar, alpha: Scalar, t0: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    step = state["step"] = state["step"] + 1
    eta, mu, average = state["eta"], state["mu"], state["ax"]
    param, grad = decayed(param, grad, lr, weight_decay)
    param = add_scaled(param * (1 - lambd * eta), grad, -eta)
    state["ax"] = torch.where(mu == 1, param, average + (param - average) * mu)
    state["eta"] = lr / (1 + lambd * lr * step) ** alpha
    state["mu"] = 1 / (step - t0).clamp(min=1)
    return param


class ASGD(RuleOptimizer):
    """Gradient descent that also keeps an average of the weights, in `state[param]["ax"]`.

    A drop-in for `torch.optim.ASGD`. For weights `w` with gradient `g`, step `t` is::

        w = (1 - lambd * eta) * w - eta * g       # eta starts at lr
        ax = ax + mu * (w - ax)                   # mu starts at 1
        eta = lr / (1 + lambd * lr * t) ** alpha
        mu = 1 / max(1, t - t0)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        lambd: How fast the weights shrink, and the learning rate falls.
        alpha: The power with which the learning rate falls.
        t0: The step after which averaging begins.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.ASGD([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8000, -1.6000])

    Reference:
        Polyak and Juditsky 1992, Acceleration of Stochastic Approximation by Averaging
    """

    rule = staticmethod(asgd)
    _limits = COMMON

    @staticmethod
    def initial_state(param: Tensor, *, lr: Scalar) -> dict[str, Any]:
        return {"step": 0, "eta": lr, "mu": 1, "ax": torch.zeros_like(param)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Unpack[ExtrasAndFused],
    ) -> None:
        defaults = dict(
            lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, foreach=foreach,
            maximize=maximize, differentiable=differentiable, capturable=capturable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
