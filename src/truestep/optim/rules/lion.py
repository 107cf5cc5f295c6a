"""Steps of one size, along the sign of the momentum (Chen et al. 2023)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import add_scaled, decayed, zeros


def lion(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    param, grad = decayed(param, grad, lr, weight_decay, decoupled=True)
    direction = state["exp_avg"].lerp(grad, 1 - beta1).sign()
    state["exp_avg"] = state["exp_avg"].lerp(grad, 1 - beta2)
    return add_scaled(param, direction, -lr)


class Lion(RuleOptimizer):
    """Lion, with the options of `RuleOptimizer`.

    w <- (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g), and then
    m <- beta2 * m + (1 - beta2) * g.
    """

    rule = staticmethod(lion)
    _limits = COMMON

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return zeros(param, "exp_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
