"""Adafactor and Prodigy beside their originals, and beside a float64 run of those."""

import copy
import inspect
import json
import pickle

import prodigyopt
import pytest
import torch

import truestep as ts
from tests.optim.test_forms import Recording, peak_extra_bytes
from tests.sameness import (
    BACKEND_OF,
    FORMS,
    STAGED,
    assert_identical,
    assert_ran_on,
    assert_same,
    draw,
    parameters,
    ulps_apart,
)

slow = pytest.mark.slow
F32, F64 = torch.float32, torch.float64
ORIGINALS = {"Adafactor": torch.optim.Adafactor, "Prodigy": prodigyopt.Prodigy}
FEW = [(5, 7), (6, 6), (15,), (4, 16)]
ODD = [*FEW, (1, 9), (9, 1), (1, 1), (3, 17, 65), (4, 3, 3, 2), (1,), (), (2, 70001)]
ESTIMATES = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")

# Adafactor's default eps1 follows the dtype, so a float64 run would have another.
BASE = {"Adafactor": {"eps": (1e-7, 1e-3)}, "Prodigy": {"d0": 1e-3}}
OPTIONS = {
    "Adafactor": [
        {"weight_decay": 0.1},
        {"lr": 0.9, "maximize": True, "d": 1.5, "beta2_decay": -0.3},
        {"eps": (0.3, 2.0), "beta2_decay": 0},
    ],
    "Prodigy": [
        {"weight_decay": 0.1, "slice_p": 3},
        {"use_bias_correction": True, "safeguard_warmup": True, "d_coef": 2.0, "beta3": 0.9},
        {"weight_decay": 0.1, "decouple": False, "growth_rate": 1.1, "slice_p": 11},
        {"betas": (0.0, 0.99), "lr": 0.5},
    ],
}


def make(name, params, form=None, **options):
    """Ours in that form, or the original."""
    kind = ORIGINALS[name] if form is None else getattr(ts.optim, name)
    return kind(params, **(BASE[name] | options), **FORMS.get(form, {}))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(params, step):
    """They have a common direction, without which Prodigy's estimate would not grow."""
    trend, noise = (torch.Generator().manual_seed(seed) for seed in (7, 100 + step))
    for index, param in enumerate(params):
        grad = (draw(param.shape, F32, trend) + draw(param.shape, F32, noise) / 2) / 2 ** (
            index % 3
        )
        param.grad = None if (index + step) % 5 == 4 else grad.to(param.dtype)


def train(optimizer, steps=8, first=0):
    for step in range(first, first + steps):
        set_gradients(params_of(optimizer), step)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9375
    return optimizer


def contents(optimizer):
    """As `sameness.contents`, with what prodigyopt keeps as Python's numbers or as a single 0."""
    found = {}
    for index, param in enumerate(params_of(optimizer)):
        state = {"param": param, **optimizer.state.get(param, {})}
        if "p0" in state:
            state |= {
                "p0": state["p0"].expand_as(state["s"]),
                "step": torch.as_tensor(state["step"]),
            }
            state["step"] = state["step"].float()
        found |= {(index, key): value.detach().clone() for key, value in state.items()}
    return found


def estimates(optimizer):
    return {key: value for key, value in optimizer.param_groups[-1].items() if key in ESTIMATES}


def assert_like_the_original(name, run, forms, dtypes=(F64, F32)):
    """`run(dtype, form)` gives a trained optimizer."""
    originals = {dtype: run(dtype, None) for dtype in {F64, *dtypes}}
    for form in forms:
        for dtype in dtypes:
            ours, exact = run(dtype, form), contents(originals[F64]) if dtype == F32 else None
            assert_ran_on(ours, BACKEND_OF.get(form, form))
            assert_same(contents(ours), contents(originals[dtype]), exact)
            if name == "Prodigy":
                close = pytest.approx(
                    estimates(originals[F64]), rel=1e-12 if dtype == F64 else 1e-5
                )
                assert estimates(ours) == close
    return originals[F64]


