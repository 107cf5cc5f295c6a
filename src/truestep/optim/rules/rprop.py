"""Steps that grow while the gradient keeps its sign (Riedmiller and Braun 1993)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, Limit
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndFused
from truestep.optim.rule import Scalar, State


def rprop(
    param: Tensor, grad: Tensor, state: State, *,
    etas: tuple[Scalar, ...], step_sizes: tuple[Scalar, ...],
) -> Tensor:  # fmt: skip
    shrink, grow = etas
    smallest, largest = step_sizes
    state["step"] = state["step"] + 1
    agreement, size = grad * state["prev"], state["step_size"]
    size = torch.where(agreement > 0, size * grow, torch.where(agreement < 0, size * shrink, size))
    size = state["step_size"] = size.clamp(min=smallest).clamp(max=largest)
    grad = state["prev"] = torch.where(agreement < 0, 0, grad)
    return param.addcmul(grad.sign(), size, value=-1)


class Rprop(RuleOptimizer):
    """Rprop: each weight has a step size, which grows while its gradient keeps its sign.

    A drop-in for `torch.optim.Rprop`. For weights `w` with gradient `g`, a step is::

        if g * previous > 0:
            size = size * grow
        if g * previous < 0:
            size, g = size * shrink, 0
        size = clamp(size, smallest, largest)
        w, previous = w - size * sign(g), g

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The first step size. Changing it later has no effect.
        etas: The factors `(shrink, grow)`.
        step_sizes: The bounds `(smallest, largest)`.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Rprop([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Riedmiller and Braun 1993, A Direct Adaptive Method for Faster Backpropagation Learning
    """

    rule = staticmethod(rprop)
    _limits = COMMON | {
        "etas": Limit(lambda x: 0 < x[0] < 1 < x[1], "Invalid eta values: {0[0]}, {0[1]}".format)
    }

    @staticmethod
    def initial_state(param: Tensor, *, lr: Scalar) -> dict[str, Any]:
        return {
            "step": 0,
            "prev": torch.zeros_like(param),
            "step_size": torch.zeros_like(param) + lr,
        }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[ExtrasAndFused],
    ) -> None:
        defaults = dict(
            lr=lr, etas=etas, step_sizes=step_sizes, capturable=capturable, foreach=foreach,
            maximize=maximize, differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
