"""What a cluster does to a sharded step: signals, late and dying ranks, and restarts."""

import gc
import os
import signal
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import truestep as ts
from tests.engine.test_changes import Counting, Extended, zeros
from tests.sameness import Unfusable
from tests.shard.pool import Pool, on_ranks
from tests.shard.runs import Model, assert_same, everyones, train
from truestep.engine import why_not_whole
from truestep.ranks import Rendezvous, rendezvous


@contextmanager
def alarm(handler, after, every=0.0):
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, after, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class Whole(torch.optim.Optimizer):
    """As `Counting`, but it sorts, so it is split by whole tensors."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.add_(p.grad.sort().values)


@pytest.mark.parametrize("kind", [Counting, Extended, Whole])
@on_ranks(2)
def test_a_handler_sees_a_whole_step_at_any_moment(group, kind):
    model, seen = zeros(), []
    optimizer = ts.shard(kind(model.parameters()), group)
    ema = ts.EMA(model).attach(optimizer)

    def handler():
        values = {value for p in model for value in p.view(-1).tolist()} | {ema.updates}
        seen.append(len(values) == 1 and not why_not_whole(model))

    with alarm(handler, 1e-3, 7e-4 + 2e-4 * group.rank()):
        for _ in range(40 if kind is Whole else 150):
            optimizer.step()
    assert len(seen) > 30 and all(seen)


@on_ranks(2)
def test_handlers_save_one_step_while_a_rank_waits_for_another(group, tmp_path):
    model, refusals = zeros(), []
    optimizer = ts.shard(Counting(model.parameters()), group)
    optimizer.step()

    def handler():
        for call in (optimizer.step, optimizer.state_dict) if group.rank() == 0 else ():
            with pytest.raises(ts.TruestepError) as refusal:
                call()
            refusals.append(str(refusal.value))
        ts.save(tmp_path, {"model": model, "optimizer": optimizer})

    with alarm(handler, 0.1):
        time.sleep(0.3 * group.rank())
        optimizer.step()
    assert group.rank() or ("is waiting for them" in refusals[0] and "its share" in refusals[1])
    assert all(p.eq(2).all() for p in model)
    ts.load(tmp_path, {"model": model, "optimizer": optimizer})
    optimizer.consolidate_state_dict(to=None)
    totals = [state["total"] for state in optimizer.state_dict()["state"].values()]
    assert all(tensor.eq(1).all() for tensor in [*model, *totals])


@on_ranks(2)
def test_a_handler_is_told_at_once_when_the_others_have_gone_on(group, tmp_path):
    model, refused = zeros(), []
    optimizer = ts.shard(Counting(model.parameters()), group)
    optimizer.step()

    def handler():
        with pytest.raises(ts.TruestepError, match="gone on") as refusal:
            ts.save(tmp_path, {"model": model, "optimizer": optimizer})
        refused.append(refusal)

    with alarm(handler, 0 if group.rank() else 0.1):
        time.sleep(0.3 * group.rank())
        optimizer.step()
    assert len(refused) == 1 - group.rank() and all(p.eq(2).all() for p in model)
    ts.save(tmp_path, {"model": model, "optimizer": optimizer})


@on_ranks(2)
def test_a_handler_may_make_a_call_while_another_waits_for_its_ranks(group):
    def call(name):
        with Rendezvous(group, name) as ranks:
            ranks.require_same({})
        order.append(name)

    order = []
    with alarm(lambda: call("inner"), 0.1 + 0.1 * group.rank()):
        time.sleep(0.4 * group.rank())
        call("outer")
    assert order == ["inner", "outer"]


def dying_in_the_exchange(group):
    model = Model()
    optimizer = ts.shard(ts.optim.AdamW(model.named_parameters()), group)
    train(model, optimizer, [0])
    if group.rank():
        dist.broadcast = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        train(model, optimizer, [1])
    with pytest.raises(ts.TruestepError, match="stopped halfway"):
        optimizer.step()
    return why_not_whole(model.state_dict().values())


def test_the_survivor_knows_that_its_weights_are_half_updated():
    pool = Pool(2)
    try:
        reason, _ = pool.run(dying_in_the_exchange, 2)
    finally:
        pool.close()
    assert reason.startswith("embedding may be half updated: a step of AdamW stopped halfway")


@pytest.mark.parametrize("kind", [ts.optim.AdamW, Unfusable])
@on_ranks(2)
def test_no_parameter_drifts_when_the_gradients_differ(group, kind):
    model = Model()
    optimizer = ts.shard(kind(model.parameters(), lr=0.1), group)
    train(model, optimizer, range(3))
    train(model, optimizer, [10 + 2 * group.rank(), 20 + 2 * group.rank()])
    found = everyones(group, dict(model.state_dict()))
    assert_same(found[group.rank()], found[0])


class Restarting(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.normal_()


@on_ranks(2)
def test_no_parameter_drifts_when_the_ranks_draw_other_numbers(group):
    model = zeros()
    torch.manual_seed(group.rank())
    ts.shard(Restarting(model.parameters()), group).step()
    assert_same(*everyones(group, dict(model.state_dict())))
    assert all(p.all() for p in model)


class Averaging(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            dist.all_reduce(p.grad, group=self.defaults["ranks"]())
        super().step()


class Dealing(Averaging):
    @torch.no_grad()
    def step(self):
        group = self.defaults["ranks"]()
        for index, p in enumerate(self.param_groups[0]["params"]):
            if index % 2 == group.rank():
                p.sub_(p.grad * 2)
            dist.broadcast(p, index % 2, group)


@pytest.mark.parametrize("kind", [Averaging, Dealing])
@on_ranks(2)
def test_a_step_with_collectives_of_its_own_is_refused(group, kind):
    model = zeros()
    optimizer = kind(model.parameters())
    optimizer.defaults["ranks"] = lambda: group
    with pytest.raises(ts.TruestepError, match="collectives of its own"):
        ts.shard(optimizer, group).step()
    assert not any(p.any() for p in model)


@on_ranks(2)
def test_a_steady_step_reads_no_number_from_a_device(group):
    model = zeros()
    optimizer = ts.shard(Counting(model.parameters()), group)
    optimizer.step()
    for each in (optimizer.defaults, optimizer.param_groups[0]):
        each["unused"] = torch.ones((), device="meta")  # It has no value to read.
    optimizer.step()
    assert all(p.eq(2).all() for p in model)


@pytest.mark.parametrize("kind", [Counting, Extended, Whole])
@on_ranks(2)
def test_a_finished_sharded_run_is_freed_without_the_collector(group, kind):
    def run():
        model = zeros()
        optimizer = kind(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 9) if kind is not Whole else None
        ts.shard(optimizer, group)
        for _ in range(2):
            optimizer.step()
        return [weakref.ref(each) for each in (optimizer, model[0], schedule or model)]

    run()
    gc.disable()
    try:
        assert [each() is None for each in run()] == [True] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("late_rank", [0, 1])
@pytest.mark.parametrize("earlier", ["met", "rank 0 alone", "rank 1 alone"])
@on_ranks(2)
def test_new_processes_ignore_what_earlier_ones_left_in_the_store(group, earlier, late_rank):
    def restart():
        rendezvous._calls.pop(group, None)
        dist.barrier(group)

    restart()
    if earlier == "met":
        with Rendezvous(group, "before") as ranks:
            ranks.exchange("old", lambda values: values)
    if group.rank() == (earlier == "rank 1 alone"):
        # As when it is killed in its wait, it leaves its arrival behind.
        with (
            mock.patch.object(rendezvous, "_settle", return_value=""),
            mock.patch.object(rendezvous.time, "sleep", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            Rendezvous(group, "never met")
    restart()
    time.sleep(0.05 * (group.rank() == late_rank))
    for number in range(2):
        with Rendezvous(group, "after") as ranks:
            assert ranks.exchange(number + group.rank(), sum) == 2 * number + 1


RESTARTING = """
import os, sys, time, torch, torch.distributed as dist, truestep as ts
from datetime import timedelta

