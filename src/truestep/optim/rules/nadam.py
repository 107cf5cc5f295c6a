"""Adam with Nesterov momentum (Dozat 2016)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.optim.limits import COMMON, non_negative
from truestep.optim.optimizer import RuleOptimizer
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
    """`torch.optim.NAdam`, with the options of `RuleOptimizer`."""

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
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            momentum_decay=momentum_decay, decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
