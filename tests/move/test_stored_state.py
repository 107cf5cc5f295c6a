"""Factored, 8-bit and split state follows a move."""

import copy

import pytest
import torch
from torch import nn

import truestep as ts

NARROW = {"state_dtype": "int8", "master_weights": "split"}
OPTIMIZERS = {
    "rule": lambda params: ts.optim.AdamW(params, **NARROW),
    "fused": lambda params: ts.fuse(torch.optim.AdamW(params), strict=True, **NARROW),
}


def stepped(model, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        p.grad = torch.randn(p.shape, generator=generator).to(p.dtype)
    optimizer.step()
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_new_layout_changes_no_bit_of_the_run(name):
    runs = []
    for moves in (False, True):
        torch.manual_seed(0)
        model = nn.Conv2d(15, 33, 3).bfloat16()
        optimizer = OPTIMIZERS[name](model.parameters())
        stepped(model, optimizer, 0)
        if moves:
            ts.move(model, memory_format=torch.channels_last, optimizer=optimizer)
        runs.append(stepped(model, optimizer, 1))
    torch.testing.assert_close(*runs, atol=0, rtol=0)
    assert optimizer.state[model.weight]["exp_avg_codes_v1"].is_contiguous()
    assert ts.explain(optimizer).fused_fraction == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_cast_of_the_weights_leaves_the_state_as_it_is_stored(name):
    model = nn.Linear(70, 67)
    optimizer = OPTIMIZERS[name](model.parameters())
    _, before = stepped(model, optimizer, 0)
    for dtype in (torch.bfloat16, torch.float32):
        ts.move(model, dtype, optimizer=optimizer)
        torch.testing.assert_close(optimizer.state_dict()["state"], before, atol=0, rtol=0)
        _, before = stepped(model, optimizer, 1)
        assert "exp_avg_codes_v1" in before[0] and ts.explain(optimizer).fused_fraction == 1


@pytest.mark.parametrize("kind", [ts.optim.Adafactor, ts.optim.Prodigy, ts.optim.Muon])
def test_factors_of_one_element_are_no_counters(kind):
    model = nn.Linear(5, 1, bias=False)
    optimizer = kind(model.parameters())
    stepped(model, optimizer, 0)
    ts.move(model, torch.float64, optimizer=optimizer)
    _, state = stepped(model, optimizer, 1)
    assert {t.dtype for key, t in state[0].items() if key != "step"} == {torch.float64}
