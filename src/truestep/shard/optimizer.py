"""`ts.shard`, and the methods that it gives an optimizer."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.algorithms import JoinHook
from torch.optim import Optimizer

from truestep import signals
from truestep.checkpoint import refuse_wrapped_share, share_of
from truestep.engine import (
    around_closures,
    behind_proxies,
    forwarding,
    is_own_step,
    keep_watching,
    one_for_each_class,
    stepper_of,
    unwatched,
)
from truestep.errors import TruestepError
from truestep.fuse import fuse
from truestep.optim import RuleOptimizer
from truestep.ranks import Communicator, Rendezvous
from truestep.shard import facts, joining, state_dicts
from truestep.shard.gather_on_use import replicating_if_read, with_whole_state
from truestep.shard.sharding import Sharding, require_shardable
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.step_hooks import as_schedulers_wrapper, is_schedulers_wrapper

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def shard(
    optimizer: AnyOptimizer, process_group: "dist.ProcessGroup | None" = None
) -> AnyOptimizer:
    """Split an optimizer's state among the ranks of a data-parallel job (ZeRO-1).

    Call it on all ranks. They must have the same weights and gradients, as DistributedDataParallel
    gives them. Each updates its share and sends the new weights to the others, so the result is
    that of the unsharded optimizer. One that is not from `ts.optim` goes through `ts.fuse` first.

    Args:
        optimizer: It is changed in place and returned. Outside of torch.distributed, it is
            returned as it is.
        process_group: By default, all ranks.

    Example:
        >>> model = nn.Linear(4, 2)  # inside DistributedDataParallel, under torchrun
        >>> optimizer = ts.shard(ts.optim.AdamW(model.parameters()))
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"ts.shard takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if process_group is None and not (dist.is_available() and dist.is_initialized()):
        return optimizer
    group: Any = dist.group.WORLD if process_group is None else process_group
    if dist.get_rank(group) < 0:
        raise ValueError("This process is not a member of process_group; call ts.shard on those.")
    if (present := share_of(optimizer)) and present.optimizer is behind_proxies(optimizer):
        if present.comm.group is not group:
            raise TruestepError(
                "This optimizer is sharded over another process group already. To change groups, "
                "ts.save it, and ts.load it into a new optimizer."
            )
        return optimizer
    with Rendezvous(group, "ts.shard") as ranks:
        _refuse_wrappers(optimizer)
        require_shardable(optimizer)
        ranks.require_same({"the class": type(optimizer).__name__} | facts.of_parameters(optimizer))
        if stepper_of(optimizer) is None:
            fuse(optimizer)
        ranks.exchange()  # Connecting cannot be given up, so no rank may have failed.
        comm = Communicator.of(group).with_host(ranks.unused_prefix)
    sharding = Sharding(optimizer, comm)
    sharding.keep_own_share()
    optimizer._truestep.share = sharding  # type: ignore[attr-defined]
    _give_sharded_methods(optimizer)
    joining.follow_joins()
    return optimizer


def _give_sharded_methods(optimizer: Any) -> None:
    base = type(optimizer)
    optimizer.__class__ = _sharded_class(base)
    keep_watching(optimizer)
    patched: Any = vars(optimizer).get("step")  # It calls the old class's step.
    if is_schedulers_wrapper(patched) and unwatched(patched.__wrapped__) is base.step:
        optimizer.step = as_schedulers_wrapper(type(optimizer).step, weakref.ref(optimizer))
    elif patched is not None:
        step = _sharded_step(lambda _, *args, **kwargs: patched(*args, **kwargs), patched)
        optimizer.step = MethodType(step, optimizer)


def _refuse_wrappers(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if behind_proxies(optimizer) is not optimizer:
        raise TruestepError(f"{name} is a framework's proxy; call ts.shard before handing it over.")
    if {cls.__name__ for cls in type(optimizer).__mro__} & {"ZeroRedundancyOptimizer", "OSS"}:
        raise TruestepError(f"{name} is sharded already; pass the plain optimizer to ts.shard.")
    refuse_wrapped_share(optimizer)


def _sharding(optimizer: Any) -> Sharding:
    """A framework's proxy may be `self` in the methods, and passes this attribute on."""
    sharding: Sharding = optimizer._truestep.share
    return sharding


class _Methods:
    """The methods that are copied into a sharded class. Not every class can take a second base."""

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """On all ranks: gather the state in the host memory of rank `to`, or of all for None.

        `state_dict()` there gives the plain optimizer's dict, until the next step or load.
        """
        state_dicts.consolidate(_sharding(self), to)

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's dict, once `consolidate_state_dict` has gathered it here."""
        return state_dicts.consolidated(_sharding(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On all ranks: take the plain optimizer's dict, and keep this rank's share of it."""
        state_dicts.load(_sharding(self), state_dict)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """It may be listed in a `Join`. Listed or not, a rank without inputs follows its steps."""
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return joining.device_of(_sharding(self))

    @property
    def join_process_group(self) -> Any:
        return _sharding(self).comm.group

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TruestepError(
            "A sharded optimizer holds one rank's share, so it cannot be copied or pickled. Use "
            "ts.save, or consolidate_state_dict() and then state_dict()."
        )


@one_for_each_class
def _sharded_class(base: Any) -> Any:
    """It has its base's name, because checkpoints and profiles go by that."""
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["step"] = _sharded_step(base.step, base.step)
    members |= {"_unsharded": base, "__slots__": ()}
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        is_own = inspect.isfunction(method) and not method.__module__.startswith("truestep.")
        if is_own and not name.startswith("_") and not hasattr(Optimizer, name):
            members[name] = with_whole_state(method)
    members |= {k: v for k, v in vars(_Methods).items() if isinstance(v, FunctionType | property)}
    return type(base)(base.__name__, (base,), members)


def _sharded_step(step: Callable[..., Any], wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """`step` as a sharded step. `wrapped` is the function behind it, and may be bound."""
    is_ours = is_own_step(wrapped)

    @not_compiled
    def sharded_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        sharding = _sharding(self)
        may_read = not is_ours and isinstance(self, RuleOptimizer)
        channel = None if sharding.is_stepping else joining.channels.get(sharding.comm.group)
        with signals.held(), sharding.stepping():
            args, kwargs = around_closures(args, kwargs, sharding.paused)
            if channel:
                args, kwargs = channel.announcing(sharding, (args, kwargs))
            with replicating_if_read(sharding) if may_read else nullcontext():
                return step(self, *args, **kwargs)

    return forwarding(functools.wraps(wrapped)(sharded_step))
