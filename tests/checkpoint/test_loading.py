"""A load matches by name, reports every difference at once, and changes nothing if it refuses."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import truestep as ts
from tests.checkpoint.runs import (
    Net,
    adamw,
    assert_identical,
    make_run,
    snapshot,
    state_by_name,
    train,
)
from tests.move.models import ready


def refusal(source, run, **options):
    before = snapshot(run)
    with pytest.raises(ts.TruestepError) as caught:
        ts.load(source, run, **options)
    assert_identical(snapshot(run), before)
    return str(caught.value)


def altered():
    model = Net(1)
    model.first = model.a
    del model.a
    model.b = nn.Linear(5, 6)
    model.c.double()
    return {"model": model, "optimizer": adamw(model)}


def test_a_whole_run_resumes_bit_for_bit(tmp_path):
    def build(seed):
        run = make_run(seed)
        run["scheduler"] = lr_scheduler.OneCycleLR(run["optimizer"], 0.1, total_steps=9)
        run["scaler"] = torch.amp.GradScaler("cpu", growth_interval=2)
        run["ema"] = ts.EMA(run["model"], decay=[0.5, 0.9], warmup=2)
        run["data"] = torch.Generator().manual_seed(seed)
        return run

    def advance(run):
        for _ in range(3):
            run["optimizer"].zero_grad()
            loss = run["model"](torch.randint(11, (9,), generator=run["data"])).square().mean()
            run["scaler"].scale(loss).backward()
            run["scaler"].step(run["optimizer"])
            run["scaler"].update()
            run["scheduler"].step()
            run["ema"].update()
        states = {key: thing.state_dict() for key, thing in run.items() if key != "data"}
        return states, run["ema"].state_dict(1), run["ema"].updates

    whole, resumed = build(0), build(1)
    advance(whole)
    ts.save(tmp_path, whole | {"step": 3})
    loaded = ts.load(tmp_path, resumed)
    assert loaded == {"step": 3} and set(loaded.report.restored) == set(whole)
    assert_identical(advance(resumed), advance(whole))


def test_random_generators(tmp_path):
    run = {
        "torch": torch.default_generator,
        "python": random,
        "numpy": np.random,
        "own": [random.Random(1), np.random.default_rng(2), np.random.RandomState(3)],
    }

    def draw():
        return [torch.rand(1).item(), *(g.random() for g in [random, np.random, *run["own"]])]

    ts.save(tmp_path, run)
    expected = draw()
    ts.load(tmp_path, run)
    assert draw() == expected


def test_one_error_lists_every_difference(tmp_path):
    ts.save(tmp_path, make_run(0, 1))
    run = altered()
    message = refusal(tmp_path, run | {"scheduler": lr_scheduler.StepLR(run["optimizer"], 1)})
    for entry in ("model", "optimizer"):
        assert f"{entry}/a.weight: only in the checkpoint, shape (5, 5)" in message
        assert f"{entry}/first.bias: not in the checkpoint, shape (5,)" in message
        assert f"{entry}/b.weight: shape (5, 5) in the checkpoint, but (6, 5) here" in message
        assert f"{entry}/c.bias: float32 in the checkpoint, but float64 here" in message
    assert "scheduler: not in the checkpoint, which has model, optimizer" in message
    assert all(option in message for option in ("rename=", "partial=True", "cast=True", "keys="))


@pytest.mark.parametrize("rename", [{"a": "first"}, lambda name: name.replace("a.", "first.")])
def test_deliberate_differences(tmp_path, rename):
    saved, run = make_run(0, 2), altered()
    ts.save(tmp_path, saved)
    own = run["model"].b.weight.clone()
    report = ts.load(tmp_path, run, rename=rename, partial=True, cast=True).report
    assert sorted(line.partition(":")[0] for line in report.left) == [
        f"{entry}/b.{name}" for entry in ("model", "optimizer") for name in ("bias", "weight")
    ]
    assert "model/c.bias: cast from float32 to float64" in str(report)
    assert torch.equal(run["model"].b.weight, own)
    assert torch.equal(run["model"].first.weight, saved["model"].a.weight)
    found, expected = state_by_name(run), state_by_name(saved)
    assert "b.weight" not in found
    assert_identical(found["first.weight"], expected["a.weight"])
    assert_identical(found["c.bias"]["exp_avg"], expected["c.bias"]["exp_avg"].double())


def test_a_rename_that_collides_is_refused(tmp_path):
    ts.save(tmp_path, {"model": Net()})
    message = refusal(tmp_path, {"model": Net(1)}, rename={"a": "b"}, partial=True)
    assert "both a.weight and b.weight" in message


def test_values_are_read_alone_and_other_entries_are_left_alone(tmp_path):
    ts.save(tmp_path, make_run(0, 1) | {"config": {"width": 5}})
    loaded = ts.load(tmp_path)
    assert loaded == {"config": {"width": 5}}
    assert loaded.report.unused == ["model", "optimizer"]
    with pytest.raises(KeyError, match="pass its object"):
        loaded["model"]
    assert ts.load(tmp_path, {"config": None})["config"] == {"width": 5}


def test_wrappers_do_not_count_and_ties_stay(tmp_path):
    saved, model = Net(0), Net(1)
    ts.save(tmp_path, {"model": nn.DataParallel(saved)})
    model.a = checkpoint_wrapper(model.a)
    ts.load(tmp_path, {"net": model}, keys={"net": "model"})
    assert_identical(model.state_dict(), saved.state_dict())
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("hooked", [False, True])
def test_different_values_under_tied_names_are_refused(tmp_path, hooked):
    untied, tied = Net(), Net(1)
    if hooked:
        tied.register_load_state_dict_post_hook(lambda module, keys: None)
    untied.head.weight = nn.Parameter(untied.embed.weight.detach().clone())
    ts.save(tmp_path, {"model": untied})
    ts.load(tmp_path, {"model": tied})
    assert torch.equal(tied.head.weight, untied.head.weight)
    untied.head.weight.data[3, 2] += 1
    ts.save(tmp_path, {"model": untied})
    message = refusal(tmp_path, {"model": tied}, partial=True)
    assert "model/embed.weight and model/head.weight" in message


def test_views_of_one_storage_must_agree_too(tmp_path):
    def pair(tied):
        first = torch.randn(3, 4)
        second = first.T if tied else torch.randn(4, 3)
        return {"model": nn.ParameterDict({"first": first, "second": second})}

    saved, target = pair(True), pair(True)
    ts.save(tmp_path, saved)
    ts.load(tmp_path, target)
    assert_identical(snapshot(target), snapshot(saved))
    ts.save(tmp_path, pair(False))
    assert "model/first and model/second" in refusal(tmp_path, target)


def test_a_strided_parameter_changes_only_its_own_elements(tmp_path):
    base, values = torch.zeros(3, 4), torch.randn(3, 2)
    ts.save(tmp_path, {"model": nn.ParameterList([values])})
    ts.load(tmp_path, {"model": nn.ParameterList([base[:, ::2]])})
    assert torch.equal(base[:, ::2], values) and not base[:, 1::2].any()


def test_autograd_notices_a_load(tmp_path):
    model = Net()
    ts.save(tmp_path, {"model": model})
    loss = model.a.weight.square().sum()
    ts.load(tmp_path, {"model": model})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class WithExtraState(nn.Linear):
    def __init__(self, note):
        super().__init__(2, 2)
        self.note = note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


class WithNarrowMethods(nn.Linear):
    def state_dict(self):
        return {"w": self.weight.detach()}

    def load_state_dict(self, state):
        self.weight.data.copy_(state["w"])


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: WithNarrowMethods(2, 3),
        lambda seed: WithExtraState(torch.ones(seed + 1)),
        lambda seed: nn.LazyLinear(2) if seed else nn.Linear(3, 2),
        lambda seed: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda seed: nn.utils.spectral_norm(nn.Linear(3, 2)),
        lambda seed: torch.optim.swa_utils.AveragedModel(Net(seed)),
    ],
)
def test_modules_that_load_in_their_own_way(tmp_path, build):
    saved, fresh = {"model": build(0)}, {"model": build(1)}
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    assert_identical(snapshot(fresh), snapshot(saved))


class Picky:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]
        if self.position < 0:
            raise ValueError("no such position")


@pytest.mark.parametrize("hooked", [False, True])
def test_an_object_that_raises_undoes_the_whole_load(tmp_path, hooked):
    ts.save(tmp_path, make_run(0, 3) | {"extra": WithExtraState(1), "a": Picky(5), "b": Picky(-1)})
    run = make_run(1, 1) | {"extra": WithExtraState(2), "a": Picky(1), "b": Picky(2)}
    if hooked:
        run["optimizer"].register_load_state_dict_post_hook(lambda optimizer: None)
        run["model"].register_load_state_dict_post_hook(lambda module, keys: None)
    assert "'b' refused its state" in refusal(tmp_path, run)
    train(run["model"], run["optimizer"], [1])
    assert_identical(run["model"].state_dict(), make_run(1, 2)["model"].state_dict())


def test_entries_of_another_kind_are_refused(tmp_path):
    saved, run = make_run(0, 1), make_run(1)
    ts.save(tmp_path, saved | {"scheduler": lr_scheduler.StepLR(saved["optimizer"], 1)})
    run["scheduler"] = lr_scheduler.CosineAnnealingLR(run["optimizer"], 5)
    message = refusal(tmp_path, run, keys={"model": "optimizer", "optimizer": "model"})
    assert "model: the checkpoint has the state of a AdamW here" in message
    assert "optimizer: the checkpoint has the state of a Net here" in message
    assert "scheduler: saved from a StepLR, without the T_max" in message


def test_a_device_that_has_no_addresses(tmp_path):
    lazy = ready("lazy")
    ts.save(tmp_path, {"model": ts.move(Net(0), lazy)})
    ts.load(tmp_path, {"model": (model := ts.move(Net(1), lazy))})
    assert_identical(ts.move(model, "cpu").state_dict(), Net(0).state_dict())


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    ts.save(tmp_path, {"model": nn.Linear(2, 2)})
    with pytest.raises(ts.TruestepError, match=r"model/weight: .* meta device"):
        ts.load(tmp_path, {"model": nn.Linear(2, 2, device="meta")})


def test_state_dicts_work_in_the_place_of_their_objects(tmp_path):
    saved, first, second = make_run(0, 2), make_run(1), Net(2)
    ts.save(tmp_path, snapshot(saved))
    assert_identical(dict(ts.load(tmp_path)), snapshot(saved))
    ts.load(tmp_path, first)
    assert_identical(snapshot(first), snapshot(saved))
    ts.save(tmp_path, saved)
    ts.load(tmp_path, {"model": second.state_dict()})
    assert_identical(second.state_dict(), saved["model"].state_dict())


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="expected a dict"):
        ts.save(tmp_path, Net())
    with pytest.raises(TypeError, match="keys of a checkpoint are strings"):
        ts.save(tmp_path, {1: 2})
    with pytest.raises(TypeError, match=r"ts\.latest gives None"):
        ts.load(None)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        ts.load(tmp_path / "nothing")
    ts.save(tmp_path / "run-1", {"step": 1})
    with pytest.raises(ts.TruestepError, match="It holds checkpoints, though"):
        ts.load(tmp_path)
    with pytest.raises(ValueError, match="keys= maps"):
        ts.load(tmp_path / "run-1", {}, keys={"model": "net"})


class Masters:
    """Rebuilds float32 copies from the model when it is loaded, as mixed-precision wrappers do."""

    def __init__(self, model):
        self.model, self.limit = model, 10
        self.load_state_dict({"count": 0})

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        if state["count"] > self.limit:
            raise ValueError("too many")
        self.count, self.copy = state["count"], self.model.a.weight.detach().clone()


def test_an_own_loader_sees_the_loaded_weights_as_in_a_plain_script(tmp_path):
    saved, model = Net(0), Net(1)
    masters = Masters(saved)
    masters.count = 5
    ts.save(tmp_path, {"model": saved, "masters": masters})
    run = {"masters": Masters(model), "model": model}
    run["masters"].limit = 4
    assert "too many" in refusal(tmp_path, run)
    assert torch.equal(run["masters"].copy, Net(1).a.weight)
    run["masters"].limit = 5
    ts.load(tmp_path, run)
    assert torch.equal(run["masters"].copy, saved.a.weight)


def test_an_optimizers_own_loader_sees_the_loaded_weights_too(tmp_path):
    class Anchored(torch.optim.AdamW):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.anchor = self.param_groups[0]["params"][0].detach().clone()

    saved, fresh = (make_run(seed, 1, lambda m: Anchored(m.parameters())) for seed in (0, 1))
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    assert torch.equal(fresh["optimizer"].anchor, saved["model"].idle)


def test_a_dict_of_the_live_tensors_is_read_before_any_is_written():
    run, before = make_run(0, 2), make_run(0, 2)
    source = {key: thing.state_dict() for key, thing in run.items()}
    order = [name for name, _ in run["model"].named_parameters()]
    ts.load(source, run, rename={"a": "b", "b": "a"}, order=order)
    for new, old in ("ab", "ba"):
        assert torch.equal(getattr(run["model"], new).weight, getattr(before["model"], old).weight)
        assert_identical(
            state_by_name(run)[f"{new}.weight"], state_by_name(before)[f"{old}.weight"]
        )


def test_averages_that_a_partial_load_leaves_start_from_the_loaded_model(tmp_path):
    saved, model = Net(0), Net(1)
    saved.a.requires_grad_(False)
    ema = ts.EMA(saved, trainable_only=True)
    ema.update()
    ts.save(tmp_path, {"model": saved, "ema": ema})
    ema = ts.EMA(model)
    ts.load(tmp_path, {"model": model, "ema": ema}, partial=True)
    assert ema.updates == 1 and torch.equal(ema["a.weight"], saved.a.weight)


def test_a_load_that_the_end_of_applied_would_undo_is_refused(tmp_path):
    ts.save(tmp_path, {"model": Net(0)})
    model = Net(1)
    with ts.EMA(model).applied():
        assert "inside ema.applied()" in refusal(tmp_path, {"model": model})


def test_an_entry_of_the_dict_is_read_before_the_weights_that_it_aliases_are_written():
    model, other = Net(0), Net(1)
    run = {"model": model, "masters": Masters(model), "copy": Net(2).state_dict()}
    source = {"model": other.state_dict(), "masters": {"count": 1}, "copy": model.state_dict()}
    ts.load(source, run)
    assert_identical(model.state_dict(), other.state_dict())
    assert_identical(run["copy"], Net(0).state_dict())


def test_parameters_in_any_container_are_filled_in_place(tmp_path):
    def build(count):
        latents = [nn.Parameter(torch.randn(3)) for _ in range(count)]
        return {"latents": latents, "by_class": {7: torch.randn(2, requires_grad=True), "n": count}}

    saved, fresh = build(2), build(2)
    ts.save(tmp_path, saved | {"losses": [torch.ones(1)]})
    loaded = ts.load(tmp_path, fresh | {"losses": [torch.zeros(1), torch.zeros(1)]})
    assert_identical(fresh, saved)
    assert loaded["losses"] == [1] and loaded.report.restored == ["latents", "by_class"]
    with pytest.raises(ts.TruestepError, match=r"latents/2: not in the checkpoint, shape \(3,\)"):
        ts.load(tmp_path, build(3))


def test_a_file_that_fails_after_its_check_is_not_said_to_have_changed_nothing(tmp_path):
    class Truncating(Picky):
        def load_state_dict(self, state):
            next(tmp_path.glob("*.safetensors")).write_bytes(b"")

    ts.save(tmp_path, {"model": Net(0), "position": Picky(1)})
    with pytest.raises(ts.TruestepError, match=r"is damaged: .* partly loaded"):
        ts.load(tmp_path, {"model": Net(1), "position": Truncating(1)})
