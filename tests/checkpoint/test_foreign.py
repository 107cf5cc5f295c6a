"""Other tools' files: written by the tool where it is installed, and to its layout otherwise."""

import argparse
import collections
import copy
import datetime
import os
import pickle
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, snapshot, state_by_name, train
from tests.checkpoint.test_optimizers import third_party
from truestep.errors import DamagedCheckpointError


def assert_restored(source, saved, fresh=None, **options):
    fresh = fresh or make_run(1)
    loaded = ts.load(source, fresh, **options)
    assert_identical(state_by_name(fresh), state_by_name(saved))
    assert_identical(dict(fresh["model"].state_dict()), dict(saved["model"].state_dict()))
    return loaded


def backwards(model):
    return torch.optim.AdamW(list(model.parameters())[::-1], lr=0.01)


@pytest.mark.parametrize(
    ("model_key", "optimizer_key", "prefix"),
    [
        ("model", "optimizer", ""),
        ("model_state_dict", "optimizer_state_dict", "module."),
        ("state_dict", "optim", "_orig_mod."),
        ("net", "opt_state", "_orig_mod.module."),
    ],
)
@pytest.mark.parametrize("form", ["zip", "legacy", "dict"])
def test_the_usual_dict(tmp_path, model_key, optimizer_key, prefix, form):
    saved = make_run(0, 2)
    values = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "tag": b"\xff"}
    content = {
        model_key: {prefix + name: t for name, t in saved["model"].state_dict().items()},
        optimizer_key: saved["optimizer"].state_dict(),
    } | values
    before = copy.deepcopy(content)
    torch.save(content, tmp_path / "any.name", _use_new_zipfile_serialization=form == "zip")
    fresh = make_run(1)
    loaded = assert_restored(content if form == "dict" else tmp_path / "any.name", saved, fresh)
    assert_identical(dict(loaded), values)
    train(fresh["model"], fresh["optimizer"], [5])
    assert_identical(content, before)


def test_bare_state_dicts_and_a_key_map(tmp_path):
    saved, fresh = make_run(0, 2), make_run(1)
    saved["scheduler"], fresh["scheduler"] = (
        lr_scheduler.StepLR(run["optimizer"], size) for run, size in ((saved, 3), (fresh, 9))
    )
    for key in saved:
        torch.save(saved[key].state_dict(), tmp_path / "file")
        ts.load(tmp_path / "file", {f"my {key}": fresh[key]}, names=fresh["model"])
    assert_identical(snapshot(fresh), snapshot(saved))

    state = snapshot(saved)
    content = {"G": state["model"], "solvers": [None, {"inner": state["optimizer"]}]}
    assert_restored(content, saved, keys={"model": "G", "optimizer": "solvers/1/inner"})
    with pytest.raises(ts.TruestepError, match="model: could be any of net, weights"):
        ts.load({"net": state["model"], "weights": state["model"]}, {"model": Net()})


def test_a_safetensors_file_without_its_tied_names(tmp_path):
    saved, model = Net(0), Net(1)
    save_model(saved, tmp_path / "weights")
    ts.load(tmp_path / "weights", {"model": model})
    assert_identical(model.state_dict(), saved.state_dict())


def test_a_child_that_is_called_module_is_not_a_prefix():
    saved, fresh = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    ts.load(nn.DataParallel(saved).state_dict(), {"model": fresh})
    assert_identical(fresh.state_dict(), saved.state_dict())


def test_param_names_are_followed():
    saved = make_run(0, 2, lambda model: torch.optim.AdamW(model.named_parameters()))
    assert_restored(snapshot(saved), saved, make_run(1, 0, backwards))


def test_without_names_a_wrong_shape_is_refused_and_the_order_can_be_given():
    saved, fresh = make_run(0, 2), make_run(1, 0, backwards)
    with pytest.raises(ts.TruestepError, match=r"optimizer/norm.weight/exp_avg: shape \(11, 5\)"):
        ts.load(snapshot(saved), fresh)
    assert_restored(snapshot(saved), saved, fresh, order=list(dict(Net().named_parameters())))


