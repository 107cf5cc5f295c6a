"""Steps scaled by the size of earlier steps (Zeiler 2012)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.optim.limits import COMMON, Limit
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import add_scaled, decayed, moving_square, zeros


def adadelta(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, rho: Scalar, eps: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay)
    square_avg = moving_square(state, "square_avg", grad, rho)
    delta = (state["acc_delta"] + eps).sqrt() / (square_avg + eps).sqrt() * grad
    moving_square(state, "acc_delta", delta, rho)
    return add_scaled(param, delta, -lr)


class Adadelta(RuleOptimizer):
    """`torch.optim.Adadelta`, with the options of `RuleOptimizer`."""

    rule = staticmethod(adadelta)
    _limits = COMMON | {"rho": Limit(lambda x: 0 <= x <= 1, "Invalid rho value: {}".format)}

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return {"step": 0} | zeros(param, "square_avg", "acc_delta")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        defaults = dict(
            lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach,
            capturable=capturable, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
