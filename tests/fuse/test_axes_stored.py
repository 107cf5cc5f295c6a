"""Fused steps with rows and columns, whose state is sharded or kept in fewer bits."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import truestep as ts
from benchmarks import census
from tests.fuse.twins import assert_alike, params_of, weights
from tests.sameness import set_gradients
from tests.shard.pool import on_ranks
from tests.shard.runs import whole_state

pytestmark = pytest.mark.slow

SHAPES = [(12, 12), (70, 64), (1, 9), (9, 1), (4, 4, 3, 3), (40,)]
PUBLIC = [
    *("torch.optim.Adafactor", "came_pytorch.CAME", "transformers.optimization.Adafactor"),
    *(f"pytorch_optimizer.{name}" for name in ("AdamP", "Nero", "RACS", "ROSE", "SM3", "TAM")),
]


def factory(name):
    package = name.rpartition(".")[0]
    options = {"lr": 0.01} if "CAME" in name else {}
    return census.factory(census.classes([package])[name], **options)


def start(dtype=torch.float64):
    return [torch.nn.Parameter(p.detach() + 0.1) for p in weights(dtype, SHAPES)]


def train(optimizer, steps):
    params, whole = params_of(optimizer), start(params_of(optimizer)[0].dtype)
    for step in steps:
        set_gradients(whole, step)
        for p, grad in zip(params, (each.grad for each in whole)):
            if isinstance(p, DTensor):
                grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            p.grad = grad
        optimizer.step()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in params]


@pytest.mark.parametrize("name", PUBLIC)
@on_ranks(3)
def test_even_shares_from_the_start_and_after_a_load(group, name):
    make, plain = factory(name), factory(name)(start())
    sharded = ts.shard(ts.fuse(make(start()), strict=True), group)
    assert_alike(train(sharded, range(2)), train(plain, range(2)), 1e-11)

    resumed = ts.shard(ts.fuse(make(params_of(sharded)), strict=True), group)
    resumed.load_state_dict(copy.deepcopy(whole_state(sharded)))
    assert_alike(train(resumed, range(2, 4)), train(plain, range(2, 4)), 1e-11)
    torch.testing.assert_close(whole_state(resumed)["state"], plain.state_dict()["state"])
    assert "even shares" in str(ts.explain(resumed))


@pytest.mark.parametrize("name", PUBLIC)
@on_ranks(3)
def test_dtensors(group, name):
    mesh = DeviceMesh.from_group(group, "cpu")
    spread = [distribute_tensor(p.detach(), mesh, [Shard(0)], src_data_rank=None) for p in start()]
    optimizer = ts.fuse(factory(name)(list(map(torch.nn.Parameter, spread))), strict=True)
    assert_alike(train(optimizer, range(3)), train(factory(name)(start()), range(3)), 1e-11)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    "make",
    [
        lambda params: factory("came_pytorch.CAME")(params),
        lambda params: factory("pytorch_optimizer.AdamP")(params),
        partial(torch.optim.AdamW, fused=True),
    ],
    ids=["CAME", "AdamP", "fused=True"],
)
def test_state_in_fewer_bits(make, state_dtype):
    plain = make(start(torch.float32))
    small = ts.fuse(make(start(torch.float32)), strict=True, state_dtype=state_dtype)
    for found, expected, first in zip(train(small, range(5)), train(plain, range(5)), start()):
        assert (found - expected).norm() <= 0.05 * (expected - first).norm()
    sizes = [sum(map(torch.Tensor.element_size, large_tensors(each))) for each in (small, plain)]
    assert sizes[0] == sizes[1] // (4 if state_dtype == "int8" else 2)


def large_tensors(optimizer):
    entries = optimizer.state_dict()["state"][1].values()
    return [entry for entry in entries if torch.is_tensor(entry) and entry.numel() == 70 * 64]
