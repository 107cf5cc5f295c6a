"""State that is saved once for all ranks, and is not the same on all."""

import multiprocessing
import os
import signal
import time
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truestep as ts
from tests.checkpoint.runs import assert_identical, handled_by, make_run
from tests.shard.pool import on_ranks
from tests.shard.runs import everyones
from truestep.checkpoint import replicas
from truestep.checkpoint.storage import datafile, places
from truestep.cli import main


@contextmanager
def outcomes(group):
    """Gives a list that ends up with all ranks' errors and warnings."""
    found, own = [], []
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(replicas, "_GRACE", 0.3):
        warnings.simplefilter("always")
        try:
            yield found
        except ts.TruestepError as error:
            own.append(f"error: {error}")
    own += [f"warning: {each.message}" for each in caught]
    found += [text for texts in everyones(group, own) for text in texts]


@on_ranks(3)
def test_ranks_that_each_save_the_same_leave_one_checkpoint(group, tmp_path):
    for step in range(4):
        run = make_run(0, step) | {"seen": {"a", "b", "c"}, "on": torch.device("cpu", group.rank())}
        with outcomes(group) as found:
            ts.save(tmp_path / "last", run)
            ts.save(tmp_path / f"step-{step}", run, keep=2, background=True).wait()
        assert not found
        assert len(os.listdir(tmp_path / "last")) == len(os.listdir(ts.latest(tmp_path))) == 2
        everyones(group, None)


@pytest.mark.parametrize("in_turn", [False, True], ids=["at once", "in turn"])
@on_ranks(2)
def test_ranks_that_each_save_something_else_are_refused_by_name(group, in_turn, tmp_path):
    for key, change in {
        "model": lambda run: run["model"].b.bias.data[2].add_(1e-7),
        "optimizer": lambda run: run["optimizer"].state[run["model"].c.weight].clear(),
        "order": lambda run: run["order"].copy_(run["order"].flip(0)),
        "extra": lambda run: run.update(extra=1),
    }.items():
        run = make_run(0, 1) | {"order": torch.arange(5)}
        if group.rank():
            change(run)
        with outcomes(group) as found:
            if in_turn and group.rank():
                everyones(group, None)
            ts.save(tmp_path / key, run)
            if in_turn and not group.rank():
                everyones(group, None)
        assert found and all(f"they differ in {key!r}, and" in text for text in found), found


@on_ranks(2)
def test_what_is_no_conflict(group, tmp_path):
    """Folders of one name, saves of rank 0 alone before and after, and a forked child's."""
    rank = group.rank()
    with outcomes(group) as found:
        ts.save(tmp_path / str(rank) / "last", {"rank": rank})
        for step in range(8):
            if rank == 0 or 3 <= step < 6:
                ts.save(tmp_path / "last", {"step": step})
            everyones(group, None)
    assert not found and ts.load(tmp_path / "last")["step"] == 7
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
        child = multiprocessing.get_context("fork").Process(target=leaves_the_store_alone)
        child.start()
    child.join(60)
    assert child.exitcode == 0


@on_ranks(2)
def test_a_restarted_job_is_not_compared_with_its_earlier_attempt(group, tmp_path):
    if group.rank() == 1:
        ts.save(tmp_path, {"step": 1})
    everyones(group, None)
    if group.rank() == 0:
        with mock.patch.object(replicas, "_started", time.time()):
            ts.save(tmp_path, {"step": 2})
        assert ts.load(tmp_path)["step"] == 2


def leaves_the_store_alone():
    assert dist.is_initialized() and not replicas.has_peers()


@on_ranks(2)
def test_buffers_that_differ_get_a_warning_unless_ddp_would_replace_them(group, tmp_path):
    model = make_run(0, 1)["model"]
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    model.norm.running_mean += group.rank()
    with outcomes(group) as found:
        ts.save(tmp_path / "ddp", {"model": wrapped})
    assert not found
    with outcomes(group) as found:
        ts.save(tmp_path / "bare", {"model": model})
    assert found and all(t.startswith("warning: The ranks differ in the buffers") for t in found)


