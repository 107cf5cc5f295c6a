"""Adam with Nesterov momentum (Dozat 2016)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, non_negative
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import decayed, moments, zeros


def nadam(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar,
    momentum_decay: Scalar, decoupled_weight_decay: bool,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    step = state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay, decoupled_weight_decay)
    exp_avg, exp_avg_sq = moments(state, grad, beta1, beta2)

    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    state["mu_product"] = state["mu_product"] * state.rounded("mu_product", mu)
    mu_product = state["mu_product"]

    denominator = (exp_avg_sq / (1 - beta2**step)).sqrt() + eps
    param = param.addcdiv(-lr * (1 - mu) / (1 - mu_product) * grad, denominator)
    return param.addcdiv(-lr * mu_next / (1 - mu_product * mu_next) * exp_avg, denominator)


class NAdam(RuleOptimizer):
    """Adam with Nesterov momentum, which looks one step ahead.

    A drop-in for `torch.optim.NAdam`. For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        mu[t] = beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))
        product = mu[1] * ... * mu[t]
        ahead = mu[t + 1] * m / (1 - product * mu[t + 1]) + (1 - mu[t]) * g / (1 - product)
        w = w - lr * ahead / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        betas: How slowly `m` and `v` forget, as `(beta1, beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        momentum_decay: How fast `mu` rises from half of `beta1` to `beta1`.
        decoupled_weight_decay: Shrink the weights as AdamW does, in place of the L2 penalty.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.NAdam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8944, -1.8944])

    Reference:
        Dozat 2016, https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ
    """

    rule = staticmethod(nadam)
    _limits = COMMON | {"momentum_decay": non_negative("momentum_decay value")}

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0, "mu_product": 1} | zeros(param, "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
            momentum_decay=momentum_decay, decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
