"""Adam's direction at a length set by each tensor's own norm (You et al. 2020)."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import COMMON
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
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
    """LAMB, for large batches: Adam's direction, at a length set by each tensor's norm.

    For weights `w` with gradient `g`, step `t` is::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        u = m_hat / (sqrt(v_hat) + eps) + weight_decay * w
        w = w - lr * norm(w) / norm(u) * u

    The norms are those of one tensor, and have no upper bound. If either is 0, their ratio is 1.

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The length of a step, as a fraction of the tensor's norm.
        betas: How slowly `m` and `v` forget, as `(beta1, beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: How fast the weights shrink toward 0.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Lamb([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8419, -1.8419])

    Reference:
        You et al. 2020, https://arxiv.org/abs/1904.00962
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
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
