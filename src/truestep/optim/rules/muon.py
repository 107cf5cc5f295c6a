"""Momentum that is orthogonalised before it is applied (Jordan et al. 2024)."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.engine import name_in
from truestep.optim.draft import Draft
from truestep.optim.limits import COMMON, Limit
from truestep.optim.matrices import COEFFICIENTS, on_matrices, orthogonalize
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
from truestep.optim.planner import Planner
from truestep.optim.rule import Scalar, State
from truestep.optim.rules.adam import adam
from truestep.optim.rules.parts import add_scaled, decayed, zeros

_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8}
_DIMENSIONS = {2, 3, 4, 5}  # of a matrix, and of the kernels from Conv1d's to Conv3d's


def muon(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, weight_decay: Scalar, momentum: Scalar, nesterov: bool,
    ns_coefficients: tuple[float, ...], eps: float, ns_steps: int, adjust_lr_fn: str | None,
) -> Tensor:  # fmt: skip
    average = state["momentum_buffer"] = state["momentum_buffer"].lerp(grad, 1 - momentum)
    update = grad.lerp(average, momentum) if nesterov else average
    update = orthogonalize(update, ns_coefficients, ns_steps, eps)

    rows, columns = len(param), max(math.prod(param.shape[1:]), 1)
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = math.sqrt(max(1, rows / columns))
    param, _ = decayed(param, grad, lr, weight_decay, decoupled=True)
    return add_scaled(param, update, -lr * scale)


def adamw(
    param: Tensor, grad: Tensor, state: State, *,
    lr: Scalar, betas: tuple[Scalar, ...], eps: Scalar, weight_decay: Scalar,
) -> Tensor:  # fmt: skip
    options = dict(amsgrad=False, decoupled_weight_decay=True)
    return adam(
        param, grad, state, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options
    )


def _adamw_state(param: Tensor) -> dict[str, Any]:
    return {"step": 0} | zeros(param, "exp_avg", "exp_avg_sq")


def _complete(group: dict[str, Any]) -> None:
    """`betas` stays out of the defaults, or OneCycleLR would cycle it in place of `momentum`."""
    if not group.get("use_muon", True):
        for key, value in _ADAMW.items():
            group.setdefault(key, value)


class Muon(RuleOptimizer):
    """Momentum whose singular values are all brought near 1, for the matrices of hidden layers.

    A drop-in for `torch.optim.Muon`. For a matrix `w` with gradient `g`, a step is::

        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g  if nesterov else  m
        w = w * (1 - lr * weight_decay) - lr * scale * orthogonalize(u)

    A convolution's kernel counts as a matrix with a row for each output channel. Put biases, norms
    and embeddings in a group with `use_muon=False`. That group is updated by AdamW, with its own
    `betas` and `eps`, which default to AdamW's. It inherits `lr` and `weight_decay` as usual.

    For a variant, subclass it and write a `rule` that calls `Muon.orthogonalize`, or a function of
    your own that is decorated with `Muon.on_matrices`.

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: The learning rate.
        weight_decay: Shrinks the weights, as in AdamW.
        momentum: How slowly `m` forgets.
        nesterov: Look one step ahead.
        ns_coefficients: The polynomial of the Newton-Schulz iteration; see `orthogonalize`.
        eps: The least norm that `u` is divided by before the iteration.
        ns_steps: The number of iterations.
        adjust_lr_fn: With None or "original", `scale` is `sqrt(max(1, rows / columns))`. With
            "match_rms_adamw" it is `0.2 * sqrt(max(rows, columns))`, so that AdamW's `lr` suits.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> model = nn.Linear(4, 3)
        >>> groups = [{"params": [model.weight]}, {"params": [model.bias], "use_muon": False}]
        >>> optimizer = ts.optim.Muon(groups, lr=0.02)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> [sorted(optimizer.state[p]) for p in model.parameters()]
        [['momentum_buffer'], ['exp_avg', 'exp_avg_sq', 'step']]

    Reference:
        Jordan et al. 2024, https://kellerjordan.github.io/posts/muon/
    """

    rule = staticmethod(muon)
    orthogonalize = staticmethod(orthogonalize)
    on_matrices = staticmethod(on_matrices)
    _takes_complex = False
    _limits = COMMON | {
        "adjust_lr_fn": Limit(
            lambda name: name in (None, "original", "match_rms_adamw"),
            lambda name: f"Invalid adjust_lr_fn: {name!r}. Use 'original' or 'match_rms_adamw'.",
        ),
        "ns_coefficients": Limit(
            lambda values: len(values) == 3,
            lambda values: f"Invalid ns_coefficients: {values}. There must be 3 of them.",
        ),
        "ns_steps": Limit(
            lambda steps: isinstance(steps, Integral) and 0 <= int(steps) < 100,
            lambda steps: f"Invalid ns_steps: {steps}. It must be a whole number less than 100.",
        ),
    }

    @staticmethod
    def initial_state(param: Tensor) -> dict[str, Any]:
        return zeros(param, "momentum_buffer")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(
            lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov,
            ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn,
        )  # fmt: skip
        super().__init__(params, defaults, **options)

    def _set_up(self) -> None:
        super()._set_up()
        self._adamw = Planner(adamw, _adamw_state, takes_sparse=False, reserved=self._reserved)

    def _planner_of(self, group: Mapping[str, Any]) -> Planner:
        return self._planner if group.get("use_muon", True) else self._adamw

    def _plan(self, *args: Any, **kwargs: Any) -> Draft:
        for group in self.param_groups:  # `use_muon` may have been assigned since it was added.
            _complete(group)
            self._require_matrices(group)
        return super()._plan(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _complete(param_group)
        super().add_param_group(param_group)
        try:
            self._require_matrices(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _require_matrices(self, group: Mapping[str, Any]) -> None:
        params = group["params"] if group.get("use_muon", True) else ()
        if not _DIMENSIONS.issuperset(map(Tensor.dim, params)):
            param = next(param for param in params if param.ndim not in _DIMENSIONS)
            raise ValueError(
                f"{name_in(self, param)} has shape {tuple(param.shape)}, but Muon takes only 2D "
                "matrices and convolution kernels. Give it to AdamW, in a group of its own: "
                'Muon([{"params": matrices}, {"params": others, "use_muon": False}]).'
            )
