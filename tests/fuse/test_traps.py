"""Python's arithmetic on a number from the data raises where it would unfused."""

import math

import pytest
import torch

import truestep as ts
from tests.fuse.twins import (
    assert_alike,
    assert_fuses,
    everything,
    next_assignments,
    our_warnings,
    params_of,
    per_parameter,
    twins,
    weights,
)
from tests.sameness import set_gradients


def few():
    """The third is zero."""
    return weights(shapes=[(3, 4)] * 4)


def scaled_by(scale):
    def update(self, p, state):
        state["m"] = state.get("m", 0) + p.grad
        p.sub_(state["m"], alpha=scale(p.norm().item()))

    return per_parameter(update)


def inverse(w):
    """inf for the zero tensor, without an error."""
    return 1e300 / (w + 1e-300) if w == 0 else 1.0


RAISING = {
    "division": (lambda w: 1 / w, ZeroDivisionError),
    "remainder": (lambda w: 1 % w, ZeroDivisionError),
    "negative power": (lambda w: w**-0.7, ZeroDivisionError),
    "large power": (lambda w: (w + 1e-200) ** -2.5, OverflowError),
    "log": (lambda w: math.log(w), ValueError),
    "log1p": (lambda w: math.log1p(w - 1), ValueError),
    "sqrt": (lambda w: math.sqrt(w - 1e-9), ValueError),
    "exp": (lambda w: math.exp(1 / (w + 1e-3)) * 0, OverflowError),
    "int": (lambda w: int(inverse(w)), OverflowError),
    "floor": (lambda w: math.floor(inverse(w) * 0), ValueError),
}


@pytest.mark.parametrize("name", RAISING)
def test_the_error_and_what_it_leaves_are_the_originals(name):
    scale, error = RAISING[name]
    pair = twins(scaled_by(scale), few)
    for optimizer in pair:
        set_gradients(params_of(optimizer), 0)
        with our_warnings() as messages, pytest.raises(error):
            optimizer.step()
        assert not messages
    assert_alike(everything(pair[1]), everything(pair[0]), 0)


@pytest.mark.parametrize("name", RAISING)
def test_strict_names_the_tensor_and_changes_nothing(name):
    scale, error = RAISING[name]
    optimizer = ts.fuse(scaled_by(scale)(params := few()), strict=True)
    set_gradients(params, 0)
    before = everything(optimizer)
    with pytest.raises(error, match=r"\['params'\]\[2\]"):
        optimizer.step()
    assert_alike(everything(optimizer), before, 0)


def test_a_power_that_python_makes_complex():
    pair = twins(scaled_by(lambda w: abs((w - 1e-3) ** 0.3)), few)
    with pytest.warns(ts.TruestepWarning, match="complex"):
        for optimizer in pair:
            set_gradients(params_of(optimizer), 0)
            optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]), 0)


def test_strict_says_what_to_do_about_a_complex_power():
    _, fused = twins(scaled_by(lambda w: abs((w - 1e-3) ** 0.3)), few, strict=True)
    set_gradients(params_of(fused), 0)
    with pytest.raises(ts.TruestepError, match=r"complex, for .*\[2\].*strict=False"):
        fused.step()


def test_a_norm_that_an_earlier_step_has_kept_in_a_tensor():
    def update(self, p, state):
        if state:
            p.sub_(p.grad, alpha=1 / state["norm"].item())
        state["norm"] = p.norm()

    optimizer = ts.fuse(per_parameter(update)(params := few()), strict=True)
    set_gradients(params, 0)
    optimizer.step()
    with pytest.raises(ZeroDivisionError):
        optimizer.step()


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_norm_in_a_tensor_of_a_loaded_state(is_updated):
    def update(self, p, state):
        p.sub_(p.grad, alpha=1 / state["norm"].item())
        if is_updated:
            state["norm"] = p.norm()

    optimizer = ts.fuse(per_parameter(update)(params := few()), strict=True)
    state = {place: {"norm": p.detach().norm()} for place, p in enumerate(params)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    set_gradients(params, 0)
    with pytest.raises(ZeroDivisionError, match=r"\['params'\]\[2\]"):
        optimizer.step()


def test_an_error_is_no_step_for_an_attached_ema():
    averages = []
    for optimizer in twins(scaled_by(RAISING["division"][0]), few):
        model = torch.nn.ParameterList(params := params_of(optimizer))
        ema = ts.EMA(model, decay=0.5, warmup=3)
        ema.attach(optimizer)
        set_gradients(params, 0)
        with pytest.raises(ZeroDivisionError):
            optimizer.step()
        params[2].data.fill_(1)
        optimizer.step()
        with ema.applied():
            averages.append([p.detach().clone() for p in params])
    assert_alike(*averages)


def test_the_precheck_sees_the_clipped_gradient():
    kind = per_parameter(lambda self, p, state: p.add_(math.sqrt(1.5 - p.grad.norm().item())))
    optimizer = ts.fuse(kind(params := few()), strict=True, clip_grad_norm=1.0)
    set_gradients(params, 0)
    params[0].grad.mul_(100)
    optimizer.step()
    assert all(p.isfinite().all() for p in params)


def test_nan_in_the_data_is_no_error():
    pair = twins(
        scaled_by(lambda w: math.exp(-math.sqrt(w + 1 - 1e-3)) / (w - 7)), few, strict=True
    )
    for optimizer in pair:
        set_gradients(params := params_of(optimizer), 0)
        params[0].data[0, 0] = torch.nan
        optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))


@pytest.mark.parametrize("name", ["division", "negative power", "log", "exp"])
def test_an_error_that_the_step_catches_is_a_branch(name):
    scale, error = RAISING[name]

    def guarded(w):
        try:
            return scale(w)
        except error:
            return 1

    assert_fuses(scaled_by(guarded), steps=3, make_weights=few)


@pytest.mark.parametrize(
    ("scale", "prechecks"),
    [
        (lambda w: 1 / w if w > 0 else 1.0, False),
        (lambda w: 1 / (math.sqrt(w) + 0.1 * w**0.5 + 1e-8), False),
        (lambda w: 1 / w if w >= 1e-9 else 1 / (w - 1), True),
    ],
)
def test_nothing_is_read_twice_where_the_signs_rule_the_error_out(scale, prechecks):
    _, fused = assert_fuses(scaled_by(scale), steps=2, make_weights=few)
    assert [assignment.update.precheck is not None for assignment in next_assignments(fused)] == [
        prechecks
    ]
