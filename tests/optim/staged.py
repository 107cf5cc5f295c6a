"""Runs of Adafactor and Prodigy, and of their originals, with gradients that suit Prodigy."""

import prodigyopt
import pytest
import torch

import truestep as ts
from tests.sameness import (
    BACKEND_OF,
    FORMS,
    assert_ran_on,
    assert_same,
    draw,
)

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
