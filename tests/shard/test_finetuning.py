"""Fingerprints, grown tensors and inner optimizers, saved on some ranks and loaded on others."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

import truestep as ts
from tests.checkpoint.test_finetuning import Words
from tests.checkpoint.test_objects import Sharing, galore
from tests.shard.pool import run
from tests.shard.runs import assert_same, whole_state

OPTIMIZERS = {
    "masters": lambda model: ts.optim.AdamW(model.bfloat16().parameters(), master_weights=True),
    "fsdp": lambda model: ts.optim.Adagrad(model.parameters(), initial_accumulator_value=0.2),
    "inner": lambda model: Sharing(model.parameters()),
    "objects": galore,
}


def build(name, rows, group=None):
    torch.manual_seed(rows)
    model = Words(rows, 17)
    model.mix.weight.requires_grad_(False).copy_(torch.arange(16).view(4, 4))
    if group and name == "fsdp":
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer = OPTIMIZERS[name](model)
    ema = ts.EMA(model, 0.5).attach(optimizer)
    if group and name != "fsdp":
        ts.shard(optimizer, group)
    return {"model": model, "optimizer": optimizer, "ema": ema}


def go(things, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in (p for p in things["model"].parameters() if p.requires_grad):
            grad = torch.randn(p.shape, generator=generator).to(p.dtype)
            is_split = isinstance(p, DTensor)
            p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if is_split else grad
        things["optimizer"].step()
    return things


def save(group, name, folder):
    ts.save(folder, go(build(name, 41, group), range(2)), trainable_only=True)


def resume(group, name, folder):
    rows = 41 if name == "objects" else 58
    ts.load(folder, sharded := build(name, rows, group), grow=True)
    ts.save(own := f"{folder}-{group.rank()}", go(build(name, 41), range(2)))
    ts.load(own, plain := build(name, rows), grow=True)
    states = [
        [things["model"].state_dict(), dict(things["ema"].state_dict())]
        + [whole_state(things["optimizer"])["state"]] * (name != "objects")
        for things in (go(sharded, range(2, 4)), go(plain, range(2, 4)))
    ]
    assert_same(*tree_map_only(DTensor, DTensor.full_tensor, states), exact=name != "inner")

    sharded["model"].mix.weight.data.mul_(2)
    with pytest.raises(ts.TruestepError, match=r"mix\.weight: was frozen"):
        ts.load(folder, sharded, grow=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_saved_on_two_ranks_and_grown_on_three(tmp_path, name):
    run(save, 2, name, tmp_path / "run")
    run(resume, 3, name, tmp_path / "run")
