"""The whole state for an optimizer's own code outside of a recorded step, if that code reads it."""

import functools
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from typing import Any

from truestep.checkpoint import share_of
from truestep.ranks import Rendezvous
from truestep.shard import entries
from truestep.shard.sharding import Sharding


def with_whole_state(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that expects the whole state, such as a schedule-free optimizer's `eval()`."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        sharding: Any = share_of(self)
        optimizer = sharding.optimizer
        if sharding.is_raw or sharding.is_stepping:
            return method(self, *args, **kwargs)
        proxy = _StateProxy(sharding, f"{type(optimizer).__name__}.{method.__name__}()")
        try:
            if len(entries.tables(optimizer)) == 1 and "state" in vars(optimizer):
                proxy.install()
            else:  # The proxy would not see the method reach an inner optimizer's state.
                proxy.gather()
            with sharding.raw():
                return method(self, *args, **kwargs)
        finally:
            proxy.uninstall()
            if proxy.is_gathered:
                sharding.keep_own_share()

    return wrapper


@contextmanager
def replicating_if_read(sharding: Sharding) -> Iterator[None]:
    """Around the step of a built-in's subclass. If its own code reads the state, stop sharding."""
    optimizer = sharding.optimizer
    if sharding.state.partition.replicated_because or isinstance(optimizer.state, _StateProxy):
        yield
        return
    reason = "its step reads the state outside of super().step()"
    proxy = _StateProxy(sharding, f"{type(optimizer).__name__}.step()", replicate_because=reason)
    proxy.install()
    sharding.around_built_in = proxy.suspended
    try:
        yield
    finally:
        proxy.uninstall()
        sharding.around_built_in = nullcontext


class _StateProxy(MutableMapping[Any, Any]):
    """Takes the place of `optimizer.state` until it is first read, and then gathers the state."""

    def __init__(self, sharding: Sharding, call: str, replicate_because: str = "") -> None:
        self._sharding, self._state = sharding, sharding.optimizer.state
        self._call, self._replicate_because = call, replicate_because
        self.is_gathered = False

    def install(self) -> None:
        vars(self._sharding.optimizer)["state"] = self

    def uninstall(self) -> None:
        if vars(self._sharding.optimizer).get("state") is self:
            vars(self._sharding.optimizer)["state"] = self._state

    @contextmanager
    def suspended(self) -> Iterator[None]:
        was_installed = vars(self._sharding.optimizer).get("state") is self
        self.uninstall()
        try:
            yield
        finally:
            if was_installed and not self.is_gathered:
                self.install()

    def gather(self) -> Any:
        sharding = self._sharding
        self.uninstall()
        if self.is_gathered:
            return self._state
        if sharding.state.has_pieces():
            with Rendezvous(sharding.comm.group, self._call, "It reads sharded state.") as ranks:
                sharding.comm.require_idle(self._call)
                sharding.prepare_to_read()
                ranks.require_same(sharding.state.describe_pieces())
        self.is_gathered = True
        sharding.gather()
        if self._replicate_because:
            sharding.stay_replicated(self._replicate_because)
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
