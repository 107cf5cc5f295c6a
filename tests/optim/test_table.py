"""Optimizer x options x form x dtype, against torch's class and a float64 run."""

import copy
import inspect
import re

import pytest
import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import truestep as ts
from tests.sameness import (
    BACKEND_OF,
    BUILT_INS,
    FORMS,
    IN_TORCH,
    STAGED,
    assert_identical,
    assert_ran_on,
    assert_same,
    contents,
    parameters,
    set_gradients,
    train,
    ulps_apart,
)

INFO = {info.optim_cls.__name__: info for info in optim_db}
MORE_OPTIONS = {
    "Adam": [
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        {"lr": torch.tensor(2.0**-7, dtype=torch.float64), "betas": (0.3, 0.5)},
    ],
    "ASGD": [{"t0": 2}],
    "RAdam": [{"betas": (0.9, 0.9)}, {"betas": (0.0, 0.5)}],
    "Lamb": [{}, {"weight_decay": 0.1, "maximize": True}],
    "Lars": [{}, {"weight_decay": 0.1, "lr": 0.5}],
    "Lion": [{}, {"weight_decay": 0.1}],
    "Adan": [{}, {"weight_decay": 0.1}],
    "AdEMAMix": [{}, {"weight_decay": 0.1, "alpha_warmup": 4, "beta3_warmup": 5}],
}
STEPS = 8
FLAT = [name for name in BUILT_INS if name not in STAGED]
FLAT_IN_TORCH = [name for name in FLAT if name in IN_TORCH]


def options_of(name):
    inputs = INFO[name].optim_inputs_func(device="cpu", dtype=torch.float32) if name in INFO else []
    return [each.kwargs for each in inputs] + MORE_OPTIONS.get(name, [])


CASES = [
    pytest.param(name, options, id=f"{name}-{index}")
    for name in FLAT
    for index, options in enumerate(options_of(name))
]


def plain(name, params, options):
    """torch's loop. Where torch has no such class, test_papers.py vouches for our own loop."""
    if name not in IN_TORCH:
        return getattr(ts.optim, name)(params, **options, **FORMS["loop"])
    # With a float32 tensor lr torch rounds its scalar arithmetic, which we do in float64.
    options = {k: v.item() if torch.is_tensor(v) else v for k, v in options.items()}
    return getattr(torch.optim, name)(params, **options, foreach=False)


def ours(name, params, options, form):
    if torch.is_tensor(options.get("lr")):
        options = options | {"lr": options["lr"].double(), "capturable": True}
    return getattr(ts.optim, name)(params, **(options | FORMS[form]))


@pytest.mark.parametrize(("name", "options"), CASES)
def test_every_form_gives_torchs_result(name, options):
    exact = contents(train(plain(name, parameters(torch.float64), options), STEPS))
    single = contents(train(plain(name, parameters(), options), STEPS))
    for form in FORMS:
        optimizer = train(ours(name, parameters(torch.float64), options, form), STEPS)
        assert_ran_on(optimizer, BACKEND_OF.get(form, form))
        assert_same(contents(optimizer), exact)
        optimizer = train(ours(name, parameters(), options, form), STEPS)
        assert_ran_on(optimizer, BACKEND_OF.get(form, form))
        assert_same(contents(optimizer), single, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FLAT)
def test_a_16_bit_step_is_the_float32_step_rounded_once(name, dtype):
    options = options_of(name)[-1] | {"lr": 0.0625}
    for form in ("fused", "foreach", "loop"):
        narrow = ours(name, parameters(dtype), options, form)
        params = narrow.param_groups[0]["params"]
        for step in range(3):
            wide = plain(name, [param.float() for param in params], options)
            wide.load_state_dict(copy.deepcopy(narrow.state_dict()))
            wide.param_groups[0].update(FORMS["loop"])
            set_gradients(params, step)
            for param, twin in zip(params, wide.param_groups[0]["params"]):
                twin.grad = param.grad.float()
            before = params[0].clone()
            narrow.step()
            wide.step()
            expected = contents(wide)
            for key, value in contents(narrow).items():
                if value.dtype == dtype:
                    assert ulps_apart(value, expected[key].to(dtype)) <= 1, (form, key)
                else:
                    assert value == expected[key], (form, key)
            assert name == "Lars" or not torch.equal(params[0], before)
        assert_ran_on(narrow, BACKEND_OF.get(form, form))


@pytest.mark.parametrize("name", FLAT_IN_TORCH)
def test_complex_parameters(name):
    options = options_of(name)[-1]
    expected = contents(train(plain(name, parameters(torch.complex128), options), STEPS))
    for form in FORMS:
        optimizer = train(ours(name, parameters(torch.complex128), options, form), STEPS)
        assert_ran_on(optimizer, BACKEND_OF.get(form, form))
        assert_same(contents(optimizer), expected)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop"])
def test_the_moments_match_torch_bit_for_bit(name):
    def moments(optimizer):
        return {k: v for k, v in contents(train(optimizer, STEPS)).items() if k[1] != "param"}

    assert_identical(
        moments(ours(name, parameters(), {}, "fused")), moments(plain(name, parameters(), {}))
    )


@pytest.mark.parametrize("name", IN_TORCH)
def test_signature_and_defaults_are_torchs(name):
    theirs, mine = getattr(torch.optim, name), getattr(ts.optim, name)
    expected, found = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (theirs, mine)
    )
    assert found[: len(expected)] == expected
    assert mine(parameters()).defaults == theirs(parameters()).defaults


@pytest.mark.parametrize("name", FLAT_IN_TORCH)
def test_state_dicts_load_in_both_directions(name):
    options = options_of(name)[-1]
    exact = contents(train(plain(name, parameters(torch.float64), options), 9))
    single = contents(train(plain(name, parameters(), options), 9))
    params = parameters()
    first = train(plain(name, params, options), 3)
    second = ours(name, params, {}, "fused")
    second.load_state_dict(first.state_dict())
    assert_ran_on(train(second, 3, first=3), "cpu")
    third = plain(name, params, {})
    third.load_state_dict(second.state_dict())
    assert_same(contents(train(third, 3, first=6)), single, exact)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", IN_TORCH)
def test_torchs_errors_are_raised(name):
    cases = INFO[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        given = case.optimizer_error_input
        params = parameters() if given.params is None else given.params
        with pytest.raises(case.error_type) as raised:
            optimizer = getattr(ts.optim, name)(params, **given.kwargs)
            assert case.error_on == OptimizerErrorEnum.STEP_ERROR
            optimizer.step()
        assert re.search(case.error_regex, str(raised.value))


@pytest.mark.parametrize("name", BUILT_INS)
def test_forms_that_exclude_each_other(name):
    make = getattr(ts.optim, name)
    with pytest.raises(RuntimeError, match="`fused` and `foreach` cannot be `True` together"):
        make(parameters(), fused=True, foreach=True)
    with pytest.raises(RuntimeError, match="`fused` does not support `differentiable`"):
        make(parameters(), fused=True, differentiable=True)
    with pytest.raises(ValueError, match="turn one of them off"):
        make(parameters(), stochastic_rounding=True, master_weights=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'clip_norm'"):
        make(parameters(), clip_norm=1)