def two_groups(model, kind=torch.optim.AdamW):
    weights, rest = ([p for p in model.parameters() if (p.ndim > 1) == flag] for flag in (1, 0))
    return kind([{"params": weights}, {"params": rest, "weight_decay": 0.0}])


def test_an_order_that_cannot_be_known_is_asked_for():
    with pytest.raises(ts.TruestepError, match=r"order cannot be known\nPass order="):
        ts.load(snapshot(make_run(0, 1, two_groups)), make_run(1))


def test_another_algorithm_is_refused():
    fresh = make_run(1, 0, lambda model: torch.optim.SGD(model.parameters()))
    with pytest.raises(ts.TruestepError, match="only one of them has momentum, dampening"):
        ts.load(snapshot(make_run(0, 1)), fresh)


@pytest.mark.parametrize("name", ["AdaFactor", "Nero", "Shampoo", "SM3", "Lamb"])
def test_factored_state_is_told_from_state_in_the_wrong_place(name):
    def build(step):
        def optimizer(model):
            _, embed, a, *rest = model.parameters()
            return third_party(name)([embed, a][::step] + rest)

        return optimizer

    saved = make_run(0, 2, build(1))
    assert_restored(snapshot(saved), saved, make_run(1, 0, build(1)))
    with pytest.raises(ts.TruestepError, match=r"optimizer/a\.weight/.*: shape \(11"):
        ts.load(snapshot(saved), make_run(1, 0, build(-1)))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ts.optim.AdamW])
def test_pytorch_1_5_ids_shuffled_state_and_plain_steps(kind):
    saved = make_run(0, 2, two_groups)
    state = list(saved["optimizer"].state.items())
    random.Random(0).shuffle(state)
    old = {
        "state": {id(p): values | {"step": 2} for p, values in state},
        "param_groups": [
            {name: group[name] for name in ("lr", "betas", "eps", "weight_decay", "amsgrad")}
            | {"params": [id(p) for p in group["params"]]}
            for group in saved["optimizer"].param_groups
        ],
    }
    fresh = make_run(1, 0, lambda model: two_groups(model, kind))
    ts.load({"model": saved["model"].state_dict(), "optimizer": old}, fresh)
    for run in (saved, fresh):
        train(run["model"], run["optimizer"], [2])
    assert_identical(state_by_name(fresh), state_by_name(saved))


def partitioned(run, shares):
    """The layout of fairscale's OSS before 0.1.5, given each rank's names in each group."""
    by_name, states, groups = state_by_name(run), [], []
    for rank in shares:
        local = [name for share in rank for name in share]
        states.append({local.index(name): by_name[name] for name in local[::-1] if name in by_name})
        for share, group in zip(rank, run["optimizer"].param_groups):
            groups.append(group | {"params": [local.index(name) for name in share]})
    bounds = [(2 * rank, 2 * rank + 2) for rank in range(len(shares))]
    return {"state": states, "param_groups": groups, "partition": bounds, "local_state_dict": False}


# Worked out from the sizes: embed 55, the weights 25 each, idle 3, the rest 5 each.
BY_SIZE = [
    [["embed.weight", "d.weight"], ["b.bias", "d.bias", "norm.bias"]],
    [["a.weight", "b.weight", "c.weight"], ["idle", "a.bias", "c.bias", "norm.weight"]],
]
FROZEN_WEIGHS_ONE = [
    [["embed.weight", "b.weight", "d.weight"], ["a.bias", "c.bias", "norm.weight"]],
    [["a.weight", "c.weight"], ["idle", "b.bias", "d.bias", "norm.bias"]],
]


@pytest.mark.parametrize(
    ("frozen", "shares"), [(False, BY_SIZE), (True, BY_SIZE), (True, FROZEN_WEIGHS_ONE)]
)
def test_fairscale_partitions(frozen, shares):
    def build(model):
        model.embed.requires_grad_(not frozen)
        return two_groups(model)

    saved = make_run(0, 2, build)
    content = {"model": saved["model"].state_dict(), "optimizer": partitioned(saved, shares)}
    assert_restored(content, saved, make_run(1, 0, build))
    content["optimizer"]["local_state_dict"] = True
    with pytest.raises(ts.TruestepError, match="the shard of one rank"):
        ts.load(content, make_run(1, 0, build))


