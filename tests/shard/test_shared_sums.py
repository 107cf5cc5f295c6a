"""A user's sums over all parameters count each element once, wherever it lies."""

import warnings

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import truestep as ts
from tests.sameness import parameters
from tests.shard.pool import on_ranks, quick_only

SHAPES = [(31, 23), (9, 9), (5, 3, 17), (450,), (2,)]


class Centred(ts.optim.RuleOptimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1}, **options)

    @staticmethod
    def initial_state(param):
        return {"total": torch.zeros_like(param)}

    @staticmethod
    def rule(param, grad, state, shared, *, lr):
        total = state["total"] = state["total"] + grad
        mean = shared.sum("sum", total) / shared.sum("count", param.numel())
        return param - lr * (total - mean) / shared.max("largest", total) / shared.sum("tensors", 1)


class Untraceable(Centred):
    @staticmethod
    def rule(param, grad, state, shared, *, lr):
        return Centred.rule(param, grad.cumsum(0), state, shared, lr=lr)


def in_the_loop(kind, **options):
    return lambda params: kind(params, foreach=False, fused=False, **options)


MAKERS = {
    "traced": Centred,
    "untraceable": Untraceable,
    "loop": in_the_loop(Centred),
    "Adafactor's loop": in_the_loop(ts.optim.Adafactor),
    "Prodigy's loop": in_the_loop(ts.optim.Prodigy, d0=0.01, slice_p=3),
}


def trained(make, place=lambda tensor: tensor):
    params = [torch.nn.Parameter(place(value)) for value in parameters(torch.float64, SHAPES)]
    optimizer = make(params)
    for step in range(3):
        for param, grad in zip(params, parameters(torch.float64, SHAPES, seed=step + 1)):
            param.grad = place(grad + 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ts.TruestepWarning)
            optimizer.step()
    return params


@pytest.mark.parametrize("name", quick_only(MAKERS, "traced", "untraceable"))
@on_ranks(3)
def test_under_shard(group, name):
    found = trained(lambda params: ts.shard(MAKERS[name](params), group))
    torch.testing.assert_close(found, trained(MAKERS[name]), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", quick_only(MAKERS, "traced"))
@on_ranks(3)
def test_on_dtensors(group, name):
    mesh = DeviceMesh.from_group(group, "cpu")
    found = trained(
        MAKERS[name], lambda t: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None)
    )
    whole = [param.full_tensor() for param in found]
    torch.testing.assert_close(whole, trained(MAKERS[name]), rtol=1e-12, atol=1e-12)
