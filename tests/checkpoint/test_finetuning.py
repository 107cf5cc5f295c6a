"""Saves without the frozen parameters, and loads into tensors and optimizers that have grown."""

import random
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, snapshot, train
from tests.checkpoint.test_objects import (
    OnCopies,
    Sharing,
    Tracing,
    assert_continues_alike,
    tracing,
)
from tests.checkpoint.test_optimizers import third_party, wrapped
from truestep.cli import main


def tuning(seed, steps=0, dtype=torch.float32):
    """The base is always the same. Its tied embedding and its layer `b` are frozen."""
    model = Net(seed)
    for name in ("embed", "b"):
        getattr(model, name).requires_grad_(False).load_state_dict(
            getattr(Net(9), name).state_dict()
        )
    optimizer = torch.optim.AdamW([p for p in model.to(dtype).parameters() if p.requires_grad])
    ema = ts.EMA(model, [0.5, 0.9]).attach(optimizer)
    train(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer, "ema": ema}


def test_frozen_parameters_are_left_out_of_models_and_averages(tmp_path, capsys):
    saved, fresh = tuning(0, 3), tuning(1, 1)
    fresh["ema"]["b.bias"] = torch.ones(5)
    ts.save(tmp_path, saved, trainable_only=True)
    main(["inspect", str(tmp_path), "--tensors"])
    listed = capsys.readouterr().out
    assert "a.weight" in listed and "running_mean" in listed
    assert not any(name in listed for name in ("/b.weight", "embed", "head"))
    ts.load(tmp_path, fresh)
    assert_continues_alike(fresh, saved)
    assert_identical(fresh["ema"].state_dict(1), saved["ema"].state_dict(1))


@pytest.mark.parametrize("key", ["model", "ema"])
def test_another_base_is_refused_by_name(tmp_path, key):
    ts.save(tmp_path, tuning(0, 3), trainable_only=True)
    other = tuning(1, 1)
    other["model"].b.weight[[0, 1]] = other["model"].b.weight[[1, 0]]
    before = snapshot(other)
    with pytest.raises(
        ts.TruestepError, match=rf":\n  {key}/b.weight: was frozen.*\n(  ema/1|The)"
    ):
        ts.load(tmp_path, {key: other[key]})
    assert_identical(snapshot(other), before)
    assert "b.weight" in ts.load(tmp_path, {key: other[key]}, partial=True).report.left[0]


def test_fingerprints_follow_renames_and_casts(tmp_path):
    ts.save(tmp_path, {"model": tuning(0, 0, torch.bfloat16)["model"]}, trainable_only=True)
    outer = nn.ModuleDict({"body": tuning(1)["model"]})
    with pytest.raises(ts.TruestepError, match=r"body\.b\.bias: bfloat16 in the checkpoint"):
        ts.load(tmp_path, {"model": outer}, rename={"": "body"})
    ts.load(tmp_path, {"model": outer}, rename={"": "body"}, cast=True)
    assert torch.equal(outer.body.a.weight, Net(0).a.weight.bfloat16().float())


def test_what_changes_without_gradients_is_saved_all_the_same(tmp_path):
    saved, fresh = tuning(0, 2), tuning(1)
    saved["ema"]["b.bias"] = torch.ones(5)
    for seed, run in enumerate([saved, fresh]):
        run["slow"] = swa_utils.AveragedModel(Net(seed)).requires_grad_(False)
    ts.save(tmp_path, saved, trainable_only=True)
    ts.load(tmp_path, fresh)
    assert_identical(snapshot(fresh), snapshot(saved))


