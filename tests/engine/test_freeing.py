"""Nothing keeps a finished run alive."""

import gc
import weakref

import pytest
import torch

import truestep as ts
from tests.engine.test_changes import Counting, Extended, zeros
from tests.sameness import FORMS


@pytest.mark.parametrize("kind", ["fused", "foreach", "loop", "torch", "ts.fuse", "subclass"])
def test_a_finished_run_is_freed_without_the_collector(kind):
    def run():
        model = zeros()
        if kind in FORMS:
            optimizer = ts.optim.Lamb(model.parameters(), clip_grad_norm=1.0, **FORMS[kind])
        elif kind == "subclass":
            optimizer = Extended(model.parameters(), clip_grad_norm=1.0)
        else:
            optimizer = torch.optim.Adam(model.parameters())
            optimizer = ts.fuse(optimizer, clip_grad_norm=1.0) if kind == "ts.fuse" else optimizer
        ema = ts.EMA(model).attach(optimizer)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in range(3):
            optimizer.step()
            schedule.step()
        held = [optimizer, model[0], model[0].grad, ema["0"], *optimizer.state[model[0]].values()]
        return list(map(weakref.ref, held))

    run()  # torch keeps the frames of some first calls
    gc.disable()
    try:
        assert [each() for each in run() if each() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["fused", "loop", "ts.fuse"])
def test_no_cache_keeps_a_local_class(kind):
    def run():
        model = zeros()

        class Rule(Counting):
            @staticmethod
            def rule(param, grad, state, *, lr):
                return param + lr * len(model)

        class Plain(torch.optim.SGD):
            def step(self):
                return super().step() if model else None

        if kind == "ts.fuse":
            optimizer = ts.fuse(Plain(model.parameters()), clip_grad_norm=1.0)
        else:
            optimizer = Rule(model.parameters(), clip_grad_norm=1.0, **FORMS[kind])
        ts.EMA(model).attach(optimizer)
        optimizer.step()
        return weakref.ref(model)

    model = run()
    gc.collect()
    assert model() is None
