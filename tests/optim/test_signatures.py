"""The mistakes of a first rule, and of a first config file, get errors that say what to change."""

import pytest
import torch

import truestep as ts


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, r"Own.rule is missing"),
        ({"rule": lambda self, param, grad, state, *, lr: param}, "Own.rule .*@staticmethod"),
        ({"rule": lambda param, grad, state, lr: param}, r"Put `\*,` before lr"),
        ({"rule": lambda param, grad, state, shared, lr: param}, r"Put `\*,` before lr"),
        (
            {"rule": lambda param, grad, state: param, "initial_state": lambda self, param: {}},
            "Own.initial_state .*@staticmethod",
        ),
    ],
)
def test_a_wrong_signature_is_refused_at_construction(members, message):
    with pytest.raises(TypeError, match=message):
        type("Own", (ts.optim.RuleOptimizer,), members)([torch.ones(2)], {"lr": 0.1})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": "1e-3"}, TypeError, "Invalid lr: '1e-3'.*write 1.0e-3"),
        ({"betas": 0.9}, TypeError, "Invalid betas: 0.9"),
        ({"weight_decay": None}, TypeError, "Invalid weight_decay: None"),
        ({"stochastic_rounding": "false"}, ValueError, "Invalid stochastic_rounding: 'false'"),
    ],
)
def test_an_option_of_the_wrong_type_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ts.optim.AdamW([torch.ones(2)], **options)
