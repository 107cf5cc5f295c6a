"""What a step does to things far from the optimizer: logs, counters and attributes."""

import builtins
import logging
import queue
import types
import warnings
from functools import partial

import pytest
import torch

import truestep as ts
from tests.fuse.twins import (
    assert_alike,
    assert_falls_back,
    assert_fuses,
    everything,
    our_warnings,
    params_of,
    per_parameter,
    twins,
    weights,
)
from tests.sameness import set_gradients

NORMS = []


class Totals:
    steps = 0


def note(norm):
    NORMS.append(norm)


def run(optimizer, steps=2):
    with our_warnings() as messages:
        for step in range(steps):
            set_gradients(params_of(optimizer), step)
            optimizer.step()
    return messages


class Noting(torch.optim.SGD):
    def step(self):
        for p in params_of(self):
            self.keep(p.grad.norm().item())

    def keep(self, norm):
        note(norm)


class NotingOnTheModel(Noting):
    def keep(self, norm):
        self.model.norms.append(norm)


@pytest.mark.parametrize("kind", [Noting, NotingOnTheModel])
def test_a_log_of_norms_gets_the_real_ones_once(kind):
    logs = []
    for optimizer in twins(kind):
        NORMS.clear()
        optimizer.model = torch.nn.Identity()
        optimizer.model.norms = []
        run(optimizer)
        logs.append(NORMS + optimizer.model.norms)
    assert len(logs[0]) == 16
    assert_alike(logs[1], logs[0], 0)


def test_a_counter_on_another_class(monkeypatch):
    class Counting(torch.optim.SGD):
        def step(self):
            Totals.steps += 1

    monkeypatch.setattr(Totals, "steps", 0)
    run(ts.fuse(Counting(weights()), strict=True))
    assert Totals.steps == 2


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.clone])
def test_data_that_is_sent_away_is_the_real_data_once(read):
    sent = []
    for prepare in (lambda optimizer: optimizer, ts.fuse):
        outbox = queue.SimpleQueue()
        kind = per_parameter(lambda _, p, __, outbox=outbox: outbox.put(read(p.norm())))
        run(prepare(kind(weights())))
        sent.append([outbox.get() for _ in range(outbox.qsize())])
    assert len(sent[0]) == 16
    assert_alike(sent[1], sent[0], 0)


@pytest.mark.parametrize("wrap", [types.SimpleNamespace, partial(partial, dict)])
def test_a_total_inside_an_object_that_is_sent_away_is_the_real_one(wrap):
    class Sending(torch.optim.SGD):
        def step(self):
            self.outbox.put(wrap(total=sum(p.grad.norm().item() for p in params_of(self))))

    sent = []
    for optimizer in twins(Sending):
        optimizer.outbox = queue.SimpleQueue()
        run(optimizer, 1)
        record = optimizer.outbox.get_nowait()
        sent.append(record() if callable(record) else vars(record))
    assert_alike(sent[1], sent[0])


def test_a_module_is_not_taken_for_the_standard_one_that_its_name_begins_with():
    update = eval("lambda _, p, __: p.sub_(p.grad)", {"__name__": "randomized_optimizers"})
    assert_fuses(per_parameter(update), steps=1)


@pytest.mark.parametrize("verb", ["prints", "warns", "logs"])
def test_no_alarm_comes_from_a_branch_that_is_not_taken(verb, capsys, caplog):
    def update(self, p, state):
        if p.grad.isnan().any():
            alarms = {"prints": print, "warns": warnings.warn, "logs": logging.error}
            alarms[verb]("NaN")
        p.sub_(p.grad)

    real = builtins.print, warnings.warn, logging.Logger.handle
    assert_fuses(per_parameter(update))
    assert not capsys.readouterr().out and not caplog.records
    assert real == (builtins.print, warnings.warn, logging.Logger.handle)


def test_an_attribute_that_the_step_sets_on_its_state():
    def update(self, p, state):
        moment = state.setdefault("moment", torch.zeros_like(p))
        moment.uses = getattr(moment, "uses", 0) + 1
        p.sub_(p.grad, alpha=moment.uses)

    assert_falls_back(per_parameter(update), "sets an attribute")


def test_an_attribute_of_a_gradient():
    pair = twins(per_parameter(lambda _, p, __: p.sub_(p.grad * getattr(p.grad, "scale", 1))))
    for optimizer in pair:
        set_gradients(params_of(optimizer), 0)
        params_of(optimizer)[1].grad.scale = 3
        optimizer.step()
    assert_alike(everything(pair[1]), everything(pair[0]))
