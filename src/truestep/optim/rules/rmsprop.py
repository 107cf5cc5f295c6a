"""Steps scaled by the gradient's recent size (Hinton 2012; centred by Graves 2013)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, non_negative
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
from truestep.optim.rule import Scalar, State, is_set
from truestep.optim.rules.parts import add_scaled, decayed, moving_square, zeros


def rmsprop(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, alpha: Scalar, eps: Scalar, weight_decay: Scalar, momentum: Scalar, centered: bool,
) -> Tensor:  # fmt: skip
    state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay)
    variance = moving_square(state, "square_avg", grad, alpha)
    if centered:
        grad_avg = state["grad_avg"] = state["grad_avg"].lerp(grad, 1 - alpha)
        variance = variance.addcmul(grad_avg, grad_avg, value=-1)
    denominator = variance.sqrt() + eps
    if not is_set(momentum):
        return param.addcdiv(-lr * grad, denominator)
    state["momentum_buffer"] = (state["momentum_buffer"] * momentum).addcdiv(grad, denominator)
    return add_scaled(param, state["momentum_buffer"], -lr)


class RMSprop(RuleOptimizer):
    """RMSprop: the gradient, divided by its recent root mean square.

    A drop-in for `torch.optim.RMSprop`. For weights `w` with gradient `g`, a step is::

        v = alpha * v + (1 - alpha) * g**2
        b = momentum * b + g / (sqrt(v) + eps)
        w = w - lr * b

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        alpha: How slowly `v` forgets.
        eps: Keeps the denominator away from 0.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        momentum: How slowly `b` forgets. With 0, it is not stored.
        centered: Subtract the square of the gradient's moving average from `v`.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.RMSprop([weight])
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Hinton's lecture notes of 2012, and Graves 2013, https://arxiv.org/abs/1308.0850
    """

    rule = staticmethod(rmsprop)
    _limits = COMMON | {"alpha": non_negative("alpha value")}

    @staticmethod
    def initial_state(param: Tensor, *, momentum: Scalar, centered: bool) -> dict[str, Any]:
        optional = ["momentum_buffer"] * is_set(momentum) + ["grad_avg"] * bool(centered)
        return {"step": 0} | zeros(param, "square_avg", *optional)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[ExtrasAndFused],
    ) -> None:
        defaults = dict(
            lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered, capturable=capturable, foreach=foreach, maximize=maximize,
            differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
