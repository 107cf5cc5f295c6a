"""torch's `fused=True` optimizers, against their own kernels."""

import copy
import math
from functools import partial

import pytest
import torch

import truestep as ts
from tests.fuse.twins import (
    SHAPES,
    assert_alike,
    assert_falls_back,
    assert_fuses,
    everything,
    params_of,
    twins,
    weights,
)
from tests.sameness import set_gradients

CASES = [
    (torch.optim.AdamW, {}),
    (torch.optim.AdamW, dict(amsgrad=True, maximize=True, lr=torch.tensor(0.125))),
    (torch.optim.Adam, dict(weight_decay=0.1, maximize=True)),
    (torch.optim.SGD, dict(weight_decay=0.1)),
    (torch.optim.SGD, dict(momentum=0.9, dampening=0.2, maximize=True)),
    (torch.optim.SGD, dict(momentum=0.9, nesterov=True, weight_decay=0.1)),
    (torch.optim.Adagrad, dict(lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5)),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_it_is_recorded_on_a_sample(kind, options):
    factory = partial(kind, fused=True, **{"lr": 0.1} | options)
    _, fused = assert_fuses(factory, 3, make_weights=lambda: weights(shapes=[*SHAPES, ()]))
    assert not ts.explain(fused).notes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_adam_rounds_once(dtype):
    factory = partial(torch.optim.AdamW, lr=0.1, fused=True)
    plain, fused = twins(factory, lambda: weights(dtype), strict=True)
    for step in range(3):
        for optimizer in (plain, fused):
            set_gradients(params_of(optimizer), step)
            optimizer.step()
        for found, expected in zip(params_of(fused), params_of(plain)):
            torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=0)
            found.data.copy_(expected)
        fused.load_state_dict(copy.deepcopy(plain.state_dict()))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_16_bit_kernels_that_no_program_can_follow_fall_back(kind):
    def factory(params):
        return kind([torch.nn.Parameter(p.bfloat16()) for p in params], fused=True)

    assert_falls_back(factory, "leave out fused=True")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD])
def test_a_grad_scaler_unscales_and_skips_inside_the_pass(kind):
    runs = []
    for is_fused in (False, True):
        model = torch.nn.ParameterList(weights(torch.float32))
        optimizer = kind(model.parameters(), lr=0.1, fused=True)
        scaler, ema = torch.amp.GradScaler("cpu", 1000.0), ts.EMA(model, decay=0.5)
        ema.attach(ts.fuse(optimizer, strict=True) if is_fused else optimizer)
        for step in range(4):
            optimizer.zero_grad()
            loss = sum(((p - 1) ** 2).sum() for p in model) * (1 if step % 2 else math.inf)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        runs.append([ema.updates, dict(ema.state_dict()), everything(optimizer)])
    assert_alike(runs[1], runs[0], 1e-6)
    assert "average" in str(ts.explain(optimizer).program)
