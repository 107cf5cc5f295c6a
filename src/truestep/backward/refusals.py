"""What cannot be stepped inside backward, found before anything changes."""

import gc
import math
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from truestep.backward.memory import Memory
from truestep.engine import Stepper, behind_proxies, name_in, stepper_of, takes_own_step
from truestep.errors import TruestepError
from truestep.torch_internals.autograd import factors_near, scale_of
from truestep.torch_internals.distributed import is_flat_parameter

_PLAIN_WAY = "Use backward() and step()"

_claimed: set[int] = set()  # the ids of the parameters of all open blocks
_instances: dict[type, tuple[object, list["weakref.ref[Any]"]]] = {}


def refusal(reason: str, advice: str = _PLAIN_WAY) -> TruestepError:
    return TruestepError(f"Cannot step in backward: {reason}. {advice}.")


def checked_stepper(optimizer: Optimizer, grad_norm: object) -> Stepper:
    """The optimizer's stepper, unless its class or its options rule such a step out."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"ts.step_in_backward takes a torch.optim.Optimizer, not {name}.")
    if behind_proxies(optimizer) is not optimizer:
        raise refusal(
            f"{name} is a framework's proxy, which decides by itself when to step",
            "Pass the optimizer inside it, and only in the iterations that take a step",
        )
    stepper = stepper_of(optimizer)
    if stepper is None:
        raise refusal(
            f"{name} does not run through truestep",
            "Pass it to ts.fuse first, or use an optimizer of ts.optim",
        )
    if stepper.share is not None:
        raise refusal("ts.shard needs the gradients of all ranks, averaged, before it steps")
    if not takes_own_step(optimizer):
        raise refusal(
            f"{name}.step has been overridden or replaced, and that code would not run",
            f"{_PLAIN_WAY}, or move the code into step hooks",
        )
    if stepper.skip_nonfinite:
        raise refusal("skip_nonfinite has to see all gradients before the first weight changes")
    if grad_norm is None and stepper.clip_grad_norm not in (None, math.inf):
        raise refusal(
            "clip_grad_norm needs the norm of all gradients before the first weight changes",
            "Pass grad_norm= to clip by a norm that is known: the last step's is "
            "optimizer.grad_norm, and 0.0 leaves the first step unclipped",
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise refusal("a differentiable step keeps every gradient in its graph")
    return stepper


@contextmanager
def claiming(optimizer: Optimizer, parameters: list[Tensor]) -> Iterator[None]:
    """The first block to step a parameter frees its gradient, so no other may have it."""
    for parameter in parameters if _claimed else ():
        if id(parameter) in _claimed:
            raise refusal(f"{name_in(optimizer, parameter)} is in another open step_in_backward")
    ids = set(map(id, parameters))
    try:
        _claimed.update(ids)
        yield
    finally:
        _claimed.difference_update(ids)


def check_parameters(optimizer: Optimizer, parameters: list[Tensor], memory: Memory) -> None:
    for parameter in filter(is_flat_parameter, parameters) if _is_distributed() else ():
        raise refusal(
            f"{name_in(optimizer, parameter)} belongs to FullyShardedDataParallel (FSDP1), which "
            "reduces a gradient after autograd has reported it complete",
            "Use torch.distributed.fsdp.fully_shard",
        )
    refuse_ddp(optimizer, parameters, memory)


def refuse_ddp(optimizer: Optimizer, parameters: list[Tensor], memory: Memory) -> None:
    wrappers = _live(DistributedDataParallel) if _is_distributed() else []
    key = (tuple(map(weakref.ref, wrappers)), len(parameters))
    if not wrappers or key in memory.passed:
        return
    if _wrapped(wrappers, parameters):
        del wrappers
        gc.collect()  # a wrapper that has been dropped may only be waiting for this
        for parameter in _wrapped(_live(DistributedDataParallel), parameters):
            raise refusal(
                f"{name_in(optimizer, parameter)} belongs to DistributedDataParallel, which has "
                "averaged the gradients only when backward ends, and keeps a copy of them all",
                f"{_PLAIN_WAY}, or torch.distributed.fsdp.fully_shard in the place of DDP",
            )
    memory.passed.add(key)


def _wrapped(wrappers: list[Any], parameters: list[Tensor]) -> list[Tensor]:
    built = [wrapper for wrapper in wrappers if "reducer" in vars(wrapper)]
    ids = {id(p) for wrapper in built for p in wrapper.parameters()}
    return [parameter for parameter in parameters if id(parameter) in ids]


def check_backward(losses: Any, create_graph: bool) -> None:
    if create_graph:
        raise refusal("create_graph=True keeps a graph of weights that the step overwrites")
    scales = [scale for each in _live(GradScaler) if (scale := scale_of(each)) is not None]
    for factor in factors_near(losses) if scales else ():
        if any(factor is scale or _is_copy(factor, scale) for scale in scales):
            raise refusal(
                "a GradScaler has scaled this loss, and has to check all gradients before the "
                "first weight changes",
                "Use scaler.step(optimizer), or train in bfloat16, which needs no scaler",
            )


def _is_copy(factor: Tensor, scale: Tensor) -> bool:
    """The scaler copies its scale to scale several losses, or one on another device."""
    return factor.dtype == scale.dtype and torch.equal(factor, scale.to(factor.device))


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _live(kind: type) -> list[Any]:
    """The instances of a class. Neither DDP nor a scaler leaves a mark on what it serves.

    The search goes through the whole heap. Each instance holds a reference to its class, so it is
    repeated only when the number of such references has changed, or an instance has died.
    """
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    counts = list(map(sys.getrefcount, kinds))
    known, references = _instances.get(kind, (None, []))
    found = [reference() for reference in references]
    if counts != known or None in found:
        found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
        _instances[kind] = counts, list(map(weakref.ref, found))
    return found