@pytest.mark.parametrize("tool", ["AveragedModel", "timm", "diffusers"])
def test_averages(tool):
    average, model = Net(2), Net(1)
    expected, updates = average.state_dict(), 7
    if tool == "AveragedModel":
        content = swa_utils.AveragedModel(average).state_dict() | {"n_averaged": torch.tensor(7)}
    elif tool == "timm":
        content, updates = {"state_dict": Net(3).state_dict(), "state_dict_ema": expected}, 1
    else:
        content = {"shadow_params": list(average.parameters()), "optimization_step": 7}
    ema = ts.EMA(model)
    ts.load(content, {"ema": ema})
    assert_identical(dict(ema.state_dict()), dict(expected))
    assert ema.updates == updates
    assert_identical(model.state_dict(), Net(1).state_dict())


class Mischief:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_never_run(tmp_path):
    torch.save({"model": Mischief(tmp_path / "ran")}, tmp_path / "file")
    with pytest.raises(ts.TruestepError, match=r"holds a pickled .*mkdir|cannot read it"):
        ts.load(tmp_path / "file")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Mischief(tmp_path / "ran")))
    with pytest.raises(ts.TruestepError, match=r"asks for .*mkdir"):
        ts.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_torch_file_is_refused_although_torch_loads_it(tmp_path):
    path, model = tmp_path / "file.pt", nn.Linear(100, 100)
    torch.save(model.state_dict(), path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert not torch.equal(torch.load(path)["weight"], model.weight)
    for damaged in (content, content[:-100]):
        path.write_bytes(damaged)
        with pytest.raises(DamagedCheckpointError, match=r"file\.pt is damaged"):
            ts.load(path, {"model": model})
    for other, cause in [
        (b"", "empty"),
        (b"<html>", "neither"),
        (b"version https://git-lfs", "LFS"),
    ]:
        path.write_bytes(other)
        with pytest.raises(ts.TruestepError, match=cause):
            ts.load(path)


def test_a_file_without_names_needs_none_from_the_caller(tmp_path):
    saved, fresh = make_run(0, 2), make_run(1)
    torch.save(saved["optimizer"].state_dict(), tmp_path / "optimizer.pt")
    ts.load(tmp_path / "optimizer.pt", {"optimizer": fresh["optimizer"]})
    assert_identical(state_by_name(fresh), state_by_name(saved))
    with pytest.raises(ts.TruestepError, match=r"group 0, position \d+/exp_avg: shape"):
        ts.load(tmp_path / "optimizer.pt", {"optimizer": backwards(Net())})


def test_state_under_an_id_that_no_group_lists_is_not_passed_over():
    saved = make_run(0, 2)
    source = snapshot(saved)
    state = source["optimizer"]["state"] = {
        str(at): value for at, value in source["optimizer"]["state"].items()
    }
    assert_restored(source, saved)
    state[99] = state.pop("1")
    with pytest.raises(ts.TruestepError, match="state under the id 99"):
        ts.load(source, make_run(1))


@pytest.mark.parametrize("save", [torch.save, lambda content, path: ts.save(path, content)])
def test_the_state_dict_of_an_ema_brings_its_counts_and_every_decay(tmp_path, save):
    def build(seed):
        run = make_run(seed)
        return run | {"ema": ts.EMA(run["model"], [0.5, 0.9], every=2).attach(run["optimizer"])}

    saved, fresh = build(0), build(1)
    train(saved["model"], saved["optimizer"], range(4))
    save({key: thing.state_dict() for key, thing in saved.items()}, tmp_path / "run")
    ts.load(tmp_path / "run", fresh)
    for run in (saved, fresh):
        train(run["model"], run["optimizer"], range(4, 7))
    for index in (0, 1):
        assert_identical(fresh["ema"].state_dict(index), saved["ema"].state_dict(index))


def test_the_buffers_that_diffusers_does_not_save_are_those_of_the_loaded_model():
    saved, model = make_run(0, 2)["model"], Net(1)
    shadows = {"shadow_params": [p.detach() / 2 for p in saved.parameters()]}
    ema = ts.EMA(model)
    ts.load({"model": saved.state_dict(), "ema": shadows}, {"model": model, "ema": ema})
    assert torch.equal(ema["a.weight"], saved.a.weight / 2)
    assert torch.equal(ema["norm.running_mean"], saved.norm.running_mean)


def test_versions_and_times_open_and_an_unreadable_pickle_is_not_called_damage(tmp_path):
    values = {"torch": torch.__version__, "at": datetime.datetime(2020, 1, 2), "note": b""}
    torch.save(values, tmp_path / "file.pt")
    assert_identical(dict(ts.load(tmp_path / "file.pt")), values)
    torch.save(values, tmp_path / "file.pt", pickle_protocol=4)
    with pytest.raises(ts.TruestepError, match="weights_only=False") as caught:
        ts.load(tmp_path / "file.pt")
    assert not isinstance(caught.value, DamagedCheckpointError)


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [("model_dict", "optim_dict"), ("model_sd", "opt_sd"), ("model_weights", "optimizer_state")],
)
def test_spellings_with_a_suffix(model, optimizer):
    saved = make_run(0, 1)
    assert_restored(dict(zip((model, optimizer), snapshot(saved).values())), saved)


