"""A second moment kept as one number for each row and column (Shazeer and Stern 2018)."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.optim.limits import Limit
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import ExtrasAndForms
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.parts import add_scaled, decayed, root_mean_square, zeros


def adafactor(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, beta2_decay: Scalar, eps: tuple[Scalar, ...], d: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    step = state["step"] = state["step"] + 1
    if param.numel() == 0:
        return param
    eps1 = torch.finfo(param.dtype).eps if eps[0] is None else eps[0]
    weight, squares = step**beta2_decay, grad.square()

    if param.ndim > 1:
        rows = state["row_var"] = state["row_var"].lerp(squares.mean(-1, keepdim=True), weight)
        columns = state["col_var"] = state["col_var"].lerp(squares.mean(-2, keepdim=True), weight)
        deviation = (rows / rows.mean(-2, keepdim=True).clamp(min=eps1)).sqrt() * columns.sqrt()
    else:
        state["variance"] = state["variance"].lerp(squares, weight)
        deviation = state["variance"].sqrt()
    update = grad / deviation.clamp(min=eps1)

    size = root_mean_square(param).clamp(min=eps[1]) * step.rsqrt().clamp(max=lr)
    param, _ = decayed(param, grad, lr, weight_decay, decoupled=True)
    return add_scaled(param, update, -size / (root_mean_square(update) / d).clamp(min=1))


def _at_least(title: str, least: int) -> Limit:
    return Limit(lambda x: x >= least, lambda x: f"{title} should be >= {least} but is: {x}")


def _wrong_eps(eps: Any) -> str:
    if not isinstance(eps, (tuple, list)) or len(eps) != 2:
        return f"eps should be a pair, such as (None, 1e-3), but is: {eps}"
    for number, value in enumerate(eps, 1):
        if not (number == 1 if value is None else value >= 0):
            return f"epsilon{number} should be >= 0 but is: {value}"
    return ""


class Adafactor(RuleOptimizer):
    """An adaptive optimizer with almost no state: a number for each row and column of a matrix.

    A drop-in for `torch.optim.Adafactor`. For a matrix `w` with gradient `g`, step `t` is::

        r = lerp(r, mean of g**2 in each row, t**beta2_decay)
        c = lerp(c, mean of g**2 in each column, t**beta2_decay)
        v = outer(r, c) / max(mean(r), eps1)
        u = g / max(sqrt(v), eps1)
        size = max(rms(w), eps2) * min(lr, 1 / sqrt(t))
        w = (1 - lr * weight_decay) * w - size * u / max(1, rms(u) / d)

    A tensor of more dimensions is a stack of matrices, and a vector keeps all of `v`.

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The largest step, relative to the size of the weights.
        beta2_decay: How quickly `r` and `c` stop forgetting. It is 0 or negative.
        eps: `(eps1, eps2)`. `eps1` keeps the denominators away from 0; None stands for the machine
            epsilon of the arithmetic, which is float32's for 16-bit weights too. `eps2` lets
            weights that are near 0 move.
        d: An update whose root mean square is larger than this is scaled down to it.
        weight_decay: Shrinks the weights, as in AdamW.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([[1.0, -2.0, 3.0], [4.0, 0.5, -1.0]], requires_grad=True)
        >>> optimizer = ts.optim.Adafactor([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[weight]["row_var"]
        tensor([[18.6667],
                [23.0000]])

    Reference:
        Shazeer and Stern 2018, https://arxiv.org/abs/1804.04235
    """

    rule = staticmethod(adafactor)
    _limits = {
        "lr": _at_least("Learning rate", 0),
        "beta2_decay": Limit(lambda x: x <= 0, lambda x: f"beta2_decay should be <= 0 but is: {x}"),
        "eps": Limit(lambda x: not _wrong_eps(x), _wrong_eps),
        "d": _at_least("Clipping threshold d", 1),
        "weight_decay": _at_least("weight_decay", 0),
    }
    _takes_complex = False

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        if param.ndim < 2:
            return {"step": 0} | zeros(param, "variance")
        *stack, rows, columns = param.shape
        return {
            "step": 0,
            "row_var": param.new_zeros(*stack, rows, 1),
            "col_var": param.new_zeros(*stack, 1, columns),
        }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[ExtrasAndForms],
    ) -> None:
        defaults = dict(
            lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay,
            foreach=foreach, maximize=maximize,
        )  # fmt: skip
        super().__init__(params, defaults, **options)
