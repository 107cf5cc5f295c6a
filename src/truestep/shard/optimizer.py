"""`ts.shard`, and the methods that it gives an optimizer."""

import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from truestep.checkpoint import refuse_wrapped_share
from truestep.engine import stepper_of
from truestep.errors import TruestepError
from truestep.fuse import fuse
from truestep.optim import RuleOptimizer
from truestep.ranks import Communicator, Rendezvous
from truestep.shard import facts, state_dicts
from truestep.shard.sharing import Sharing
from truestep.torch_internals.dynamo import not_compiled

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def shard(
    optimizer: AnyOptimizer, process_group: "dist.ProcessGroup | None" = None
) -> AnyOptimizer:
    """Split an optimizer's state among the ranks of a process group (ZeRO-1). Call it on all.

    Every rank must have the same weights and gradients, as DistributedDataParallel gives them.
    Each updates its share and sends the new weights to the others, so the result is that of the
    unsharded optimizer. An optimizer that is not from `ts.optim` goes through `ts.fuse` first.

    Args:
        optimizer: It is changed in place and returned. Outside of torch.distributed, it is
            returned as it is.
        process_group: By default, all ranks.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, but got {type(optimizer).__name__}")
    if process_group is None and not (dist.is_available() and dist.is_initialized()):
        return optimizer
    group: Any = dist.group.WORLD if process_group is None else process_group
    if dist.get_rank(group) < 0:
        raise ValueError("This process is not a member of process_group.")
    if hasattr(type(optimizer), "_unsharded"):
        if _sharing(optimizer).comm.group is not group:
            raise TruestepError("This optimizer is sharded over another process group already.")
        return optimizer
    with Rendezvous(group, "ts.shard") as rendezvous:
        _refuse_wrappers(optimizer)
        refuse_wrapped_share(optimizer)
        facts.require_shardable(optimizer)
        rendezvous.require_same(
            {"the class": type(optimizer).__name__} | facts.of_parameters(optimizer)
        )
        if stepper_of(optimizer) is None:
            fuse(optimizer)
    devices = [p.device for each in optimizer.param_groups for p in each["params"]]
    sharing = Sharing(
        optimizer, Communicator.of(group, devices[0] if devices else torch.device("cpu"))
    )
    sharing.trim()
    optimizer._truestep.share = sharing  # type: ignore[attr-defined]
    base: Any = type(optimizer)
    optimizer.__class__ = _sharded_class(base)
    if patched := vars(optimizer).get("step"):  # A scheduler's patch calls the old class's step.
        step = _guarded(lambda _, *args, **kwargs: patched(*args, **kwargs))
        optimizer.step = MethodType(functools.wraps(patched)(step), optimizer)  # type: ignore[method-assign]
    return optimizer


def _sharing(optimizer: Any) -> Sharing:
    """A framework's proxy may be `self` in these methods, and passes this attribute on."""
    sharing: Sharing = optimizer._truestep.share
    return sharing