def test_moments_that_a_torch_optimizer_could_not_step_with_need_a_cast():
    def build(model):
        return torch.optim.AdamW(model.bfloat16().parameters())

    source = {"optimizer": make_run(0, 2)["optimizer"].state_dict()}
    fresh, plain = make_run(1, 0, build), make_run(1, 0, build)
    target = {"optimizer": fresh["optimizer"]}
    with pytest.raises(ts.TruestepError, match=r"a\.bias/exp_avg: float32 .* bfloat16 here"):
        ts.load(source, target, names=fresh["model"])
    report = ts.load(source, target, names=fresh["model"], cast=True).report
    assert "optimizer/a.bias/exp_avg: cast from float32 to bfloat16" in report.notes
    plain["optimizer"].load_state_dict(source["optimizer"])
    assert_identical(state_by_name(fresh), state_by_name(plain))


def test_an_order_that_is_a_dict_of_parameters_is_not_ignored():
    with pytest.raises(ValueError, match=r"order= maps \['idle'"):
        ts.load(snapshot(make_run(0, 1)), make_run(1), order=dict(Net().named_parameters()))


def test_tensors_in_a_named_tuple_are_copied():
    pair = collections.namedtuple("Pair", "first second")(torch.ones(2), 3)
    loaded = ts.load({"pair": pair, "step": 1})["pair"]
    assert_identical(loaded, pair)
    assert loaded.first.data_ptr() != pair.first.data_ptr()


def test_8_bit_state_in_the_layout_of_bitsandbytes_is_looked_up_block_by_block():
    model = torch.nn.Linear(100, 3, bias=False)
    optimizer, table = torch.optim.Adam(model.parameters()), torch.linspace(0, 1, 256)
    codes = (torch.arange(300) * 7 % 256).to(torch.uint8).view(3, 100)
    state = {"step": 4, "state1": codes, "qmap1": table, "absmax1": torch.tensor([2.0, 8.0])}
    state |= {"state2": codes.flip(0), "qmap2": table, "absmax2": torch.ones(2)}
    saved = {"optimizer": optimizer.state_dict() | {"state": {0: state}}}
    with pytest.raises(ts.TruestepError, match="state of bitsandbytes"):
        ts.load(saved, {"optimizer": optimizer}, names=model)
    ts.load(saved, {"optimizer": optimizer}, names=model, cast=True)
    scales = torch.tensor([2.0] * 256 + [8.0] * 44).view(3, 100)
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], table[codes.long()] * scales)
    assert torch.equal(optimizer.state[model.weight]["exp_avg_sq"], table[codes.flip(0).long()])