folder, attempt = sys.argv[1], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
model = torch.nn.ParameterList([torch.zeros(40), torch.zeros(3, 5)])
optimizer = ts.shard(ts.optim.SGD(model.parameters(), lr=1.0, momentum=0.5))
run, latest = {"model": model, "optimizer": optimizer}, ts.latest(folder)
for step in range(ts.load(latest, run)["step"] if latest else 0, 4):
    for p in model:
        p.grad = torch.ones_like(p)
    optimizer.step()
    if (attempt, step, dist.get_rank()) == (0, 2, 1):
        time.sleep(1)  # Rank 0 is waiting in the save by then.
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        assert any("truestep" in key for key in store.list_keys())
        for key in store.list_keys():  # gloo itself may read a dead rank's address.
            if "default_pg" in key and "truestep" not in key:
                store.delete_key(key)
        os._exit(1)
    ts.save(f"{folder}/step-{step + 1}", run | {"step": step + 1, "attempt": attempt})
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_lost_a_rank_in_a_save(tmp_path):
    (script := tmp_path / "job.py").write_text(RESTARTING)
    command = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    command += ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", script, tmp_path / "runs"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(command, check=True, timeout=200, env=os.environ | environment)
    model = torch.nn.ParameterList([torch.zeros(40), torch.zeros(3, 5)])
    assert ts.load(tmp_path / "runs/step-4", {"model": model})["attempt"] == 1
    assert all(p.eq(-(1 + 1.5 + 1.75 + 1.875)).all() for p in model)