@pytest.mark.parametrize("name", STAGED)
def test_every_form_gives_the_originals_result(name):
    def run(dtype, form):
        return train(make(name, parameters(dtype, FEW), form, **OPTIONS[name][0]))

    original = assert_like_the_original(name, run, ["fused", "foreach", "loop"])
    assert name != "Prodigy" or original.param_groups[0]["d"] > 3 * BASE[name]["d0"]


def in_other_layouts(params):
    def turned(param):
        if param.ndim == 4:
            return param.contiguous(memory_format=torch.channels_last)
        return param.mT.contiguous().mT if param.ndim > 1 else param

    return list(map(turned, params))


@slow
@pytest.mark.parametrize("arrange", [list, in_other_layouts])
@pytest.mark.parametrize(("name", "options"), [(n, o) for n in STAGED for o in OPTIONS[n]], ids=str)
def test_every_option_on_odd_shapes_and_layouts(name, options, arrange):
    def run(dtype, form):
        return train(make(name, arrange(parameters(dtype, ODD)), form, **options))

    assert_like_the_original(name, run, FORMS, (F64, F32) if name == "Adafactor" else (F64,))


@slow
@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("options", OPTIONS["Prodigy"], ids=str)
def test_each_float32_step_of_prodigy_is_as_exact_as_the_packages(options, form):
    """Over a run, the error of the one number `d` scales all others, so their ratio is luck."""
    ours = make("Prodigy", in_other_layouts(parameters(F32, ODD)), form, **options)
    for step in range(8):
        twins = [make("Prodigy", [p.to(t, copy=True) for p in params_of(ours)]) for t in (F32, F64)]
        for twin in twins:
            twin.load_state_dict(copy.deepcopy(ours.state_dict()))
        assert_same(*(contents(train(each, 1, step)) for each in (ours, *twins)))
        assert estimates(ours) == pytest.approx(estimates(twins[1]), rel=1e-6)
    whole_run = train(make("Prodigy", parameters(F64, ODD), **options))
    assert estimates(ours) == pytest.approx(estimates(whole_run), rel=1e-5)


