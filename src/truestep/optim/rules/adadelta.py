"""Steps scaled by the size of earlier steps (Zeiler 2012)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, Limit
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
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
    """Adadelta: each weight's step is sized by its earlier steps.

    A drop-in for `torch.optim.Adadelta`. For weights `w` with gradient `g`, a step is::

        v = rho * v + (1 - rho) * g**2
        delta = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho * u + (1 - rho) * delta**2
        w = w - lr * delta

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: A factor on the step. The paper has none, which is the default of 1.
        rho: How slowly `u` and `v` forget.
        eps: Keeps the denominator away from 0, and sets the size of the first steps.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Adadelta([weight])
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9968, -1.9968])

    Reference:
        Zeiler 2012, https://arxiv.org/abs/1212.5701
    """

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
        **options: Unpack[ExtrasAndFused],
    ) -> None:
        defaults = dict(
            lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach,
            capturable=capturable, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
