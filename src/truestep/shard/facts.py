"""What all ranks must agree on, in words that an error can show."""

import math
import re
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine import parameter_names, stepper_of
from truestep.optim import RuleOptimizer
from truestep.ranks import Communicator, Cut
from truestep.shard.partition import can_cut

_SAMPLES = 16
_ROUNDING = 0.01  # more than one unit in the last place of bfloat16
_HINT = "(is the model under DDP?)"
_Number = int | float | Tensor


def of_parameters(optimizer: Optimizer) -> dict[str, object]:
    names = parameter_names(optimizer)
    facts: dict[str, object] = {}
    for number, group in enumerate(optimizer.param_groups):
        for place, p in enumerate(group["params"]):
            order = Cut.whole(p, 0).order if can_cut(p) else None
            layout = f" laid out as {order}" if order else ""
            where = f" at {place} in group {number}" if "param_names" in group else ""
            facts[names[id(p)]] = f"{p.dtype} {tuple(p.shape)} on {p.device.type}{layout}{where}"
    return facts


def of_gradients(optimizer: Optimizer) -> dict[str, object]:
    names, groups = parameter_names(optimizer), optimizer.param_groups
    return {
        f"the gradient of {names[id(p)]}": "None" if p.grad is None else "present"
        for group in groups
        for p in group["params"]
    }


def of_groups(optimizer: Optimizer, may_wait: bool) -> dict[str, object]:
    """The hyperparameters, which each rank applies to its own pieces.

    Numbers on a GPU are read only if the caller `may_wait` for it.
    """
    facts = {}
    for number, group in enumerate(optimizer.param_groups):
        keys = dict.fromkeys(optimizer.defaults)
        if isinstance(optimizer, RuleOptimizer):
            keys |= dict.fromkeys(optimizer._planner_of(group).names)
            # Numbers that the kernels change, such as Prodigy's `d`, are kept on the device.
            keys = {key: None for key in keys if may_wait or key not in optimizer._shared_keys}
        for key in filter(group.__contains__, keys):
            if _is_choice(value := group[key]) or _is_numeric(value):
                facts[f"{key} of group {number}"] = _plain(value, may_wait)
    return facts


def of_options(optimizer: Optimizer, may_wait: bool) -> dict[str, object]:
    """Each rank averages only its own share, so all must have the same EMAs."""
    stepper = stepper_of(optimizer)
    assert stepper is not None
    return {
        "clip_grad_norm": stepper.clip_grad_norm,
        "the number of attached EMAs": len(stepper.extensions),
    } | {f"attached EMA {i}": each.describe(may_wait) for i, each in enumerate(stepper.extensions)}


def of_counters(optimizer: Optimizer) -> str:
    """The highest step count, which tells the checkpoints of one run apart."""
    steps = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    latest = max((float(s) for s in steps if isinstance(s, _Number) and _is_numeric(s)), default=0)
    return f"at step {latest:.0f}" if latest else "with no step count"


def of_weights(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[str, object]:
    """Samples of the weights. They differ unless the model is one on all ranks."""
    names = parameter_names(optimizer) if parameters else {}
    return {
        f"the values of {names[id(p)]} {_HINT}": f"a sample that sums to {sum(_sample(p))!r}"
        for p in filter(can_cut, parameters)
    }


def of_gradient_values(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[str, object]:
    names = parameter_names(optimizer)
    totals = {names[id(p)]: sum(_gradient_sample(p)) for p in parameters}
    return {
        f"the gradient's values of {name} {_HINT}": f"a sample that sums to {total:.3g}"
        for name, total in totals.items()
    }


def gradients_differ(parameters: Sequence[Tensor], comm: Communicator) -> bool:
    """Collective. It allows for rounding, in which devices may differ, as when they clip."""
    samples = list(map(_gradient_sample, parameters))
    rows = [(sum(values), -sum(values), sum(map(abs, values))) for values in samples]
    found = torch.tensor(rows, dtype=torch.complex128, device="cpu")
    found = (found.real + found.imag).nan_to_num(math.inf, math.inf, -math.inf)
    dist.all_reduce(found, dist.ReduceOp.MAX, comm.host)
    highest, negated_lowest, size = found.unbind(1)
    return bool((highest + negated_lowest > _ROUNDING * size).any())  # never for NaN or inf


def _gradient_sample(parameter: Tensor) -> list[float]:
    grad = parameter.grad
    return _sample(grad) if grad is not None and can_cut(grad) else []


def _sample(tensor: Tensor) -> list[float]:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES + 1].tolist()


def _is_choice(value: object) -> bool:
    """Whether it is a word such as "strong_wolfe". A device or a path may differ by rank."""
    return isinstance(value, str) and not re.search(r"[:/\\.]", value)


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numeric, value))
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _plain(value: object, may_wait: bool) -> object:
    """With numbers for tensors, which would print rounded and with their rank's own device."""
    if isinstance(value, tuple | list):
        return tuple(_plain(each, may_wait) for each in value)
    if isinstance(value, Tensor):
        return value.item() if may_wait or value.is_cpu else f"a tensor on {value.device.type}"
    return value
