"""Catching activation checkpointing when it would recompute from a weight that has been stepped.

A weight's gradient is complete once backward has passed its last differentiable use. An earlier
layer may still use it without a gradient, as in `weight.detach()`. If checkpointing recomputes that
layer, nothing in the graph shows this, and it would read the new values unnoticed. So until
backward ends, a stepped parameter has a class that watches for it.

A recomputation may also pass a stepped weight harmlessly, such as the bias that ends its segment.
What it computes from that is watched in the same way, and only a result without a gradient is
refused: any other that reached the loss would have kept the weight's gradient incomplete.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from truestep.engine import name_in
from truestep.errors import TruestepError
from truestep.torch_internals.autograd import is_recomputing, tensors_in, without_subclasses

_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "equal", "allclose"}

_names: dict[int, Any] = {}  # for each marked tensor, by its id: a function that names the weight


class _Watched:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclasses():
            result = func(*args, **(kwargs or {}))
            if not is_recomputing():
                return result
            sources = [t for t in tensors_in((args, kwargs)) if isinstance(t, _Watched)]
            name, results = _names.get(id(sources[0]), lambda: "a weight"), tensors_in(result)
            if func.__name__ in _READS or not all(each.requires_grad for each in results):
                raise TruestepError(
                    f"Activation checkpointing is recomputing a layer that uses {name()} without "
                    "a gradient, but that has been stepped already. Pass the layer a copy made "
                    "with .detach().clone(), or leave it out of the checkpoint."
                )
        for each in results:
            if type(each) is Tensor:
                each.__class__, _names[id(each)] = _Derived, name
        return result


class _Stepped(_Watched, Parameter):
    pass


class _Derived(_Watched, Tensor):
    pass


class Marks:
    """The stepped parameters of one optimizer, during one call of backward."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._marked: list[Tensor] = []

    def mark(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if type(parameter) is Parameter:
                self._marked.append(parameter)
                _names[id(parameter)] = partial(name_in, self._optimizer, parameter)
                parameter.__class__ = _Stepped

    def clear(self) -> None:
        for parameter in self._marked:
            parameter.__class__ = Parameter
        self._marked.clear()
        _names.clear()
