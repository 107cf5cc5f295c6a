"""The objects that training frameworks hand out in the place of an optimizer."""

from typing import Any

from torch.optim import Optimizer

# They pass the real steps on, and swallow those that only accumulate gradients.
_PROXIES = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def behind_proxies(optimizer: Any) -> Any:
    """The optimizer that takes the steps. Anything that is no proxy comes back as it is."""
    while not _PROXIES.isdisjoint(cls.__name__ for cls in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer, and those that it wraps at any depth (Lookahead, SAM, a framework's proxy)."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and inner not in found:
                    found.append(inner)
    return found
