"""Adam's direction at a length set by each tensor's own norm (You et al. 2020)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.rule import Scalar, State, is_set
from truestep.optim.rules.parts import add_scaled, moments, trust_ratio, zeros


def lamb(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    step = state["step"] = state["step"] + 1
    exp_avg, exp_avg_sq = moments(state, grad, beta1, beta2)
    denominator = exp_avg_sq.sqrt() * (1 - beta2**step).rsqrt() + eps
    update = exp_avg * (1 / (1 - beta1**step)) / denominator
    if is_set(weight_decay):
        update = add_scaled(update, param, weight_decay)
    return add_scaled(param, update, -lr * trust_ratio(param.norm(), update.norm()))


class Lamb(RuleOptimizer):
    """LAMB as its paper has it, with the options of `RuleOptimizer`.

    With Adam's bias-corrected moments, u = m / (sqrt(v) + eps) + weight_decay * w, and
    w <- w - lr * |w| / |u| * u. The norms are those of one tensor, and if either is 0 the ratio
    is 1.
    """

    rule = staticmethod(lamb)
    _limits = COMMON

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0} | zeros(param, "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
