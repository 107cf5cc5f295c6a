"""Questions about any torch optimizer: its wrappers, its gradients, and its parameters' names."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial, wraps
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.engine.engine import Engine
from truestep.engine.job import Job, Stepped
from truestep.engine.survey import prefetch_gradients
from truestep.program import Builder, Built, Program

_grad = attrgetter("grad")

# What training frameworks hand out in the place of an optimizer. They pass the real steps on, and
# swallow those that only accumulate gradients.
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


def around_closures(
    args: Iterable[Any], kwargs: dict[str, Any], context: Callable[[], AbstractContextManager[Any]]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A step's arguments, with each closure to be called in a new `context()`.

    An object that can be called, such as a model, stays as it is: the step may need its attributes.
    """

    def wrapped(argument: Any) -> Any:
        if not (inspect.isroutine(argument) or isinstance(argument, partial)):
            return argument

        @wraps(argument)
        def closure(*args: Any, **kwargs: Any) -> Any:
            with context():
                return argument(*args, **kwargs)

        return closure

    return tuple(map(wrapped, args)), {name: wrapped(each) for name, each in kwargs.items()}


def stepped_groups(optimizer: Optimizer) -> list[Stepped]:
    return [with_gradients(group["params"]) for group in optimizer.param_groups]


def with_gradients(parameters: Iterable[torch.Tensor]) -> Stepped:
    """Those that have a gradient, and their gradients, in new lists."""
    parameters = list(parameters)
    prefetch_gradients(parameters)
    gradients = list(map(_grad, parameters))
    if all(map(is_not, gradients, repeat(None))):
        return parameters, gradients
    has = list(map(is_not, gradients, repeat(None)))
    return list(compress(parameters, has)), list(compress(gradients, has))


def parameter_names(optimizer: Optimizer) -> dict[int, str]:
    """By `id`: each parameter's name where the optimizer was given names, or else its place."""
    names: dict[int, str] = {}
    for g, group in enumerate(optimizer.param_groups):
        given = group.get("param_names") or ()
        for p, parameter in enumerate(group["params"]):
            place = given[p] if p < len(given) else f"param_groups[{g}]['params'][{p}]"
            names.setdefault(id(parameter), place)
    return names


def name_in(optimizer: Optimizer, tensor: torch.Tensor) -> str:
    """A parameter's name, for an error."""
    return parameter_names(optimizer).get(id(tensor), f"a tensor of shape {tuple(tensor.shape)}")


def refuse_aliases(
    optimizer: Optimizer, parameters: list[torch.Tensor], engine: Engine | None = None
) -> None:
    """Raise, naming both, if two of these parameters share memory."""
    if parameters:
        job = Job(Built(_rewriting, ("param",)), {"param": parameters}, backend="loop")
        (engine or Engine()).prepare([job], partial(name_in, optimizer))


def _rewriting(dtype: torch.dtype) -> Program:
    """Checked, and never run."""
    builder = Builder()
    builder.declare("param", dtype)
    return builder.finish({"param": builder.constant(0)})