@pytest.mark.parametrize("form", ["fused", "loop", pytest.param("foreach", marks=slow)])
@pytest.mark.parametrize("name", STAGED)
def test_empty_parameters_change_nothing_for_the_others(name, form):
    """torch's Adafactor divides by zero on them."""
    options, empty = OPTIONS[name][0], [(0, 3), (4, 0), (0,)]
    expected = contents(train(make(name, parameters(F32, FEW), form, **options)))
    found = contents(train(make(name, parameters(F32, FEW + empty), form, **options)))
    assert all(value.isfinite().all() for value in found.values())
    assert_identical({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize("name", STAGED)
def test_any_number_of_threads_gives_the_same_bits(name):
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            params = parameters(F32, [(5, 7), (2, 70016), (2100, 144)])
            ours = train(make(name, params, "fused", **OPTIONS[name][0]), 3)
            runs.append((contents(ours), estimates(ours)))
    finally:
        torch.set_num_threads(before)
    for found, numbers in runs[1:]:
        assert_identical(found, runs[0][0])
        assert numbers == runs[0][1]


@pytest.mark.parametrize("name", STAGED)
def test_state_dicts_go_both_ways(name):
    def start():
        return [*parameters(F64, FEW), torch.zeros(4, 3, dtype=F64)]  # prodigyopt's short p0

    params, options = start(), OPTIONS[name][0]
    first = train(make(name, params, **options), 3)
    second = make(name, params, "fused")
    second.load_state_dict(first.state_dict())
    assert_ran_on(train(second, 3, first=3), "cpu")
    third = make(name, params)
    third.load_state_dict(second.state_dict())
    expected = train(make(name, start(), **options), 9)
    assert_same(contents(train(third, 3, first=6)), contents(expected))
    assert estimates(third) == pytest.approx(estimates(expected), rel=1e-12)


@pytest.mark.parametrize(
    "how",
    ["pickle", pytest.param("deepcopy", marks=slow), "checkpoint", "the original's checkpoint"],
)
@pytest.mark.parametrize("name", STAGED)
def test_a_copy_goes_on_alike(name, how, tmp_path):
    def start(form):
        model = torch.nn.ParameterList([*parameters(F64, FEW), torch.zeros(4, 3, dtype=F64)])
        return {
            "model": model,
            "optimizer": make(name, model.parameters(), form, **OPTIONS[name][0]),
        }

    is_ours = "original" not in how
    run = start("fused" if is_ours else None)
    source = train(run["optimizer"], 4)
    if "checkpoint" in how:
        ts.save(tmp_path / "run", run)
        ts.load(tmp_path / "run", again := start("fused"))
        twin = again["optimizer"]
    else:
        twin = copy.deepcopy(source) if how == "deepcopy" else pickle.loads(pickle.dumps(source))
    train(source, 3, first=4), train(twin, 3, first=4)
    (assert_identical if is_ours else assert_same)(contents(twin), contents(source))
    assert estimates(twin) == pytest.approx(estimates(source), rel=0 if is_ours else 1e-12, abs=0)


@pytest.mark.parametrize("form", ["fused", pytest.param("foreach", marks=slow), "loop"])
@pytest.mark.parametrize(("name", "key"), [("Adafactor", "col_var"), ("Prodigy", "p0")])
def test_state_of_the_wrong_shape_is_named_and_nothing_changes(name, key, form):
    params = parameters(F32, FEW)
    ours = train(make(name, list(zip("abcd", params)), form, **OPTIONS[name][0]), 2)
    state = ours.state[params[1]]
    saved, right = copy.deepcopy(ours.state_dict()), state[key]
    before = contents(ours), estimates(ours)
    for wrong in (right.reshape(-1, 1), torch.zeros(6, 6), torch.zeros(1)):
        state[key] = saved["state"][1][key] = wrong
        with pytest.raises(ts.TruestepError, match=rf"{key}'\] of b has shape"):
            ours.step()
        state[key] = right
        with pytest.raises(ts.TruestepError, match=rf"b: '{key}' has shape"):
            ours.load_state_dict(saved)
        assert_identical(contents(ours), before[0])
        assert estimates(ours) == before[1]


@pytest.mark.parametrize(
    "form", ["fused", *(pytest.param(f, marks=slow) for f in FORMS if f != "fused")]
)
@pytest.mark.parametrize("name", STAGED)
def test_clipping_skipping_and_an_attached_average(name, form):
    models = [torch.nn.ParameterList(parameters(F64, FEW[:2])).requires_grad_(False) for _ in "ab"]
    ours = make(name, models[0].parameters(), form, clip_grad_norm=0.5, skip_nonfinite=True)
    original = make(name, models[1].parameters())
    attached, apart = (ts.EMA(model, decay=0.75) for model in models)
    attached.attach(ours)
    for step in range(6):
        for model in models:
            set_gradients(model, step)
        if step == 2:
            models[0][0].grad[0, 0] = torch.inf
        else:
            torch.nn.utils.clip_grad_norm_(models[1].parameters(), 0.5)
            original.step()
            apart.update()
        ours.step()
        assert bool(ours.skipped) == (step == 2)
    assert_ran_on(ours, BACKEND_OF.get(form, form))
    assert_same(contents(ours), contents(original))
    with attached.applied(), apart.applied():
        assert_same(dict(enumerate(models[0])), dict(enumerate(models[1])))


@slow
@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", STAGED)
def test_a_16_bit_step_is_the_float32_step_rounded_once(name, dtype, form):
    options = {"Adafactor": {"lr": 0.25, "eps": (None, 1e-3)}, "Prodigy": {"d0": 0.25}}[name]
    narrow = make(name, parameters(dtype, FEW), form, **options)
    for step in range(3):
        wide = make(name, [param.float() for param in params_of(narrow)], **options)
        wide.load_state_dict(copy.deepcopy(narrow.state_dict()))
        wide.param_groups[0]["foreach"] = False
        set_gradients(params_of(narrow), step)
        for param, twin in zip(params_of(narrow), params_of(wide)):
            twin.grad = None if param.grad is None else param.grad.float()
        narrow.step(), wide.step()
        expected = contents(wide)
        for key, value in contents(narrow).items():
            assert ulps_apart(value.to(dtype), expected[key].to(dtype)) <= 1, key
    assert_ran_on(narrow, BACKEND_OF.get(form, form))


@slow
@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize("name", STAGED)
def test_masters_follow_the_float32_run(name, form):
    narrow = make(name, parameters(torch.bfloat16, FEW), form, master_weights=True)
    wide = make(name, [param.float() for param in params_of(narrow)], form)
    for step in range(6):
        set_gradients(params_of(narrow), step)
        for param, twin in zip(params_of(narrow), params_of(wide)):
            twin.grad = None if param.grad is None else param.grad.float()
        narrow.step(), wide.step()
    found = contents(narrow)
    for index, param in enumerate(params_of(narrow)):
        found[index, "param"] = master = found.pop((index, "master"))
        assert torch.equal(param, master.bfloat16())
    assert_identical(found, contents(wide))


@slow
@pytest.mark.parametrize("form", ["fused", "foreach", "loop"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("Adafactor", {"lr": 2e-4}), ("Prodigy", {"d0": 1e-4, "d_coef": 1e-9, "slice_p": 3})],
)
def test_stochastic_rounding_keeps_small_updates(name, options, form):
    def moved(dtype, **more):
        param = torch.full((40, 64), 1.5, dtype=dtype)
        optimizer = make(name, [param], form, **options, **more)
        for _ in range(40):
            param.grad = torch.ones_like(param)
            optimizer.step()
        return (1.5 - param.double()).mean().item()

    assert moved(torch.bfloat16) == 0
    assert moved(torch.bfloat16, stochastic_rounding=True) == pytest.approx(moved(F32), rel=0.05)


@pytest.mark.parametrize("name", STAGED)
def test_no_temporary_has_a_parameters_size(name):
    optimizer = make(name, parameters(F32, [(2100, 144)]), "fused", **OPTIONS[name][0])
    assert peak_extra_bytes(optimizer) < 2000


@pytest.mark.parametrize("name", STAGED)
def test_complex_parameters_are_refused_by_name(name):
    with pytest.raises(RuntimeError, match="does not support complex parameters, such as phase"):
        make(name, [("phase", torch.ones(2, 2, dtype=torch.complex64))], "fused")


def test_adafactor_leaves_rows_without_a_gradient_alone():
    """An embedding has such rows, whose second moment is 0."""

    def run(dtype, form):
        (param,) = parameters(dtype, [(5, 7)])
        optimizer = make("Adafactor", [param], form, eps=(None, 1e-3), **OPTIONS["Adafactor"][0])
        for step in range(4):
            set_gradients([param], step)
            param.grad[1], param.grad[:, 2] = 0, 0
            param.grad *= min(step, 1)
            optimizer.step()
        return optimizer

    assert_like_the_original("Adafactor", run, ["fused", "loop"], [F64])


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


def test_prodigy_warns_of_float16_state():
    param = torch.nn.Parameter(torch.ones(5, dtype=torch.float16))
    with pytest.warns(ts.TruestepWarning, match="float16 state cannot hold"):
        ts.optim.Prodigy([param])
    optimizer = ts.optim.Prodigy([param], state_dtype="float32", d0=1e-3)
    for _ in range(20):
        param.grad = param.detach() / 1000
        optimizer.step()
    assert (param < 1).all() and param.isfinite().all()