class _Methods:
    """What an optimizer gets. They are copied, since not every class can take a second base."""

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """On all ranks: gather the state in the host memory of rank `to`, or of all for None.

        `state_dict()` there gives the plain optimizer's dict, until the next step or load.
        """
        state_dicts.consolidate(_sharing(self), to)

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's dict, once `consolidate_state_dict` has gathered it here."""
        return state_dicts.consolidated(_sharing(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On all ranks: take the plain optimizer's dict, and keep this rank's share of it."""
        state_dicts.load(_sharing(self), state_dict)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TruestepError(
            "A sharded optimizer holds one rank's share, so it cannot be copied or pickled. Use "
            "ts.save, or consolidate_state_dict() and then state_dict()."
        )


@functools.cache
def _sharded_class(base: Any) -> Any:
    """It has its base's name, for checkpoints and profiles go by that."""
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["step"] = functools.wraps(base.step)(_guarded(base.step))
    members |= {"_unsharded": base, "__slots__": ()}
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        is_own = inspect.isfunction(method) and not method.__module__.startswith("truestep.")
        if is_own and not name.startswith("_") and not hasattr(Optimizer, name):
            members[name] = _on_whole_state(method)
    members |= dict(inspect.getmembers(_Methods, inspect.isfunction))
    return type(base)(base.__name__, (base,), members)


def _guarded(step: Callable[..., Any]) -> Callable[..., Any]:
    @not_compiled
    def guarded_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        sharing = _sharing(self)
        is_watched = _extends_a_built_in_step(type(sharing.optimizer))  # type: ignore[arg-type]
        with sharing.stepping(), _watching_state(sharing) if is_watched else nullcontext():
            return step(self, *args, **kwargs)

    return guarded_step


@functools.cache
def _extends_a_built_in_step(sharded: Any) -> bool:
    own = inspect.unwrap(RuleOptimizer.step)
    return issubclass(sharded, RuleOptimizer) and inspect.unwrap(sharded.step) is not own


@contextmanager
def _watching_state(sharing: Sharing) -> Iterator[None]:
    """Code around `super().step()` is not recorded, and would take pieces for whole tensors."""
    optimizer = sharing.optimizer
    if sharing.holdings.division.replicated_because or isinstance(optimizer.state, _GatheredOnUse):
        yield
        return
    lazy = _GatheredOnUse(sharing, optimizer.state, f"{type(optimizer).__name__}.step()")
    lazy.stays_because = "its step reads the state outside of super().step()"
    vars(optimizer)["state"], sharing.around_built_in = lazy, lazy.aside
    try:
        yield
    finally:
        lazy.withdraw()
        sharing.around_built_in = nullcontext


def _on_whole_state(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method such as a schedule-free optimizer's `eval()` is written for the whole state."""

    @functools.wraps(method)
    def with_whole_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        sharing = _sharing(self)
        optimizer = sharing.optimizer
        if sharing.is_raw:
            return method(self, *args, **kwargs)
        state = optimizer.state
        lazy = _GatheredOnUse(sharing, state, f"{type(optimizer).__name__}.{method.__name__}()")
        try:
            if sharing.takes_pieces and "state" in vars(optimizer):
                vars(optimizer)["state"] = lazy
            else:
                lazy.gather()
            with sharing.raw():
                return method(self, *args, **kwargs)
        finally:
            lazy.withdraw()
            if lazy.is_gathered:
                sharing.trim()

    return with_whole_state


class _GatheredOnUse(MutableMapping[Any, Any]):
    """Stands in for `optimizer.state`, so that a method that never looks at it costs nothing."""

    def __init__(self, sharing: Sharing, state: Any, call: str) -> None:
        self._sharing, self._state, self._call = sharing, state, call
        self.is_gathered = False
        self.stays_because = ""  # why the state, once gathered, is not cut again

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.withdraw()
        try:
            yield
        finally:
            if not self.is_gathered:
                vars(self._sharing.optimizer)["state"] = self

    def withdraw(self) -> None:
        if vars(self._sharing.optimizer).get("state") is self:
            vars(self._sharing.optimizer)["state"] = self._state

    def gather(self) -> Any:
        self.withdraw()
        if not self.is_gathered and self._sharing.holdings.has_pieces():
            self._sharing.require_intact()
            with Rendezvous(
                self._sharing.comm.group, self._call, "It reads sharded state."
            ) as rendezvous:
                rendezvous.require_same({})
        if not self.is_gathered:
            self.is_gathered = True
            self._sharing.gather()
            if self.stays_because:
                self._sharing.stay_whole(self.stays_because)
        return self._state

    def __getitem__(self, key: Any) -> Any:
        return self.gather()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.gather()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.gather()[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._state

    def get(self, key: Any, default: Any = None) -> Any:
        return self.gather().get(key, default)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.gather())

    def __len__(self) -> int:
        return len(self._state)


def _refuse_wrappers(optimizer: Optimizer) -> None:
    names = {cls.__name__ for cls in type(optimizer).__mro__}
    for name in names & {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}:
        raise TruestepError(f"This is a framework's {name}; call ts.shard before handing it over.")
    for name in names & {"ZeroRedundancyOptimizer", "OSS"}:
        raise TruestepError(f"{name} is sharded already; pass the plain optimizer to ts.shard.")