@on_ranks(4)
def test_a_collective_save_refuses_an_unlike_optimizer_and_keeps_it_on_request(group, tmp_path):
    run = make_run(0, 1) | {"rank": group.rank()}
    moment = run["optimizer"].state[run["model"].a.weight]["exp_avg"].fill_(group.rank() // 3)
    with pytest.raises(ts.TruestepError, match=r"differ in 'optimizer'.*per_rank="):
        ts.save(tmp_path, run, per_rank=["rank"])
    ts.save(tmp_path, run, per_rank=["rank", "optimizer"])
    ts.load(tmp_path, fresh := make_run(1))
    assert torch.equal(fresh["optimizer"].state[fresh["model"].a.weight]["exp_avg"], moment)


@on_ranks(4)
def test_groups_that_each_save_their_own_stage_to_one_folder_are_refused(group, tmp_path):
    stage = group.rank() // 2
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][stage]
    run = make_run(stage, 1, lambda model: ts.shard(ts.optim.AdamW(model.parameters()), pair))
    with outcomes(group) as found:
        ts.save(tmp_path, run)
    assert len(found) >= 2 and all("they differ in 'model'" in text for text in found), found


@on_ranks(2)
def test_handlers_on_all_ranks_save_a_sharded_run_after_the_save_they_interrupt(group, tmp_path):
    run = make_run(0, 1, lambda model: ts.shard(ts.optim.AdamW(model.parameters()), group))
    write = datafile.write

    def interrupted(*arguments):
        patch.stop()
        signal.raise_signal(signal.SIGTERM)
        return write(*arguments)

    (patch := mock.patch.object(datafile, "write", interrupted)).start()
    with handled_by(lambda *_: ts.save(tmp_path, run | {"by": "handler"})):
        ts.save(tmp_path, run | {"by": "loop"})
    assert ts.load(tmp_path, run)["by"] == "handler"


@on_ranks(4)
def test_ranks_whose_folders_are_not_shared_are_told_so_and_leave_nothing(group, tmp_path):
    with (
        mock.patch.object(places, "PATIENCE", 0.1),
        pytest.raises(ts.TruestepError, match="one shared folder"),
    ):
        ts.save(tmp_path / str(group.rank()) / "run", {"t": torch.ones(1)}, per_rank=["t"])
    everyones(group, None)
    assert os.listdir(tmp_path) == []


@on_ranks(4)
def test_a_converted_copy_gives_each_rank_its_own_entries(group, tmp_path):
    own = {"seen": torch.arange(3) + group.rank(), "rank": group.rank()}
    ts.save(tmp_path / "run", own, per_rank=list(own))
    if group.rank() == 0:
        main(["convert", str(tmp_path / "run"), str(tmp_path / "copy"), "--to", "truestep"])
    everyones(group, None)
    assert_identical(dict(ts.load(tmp_path / "copy")), own)


@on_ranks(2)
def test_a_module_inside_fsdp1_is_refused(group, tmp_path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        inner = nn.Sequential(nn.Linear(3, 5))
        options = {"use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
        FullyShardedDataParallel(inner, group, **options)
        with pytest.raises(ts.TruestepError, match="FSDP1"):
            ts.save(tmp_path, {"model": inner})


def test_the_sum_that_stands_for_a_chunk_on_a_gpu_tells_a_changed_bit_and_a_swap():
    for dtype in (torch.bfloat16, torch.float32):
        chunk = torch.arange(24, dtype=dtype).view(4, 6)
        nudged = chunk.clone()
        nudged[2, 1] = torch.nextafter(chunk[2, 1], chunk[3, 1])
        sums = [replicas._weighted_sum(t) for t in (chunk, nudged, chunk[[0, 2, 1, 3]], chunk.T)]
        assert len(set(map(int, sums))) == 4
        assert replicas._weighted_sum(chunk.T.contiguous()) == sums[3]
