"""What all ranks must agree on, in words that an error can show."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from truestep.engine import parameter_names, stepper_of
from truestep.ranks import Cut
from truestep.shard.partition import can_cut

_SAMPLES = 16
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


def of_groups(optimizer: Optimizer) -> dict[str, object]:
    """Each piece is updated with its owner's learning rate, so they had better be the same."""
    return {
        f"{key} of group {number}": _plain(value)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key in optimizer.defaults and (isinstance(value, str) or _is_numeric(value))
    }


def of_options(optimizer: Optimizer) -> dict[str, object]:
    """Each rank averages only its own share, so all must have the same EMAs."""
    stepper = stepper_of(optimizer)
    assert stepper is not None
    return {
        "clip_grad_norm": stepper.clip_grad_norm,
        "the number of attached EMAs": len(stepper.extensions),
    } | {
        f"attached EMA {i}": extension.describe() for i, extension in enumerate(stepper.extensions)
    }


def of_counters(optimizer: Optimizer) -> str:
    """Enough to tell the checkpoints of one run apart."""
    steps = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    latest = max((float(s) for s in steps if isinstance(s, _Number) and _is_numeric(s)), default=0)
    return f"at step {latest:.0f}" if latest else "with no step count"


def of_values(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[str, object]:
    """Samples of weights and gradients. They differ unless the model is one on all ranks."""
    names = parameter_names(optimizer) if parameters else {}
    facts: dict[str, object] = {}
    for p in filter(can_cut, parameters):
        name = f"{names[id(p)]} (is the model under DDP?)"
        facts[f"the values of {name}"] = f"a sample that sums to {_sample(p)!r}"
        if p.grad is not None and can_cut(p.grad):
            # Unlike devices may round the same gradients differently, as when they clip them.
            facts[f"the gradient's values of {name}"] = (
                f"a sample that sums to {_sample(p.grad):.3g}"
            )
    return facts


def _sample(tensor: Tensor) -> float:
    values: list[float] = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES + 1].tolist()
    return sum(values)


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numeric, value))
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _plain(value: object) -> object:
    """A tensor prints rounded, and with its rank's own device."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) else value
