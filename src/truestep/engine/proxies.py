"""The objects that training frameworks hand out in the place of an optimizer."""

from typing import Any

# They pass the real steps on, and swallow those that only accumulate gradients.
_PROXIES = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def behind_proxies(optimizer: Any) -> Any:
    """The optimizer that takes the steps. Anything that is no proxy comes back as it is."""
    while not _PROXIES.isdisjoint(cls.__name__ for cls in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer
