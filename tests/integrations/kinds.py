"""The kinds of optimizer that every framework is tried with, each beside its plain twin."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
import torch_optimizer

import truestep as ts
from tests.sameness import assert_same

LR = 0.02


@dataclass(frozen=True)
class Kind:
    plain: type
    built_in: type | None = None
    is_sharded: bool = False

    def __call__(self, params, before: Callable | None = None, **options):
        """`before` gets the optimizer before it is fused or sharded."""
        optimizer = (self.built_in or self.plain)(params, **{"lr": LR} | options)
        if before:
            before(optimizer)
        if not self.built_in:
            ts.fuse(optimizer, strict=True)
        return ts.shard(optimizer) if self.is_sharded else optimizer

    def twin(self, params, **options):
        return self.plain(params, **{"lr": LR} | options)

    def sharded(self):
        return replace(self, is_sharded=True)


KINDS = {
    "built-in": Kind(torch.optim.AdamW, ts.optim.AdamW),
    "fused-torch": Kind(torch.optim.AdamW),
    "fused-third-party": Kind(torch_optimizer.Lamb),
}


def kinds(*quick):
    """All kinds, of which `make test` runs a telling few."""
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in KINDS]
    return pytest.mark.parametrize("name", cases)


def parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def whole_state_dict(optimizer):
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict(to=None)
    return copy.deepcopy(optimizer.state_dict())


def assert_kernels_ran(optimizer):
    report = ts.explain(optimizer)
    assert (report.fused_fraction, report.backend) == (1, "cpu"), report


def assert_close(found, expected):
    """For float64 runs, in which each step's rounding feeds the next step's gradients."""
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)


class Shadow:
    """Repeats each step with the plain optimizer and torch's average, in float32 and float64.

    Under mixed precision, the last bit of a weight changes the next gradients a great deal, so
    two runs can only be compared on the same gradients.
    """

    def __init__(self, kind, optimizer, decay):
        self.steps, self._decay, self._params = 0, decay, parameters_of(optimizer)
        self._twins = [
            kind.twin(
                [
                    group | {"params": [p.detach().to(dtype, copy=True) for p in group["params"]]}
                    for group in optimizer.param_groups
                ]
            )
            for dtype in (torch.float32, torch.float64)
        ]
        self._averages = [[p.clone() for p in parameters_of(twin)] for twin in self._twins]
        optimizer.register_step_post_hook(self._follow)

    def _follow(self, optimizer, *_):
        for twin, averages in zip(self._twins, self._averages):
            for group, live in zip(twin.param_groups, optimizer.param_groups):
                group["lr"] = live["lr"]
            for p, live in zip(parameters_of(twin), self._params):
                p.grad = None if live.grad is None else live.grad.to(p.dtype, copy=True)
            twin.step()
            average = torch.optim.swa_utils.get_ema_multi_avg_fn(self._decay if self.steps else 0)
            average(averages, parameters_of(twin), None)
        self.steps += 1

    def check(self, model, ema):
        name_of = {p: name for name, p in model.named_parameters()}
        names = [name_of[p] for p in self._params]
        with torch.no_grad():
            weights = [self._params, *map(parameters_of, self._twins)]
            assert_same(*(dict(zip(names, tensors)) for tensors in weights))
            averaged = ema.state_dict()
            averages = [[averaged[name] for name in names], *self._averages]
            assert_same(*(dict(zip(names, tensors)) for tensors in averages))
        assert ema.updates == self.steps
