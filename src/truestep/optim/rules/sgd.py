"""Gradient descent with momentum (Sutskever et al. 2013)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndCapturable
from truestep.optim.rule import Scalar, State, is_set, is_tensor
from truestep.optim.rules.parts import add_scaled, decayed


def sgd(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, momentum: Scalar, dampening: Scalar, weight_decay: Scalar, nesterov: bool,
) -> Tensor:  # fmt: skip
    param, grad = decayed(param, grad, lr, weight_decay)
    if is_set(momentum):
        if is_tensor(momentum) and is_set(dampening):  # Without momentum, torch does not dampen.
            dampening = dampening * (momentum != 0).double()
        velocity = grad
        if "momentum_buffer" in state:
            velocity = add_scaled(state["momentum_buffer"] * momentum, grad, 1 - dampening)
        state["momentum_buffer"] = velocity
        grad = add_scaled(grad, velocity, momentum) if nesterov else velocity
    return add_scaled(param, grad, -lr)


class SGD(RuleOptimizer):
    """Stochastic gradient descent, with optional momentum.

    A drop-in for `torch.optim.SGD`. For weights `w` with gradient `g`, a step is::

        b = momentum * b + (1 - dampening) * g    # b = g at the first step
        w = w - lr * b

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        momentum: How slowly `b` forgets. With 0, the optimizer has no state.
        dampening: Reduces the share of the newest gradient in `b`.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        nesterov: Step along `g + momentum * b` in place of `b`.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8000, -1.6000])

    Reference:
        Sutskever et al. 2013, https://www.cs.toronto.edu/~hinton/absps/momentum.pdf
    """

    rule = staticmethod(sgd)
    _takes_sparse = True
    _limits = COMMON

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[ExtrasAndCapturable],
    ) -> None:
        defaults = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, maximize=maximize, foreach=foreach,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip
        super().__init__(params, defaults, **options)

    def _check_new(self, group: Mapping[str, Any]) -> None:
        super()._check_new(group)
        # Only the defaults: a group may turn its momentum off, as in torch.
        nesterov = "params" not in group and group["nesterov"]
        if nesterov and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    def _ignores_zero_gradients(self, group: Mapping[str, Any]) -> bool:
        return not is_set(group["momentum"]) and not is_set(group["weight_decay"])
