import copy
import errno
import itertools
import json
import os
import signal
from unittest import mock

import pytest
import torch
from torch import nn

import truestep as ts
from tests.sameness import Unfusable
from tests.shard.pool import Pool, on_ranks, run
from tests.shard.runs import (
    Model,
    assert_same,
    assert_same_run,
    everyones,
    give_gradients,
    state_bytes,
    train,
    whole_state,
)
from truestep.checkpoint.storage import datafile
from truestep.errors import DamagedCheckpointError

OPTIMIZERS = {
    "AdamW": lambda m: ts.optim.AdamW(m.groups(), clip_grad_norm=1.0),
    "rounded": lambda m: ts.optim.NAdam(m.groups(), stochastic_rounding=True),
    "Lamb": lambda m: ts.optim.Lamb(m.groups()),
    "torch": lambda m: ts.fuse(torch.optim.RAdam(m.groups())),
    "Unfusable": lambda m: Unfusable(m.groups()),
    "Lookahead": lambda m: ts.fuse(lookahead(torch.optim.Adam(m.groups()))),
}


def lookahead(inner):
    import pytorch_optimizer

    return pytorch_optimizer.Lookahead(inner, k=2)


def build(name, group=None, seed=0):
    model = Model(torch.bfloat16 if name == "rounded" else torch.float32, seed)
    optimizer = OPTIMIZERS[name](model)
    ema = ts.EMA(model, [0.5, 0.9]).attach(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if group is not None:
        ts.shard(optimizer, group)
    return {"model": model, "optimizer": optimizer, "ema": ema, "scheduler": scheduler}


def go(things, steps):
    for step in steps:
        train(things["model"], things["optimizer"], [step])
        things["scheduler"].step()
    return things


def assert_same_things(found, expected, exact=True):
    assert_same_run(*[(each["model"], each["optimizer"]) for each in (found, expected)], exact)
    for index in (0, 1):
        assert_same(*[each["ema"].state_dict(index) for each in (found, expected)], exact, "ema")


def first_part(group, name, path):
    ts.save(path, go(build(name, group), range(2)) | {"step": 2})


def second_part(group, name, path, saved_on):
    things = build(name, group, seed=1)
    assert ts.load(path, things)["step"] == 2
    if group is not None and group.size() > 1 and name != "Lookahead":
        sizes = everyones(group, state_bytes(things["optimizer"]))
        assert max(sizes) < (0.8 if name == "Unfusable" else 1.05 / group.size()) * sum(sizes), (
            sizes
        )
    go(things, range(2, 5))
    is_alike = group is not None and group.size() == saved_on
    expected = go(build(name, group if is_alike else None), range(5))
    assert_same_things(things, expected, exact=name != "Lamb" or is_alike)


def resume(name, saved_on, resumed_on, path):
    """0 stands for one process without torch.distributed."""
    for part, size, more in [(first_part, saved_on, ()), (second_part, resumed_on, (saved_on,))]:
        if size:
            run(part, size, name, path, *more)
        else:
            part(None, name, path, *more)


@pytest.mark.parametrize(
    ("name", "saved_on", "resumed_on"),
    [
        ("AdamW", 2, 3),
        ("AdamW", 4, 0),
        ("AdamW", 0, 2),
        ("rounded", 3, 2),
        ("Lamb", 3, 3),
        ("torch", 1, 4),
        ("Unfusable", 3, 2),
        ("Lookahead", 2, 3),
    ],
)
def test_saved_on_n_ranks_and_resumed_on_m(name, saved_on, resumed_on, tmp_path):
    resume(name, saved_on, resumed_on, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("saved_on", "resumed_on"), list(itertools.product(range(5), repeat=2)))
def test_every_pair_of_world_sizes(name, saved_on, resumed_on, tmp_path):
    resume(name, saved_on, resumed_on, tmp_path)


@pytest.mark.parametrize("kind", [ts.optim.AdamW, torch.optim.AdamW], ids=["ours", "torch"])
@on_ranks(2)
def test_each_rank_writes_and_reads_only_its_share(group, kind, tmp_path):
    def new():
        model = nn.ParameterList([torch.ones(1 << 21)])
        return model, ts.shard(kind(model.parameters()), group)

    model, optimizer = new()
    train(model, optimizer, [0])
    ts.save(tmp_path, {"optimizer": optimizer}, names=model)
    share = state_bytes(optimizer)
    assert [file.stat().st_size // 4096 for file in tmp_path.glob("*.safetensors")] == [2048] * 2

    model, fresh = new()
    for most in (1.3 * share, 0.3 * share):  # The second load goes into the state of the first.
        spy = mock.patch.object(os, "preadv", wraps=os.preadv)
        with spy as reads, torch.profiler.profile(profile_memory=True) as profile:
            ts.load(tmp_path, {"optimizer": fresh}, names=model)
        assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < most
        # Once to verify whole blocks, and once to fill.
        assert sum(len(call.args[1][0]) for call in reads.call_args_list) < 2.5 * share
    assert_same(whole_state(fresh), whole_state(optimizer))


@on_ranks(2)
def test_state_follows_its_name(group, tmp_path):
    def new(order):
        model = Model()
        return model, ts.shard(ts.optim.Adam([getattr(model, name) for name in order]), group)

    saved, loaded = new(["a", "b", "bias", "idle"]), new(["b", "idle", "a", "bias"])
    train(*saved, range(3))
    ts.save(tmp_path, dict(zip("mo", saved)))
    ts.load(tmp_path, dict(zip("mo", loaded)))
    assert loaded[0].idle not in loaded[1].state
    for each in (saved, loaded):
        train(*each, [3])
    assert_same(loaded[0].state_dict(), saved[0].state_dict())


@on_ranks(3)
def test_a_partial_load_keeps_the_other_state(group, tmp_path):
    runs = []
    for is_sharded in (True, False):
        model = Model()
        small, optimizer = ts.optim.Adam([model.a, model.conv]), ts.optim.Adam(model.parameters())
        for each in (small, optimizer) if is_sharded else ():
            ts.shard(each, group)
        train(model, small, range(2))
        path = tmp_path / ("sharded" if is_sharded else f"plain{group.rank()}")
        ts.save(path, {"optimizer": small}, names=model)
        train(model, optimizer, range(3))
        ts.load(path, {"optimizer": optimizer}, names=model, partial=True)
        train(model, optimizer, range(3, 5))
        runs.append((model, optimizer))
    assert_same_run(*runs)


@pytest.mark.parametrize("kind", [ts.optim.AdamW, torch.optim.AdamW], ids=["ours", "torch"])
@on_ranks(3)
def test_from_a_file_of_torch(group, kind, tmp_path):
    model = Model()
    optimizer = torch.optim.AdamW(model.named_parameters())
    train(model, optimizer, range(3))
    path = tmp_path / f"{group.rank()}.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    other = Model(seed=1)
    sharded = ts.shard(kind(other.parameters()), group)
    ts.load(path, {"model": other, "optimizer": sharded})
    assert_same(whole_state(sharded)["state"], optimizer.state_dict()["state"])
    assert state_bytes(sharded) < 0.35 * state_bytes(optimizer)


@on_ranks(2)
def test_entries_that_differ_by_rank(group, tmp_path):
    things = go(build("AdamW", group), [0])
    generator = torch.Generator().manual_seed(group.rank())
    own = {"generator": generator, "seen": [group.rank()]}
    ts.save(tmp_path, things | own, per_rank=own)
    expected = torch.rand(3, generator=generator)
    loaded = ts.load(tmp_path, things | {"generator": generator})
    assert torch.equal(torch.rand(3, generator=generator), expected)
    assert loaded["seen"] == [group.rank()]
    with pytest.raises(ts.TruestepError, match="each of 2 ranks saved its own, but there are 4"):
        ts.load(tmp_path, {"generator": generator})
    if group.rank() == 0:
        with pytest.warns(ts.TruestepWarning, match=r"per_rank=\['generator', 'seen'\]"):
            ts.save(tmp_path / "undeclared", things | own)
    else:
        ts.save(tmp_path / "undeclared", things | own)


@on_ranks(4)
def test_per_rank_entries_alone_make_a_save_collective(group, tmp_path):
    ts.save(tmp_path, {"rank": torch.tensor(group.rank()), "step": 7}, per_rank=["rank"])
    assert ts.load(tmp_path) == {"rank": group.rank(), "step": 7}
    with pytest.raises(ValueError, match="nothing"):
        ts.save(tmp_path, {"step": 7}, per_rank=["nothing"])


@on_ranks(2)
def test_background_saves_go_on_beside_training(group, tmp_path):
    things = build("AdamW", group)
    for step in range(3):
        pending = ts.save(tmp_path / f"{step}", go(things, [step]), background=True, keep=2)
    go(things, [3, 4])
    pending.wait()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    ts.load(ts.latest(tmp_path), things)
    assert_same_things(things, go(build("AdamW"), range(3)))


@on_ranks(2)
def test_only_what_is_sharded_needs_all_ranks_and_an_absent_one_is_an_error(group, tmp_path):
    things = go(build("AdamW", group), [0])
    os.environ["TRUESTEP_TIMEOUT"] = "0.2"
    if group.rank() == 0:
        ts.save(tmp_path / "weights", {"model": things["model"]})
        ts.load(tmp_path / "weights", {"model": things["model"]})
        for call in (
            lambda: ts.save(tmp_path / "all", things),
            lambda: ts.load(tmp_path / "weights", things),
            things["ema"].applied().__enter__,
            things["ema"].state_dict,
            things["optimizer"].consolidate_state_dict,
        ):
            with pytest.raises(ts.TruestepError, match="all 2 ranks, and rank 1 did not come"):
                call()
        assert not (tmp_path / "all").exists()
    del os.environ["TRUESTEP_TIMEOUT"]
    everyones(group, None)
    ts.save(tmp_path / "all", go(things, [1]))


@pytest.mark.parametrize("culprit", [0, 1])
@on_ranks(3)
def test_if_one_rank_fails_to_save_all_raise_and_the_old_one_stays(group, culprit, tmp_path):
    things = go(build("AdamW", group), [0])
    ts.save(tmp_path, things | {"step": 1})
    full = OSError(errno.ENOSPC, "No space left on device")
    write = mock.Mock(side_effect=full) if group.rank() == culprit else datafile.write
    with (
        mock.patch.object(datafile, "write", write),
        pytest.raises(ts.TruestepError, match="space"),
    ):
        ts.save(tmp_path, go(things, [1]) | {"step": 2})
    with pytest.raises(ts.TruestepError, match="cannot be stored"):
        ts.save(tmp_path, things | {"step": object() if group.rank() == culprit else 2})
    assert ts.load(tmp_path, things)["step"] == 1
    assert_same_things(things, go(build("AdamW"), [0]))


class Stubborn:
    def __init__(self, refuses):
        self.refuses = refuses

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if self.refuses:
            self.refuses = False
            raise ValueError("not today")


@pytest.mark.parametrize("name", ["AdamW", "Lookahead"])
@on_ranks(2)
def test_if_one_rank_fails_to_load_all_raise_and_nothing_changes(group, name, tmp_path):
    things = go(build(name, group), [0])
    ts.save(tmp_path, things | {"other": Stubborn(False)})
    go(things, [1, 2])
    with pytest.raises(ts.TruestepError, match="not today"):
        ts.load(tmp_path, things | {"other": Stubborn(group.rank() == 1)})
    if group.rank() == 0:
        (file,) = tmp_path.glob("*-00001-*.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        ts.load(tmp_path, things)
    assert_same_things(go(things, [3]), go(build(name), range(4)))


@on_ranks(2)
def test_ranks_that_save_or_load_different_things(group, tmp_path):
    things = go(build("AdamW", group), [0])
    other = nn.Linear(2, 2 + group.rank())
    with pytest.raises(
        ts.TruestepError, match=r"other/bias: .* \(2,\) on rank 0; .* \(3,\) on rank 1"
    ):
        ts.save(tmp_path / "a", things | {"other": other})
    with pytest.raises(ts.TruestepError, match="the folder: 0 on rank 0; 1 on rank 1"):
        ts.save(tmp_path / str(group.rank()), things)
    assert not list(tmp_path.iterdir())
    everyones(group, None)
    for step in (0, 1):
        ts.save(tmp_path / str(step), things)
    with pytest.raises(ts.TruestepError, match="the checkpoint's time"):
        ts.load(tmp_path / str(group.rank()), things)


def killed_in_a_save(group, victim, path):
    things = go(build("AdamW", group), [0])
    ts.save(path / "old", things | {"step": 1})
    os.environ["TRUESTEP_TIMEOUT"] = "2"
    write = datafile.write

    def write_and_die(*args):
        write(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    with (
        mock.patch.object(datafile, "write", write_and_die if group.rank() == victim else write),
        pytest.raises(ts.TruestepError, match=f"Rank {victim} has given no sign of life"),
    ):
        ts.save(path / ("old", "new")[victim], things | {"step": 2})
    return "raised"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_nothing_that_looks_complete(victim, tmp_path):
    pool = Pool(2)
    try:
        waited = pool.run(killed_in_a_save, 2, victim, tmp_path)
    finally:
        pool.close()
    assert waited[victim] is None and waited[1 - victim] == "raised"
    assert ts.latest(tmp_path) == tmp_path / "old"
    assert ts.load(tmp_path / "old", build("AdamW"))["step"] == 1


@on_ranks(2)
def test_the_manifest_has_no_empty_pieces_of_other_ranks(group, tmp_path):
    ts.save(tmp_path, go(build("AdamW", group), [0]))
    tensors = json.loads((tmp_path / "manifest.json").read_text())["tensors"]
    assert len(tensors["optimizer/state/embedding/exp_avg"]["pieces"]) == 2
    assert len(tensors["model/embedding"]["pieces"]) == 1
    assert not any(
        p["file"] and p.get("span") == [0, 0] for t in tensors.values() for p in t["pieces"]
    )


# The average.


@on_ranks(3)
def test_an_attached_ema_is_sharded(group):
    things, expected = go(build("AdamW"), [0]), go(build("AdamW"), range(4))
    ts.shard(things["optimizer"], group)
    ema, model = go(things, range(1, 4))["ema"], things["model"]
    held = sum(entry.held[0].untyped_storage().nbytes() for entry in ema._store.entries)
    assert held < 1.05 * sum(p.nbytes for p in model.parameters()) / 3
    assert_same(ema["turned", 1], expected["ema"]["turned", 1])
    with ema.applied(1):
        assert_same(model.state_dict(), expected["ema"].state_dict(1))
    assert_same_things(things, expected)
    with pytest.raises(ts.TruestepError, match="cannot be copied"):
        copy.deepcopy(ema)

    saved = ema.state_dict()
    ema["embedding"] = torch.zeros(61, 17)
    assert not ema["head"].any()
    ema.load_state_dict(saved)
    for each in (things, expected):
        ts.move(each["model"], torch.float64, optimizer=each["optimizer"])
        go(each, [4])["ema"].copy_to_model()
    assert_same_things(things, expected)


@on_ranks(2)
def test_what_differs_by_rank_keeps_its_own_average(group):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    with torch.no_grad():
        model[1].running_mean += group.rank()
        model[2].weight += group.rank()
    optimizer = ts.shard(ts.optim.SGD(model[:2].parameters(), lr=0.1), group)
    ema = ts.EMA(model, 0.5, buffers="average").attach(optimizer)
    give_gradients(model, 0)
    optimizer.step()
    assert_same(dict(ema.state_dict()), dict(model.state_dict()))
