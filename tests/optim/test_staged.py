"""Adafactor and Prodigy beside their originals, and beside a float64 run of those."""

import copy
import pickle

import pytest
import torch

import truestep as ts
from tests.optim.staged import (
    BASE,
    F32,
    F64,
    FEW,
    ODD,
    OPTIONS,
    assert_like_the_original,
    contents,
    estimates,
    make,
    params_of,
    set_gradients,
    train,
)
from tests.optim.test_forms import peak_extra_bytes
from tests.sameness import (
    BACKEND_OF,
    FORMS,
    STAGED,
    assert_identical,
    assert_ran_on,
    assert_same,
    parameters,
    ulps_apart,
)

slow = pytest.mark.slow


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
    is_refused = (name, dtype) == ("Prodigy", torch.float16)  # with float16 state
    storage = {"state_dtype": "float32"} if is_refused else {}
    narrow = make(name, parameters(dtype, FEW), form, **options, **storage)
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
