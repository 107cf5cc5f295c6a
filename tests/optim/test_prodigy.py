"""What only Prodigy has: one estimate for all groups, which stays on the device."""

import copy
import inspect
import json

import prodigyopt
import pytest
import torch

import truestep as ts
from tests.optim.staged import (
    F32,
    F64,
    FEW,
    OPTIONS,
    assert_like_the_original,
    contents,
    make,
    params_of,
    set_gradients,
    train,
)
from tests.optim.test_forms import Recording
from tests.sameness import (
    assert_identical,
    assert_same,
    parameters,
)


def test_prodigy_has_the_packages_signature_and_defaults():
    expected, found = (
        [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (prodigyopt.Prodigy, ts.optim.Prodigy)
    )
    assert found[:-1] == expected
    assert ts.optim.Prodigy(parameters()).defaults == prodigyopt.Prodigy(parameters()).defaults


@pytest.mark.parametrize(
    "wrong",
    [{"d0": 0}, {"lr": 0}, {"eps": 0}, {"betas": (1, 0.9)}, {"slice_p": 0}, {"slice_p": 1.5}],
)
def test_prodigy_refuses(wrong):
    with pytest.raises(ValueError, match="Invalid"):
        ts.optim.Prodigy(parameters(), **wrong)


@pytest.mark.parametrize("form", ["fused", "loop"])
def test_prodigys_groups_share_one_estimate(form):
    def run(dtype, form):
        a, b, c, d = parameters(dtype, FEW)
        groups = [
            {"params": [a], "lr": 0.0},
            {"params": [b], "weight_decay": 0.3, "eps": 0.1, "betas": (0.5, 0.5), "d_coef": 9.0},
            {"params": [c], "d0": 2e-3},
        ]
        optimizer = train(make("Prodigy", groups, form, **OPTIONS["Prodigy"][0]), 4)
        optimizer.add_param_group({"params": [d], "lr": optimizer.param_groups[1]["lr"]})
        optimizer.param_groups[-1]["k"] = 4
        return train(optimizer, 4, first=4)

    assert_like_the_original("Prodigy", run, [form], [F64])


def test_prodigy_loads_the_state_that_the_first_groups_betas_made():
    def groups():
        a, b = parameters(F64, FEW[:2])
        return [{"params": [a], "betas": (0.0, 0.9)}, {"params": [b]}]

    original, ours = train(make("Prodigy", groups()), 2), make("Prodigy", groups(), "loop")
    for own, trained in zip(params_of(ours), params_of(original)):
        own.data.copy_(trained)
    ours.load_state_dict(original.state_dict())
    assert_same(contents(train(ours, 2, first=2)), contents(train(original, 2, first=2)))


def test_prodigy_refuses_groups_of_two_learning_rates():
    a, b = parameters(F32, FEW[:2])
    optimizer = ts.optim.Prodigy([{"params": [a]}, {"params": [b], "lr": 0.5}])
    with pytest.raises(RuntimeError, match=r"the same or 0, but they are \[1.0, 0.5\]"):
        train(optimizer, 1)
    assert not optimizer.state


@pytest.mark.parametrize("form", ["fused", "loop"])
def test_prodigy_takes_no_step_until_it_has_a_gradient_and_a_learning_rate(form):
    def run(dtype, form):
        params = parameters(dtype, FEW)
        optimizer = make("Prodigy", params, form, **OPTIONS["Prodigy"][0])
        optimizer.step()
        for lr, scale in ((1.0, 0), (0.0, 1)):
            optimizer.param_groups[0]["lr"] = lr
            for param in params:
                param.grad = torch.full_like(param, scale)
            optimizer.step()
        assert_identical(dict(enumerate(params)), dict(enumerate(parameters(dtype, FEW))))
        assert optimizer.param_groups[0]["k"] == optimizer.state[params[0]]["step"] == 0
        optimizer.param_groups[0]["lr"] = 1.0
        return train(optimizer, 4)

    assert_like_the_original("Prodigy", run, [form], [F64])


def test_prodigys_estimate_reads_and_writes_as_a_python_number():
    ours, original = (
        train(make("Prodigy", parameters(F64, FEW), form, **OPTIONS["Prodigy"][0]), 5)
        for form in ("fused", None)
    )
    group, logged = ours.param_groups[0], ours.param_groups[0]["d"]
    assert (type(logged), type(group["k"])) == (float, int)
    readers = [
        dict,
        copy.copy,
        lambda g: g.copy(),
        lambda g: {**g},
        lambda g: g | {},
        lambda g: {} | g,
    ]
    for step, read in enumerate([*readers, lambda g: dict(zip(g, g.values()))], 5):
        train(ours, 1, step), train(original, 1, step)
        assert read(group)["d"] == pytest.approx(original.param_groups[0]["d"], rel=1e-12)
    assert logged < group.get("d") and repr(group["d"]) in repr(ours)
    assert json.loads(json.dumps(ours.state_dict()["param_groups"]))[0]["d"] == group["d"]
    for optimizer in (ours, original):
        optimizer.param_groups[0]["d"] = 0.01
        optimizer.param_groups[0].update(d_max=0.01, d_numerator=0.0)
        train(optimizer, 2, first=20)
    assert_same(contents(ours), contents(original))


def test_prodigy_reads_nothing_from_the_device_in_a_step():
    optimizer = train(make("Prodigy", parameters(F64, FEW), "fused", capturable=True), 1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    with Recording():
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def test_prodigy_follows_edits_to_the_callers_own_groups():
    runs = []
    for kind in (ts.optim.Prodigy, prodigyopt.Prodigy):
        param = torch.nn.Parameter(torch.linspace(-1, 2, 7, dtype=torch.float64))
        group = {"params": [param]}
        optimizer = kind([group])
        for step in range(6):
            param.grad = param.detach().sin()
            group["weight_decay"] = step / 4
            optimizer.param_groups[0]["lr"] = 1 / (step + 1)
            assert group["lr"] == 1 / (step + 1)
            optimizer.step()
        runs.append(param)
    torch.testing.assert_close(*runs, rtol=1e-12, atol=0)


def test_prodigy_refuses_float16_state_also_after_a_conversion():
    model = torch.nn.Linear(5, 1, bias=False)
    optimizer = ts.optim.Prodigy(model.named_parameters(), d0=1e-3)
    param = model.half().weight
    param.data.fill_(1)
    param.grad = param.detach() / 1000
    with pytest.raises(ts.TruestepError, match=r"weight is float16.*master_weights=True"):
        optimizer.step()
    assert not optimizer.state
    optimizer.param_groups[0]["state_dtype"] = "float32"
    for _ in range(20):
        param.grad = param.detach() / 1000
        optimizer.step()
    assert (param < 1).all() and param.isfinite().all()


def test_prodigys_coupled_decay_leaves_the_gradients_as_torchs_optimizers_do():
    params, twins = parameters(F64, FEW[:2]), parameters(F64, FEW[:2])
    train(make("Prodigy", params, "loop", weight_decay=0.1, decouple=False), 1)
    set_gradients(twins, 0)
    assert all(torch.equal(param.grad, twin.grad) for param, twin in zip(params, twins))
