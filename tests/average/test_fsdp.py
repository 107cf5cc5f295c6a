from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import truestep as ts


def make():
    torch.manual_seed(0)
    narrow = nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 5))  # One rank gets an empty shard.
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 5), narrow, nn.Linear(5, 7))
    model[3].weight = model[0].weight
    return model


def whole(named):
    return {name: tensor.full_tensor() for name, tensor in named.items()}


def on_each_rank(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 60))
    plain, model, mesh = make(), ts.move(make(), "meta"), init_device_mesh("cpu", (2,))
    fully_shard(model[2], mesh=mesh)
    fully_shard(model, mesh=mesh)
    model[1].bias.note = "kept"
    ts.materialize(model, "cpu")
    assert ts.ties(model) == ts.ties(plain) and model[1].bias.note == "kept"
    with torch.no_grad():
        for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            mine.copy_(dist.tensor.distribute_tensor(theirs, mesh, mine.placements))
    with pytest.raises(ts.TruestepError, match=r"ts\.EMA"):
        ts.NameMatchedAveragedModel(model)

    tokens, emas = torch.arange(7), []
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        ema = ts.EMA(each, 0.5).attach(optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            each(tokens).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            live = each(tokens)  # This leaves the root's parameters gathered.
            with ema.applied():
                emas.append((ema, each(tokens)))
            assert torch.equal(each(tokens), live) and not torch.equal(emas[-1][1], live)
    (sharded, output), (unsharded, expected) = emas
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(whole(sharded.state_dict()), dict(unsharded.state_dict()))
    resumed = ts.EMA(model, 0.5)
    resumed.load_state_dict(sharded.state_dict())
    assert torch.equal(resumed["0.weight"].to_local(), sharded["3.weight"].to_local())

    with pytest.raises(ts.TruestepError, match="FSDP1"):
        ts.EMA(FullyShardedDataParallel(make(), device_id=torch.device("cpu")))
    wrapped = ts.EMA(nn.parallel.DistributedDataParallel(plain))
    assert list(wrapped) == list(plain.state_dict())
    dist.destroy_process_group()


def test_fsdp2_on_two_ranks_equals_the_unsharded_average(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_each_rank, (tmp_path,), nprocs=2, daemon=True)
