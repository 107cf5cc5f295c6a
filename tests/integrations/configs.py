"""Optimizers as a config file names them, and the check that a trainer has built them right."""

import copy
from typing import NamedTuple

import pytest
import torch

import truestep as ts


class Config(NamedTuple):
    name: str
    options: dict


ADAMW = {"lr": 0.01, "betas": [0.8, 0.9]}
PRODIGY = {"lr": 1.0, "d0": 1e-3, "slice_p": 11}
# Each plain optimizer, and what takes its place.
PAIRS = {
    "built-in": (Config("torch.optim.AdamW", ADAMW), Config("truestep.optim.AdamW", ADAMW)),
    "fused": (
        Config("torch_optimizer.Lamb", ADAMW),
        Config("truestep.Fused", {"optimizer": "torch_optimizer.Lamb", "strict": True, **ADAMW}),
    ),
    "prodigy": (Config("prodigyopt.Prodigy", PRODIGY), Config("truestep.optim.Prodigy", PRODIGY)),
    "fused-prodigy": (
        Config("prodigyopt.Prodigy", PRODIGY),
        Config("truestep.Fused", {"optimizer": "prodigyopt.Prodigy", "strict": True, **PRODIGY}),
    ),
}


def pairs(*quick):
    cases = [
        pytest.param(PAIRS[k], id=k, marks=() if k in quick else pytest.mark.slow) for k in PAIRS
    ]
    return pytest.mark.parametrize("pair", cases)


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def state_bytes(optimizer):
    """For each element of the parameters that are large enough for 8-bit state."""
    large = {p: state for p, state in optimizer.state.items() if p.numel() >= 4096}
    values = [value for state in large.values() for value in state.values()]
    return sum(v.nbytes for v in values if torch.is_tensor(v)) / sum(p.numel() for p in large)


def check(train, model, plain, ours):
    """`train(model, config, resume)` returns its optimizer. It saves halfway, or resumes there."""

    def run(config, resume=False):
        optimizer = train(trained := copy.deepcopy(model), copy.deepcopy(config), resume)
        return flat(trained) - flat(model), optimizer

    def distance(movement):
        return ((movement - expected).norm() / expected.norm()).item()

    expected, reference = run(plain)
    movement, optimizer = run(ours)
    assert ts.explain(optimizer).fused_fraction == 1
    assert distance(movement) < 1e-3
    for group, theirs in zip(optimizer.param_groups, reference.param_groups, strict=True):
        assert (group["lr"], group["weight_decay"]) == (theirs["lr"], theirs["weight_decay"])

    small = Config(ours.name, ours.options | {"state_dtype": "int8"})
    movement, optimizer = run(small)
    assert ts.explain(optimizer).fused_fraction == 1
    assert distance(movement) < 0.1
    assert state_bytes(optimizer) < 0.6 * state_bytes(reference)
    assert torch.equal(run(small, resume=True)[0], movement)
    return optimizer
