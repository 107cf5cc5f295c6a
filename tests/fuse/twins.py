"""Running an optimizer plain and fused side by side."""

import contextlib
import copy
import warnings
from collections import deque

import pytest
import torch

import truestep as ts
from tests.sameness import largest, parameters, set_gradients
from truestep.engine import Step
from truestep.fuse.closures import StepCall
from truestep.fuse.watch.deferred import Effects

SHAPES = [(5, 7), (5, 7), (5, 7), (5, 7), (19,), (19,), (19,), (2, 3, 5)]


def weights(dtype=torch.float64, shapes=SHAPES):
    """One of them is zero."""
    params = [torch.nn.Parameter(tensor) for tensor in parameters(dtype, shapes)]
    params[len(params) // 2].data.zero_()
    return params


def per_parameter(update):
    """An optimizer class whose step calls `update(self, p, state)` for each parameter."""

    class Stepwise(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self, closure=None):
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        update(self, p, self.state[p])
            return loss

    return Stepwise


def everything(optimizer):
    """Copies of the weights, gradients, state and groups."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    places = {id(p): place for place, p in enumerate(params)}
    return copy.deepcopy(
        {
            "data": [p.detach() for p in params],
            "grad": [p.grad for p in params],
            "state": {places.get(id(key), key): value for key, value in optimizer.state.items()},
            "groups": [group | {"params": None} for group in optimizer.param_groups],
        }
    )


def assert_alike(found, expected, error=1e-12, where=()):
    """The same types, keys, order and shapes; numbers to a share of the largest."""
    assert type(found) is type(expected), where
    if isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_alike(found[key], expected[key], error, (*where, key))
    elif isinstance(expected, (list, tuple, deque)):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected)):
            assert_alike(*pair, error, (*where, index))
    elif isinstance(expected, torch.Tensor):
        allowed = error * largest(expected.to_dense().nan_to_num(0, 0, 0).double())
        torch.testing.assert_close(
            found,
            expected,
            rtol=0,
            atol=allowed,
            equal_nan=True,
            msg=lambda text: f"{where} {text}",
        )
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=error, abs=0, nan_ok=True), where
    else:
        assert found == expected, where


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def take_steps(optimizers, steps, first=0, idle=False, error=1e-12):
    """Step a plain and a fused optimizer alike, and compare them after each step."""
    for step in range(first, first + steps):
        for optimizer in optimizers:
            set_gradients(params_of(optimizer), step, idle)
            optimizer.step()
        assert_alike(everything(optimizers[1]), everything(optimizers[0]), error, (step,))


def twins(factory, make_weights=weights, **options):
    return factory(make_weights()), ts.fuse(factory(make_weights()), **options)


def assert_fuses(factory, steps=4, idle=False, error=1e-12, make_weights=weights, **options):
    pair = twins(factory, make_weights, strict=True, **options)
    take_steps(pair, steps, idle=idle, error=error)
    assert ts.explain(pair[1]).fused_fraction == 1
    return pair


@contextlib.contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category is ts.TruestepWarning]


def assert_falls_back(factory, reason, steps=4):
    pair = twins(factory)
    with our_warnings() as messages:
        take_steps(pair, steps, error=0)
    assert len(messages) == 1
    assert reason in messages[0]
    assert ts.explain(pair[1]).backend == "original"
    return pair


def next_assignments(fused):
    """Those that the optimizer's next step would run."""
    call = StepCall(fused._unfused.step, fused, (), {}, True)
    query = Step(fused, fused._truestep).query
    return fused._truestep.planner.plan(fused, lambda: call, Effects(False), query).assignments
