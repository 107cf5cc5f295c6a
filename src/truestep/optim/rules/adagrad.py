"""Steps scaled by the sum of all squared gradients (Duchi et al. 2011)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON, non_negative
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndCapturable
from truestep.optim.rule import Scalar, State, is_set
from truestep.optim.rules.parts import decayed
from truestep.precision import encoded


def adagrad(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, lr_decay: Scalar, eps: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    step = state["step"] = state["step"] + 1
    param, grad = decayed(param, grad, lr, weight_decay)
    squares = state["sum"] = state["sum"].addcmul(grad, grad)
    return param.addcdiv(-lr / (1 + (step - 1) * lr_decay) * grad, squares.sqrt() + eps)


class Adagrad(RuleOptimizer):
    """Adagrad: each weight's steps shrink with the sum of all its squared gradients.

    A drop-in for `torch.optim.Adagrad`. For weights `w` with gradient `g`, step `t` is::

        s = s + g**2
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        lr_decay: How fast the learning rate falls with the step count.
        weight_decay: The L2 penalty, which adds `weight_decay * w` to the gradient.
        initial_accumulator_value: The value of `s` before the first step.
        eps: Keeps the denominator away from 0.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Adagrad([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])

    Reference:
        Duchi et al. 2011, https://jmlr.org/papers/v12/duchi11a.html
    """

    rule = staticmethod(adagrad)
    _takes_sparse = True
    _limits = COMMON | {
        name: non_negative(f"{name} value") for name in ("lr_decay", "initial_accumulator_value")
    }

    @staticmethod
    def initial_state(param: Tensor, *, initial_accumulator_value: float) -> dict[str, Any]:
        return {"step": 0, "sum": torch.full_like(param, initial_accumulator_value)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[ExtrasAndCapturable],
    ) -> None:
        defaults = dict(
            lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps, foreach=foreach,
            maximize=maximize, differentiable=differentiable, fused=fused,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param] = self._planner.initial(group, param)

    def share_memory(self) -> None:
        """Put the sums in shared memory, for processes that train one model together."""
        for entries in self.state.values():
            for key in encoded(entries).get("sum", ["sum"]):
                entries[key].share_memory_()

    def _ignores_zero_gradients(self, group: Mapping[str, Any]) -> bool:
        return not is_set(group["weight_decay"])
