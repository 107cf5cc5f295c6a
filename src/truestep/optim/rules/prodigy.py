"""Adam that estimates its own learning rate (Mishchenko and Defazio 2023)."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep.engine import Share, Stepped, name_in
from truestep.errors import TruestepError
from truestep.optim.draft import Draft
from truestep.optim.groups import DeviceNumbers
from truestep.optim.limits import COMMON, Limit, non_negative, positive
from truestep.optim.loading import Groups
from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.options import Options
from truestep.optim.rule import Scalar, State, is_set
from truestep.optim.rules.parts import add_scaled, zeros
from truestep.optim.shared import Shared
from truestep.optim.state import Entries
from truestep.torch_internals.distributed import is_dtensor


def prodigy(
    param: Tensor, grad: Tensor, state: State, shared: Shared, *,
    lr: Scalar, betas: tuple[Scalar, ...], beta3: Scalar | None, eps: Scalar, weight_decay: Scalar,
    decouple: bool, use_bias_correction: bool, safeguard_warmup: bool,
    d0: Scalar, d_coef: Scalar, growth_rate: Scalar, slice_p: int,
) -> Tensor:  # fmt: skip
    beta1, beta2 = betas
    beta3 = beta2**0.5 if beta3 is None else beta3
    d, k = shared["d"], shared["k"] + 1
    dlr = d * shared["largest_lr"]
    if use_bias_correction:
        dlr = dlr * ((1 - beta2**k) ** 0.5 / (1 - beta1**k))
    weights = param
    if is_set(weight_decay) and decouple:  # Early on, 1 - dlr * weight_decay would round to 1.
        weights = add_scaled(param, param, -weight_decay * dlr)
    elif is_set(weight_decay):
        grad = add_scaled(grad, param, weight_decay)

    # Adam's moments of d * grad, and s. A group whose lr is 0 keeps its own and has no say in d.
    counts, sample = d * lr > 0, grad.flatten()[::slice_p]
    new = {
        "s": add_scaled(state["s"] * beta3, sample, d / d0 * (d if safeguard_warmup else dlr)),
        "exp_avg_sq": (state["exp_avg_sq"] * beta2).addcmul(d * d * (1 - beta2) * grad, grad),
    }
    if is_set(beta1):
        new["exp_avg"] = add_scaled(state["exp_avg"] * beta1, grad, d * (1 - beta1))
    for key, value in new.items():
        state[key] = torch.where(counts, value, state[key])

    # The distance to the solution is at least the progress made along the gradients, over |s|.
    progress = d / d0 * dlr * torch.dot(sample, state["p0"] - param.flatten()[::slice_p])
    progress = shared.sum("progress", torch.where(counts, progress, 0))
    d_denom = shared.sum("length", torch.where(counts, state["s"].norm(1), 0))
    moves = d_denom != 0  # Until a gradient has been other than 0, no step is taken.
    d_numerator = shared["d_numerator"] * beta3 + progress
    d_hat = d_coef * d_numerator / torch.where(moves, d_denom, 1)
    d_max = shared["d_max"].fmax(d_hat)
    d = torch.where(d == shared["last_d0"], d.fmax(d_hat), d)
    d = d_max if growth_rate == math.inf else d_max.fmin(d * growth_rate)
    estimates = dict(d=d, d_max=d_max, d_numerator=d_numerator, d_denom=d_denom, d_hat=d_hat, k=k)
    for key, value in estimates.items():
        shared[key] = torch.where(moves, value, shared[key])

    state["step"] = state["step"] + moves
    change = -dlr * state["exp_avg"] if is_set(beta1) else -dlr * d * grad
    return torch.where(moves, weights.addcdiv(change, state["exp_avg_sq"].sqrt() + d * eps), param)


_ESTIMATES = dict.fromkeys(("d", "d_max", "d_numerator", "d_denom", "d_hat"), float) | {"k": int}
_OF_FIRST_GROUP = ("betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate")


class Prodigy(RuleOptimizer):
    """Adam with no learning rate to tune: it estimates `d`, the distance to a solution.

    A drop-in for the prodigyopt package's `Prodigy`. For weights `w` that began at `w0`, with
    gradient `g`, a step is::

        m = beta1 * m + (1 - beta1) * d * g
        v = beta2 * v + (1 - beta2) * (d * g)**2
        s = beta3 * s + lr * d**2 * g
        r = beta3 * r + lr * d**2 * dot(g, w0 - w)      # summed over all parameters
        new_d = max(d, d_coef * r / sum(abs(s)))        # and so is this sum
        w = w - lr * d * (m / (sqrt(v) + new_d * eps) + weight_decay * w)

    `group["d"] * group["lr"]` is the learning rate in effect. The estimate stays on the device, and
    only reading it waits for the step. All groups share it, so each has the same `lr` or 0, and
    `betas`, `beta3`, `decouple`, `use_bias_correction`, `d_coef` and `growth_rate` are those of the
    first group.

    Args:
        params: The parameters, `named_parameters()`, or a list of parameter groups.
        lr: A factor on the estimate. Leave it at 1, and let a scheduler vary it.
        betas: How slowly `m` and `v` forget, as `(beta1, beta2)`. With `beta1=0` there is no `m`.
        beta3: How slowly `s` and `r` forget. None stands for `sqrt(beta2)`.
        eps: Keeps the denominator away from 0.
        weight_decay: Shrinks the weights, as in AdamW.
        decouple: If False, add `weight_decay * w` to the gradient instead. `.grad` is not changed.
        use_bias_correction: Scale `lr` by Adam's bias correction, which acts as a warm-up.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: The first estimate.
        d_coef: A factor on each new estimate. Try 0.5 or 2 where training is too fast or too slow.
        growth_rate: The largest factor by which `d` may grow in one step.
        fsdp_in_use: Has no effect with `fully_shard` and `ts.shard`, which need no option. The
            older `FullyShardedDataParallel` is refused.
        slice_p: Keep `s` and `w0` for every `slice_p`-th element only. 11 nearly halves the state.
        **options: Clipping, memory and form options, which `RuleOptimizer` describes.

    Example:
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = ts.optim.Prodigy([weight])
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     weight.square().sum().backward()
        ...     optimizer.step()
        >>> bool(weight.abs().max() < 0.01), optimizer.param_groups[0]["d"] > 0.01
        (True, True)

    Reference:
        Mishchenko and Defazio 2023, https://arxiv.org/abs/2306.06101
    """

    rule = staticmethod(prodigy)
    _limits = COMMON | {
        "eps": positive("epsilon value"),
        "d0": positive("d0 value"),
        "growth_rate": non_negative("growth_rate value"),
        "slice_p": Limit(
            lambda x: x >= 1 and isinstance(x, Integral),
            lambda x: f"Invalid slice_p value: {x}. It must be an integer of at least 1.",
        ),
    }
    _shared_keys = (*_ESTIMATES, "largest_lr", "last_d0")
    _takes_complex = False

    @staticmethod
    def initial_state(param: Tensor, *, betas: tuple[Scalar, ...], slice_p: int) -> Entries:
        start = param.flatten()[::slice_p].clone()
        moments = ("exp_avg", "exp_avg_sq") if is_set(betas[0]) else ("exp_avg_sq",)
        return {"step": 0, "s": torch.zeros_like(start), "p0": start} | zeros(param, *moments)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(lr, Tensor) and not lr > 0:
            raise ValueError(f"Invalid learning rate: {lr}")
        defaults = dict(
            lr=lr, betas=betas, beta3=beta3, eps=eps, weight_decay=weight_decay,
            d=d0, d0=d0, d_max=d0, d_numerator=0.0, d_coef=d_coef, k=0, growth_rate=growth_rate,
            use_bias_correction=use_bias_correction, decouple=decouple,
            safeguard_warmup=safeguard_warmup, fsdp_in_use=fsdp_in_use, slice_p=slice_p,
        )  # fmt: skip
        super().__init__(params, defaults, **options)

    def _set_up(self) -> None:
        super()._set_up()
        self._estimates = DeviceNumbers(_ESTIMATES)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._estimates.show_in(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._estimates.show_in(self.param_groups)
        self._estimates.follow(self.param_groups[-1], param_group)

    def _plan(self, stepped: list[Stepped], share: Share | None = None, direct: str = "") -> Draft:
        groups = self.param_groups
        self._estimates.show_in(groups)
        if self._truestep.share is None and any(map(_is_flat_shard, groups)):
            raise TruestepError(
                "Prodigy cannot sum over the flat shards of FullyShardedDataParallel, which "
                "fsdp_in_use=True stands for. Use fully_shard or ts.shard, without that option."
            )
        rates = {id(group["lr"]): group["lr"] for group in groups}.values()
        if len(rates) > 1 and len(set(map(float, rates)) - {0}) > 1:
            raise RuntimeError(
                f"Prodigy's groups share one step size, so each lr must be the same or 0, but they "
                f"are {[float(group['lr']) for group in groups]}."
            )
        for group, (params, _) in zip(groups, stepped):
            if not group.get("master_weights") and not group.get("state_dtype"):
                self._refuse_float16(params)
        return super()._plan(stepped, share, direct)

    def _refuse_float16(self, params: list[Tensor]) -> None:
        for param in [param for param in params if param.dtype is torch.float16]:
            raise TruestepError(
                f"{name_in(self, param)} is float16, and so its state would be. That cannot hold "
                "Prodigy's second moment, which is scaled by d**2, and the weights would become "
                "NaN. No step was taken; pass master_weights=True or state_dtype='float32'."
            )

    def _rule_group(self, group: dict[str, Any], loaded: Groups = ()) -> dict[str, Any]:
        groups = loaded or self.param_groups
        # A checkpoint's group comes by itself, and is only asked what shapes its state has.
        first = groups[0] if any(group is each for each in groups) else group
        largest = max({id(each["lr"]): each["lr"] for each in groups}.values())
        common = {key: first[key] for key in _OF_FIRST_GROUP}
        others = {"largest_lr": largest, "last_d0": groups[-1]["d0"]}
        others |= self._estimates.beside(first["params"])
        others["capturable"] = True  # Only the device knows if a step counts, so keep `step` there.
        # `dict.items` gives the entries as they are, without waiting for the estimates.
        return dict(dict.items(group)) | common | others

    def _loaded_state(
        self,
        group: Mapping[str, Any],
        params: Mapping[Any, Tensor],
        saved: Mapping[Any, Entries],
    ) -> Mapping[Any, Entries]:
        """prodigyopt keeps a single 0 as the `p0` of a parameter that began as zeros."""

        def whole(entries: Entries) -> Entries:
            p0, s = entries.get("p0"), entries.get("s")
            is_short = isinstance(p0, Tensor) and p0.ndim == 0 and isinstance(s, Tensor)
            return entries | {"p0": p0.expand_as(s)} if is_short else entries  # type: ignore[union-attr]

        return {key: whole(saved[key]) for key in params if key in saved}


def _is_flat_shard(group: Mapping[str, Any]) -> bool:
    """Whether the user says that plain tensors are shards, which nothing else would show."""
    is_cut = group["fsdp_in_use"] and not all(map(is_dtensor, group["params"]))
    return is_cut and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
