"""Optimizer state comes back exactly, and on the parameter that has its name."""

import random
from collections import deque

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, snapshot, state_by_name, train


def third_party(name, **options):
    def build(parameters):
        import pytorch_optimizer

        return getattr(pytorch_optimizer, name)(list(parameters), lr=0.01, **options)

    return build


def wrapped(name):
    def build(parameters):
        import pytorch_optimizer

        return getattr(pytorch_optimizer, name)(torch.optim.NAdam(parameters, lr=0.01))

    return build


OPTIMIZERS = {
    **{
        name: getattr(torch.optim, name)
        for name in ["AdamW", "NAdam", "ASGD", "Adagrad", "Rprop", "Adafactor"]
    },
    "our NAdam": ts.optim.NAdam,
    "our Lamb": lambda parameters: ts.optim.Lamb(parameters, clip_grad_norm=0.1),
    "ts.fuse": lambda parameters: ts.fuse(third_party("AdaBelief")(parameters)),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "fused": lambda parameters: torch.optim.Adam(parameters, fused=True, amsgrad=True),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2),
    **{
        name: third_party(name)
        for name in ["Lamb", "Prodigy", "MADGRAD", "AggMo", "AdaShift", "SOAP", "StableAdamW"]
    },
    "SCION": third_party("SCION"),
    "Lookahead": wrapped("Lookahead"),
    "OrthoGrad": wrapped("OrthoGrad"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps_before_load", [0, 1])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, name, steps_before_load):
    def build(model):
        return OPTIMIZERS[name](model.parameters())

    whole = make_run(0, 3, build)
    ts.save(tmp_path, whole)
    resumed = make_run(1, steps_before_load, build)
    ts.load(tmp_path, resumed)
    for run in (whole, resumed):
        train(run["model"], run["optimizer"], range(3, 7))
    assert_identical(snapshot(resumed), snapshot(whole))


@pytest.mark.parametrize("name", ["NAdam", "our NAdam", "Lookahead", "OrthoGrad"])
def test_state_beside_bfloat16_weights_is_not_cast(tmp_path, name):
    def build(model):
        return OPTIMIZERS[name](model.bfloat16().parameters())

    saved, fresh = make_run(0, 3, build), make_run(1, 0, build)
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    inner = getattr(fresh["optimizer"], "optimizer", fresh["optimizer"])
    assert inner.state[fresh["model"].a.weight]["mu_product"].dtype != torch.bfloat16
    assert_identical(snapshot(fresh), snapshot(saved))


class Overriding(torch.optim.SGD):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


@pytest.mark.parametrize("kind", [torch.optim.SGD, Overriding])
def test_nested_and_non_tensor_state_keeps_its_types(tmp_path, kind):
    saved, fresh = (make_run(seed, 0, lambda m: kind(m.parameters())) for seed in (0, 1))
    state = {
        "phase": "warm",
        "master": torch.rand(5, 5, dtype=torch.float64),
        "codes": [torch.arange(4, dtype=torch.int8), ("x", 3)],
        "window": deque([1.5], maxlen=4),
        7: {"count": 2},
    }
    saved["optimizer"].state[saved["model"].b.weight] = state
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    assert_identical(state_by_name(fresh), {"b.weight": state})


def grouped(order, rates):
    def build(model):
        named = dict(model.named_parameters())
        groups = {}
        for name in order:
            groups.setdefault(rates[name], []).append(named[name])
        return torch.optim.AdamW([{"params": g, "lr": key[0]} for key, g in groups.items()])

    return build


@pytest.mark.parametrize("seed", range(8))
def test_state_rates_and_schedules_follow_names_through_any_order_and_grouping(tmp_path, seed):
    draw = random.Random(seed)
    names = [name for name, _ in Net().named_parameters()]
    rates = {name: draw.choice([0.01, 0.02, 0.05]) for name in names}
    runs = []
    for model_seed in (0, 1):
        # A second part of the key splits parameters with one rate over several groups.
        keys = {n: (rates[n] + model_seed, draw.randrange(2)) for n in names}
        run = make_run(model_seed, 0, grouped(draw.sample(names, len(names)), keys))
        first = lr_scheduler.LinearLR(run["optimizer"], total_iters=3)
        second = lr_scheduler.CosineAnnealingWarmRestarts(run["optimizer"], 5)
        run["scheduler"] = lr_scheduler.SequentialLR(run["optimizer"], [first, second], [3])
        runs.append(run)
    saved, fresh = runs
    train(saved["model"], saved["optimizer"], range(2), saved["scheduler"])
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    for run in runs:
        train(run["model"], run["optimizer"], range(2, 6), run["scheduler"])
    assert_identical(state_by_name(fresh), state_by_name(saved))
    assert_identical(fresh["model"].state_dict(), saved["model"].state_dict())


def test_the_order_of_the_state_dict_does_not_matter(tmp_path):
    saved, fresh = make_run(0, 2), make_run(1)
    for p in reversed(list(saved["optimizer"].state)):
        saved["optimizer"].state[p] = saved["optimizer"].state.pop(p)
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    assert_identical(state_by_name(fresh), state_by_name(saved))


def test_groups_with_different_rates_cannot_be_merged(tmp_path):
    def build(model):
        groups = [{"params": model.a.parameters(), "lr": 0.5}, {"params": model.b.parameters()}]
        return torch.optim.AdamW(groups)

    ts.save(tmp_path, make_run(0, 1, build))
    merged = make_run(1, 0, lambda m: torch.optim.AdamW([*m.a.parameters(), *m.b.parameters()]))
    with pytest.raises(ts.TruestepError, match=r"a.weight and b.weight .* lr \(0.5 and 0.001\)"):
        ts.load(tmp_path, merged)


@pytest.mark.parametrize("name", ["LBFGS", "Lookahead"])
def test_state_that_may_span_a_group_needs_the_saved_order(tmp_path, name):
    ts.save(tmp_path, make_run(0, 2, lambda m: OPTIMIZERS[name](m.parameters())))
    other = make_run(1, 0, lambda m: OPTIMIZERS[name](list(m.parameters())[::-1]))
    with pytest.raises(ts.TruestepError, match=r"saved order: idle, embed\.weight, a\.weight"):
        ts.load(tmp_path, other)


def test_a_parameter_without_a_gradient_stays_without_state(tmp_path):
    ts.save(tmp_path, make_run(0, 2))
    fresh = make_run(1)
    fresh["model"].idle.grad = torch.ones(3)
    fresh["optimizer"].step()
    ts.load(tmp_path, fresh)
    assert fresh["model"].idle not in fresh["optimizer"].state
    assert len(fresh["optimizer"].state) == 11


def test_saving_before_the_first_step_changes_nothing_and_loading_it_resets(tmp_path):
    def build(model):
        return OPTIMIZERS["Lamb"](model.parameters())

    fresh = make_run(0, 0, build)
    before = snapshot(fresh)
    ts.save(tmp_path, fresh)
    assert_identical(snapshot(fresh), before)
    trained = make_run(1, 2, build)
    assert trained["optimizer"].param_groups[0]["step"] == 2
    ts.load(tmp_path, trained)
    assert_identical(snapshot(trained), before)


def test_state_of_the_wrong_shape_is_named(tmp_path):
    saved = make_run(0, 1)
    saved["optimizer"].state[saved["model"].c.bias]["exp_avg_sq"] = torch.ones(4)
    ts.save(tmp_path, saved)
    with pytest.raises(
        ts.TruestepError, match=r"optimizer/c.bias/exp_avg_sq: shape \(4,\).*\(5,\)"
    ):
        ts.load(tmp_path, make_run(1))


@pytest.mark.parametrize("name", ["SGD", "NAdam", "MADGRAD"])
def test_another_algorithm_is_refused(tmp_path, name):
    ts.save(tmp_path, make_run(0, 1))
    with pytest.raises(ts.TruestepError, match=f"saved from AdamW, but this is {name}"):
        ts.load(tmp_path, make_run(1, 0, lambda m: OPTIMIZERS[name](m.parameters())))


@pytest.mark.parametrize("hooked", [False, True])
def test_the_target_keeps_its_form_and_its_tensor_lr(tmp_path, hooked):
    ts.save(
        tmp_path, make_run(0, 1, lambda m: torch.optim.Adam(m.parameters(), 0.25, foreach=True))
    )
    lr = torch.tensor(1.0)
    fresh = make_run(1, 0, lambda m: torch.optim.Adam(m.parameters(), lr, fused=True))
    calls = []
    if hooked:
        fresh["optimizer"].register_load_state_dict_post_hook(calls.append)
    ts.load(tmp_path, fresh)
    group = fresh["optimizer"].param_groups[0]
    assert group["lr"] is lr and lr == 0.25
    assert (group["fused"], group["foreach"], len(calls)) == (True, None, hooked)

    ts.save(tmp_path, fresh)
    plain = make_run(2, 0, lambda m: torch.optim.Adam(m.parameters()))
    ts.load(tmp_path, plain)
    assert_identical(plain["optimizer"].param_groups[0]["lr"], 0.25)


def test_existing_state_and_its_containers_are_reused(tmp_path):
    saved, live = make_run(0, 3), make_run(1, 1)
    optimizer, weight = live["optimizer"], live["model"].a.weight
    held = optimizer.state, optimizer.param_groups[0], optimizer.state[weight]["exp_avg"]
    ts.save(tmp_path, saved)
    ts.load(tmp_path, live)
    now = optimizer.state, optimizer.param_groups[0], optimizer.state[weight]["exp_avg"]
    assert all(one is other for one, other in zip(held, now))
    assert_identical(snapshot(live), snapshot(saved))


def test_state_that_aliases_a_weight_or_other_state_is_not_written_through(tmp_path):
    saved, live = make_run(0, 3), make_run(1, 1)
    state = live["optimizer"].state
    state[live["model"].a.weight]["exp_avg"] = live["model"].a.weight.data
    state[live["model"].b.bias]["exp_avg"] = state[live["model"].b.bias]["exp_avg_sq"]
    ts.save(tmp_path, saved)
    ts.load(tmp_path, live)
    assert_identical(snapshot(live), snapshot(saved))


@pytest.mark.parametrize("saved_last", [False, True])
def test_state_takes_the_layout_of_its_parameter(tmp_path, saved_last):
    def build(channels_last):
        model = nn.Conv2d(3, 4, 2)
        if channels_last:
            model.to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    saved, fresh = build(saved_last), build(not saved_last)
    saved["model"](torch.randn(2, 3, 5, 5)).square().sum().backward()
    saved["optimizer"].step()
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    assert state_by_name(fresh)["weight"]["exp_avg"].stride() == fresh["model"].weight.stride()
    assert_identical(state_by_name(fresh), state_by_name(saved))


def test_names_come_from_several_modules_loose_tensors_and_the_caller(tmp_path):
    def build(seed, step):
        torch.manual_seed(seed)
        run = {"g": nn.Linear(3, 3), "d": nn.Linear(3, 3), "alpha": nn.Parameter(torch.randn(3))}
        copy = nn.Parameter(torch.randn(3))
        tensors = [*run["g"].parameters(), *run["d"].parameters(), run["alpha"], copy]
        return run | {"optimizer": torch.optim.Adam(tensors[::step])}, tensors

    (saved, before), (fresh, after) = build(0, 1), build(1, -1)
    for p in before:
        p.grad = torch.randn_like(p)
    saved["optimizer"].step()
    with pytest.raises(
        ts.TruestepError, match=r"have none:\n  group 0, position 5, shape \(3,\)\n"
    ):
        ts.save(tmp_path, saved)
    ts.save(tmp_path, saved, names={"copy": before[-1]})
    ts.load(tmp_path, fresh, names={"copy": after[-1]})
    for old, new in zip(before, after):
        assert_identical(fresh["optimizer"].state[new], saved["optimizer"].state[old])
    assert torch.equal(fresh["alpha"], saved["alpha"])


@pytest.mark.parametrize("named_groups", [False, True])
def test_an_optimizer_loads_alone_in_a_later_stage(tmp_path, named_groups):
    saved, model = make_run(0, 2), Net(1)
    ts.save(tmp_path, saved)
    assert ts.load(tmp_path, {"model": model}).report.unused == ["optimizer"]
    named = list(model.named_parameters())[::-1]
    optimizer = torch.optim.AdamW(named if named_groups else [p for _, p in named])
    ts.load(tmp_path, {"optimizer": optimizer}, names=None if named_groups else model)
    assert_identical(state_by_name({"model": model, "optimizer": optimizer}), state_by_name(saved))


def test_a_scheduler_alone_notices_that_the_groups_moved(tmp_path):
    def build(step):
        model = Net()
        groups = [{"params": model.a.parameters(), "lr": 0.5}, {"params": model.b.parameters()}]
        return {"scheduler": lr_scheduler.StepLR(torch.optim.AdamW(groups[::step]), 2)}

    ts.save(tmp_path, build(1))
    with pytest.raises(ts.TruestepError, match="another order; load it with its optimizer"):
        ts.load(tmp_path, build(-1))


def test_state_follows_its_model_to_another_key(tmp_path):
    def twins(seed):
        models = Net(seed), Net(seed + 1)
        return *models, torch.optim.AdamW([p for model in models for p in model.parameters()])

    left, right, optimizer = twins(0)
    train(left, optimizer, range(1))
    train(right, optimizer, range(2))
    ts.save(tmp_path, {"left": left, "right": right, "optimizer": optimizer})
    for one, other in (("left", "right"), ("x", "y")):
        first, second, fresh = twins(5)
        run = {one: first, other: second, "optimizer": fresh}
        ts.load(tmp_path, run, keys={one: "right", other: "left"})
        for model, saved in ((first, right), (second, left)):
            assert torch.equal(model.a.weight, saved.a.weight)
            assert_identical(fresh.state[model.a.weight], optimizer.state[saved.a.weight])


def test_the_optimizers_of_twin_models_cannot_change_places(tmp_path):
    one, two = make_run(0, 1), make_run(1, 2)
    models = {"first": one["model"], "second": two["model"]}
    ts.save(tmp_path, models | {"optimizers": [one["optimizer"], two["optimizer"]]})
    swapped = models | {"optimizers": [two["optimizer"], one["optimizer"]]}
    with pytest.raises(ts.TruestepError, match=r"optimizers/0: .* 'first', but steps 'second'"):
        ts.load(tmp_path, swapped)
    expected = snapshot(one)
    ts.load(tmp_path, swapped, keys={"first": "second", "second": "first"})
    assert_identical(snapshot(two), expected)


def test_a_decay_of_0_and_one_of_0_point_0_may_share_a_group(tmp_path):
    def build(model):
        groups = [
            {"params": model.a.parameters(), "weight_decay": 0},
            {"params": model.b.parameters()},
        ]
        return torch.optim.AdamW(groups, weight_decay=0.0)

    saved = make_run(0, 1, build)
    ts.save(tmp_path, saved)
    merged = make_run(1, 0, lambda m: torch.optim.AdamW([*m.a.parameters(), *m.b.parameters()]))
    ts.load(tmp_path, merged)
    assert merged["optimizer"].param_groups[0]["weight_decay"] == 0
    assert_identical(state_by_name(merged), state_by_name(saved))


def in_dtype(dtype, kind, **options):
    return lambda model: kind(model.to(dtype).parameters(), **options)


def test_a_cast_of_the_weights_does_not_round_float32_moments(tmp_path):
    saved = make_run(0, 2, in_dtype(torch.float32, ts.optim.Adam, master_weights=True))
    fresh = make_run(1, 0, in_dtype(torch.bfloat16, ts.optim.Adam, master_weights=True))
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh, cast=True)
    assert_identical(state_by_name(fresh), state_by_name(saved))