def test_tools_say_that_the_frozen_parameters_are_not_there(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ts.save("run", tuning(0, 2), trainable_only=True)
    for options in ([], ["--averaged"]):
        assert main(["export", "run", "out", *options]) == 2
        assert "does not hold embed.weight" in capsys.readouterr().err
    assert main(["convert", "run", "run.pt"]) == 0
    assert "frozen parameters are left out" in capsys.readouterr().out
    lacking = Net().load_state_dict(torch.load("run.pt")["model"], strict=False).missing_keys
    assert lacking == ["embed.weight", "b.weight", "b.bias", "head.weight"]


def sample_run(steps):
    """What `samples/version-1-finetuning` was saved from, with `trainable_only`, after one step."""
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    model.bias.requires_grad_(False)
    run = {"model": model, "copies": OnCopies([model.weight]), "traces": Tracing([model.weight])}
    run["copies"].train_mode = bool(steps)
    for _ in range(steps):
        model.weight.grad = torch.tensor([[0.5, -4.0]])
        run["copies"].step(), run["traces"].step()
    return run | {"ema": ts.EMA(model, trainable_only=True)}


@pytest.mark.parametrize("steps", [0, 1])
def test_a_conversion_says_that_the_mode_of_a_wrapper_is_lost(tmp_path, capsys, steps):
    ts.save(tmp_path / "run", sample_run(steps))
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "run.pt")]) == 0
    notes = capsys.readouterr().out
    assert f"train_mode={bool(steps)} of 'copies'" in notes and notes.count("train_mode") == 1


def test_the_sample_of_a_fine_tuning_run_opens():
    ts.load(Path(__file__).parent / "samples" / "version-1-finetuning", run := sample_run(0))
    assert run["copies"].train_mode and run["copies"].inner.state_dict()["state"][0]["step"] == 1
    assert run["traces"].state[run["model"].weight]["trace"].total.tolist() == [[0.25, -2.0]]
    torch.testing.assert_close(run["model"].weight, sample_run(1)["model"].weight)


class Words(nn.Module):
    def __init__(self, rows, columns=3, dtype=torch.float32):
        super().__init__()
        self.embed, self.head = nn.Embedding(rows, columns), nn.Linear(columns, rows)
        self.head.weight = self.embed.weight
        self.mix = nn.Linear(4, 4)
        self.to(dtype)


def give_gradients(model, step, shapes=None):
    """What lies beyond `shapes` gets none."""
    generator = torch.Generator().manual_seed(step)
    for name, p in model.named_parameters():
        shape = (shapes or {}).get(name, p.shape)
        p.grad = torch.zeros_like(p)
        p.grad[tuple(map(slice, shape))] = torch.randn(shape, generator=generator)


GROWABLE = {
    "AdamW": lambda ps: torch.optim.AdamW(ps, weight_decay=0, amsgrad=True),
    "SGD": lambda ps: torch.optim.SGD(ps, momentum=0.9),
    "Adagrad": lambda ps: torch.optim.Adagrad(ps, initial_accumulator_value=0.3),
    "Rprop": torch.optim.Rprop,
    "built-in Rprop": ts.optim.Rprop,
    "built-in Adan": lambda ps: ts.optim.Adan(ps),
    "masters": lambda ps: ts.optim.Adam(ps, master_weights=True),
    "weights as momentum": lambda ps: third_party("AccSGD")([{"params": ps, "lr": 0.1}]),
    "Adamax, fused": lambda ps: ts.fuse(torch.optim.Adamax(ps)),
    "slow weights": third_party("Ranger", use_gc=False),
    "made by the constructor": lambda ps: import_module("torch_optimizer").MADGRAD(ps),
    "inner": Sharing,
}


@pytest.mark.parametrize("name", GROWABLE)
@pytest.mark.parametrize("is_native", [True, False])
def test_a_grown_run_is_one_whose_new_rows_had_no_gradients(tmp_path, name, is_native):
    draw = random.Random(f"{name} {is_native}")
    torch.manual_seed(draw.getrandbits(32))
    rows, columns = draw.randint(2, 9), draw.randint(2, 5)
    sizes = [(rows, columns), *[(rows + draw.randint(1, 4), columns + draw.randint(0, 1))] * 2]
    dtype = torch.bfloat16 if name == "masters" else torch.float32
    small, grown, reference = models = [Words(*size, dtype) for size in sizes]
    shapes = {own: p.shape for own, p in small.named_parameters()}
    reference.load_state_dict(grown.state_dict())
    for own, shape in shapes.items():
        reference.get_parameter(own).data[tuple(map(slice, shape))] = small.get_parameter(own)
    runs = [{"model": m, "optimizer": GROWABLE[name](list(m.parameters()))} for m in models]
    for run in runs:
        run["ema"] = ts.EMA(run["model"], 0.5)

    def go(run, steps, shapes=None):
        for step in steps:
            give_gradients(run["model"], step, shapes)
            run["optimizer"].step()
            run["ema"].update()

    for run in (runs[0], runs[2]):
        go(run, range(3), shapes)
    ts.save(tmp_path, runs[0])
    source = tmp_path if is_native or name == "inner" else snapshot(runs[0])
    with pytest.raises(ts.TruestepError, match="grow=True"):
        ts.load(source, runs[1])
    assert "model/embed.weight: grown from" in str(ts.load(source, runs[1], grow=True).report)
    for run in runs[1:]:
        go(run, range(3, 6))
    for key in ("model", "ema"):  # Vector and scalar code round differently at a tensor's end.
        torch.testing.assert_close(runs[1][key].state_dict(), runs[2][key].state_dict())


