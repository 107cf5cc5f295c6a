"""Steps of one size, along the sign of the momentum (Chen et al. 2023)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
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
    """Lion: steps of one size along the sign of the momentum, with half of Adam's state.

    For weights `w` with gradient `g`, a step is::

        w = (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The size of every step. It is usually several times smaller than AdamW's.
        betas: The share of `m` in the step, and how slowly `m` forgets.
        weight_decay: How fast the weights shrink toward 0.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Lion([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Chen et al. 2023, https://arxiv.org/abs/2302.06675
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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
