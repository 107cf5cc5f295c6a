"""What all ranks must agree on, in words that an error can show."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from truestep.engine import parameter_names, stepper_of
from truestep.errors import TruestepError
from truestep.ranks import Cut
from truestep.shard.partition import can_cut
from truestep.torch_internals.distributed import is_dtensor, is_flat_parameter

_SAMPLES = 16
_Number = int | float | Tensor


def require_shardable(optimizer: Optimizer) -> None:
    names = parameter_names(optimizer)
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            raise TruestepError(
                "A differentiable step cannot be sharded: autograd does not follow weights from "
                "rank to rank. Leave out ts.shard or differentiable=True."
            )
        for p in group["params"]:
            if is_dtensor(p):
                raise TruestepError(
                    f"{names[id(p)]} is a DTensor, so its state is sharded already, as under "
                    "FSDP2. Leave out ts.shard: ts.optim and ts.fuse take DTensors as they are."
                )
            if is_flat_parameter(p):
                raise TruestepError(
                    f"{names[id(p)]} belongs to FullyShardedDataParallel (FSDP1), which shards "
                    "the state itself. Leave out ts.shard, or use DistributedDataParallel."
                )


def of_parameters(optimizer: Optimizer) -> dict[str, object]:
    names, facts = parameter_names(optimizer), {}
    for number, group in enumerate(optimizer.param_groups):
        for place, p in enumerate(group["params"]):
            order = Cut.whole(p, 0).order if can_cut(p) else None
            layout = f" laid out as {order}" if order else ""
            where = f" at {place} in group {number}" if "param_names" in group else ""
            facts[names[id(p)]] = f"{p.dtype} {tuple(p.shape)} on {p.device.type}{layout}{where}"
    return dict(facts)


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
        if key in optimizer.defaults and _is_numeric(value)
    }


def of_options(optimizer: Optimizer) -> dict[str, object]:
    """An EMA on some ranks only would hold their shares, and the rest would never be averaged."""
    stepper = stepper_of(optimizer)
    assert stepper is not None
    return {
        "clip_grad_norm": stepper.clip_grad_norm,
        "the number of attached EMAs": len(stepper.riders),
    }


def of_counters(optimizer: Optimizer) -> str:
    """Enough to tell the checkpoints of one run apart."""
    steps = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    latest = max((float(s) for s in steps if isinstance(s, _Number) and _is_numeric(s)), default=0)
    return f"at step {latest:.0f}" if latest else "with no step count"


def of_weights(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[str, object]:
    """A few of each tensor's values. They differ if the model is not one model on all ranks."""
    names = parameter_names(optimizer) if parameters else {}
    return {
        f"the values of {names[id(p)]} (is the model under DDP?)": "a sample that sums to "
        + repr(sum(p.detach().reshape(-1)[:: p.numel() // _SAMPLES + 1].tolist()))
        for p in parameters
        if can_cut(p)
    }


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numeric, value))
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _plain(value: object) -> object:
    """A tensor prints rounded, and with its rank's own device."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor) else value
