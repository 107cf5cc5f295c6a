"""The exchange by all-gathers, on real ranks and on torch's imitation of many."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import truestep as ts
from tests.ranks.test_cuts import random_tensor
from tests.sameness import Unfusable
from tests.shard import runs
from tests.shard.pool import WORLD, like_nccl, on_ranks, quick_only
from truestep.cli.measure import WORKLOADS
from truestep.ranks import Communicator, Cut, cut_evenly, gathering

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
DTYPES = [torch.float32, torch.int16, torch.bfloat16, torch.complex128, torch.uint8]


@contextmanager
def calls_of(name):
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as spy:
        yield spy.call_args_list


@on_ranks(WORLD)
def test_random_tensors_arrive_whole_and_the_memory_between_them_stays(group):
    comm, ways = Communicator.of(like_nccl(group)), set()
    for seed in range(24):
        draw, expected, cuts = random.Random(seed), [], []
        for dtype in draw.sample(DTYPES, 2):
            run = [(random_tensor(draw) % 100 + 1).to(dtype) for _ in range(draw.randint(1, 5))]
            owners = [Cut.whole(tensor, draw.randrange(2)) for tensor in run]
            cuts += cut_evenly(run, WORLD) if seed % 3 else owners
            expected += run
        bases, found = [], []
        for index, (cut, tensor) in enumerate(zip(cuts, expected)):
            own = torch.zeros_like(tensor)
            start, stop = cut.elements(comm.rank).start, cut.elements(comm.rank).stop
            cut.in_order(own).view(-1)[start:stop] = cut.in_order(tensor).view(-1)[start:stop]
            bases.append(torch.zeros(*tensor.shape, 2, dtype=tensor.dtype))
            found.append(bases[-1][..., 0].copy_(own) if (index + comm.rank) % 4 == 0 else own)
        with (
            mock.patch.multiple(gathering, BUCKET=4096, CALL=64),
            calls_of(GATHER) as gathers,
            calls_of("broadcast") as broadcasts,
        ):
            exchange = gathering.Gathering(comm, zip(cuts, found), torch.device("cpu"))
            exchange.run()
            exchange.run()
        assert all(map(torch.equal, found, expected)) and not any(b[..., 1].any() for b in bases)
        assert max(call.args[0].nbytes for call in gathers + broadcasts) <= 4096
        ways.add(bool(gathers))
    assert ways == {False, True}


MAKERS = {
    "elementwise": lambda model: ts.optim.AdamW(model.groups(), clip_grad_norm=1.0),
    "norms": lambda model: ts.optim.Lamb(model.groups()),
    "whole tensors": lambda model: Unfusable(model.groups()),
}


@pytest.mark.parametrize("kind", quick_only(MAKERS, "elementwise"))
@on_ranks(WORLD)
def test_a_device_group_sends_nothing_and_votes_on_the_host(group, kind):
    device_group = like_nccl(group)
    with (
        calls_of("batch_isend_irecv") as sends,
        calls_of("all_gather_object") as objects,
        calls_of("all_reduce") as reductions,
    ):
        optimizer, _ = runs.compare(device_group, MAKERS[kind], exact=kind != "norms")
        optimizer.consolidate_state_dict(to=1)
    assert sends and all(op.group is not device_group for call in sends for op in call.args[0])
    assert all(call.args[2] is not device_group for call in objects)
    on_device = {call.args[0].dtype for call in reductions if call.args[2] is device_group}
    assert on_device == ({torch.float64} if kind == "norms" else set())


@on_ranks(WORLD)
def test_an_average_and_a_checkpoint_on_a_device_group(group, tmp_path):
    found = []
    for shard in (lambda each: ts.shard(each, like_nccl(group)), lambda each: each):
        model = runs.Model()
        optimizer = shard(ts.optim.AdamW(model.groups()))
        run = {"model": model, "optimizer": optimizer, "ema": ts.EMA(model, 0.5).attach(optimizer)}
        runs.train(model, optimizer, range(3))
        if not found:
            ts.save(tmp_path, run)
            ts.load(tmp_path, run)
        runs.train(model, optimizer, [3])
        found.append(dict(run["ema"].state_dict()))
    runs.assert_same(*found)


@contextmanager
def imitated(ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
    try:
        yield Communicator.of(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def test_the_calls_and_the_buffer_do_not_grow_with_the_ranks():
    tensors = [torch.empty(shape, device="meta") for shape in WORKLOADS["large"]]
    for ranks in (8, 64, 1024, 8192):
        with (
            imitated(ranks) as comm,
            mock.patch.object(dist, GATHER) as gather,
            mock.patch.object(gathering, "copy_all") as copy_all,
        ):
            parts = zip(cut_evenly(tensors, ranks), tensors)
            gathering.Gathering(comm, parts, torch.device("meta")).run()
        sizes = [call.args[0].nbytes for call in gather.call_args_list]
        assert len(sizes) == 4 and max(sizes) <= gathering.BUCKET
        assert sum(sizes) < 1.01 * sum(tensor.nbytes for tensor in tensors)
        assert sum(len(call.args[0]) for call in copy_all.call_args_list) < 5 * len(tensors)


def test_an_optimizer_can_be_sharded_over_imitated_ranks():
    weight = torch.zeros(1 << 16)
    weight.grad = torch.ones_like(weight)
    with imitated(64):
        optimizer = ts.shard(ts.optim.Adam([weight]))
        optimizer.step()
    assert optimizer.state[weight]["exp_avg"].shape == (1 << 10,)
