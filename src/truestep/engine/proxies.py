"""The objects that training frameworks hand out in the place of an optimizer."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

# They pass the real steps on, and swallow those that only accumulate gradients.
_PROXIES = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}
_HOLDERS = (Optimizer, dict, list, tuple, deque)


def behind_proxies(optimizer: Any) -> Any:
    """The optimizer that takes the steps. Anything that is no proxy comes back as it is."""
    while not _PROXIES.isdisjoint(cls.__name__ for cls in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it holds, as Lookahead does; in containers too."""
    found: list[Any] = [optimizer]
    seen = {id(optimizer)}
    for holder in found:
        items: Iterable[Any]
        if isinstance(holder, Optimizer):
            items = [v for name, v in vars(holder).items() if name not in ("state", "param_groups")]
        else:
            items = holder.values() if isinstance(holder, dict) else holder
        for item in items:
            if isinstance(item, _HOLDERS) and id(item) not in seen:
                seen.add(id(item))
                found.append(item)
    return [holder for holder in found if isinstance(holder, Optimizer)]
