"""The update of an average, as a program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truestep.program import SHARED, Program
from truestep.trace import Graph


def fold_in(average: Any, param: Any, weight: Any) -> Any:
    """`average + weight * (param - average)`, exact where an infinity would make that NaN."""
    moved = torch.where((weight == 1) | (average == param), param, average.lerp(param, weight))
    return torch.where(weight == 0, average, moved)


@dataclass(frozen=True)
class Averaging:
    """The program that folds the slot "param" into `count` averages.

    Its names begin with `prefix`, so that several EMAs can join one step.
    """

    prefix: str
    count: int
    weights_on_device: bool

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        return _program(self, dtypes["param"], dtypes[f"{self.prefix}0"])

    def tensors(
        self, averages: Sequence[list[Tensor]], weights: Sequence[Any]
    ) -> dict[str, list[Tensor]]:
        tensors = {f"{self.prefix}{i}": own for i, own in enumerate(averages)}
        if self.weights_on_device:
            tensors |= {f"{self.prefix}{i}.weight": [w] for i, w in enumerate(weights)}
        return tensors

    def arguments(self, weights: Sequence[Any]) -> dict[str, float]:
        if self.weights_on_device:
            return {}
        return {f"{self.prefix}{i}.weight": weight for i, weight in enumerate(weights)}


@cache
def _program(averaging: Averaging, param_dtype: torch.dtype, dtype: torch.dtype) -> Program:
    graph = Graph()
    param = graph.tensor("param", param_dtype).to(dtype)
    stores = {}
    for name in (f"{averaging.prefix}{index}" for index in range(averaging.count)):
        if averaging.weights_on_device:
            weight = graph.tensor(f"{name}.weight", torch.float64, SHARED)
        else:
            weight = graph.number(f"{name}.weight")
        stores[name] = fold_in(graph.tensor(name, dtype), param, weight).node
    return graph.finish(stores)
