from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import truestep as ts
from tests.backward.runs import inside_step, plain_step, start
from tests.sameness import assert_identical, assert_ran_on, contents


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_is_refused_even_if_it_comes_later_and_only_for_its_own_parameters(one_rank):
    model, optimizer = start(ts.optim.SGD)
    other = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    inside_step(optimizer, model(0))
    wrapped, before = nn.parallel.DistributedDataParallel(model), contents(optimizer)
    with pytest.raises(ts.TruestepError, match="belongs to DistributedDataParallel"):
        inside_step(optimizer, wrapped(1))
    assert_identical(contents(optimizer), before)
    del wrapped, other
    inside_step(optimizer, model(1))


def test_sharding_and_fsdp1_are_refused(one_rank):
    model, optimizer = start(ts.optim.SGD)
    with pytest.raises(ts.TruestepError, match=r"ts\.shard"):
        inside_step(ts.shard(optimizer), model(0))
    with pytest.warns(UserWarning, match="NO_SHARD"):
        model = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    with pytest.raises(ts.TruestepError, match="FSDP1"):
        inside_step(ts.optim.SGD(model.parameters()), model(torch.ones(2)).sum())


def one_optimizer_for_each_parameter(make, mesh):
    """Layers of one shape get different noise, and each gets that of its unsharded twin."""
    streams = []
    for is_sharded in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(2))).bfloat16()
        if is_sharded:
            fully_shard(model, mesh=mesh)
        optimizers = {p: ts.fuse(make([p]), stochastic_rounding=True) for p in model.parameters()}
        for p, optimizer in optimizers.items():
            p.register_post_accumulate_grad_hook(lambda _, step=optimizer.step: step())
        model(torch.ones(5, dtype=torch.bfloat16)).sum().backward()
        streams.append([int(each.state[p]["rounding_stream"]) for p, each in optimizers.items()])
    assert streams[0] == streams[1] and len(set(streams[0])) == 2


def under_fsdp2(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 60))
    mesh = init_device_mesh("cpu", (2,))
    for kind in (ts.optim.AdamW, ts.optim.Lamb, torch.optim.AdamW):
        found = []
        for take in (partial(inside_step, bucket_bytes=64), plain_step):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 3))
            for part in (model[0], model[2], model):
                fully_shard(part, mesh=mesh)
            optimizer = ts.fuse(kind(model.parameters()), clip_grad_norm=0.1)
            ema = ts.EMA(model, 0.5).attach(optimizer)
            for number in range(3):
                if number == 2:
                    model(torch.ones(5)).sum().backward()
                loss = model(torch.arange(5.0) * (rank - number)).square().sum()
                take(optimizer, loss, grad_norm=0.5)
            assert_ran_on(optimizer, "cpu")
            assert all(p.grad is None for p in model.parameters())
            tensors = contents(optimizer) | ema.state_dict()
            found.append({k: getattr(t, "to_local", t.clone)() for k, t in tensors.items()})
        assert_identical(*found)
    for make in (ts.optim.SGD, torch.optim.SGD):
        one_optimizer_for_each_parameter(make, mesh)
    dist.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_on_two_ranks_gives_the_bits_of_the_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(under_fsdp2, (tmp_path,), nprocs=2, daemon=True)