def words(rows, build, steps=0):
    model = Words(rows, 5)
    optimizer = build(list(model.parameters()))
    for step in range(steps):
        give_gradients(model, step)
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("slice_p", [1, 3])
def test_flat_state_grows_by_rows_only(tmp_path, slice_p):
    ts.save(tmp_path, saved := words(5, lambda ps: ts.optim.Prodigy(ps, slice_p=slice_p), 2))
    ts.load(tmp_path, fresh := words(7, ts.optim.Prodigy), grow=True)
    for name, p in fresh["model"].named_parameters():
        old = saved["optimizer"].state[saved["model"].get_parameter(name)]
        added = p.detach().flatten()[::slice_p][len(old["s"]) :]
        assert torch.equal(fresh["optimizer"].state[p]["p0"], torch.cat([old["p0"], added]))
        assert torch.equal(fresh["optimizer"].state[p]["s"], torch.cat([old["s"], 0 * added]))
    give_gradients(fresh["model"], 2)
    fresh["optimizer"].step()
    wider = Words(5, 6)
    with pytest.raises(ts.TruestepError, match=r"embed\.weight: it has grown"):
        run = {"model": wider, "optimizer": ts.optim.Prodigy(wider.parameters())}
        ts.load(tmp_path, run, grow=True)


@pytest.mark.parametrize(
    "build", [torch.optim.Adafactor, ts.optim.Adafactor, third_party("AdaFactor")]
)
def test_factors_grow_along_their_own_dimension(tmp_path, build):
    ts.save(tmp_path, saved := words(5, build, 2))
    ts.load(tmp_path, fresh := words(7, build), grow=True)
    old, new = (run["optimizer"].state[run["model"].embed.weight] for run in (saved, fresh))
    (row,), (column,) = ([key for key in old if word in key] for word in ("row", "col"))
    assert torch.equal(new[row][:5], old[row]) and new[row][5:].flatten().tolist() == [0, 0]
    assert torch.equal(new[column], old[column])
    fresh["model"].embed.weight.grad = torch.ones(7, 5)
    fresh["optimizer"].step()


@pytest.mark.parametrize(
    "build", [lambda ps: tracing(nn.ParameterList(ps)), third_party("SOAP"), wrapped("Lookahead")]
)
def test_state_whose_new_part_is_not_known_is_refused(tmp_path, build):
    ts.save(tmp_path, saved := words(6, build, 2))
    with pytest.raises(ts.TruestepError, match=r"embed\.weight.* has grown"):
        ts.load(tmp_path, words(8, build), grow=True)
    ts.load(tmp_path, fresh := words(8, build), grow=True, partial=True)
    assert torch.equal(fresh["model"].embed.weight[:6], saved["model"].embed.weight)


