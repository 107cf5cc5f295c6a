"""Sharding on two GPUs. A slow test runs the same checks on the CPU, with gloo as the device."""

import os
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join

import truestep as ts
from tests.shard.runs import Model, assert_same, whole_state


@contextmanager
def never_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for p in model.parameters():
        p.grad = torch.randn(p.shape, generator=generator).to(p.device)


def check_steps(kind, device, folder):
    """The optimizer is sharded while the model is on the CPU, and no rank sets its device."""
    found = []
    for shard in (ts.shard, ts.fuse):
        model = Model()
        optimizer = shard(kind(model.parameters(), lr=0.01))
        ts.move(model, device, optimizer=optimizer)
        run = {"model": model, "optimizer": optimizer, "ema": ts.EMA(model).attach(optimizer)}
        for step in range(3):
            give_gradients(model, step)
            optimizer.step()
        give_gradients(model, 3)
        with never_waiting(device if kind is ts.optim.AdamW else torch.device("cpu")):
            optimizer.step()
        if shard is ts.shard:
            ts.save(folder, run)
            ts.load(folder, run)
        found.append([model.state_dict(), run["ema"].state_dict(), whole_state(optimizer)["state"]])
    torch.testing.assert_close(*found, check_device=False)


def check_join(rank, device):
    found = []
    for is_sharded in (True, False):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 5).to(device))
        optimizer = ts.optim.AdamW(model.parameters())
        with Join([model, ts.shard(optimizer)] if is_sharded else [model]):
            for step in range(2 + 2 * rank):
                optimizer.zero_grad()
                model(torch.full((9,), step + 1.0, device=device)).square().sum().backward()
                optimizer.step()
        found.append(dict(model.state_dict()))
    assert_same(*found)


def on_each_rank(rank, backend, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cuda", rank) if "nccl" in backend else torch.device("cpu")
    if device.type == "cpu":
        dist.Backend.register_backend(backend, dist.ProcessGroupGloo, devices=["cpu"])
    store, timeout = dist.FileStore(f"{folder}/store", 2), timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=timeout)
    for kind in (ts.optim.AdamW, ts.optim.Lamb, torch.optim.Adafactor):
        check_steps(kind, device, f"{folder}/{kind.__name__}")
    if device.type == "cuda":
        assert torch.cuda.memory_allocated(1 - rank) == 0
        torch.cuda.set_device(device)  # DDP's own Join needs it.
    check_join(rank, device)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "backend", ["nccl", "cpu:gloo,cuda:nccl", pytest.param("imitation", marks=pytest.mark.slow)]
)
def test_two_ranks_give_the_unsharded_result(backend, tmp_path):
    if "nccl" in backend and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torch.multiprocessing.spawn(on_each_rank, (backend, str(tmp_path)), nprocs=2)