def test_master_weights_can_be_turned_on_at_a_load(tmp_path):
    saved = make_run(0, 2, in_dtype(torch.bfloat16, ts.optim.Adam))
    fresh, plain = (
        make_run(1, 0, in_dtype(torch.bfloat16, ts.optim.Adam, master_weights=True)) for _ in "12"
    )
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh)
    for key, obj in plain.items():
        obj.load_state_dict(saved[key].state_dict())
    for run in (fresh, plain):
        train(run["model"], run["optimizer"], [2])
    assert_identical(state_by_name(fresh), state_by_name(plain))


@pytest.mark.parametrize("kind", [torch.optim.ASGD, torch.optim.Adafactor])
def test_a_cast_reaches_factored_state_and_leaves_the_counters_of_a_0_d_parameter(tmp_path, kind):
    def build(dtype):
        model = nn.ParameterList(torch.ones(shape, dtype=dtype) for shape in [(), (2, 3)])
        for p in model:
            p.grad = torch.ones_like(p)
        run = {"model": model, "optimizer": kind(model.parameters(), lr=0.0123)}
        run["optimizer"].step()
        return run

    saved, fresh = build(torch.float32), build(torch.bfloat16)
    expected = {
        name: {key: value.to(own[key].dtype) for key, value in state_by_name(saved)[name].items()}
        for name, own in state_by_name(fresh).items()
    }
    ts.save(tmp_path, saved)
    ts.load(tmp_path, fresh, cast=True)
    assert_identical(state_by_name(fresh), expected)


def test_a_class_of_the_same_name_from_elsewhere_is_noted(tmp_path):
    ts.save(tmp_path, make_run(0, 1))
    assert not ts.load(
        tmp_path, make_run(1, 0, lambda m: ts.optim.AdamW(m.parameters()))
    ).report.notes
    other = type("AdamW", (torch.optim.AdamW,), {"__module__": "mine"})
    (note,) = ts.load(tmp_path, make_run(1, 0, lambda m: other(m.parameters()))).report.notes
    assert note == "optimizer: saved from torch.optim.adamw.AdamW, and loaded into mine.AdamW"


def test_tensor_options_of_another_length_are_refused(tmp_path):
    model = nn.Linear(3, 2)
    saved, live = (torch.optim.SGD(model.parameters()) for _ in range(2))
    saved.param_groups[0]["betas"] = (0.9, 0.99, 0.999)
    live.param_groups[0]["betas"] = (torch.tensor(0.5), torch.tensor(0.6))
    ts.save(tmp_path, {"optimizer": saved}, names=model)
    with pytest.raises(ts.TruestepError, match="betas: 3 values in the checkpoint, but 2 here"):
        ts.load(tmp_path, {"optimizer": live}, names=model)