class Misnamed(torch.optim.Optimizer):
    """No key says what it holds, and each tensor gets its first value in another way."""

    def __init__(self, params, extra=None):
        super().__init__(params, {"lr": 0.1})
        self.floor, self.extra = 0.25, extra

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not (state := self.state[p]):
                state.update(count=0, z=torch.ones_like(p), exp_avg=torch.empty_like(p))
                state["exp_avg"].data.copy_(p)
                state["master"] = torch.zeros_like(p)
                state["master"].fill_(self.floor)
                state["col"], state["odd"] = [p.new_full(p.shape[:1], 3.0)], torch.zeros_like(p)
            state["count"] += 1
            state["z"].lerp_(p.grad.square(), 0.5), state["exp_avg"].lerp_(p, 0.5)
            state["master"] = 0.5 * state["master"] + p.grad
            if self.extra:
                self.extra(state, p)
            p.sub_(p.grad, alpha=0.1)


def test_new_state_is_what_the_optimizer_starts_with_whatever_its_name(tmp_path):
    ts.save(tmp_path, saved := words(5, Misnamed, 2))  # The embedding is square.
    fresh, calls = words(7, Misnamed, 1), []
    fresh["optimizer"].register_step_post_hook(lambda *_: calls.append(1))
    lr_scheduler.StepLR(fresh["optimizer"], 3)
    generator = torch.get_rng_state()
    ts.load(tmp_path, fresh, grow=True)
    assert not calls and torch.equal(torch.get_rng_state(), generator)
    old, new = (run["optimizer"].state[run["model"].embed.weight] for run in (saved, fresh))
    added = {"z": torch.ones(2, 5), "master": torch.full((2, 5), 0.25), "odd": torch.zeros(2, 5)}
    added["exp_avg"] = fresh["model"].embed.weight.detach()[5:]
    expected = {key: torch.cat([old[key], rows]) for key, rows in added.items()}
    assert_identical(new, old | expected | {"col": [torch.full((7,), 3.0)]})


@pytest.mark.parametrize(
    "extra",
    [
        lambda state, p: state["odd"].lerp_(p, 0.01),
        lambda state, p: state["count"] > 14 and state["odd"].add_(p),
        lambda state, p: state["count"] == 1 and state["odd"].fill_(1 / len(p)),
    ],
)
def test_state_that_is_neither_a_number_nor_the_weights_is_refused(tmp_path, extra):
    ts.save(tmp_path, words(6, lambda ps: Misnamed(ps, extra), 15))
    with pytest.raises(ts.TruestepError, match=r"embed\.weight: .* what its odd should hold"):
        ts.load(tmp_path, words(8, lambda ps: Misnamed(ps, extra)), grow=True)


def test_nothing_shrinks_and_a_frozen_tensor_may_grow(tmp_path):
    saved, larger = Words(6), Words(8)
    ts.save(tmp_path, {"model": saved.requires_grad_(False)}, trainable_only=True)
    with pytest.raises(ts.TruestepError, match=r"embed.weight: shape \(6, 3\) .* \(5, 3\) here"):
        ts.load(tmp_path, {"model": Words(5)}, grow=True)
    with pytest.raises(ts.TruestepError, match=r"embed\.weight: was frozen"):
        ts.load(tmp_path, {"model": larger}, grow=True)
    ts.load(saved.state_dict(), {"model": larger}, grow=True)
    ts.load(tmp_path, {"model": larger}, grow=True)


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.8**step),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 20),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.LambdaLR(o, lambda s: 0.5**s)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_new_group_joins_the_schedule(tmp_path, name, is_first):
    saved = make_run(0)
    saved["scheduler"] = SCHEDULES[name](saved["optimizer"])
    train(saved["model"], saved["optimizer"], range(3), saved["scheduler"])
    ts.save(tmp_path, saved)

    model = Net(1)
    groups = [{"params": list(model.parameters())}, {"params": [nn.Parameter(torch.ones(2))]}]
    model.added, groups[1]["lr"] = groups[1]["params"][0], 0.03
    optimizer = torch.optim.AdamW(groups[::-1] if is_first else groups, lr=0.01)
    fresh = {"model": model, "optimizer": optimizer, "scheduler": SCHEDULES[name](optimizer)}
    source = tmp_path if is_first else snapshot(saved)
    assert "is new, and joins the schedule" in str(ts.load(source, fresh, partial=True).report)
    del model.added
    assert_continues_alike(fresh, saved)
    rates = [group["lr"] for group in optimizer.param_groups]
    assert rates[not is_first] == pytest.approx(3 * rates[is_first])
