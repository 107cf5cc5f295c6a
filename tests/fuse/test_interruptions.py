"""Signal handlers and other threads, at thousands of random moments of fused steps."""

import inspect
import random
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import has_torch_function

import truestep as ts
from tests.fuse.twins import our_warnings

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")


class Counting(torch.optim.Optimizer):
    """After a whole step, each of its numbers is that of the steps."""

    def __init__(self, way):
        self.params = [torch.zeros(3) for _ in range(5)]
        super().__init__(self.params, {"steps": 0, "lr": 1.0})
        self.way, self.steps, self.log, self.notes = way, 0, [], {}
        for p in self.params:
            p.grad = torch.ones(3)

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            closure()
        self.steps += 1
        for place, p in enumerate(self.param_groups[0]["params"]):
            p.add_(p.grad.flip(0) if self.way == "original" else p.grad)
            self.state[p]["steps"] = self.state[p].get("steps", 0) + 1
            if self.way == "full":
                self.state[p]["place"] = place
        self.param_groups[0]["steps"] += 1
        self.log.append("step")
        self.notes["step"] = self.steps

    def counts(self):
        own = [self.steps, self.param_groups[0]["steps"], self.notes.get("step", 0)]
        states = [self.state.get(p, {}).get("steps", 0) for p in self.params]
        return {*own, *states, *torch.cat(self.params).tolist()}


def make(way):
    optimizer = ts.fuse(Counting(way), strict=way != "original")
    with our_warnings():
        optimizer.step()
    assert (ts.explain(optimizer).fused_fraction == 1) == (way != "original")
    return optimizer


@contextmanager
def handled_by(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def interrupted(work, at, act):
    """Call `act` at the event `at` of the profiler during `work`. Returns the number of events."""
    events = 0

    def count(frame, *_):
        nonlocal events
        if (
            frame.f_code.co_flags & inspect.CO_GENERATOR
        ):  # closing one is an event, but runs no code
            return
        events += 1
        if events == at:
            act()

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(before)
    return events


def is_clean():
    return torch.is_grad_enabled() and not (
        has_torch_function((torch.ones(()),)) or torch._C._len_torch_dispatch_stack()
    )


class Preempted(Exception):
    pass


def check_signals(way, count):
    optimizer, draw, seen = make(way), random.Random(0), []

    def handler(*_):
        seen.append((len(optimizer.counts()), not has_torch_function((optimizer.params[0],))))
        if len(seen) % 2:
            raise Preempted

    events = interrupted(optimizer.step, 0, None)
    with handled_by(signal.SIGUSR1, handler):
        for number in range(1, count + 1):
            try:
                at = draw.randrange(1, events * 9 // 10)
                interrupted(optimizer.step, at, lambda: signal.raise_signal(signal.SIGUSR1))
            except Preempted:
                assert number % 2
            else:
                assert not number % 2
    assert seen == [(1, True)] * count and len(optimizer.counts()) == 1 and is_clean()


@pytest.mark.parametrize("way", ["quick", "full", "original"])
def test_a_handler_sees_a_whole_step_and_its_exception_arrives(way):
    check_signals(way, 150)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["quick", "full", "original"])
def test_thousands_of_signals(way):
    check_signals(way, 3000)


@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_second_ctrl_c_acts_at_once_and_leaves_no_mode(count):
    optimizer, draw = make("quick"), random.Random(1)
    events, late = interrupted(optimizer.step, 0, None), []

    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        late.append(True)

    with handled_by(signal.SIGINT, signal.default_int_handler):
        for _ in range(count):
            with pytest.raises(KeyboardInterrupt):
                interrupted(optimizer.step, draw.randrange(1, events * 9 // 10), twice)
            assert is_clean() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not late


@pytest.mark.parametrize("way", ["quick", "original"])
def test_a_handler_does_not_wait_for_a_closure(way):
    optimizer, order = make(way), []

    def closure():
        signal.raise_signal(signal.SIGUSR1)
        order.append("closure")

    with handled_by(signal.SIGUSR1, lambda *_: order.append("handler")):
        optimizer.step(closure)
    assert order == ["handler", "closure"]


@pytest.mark.parametrize("way", ["quick", "full"])
def test_another_thread_sees_the_real_optimizer_and_keeps_its_writes(way):
    optimizer, done, drawn, seen = make(way), threading.Event(), [], set()
    group = optimizer.param_groups[0]

    def work():
        while not done.is_set():
            drawn.append((random.random(), np.random.random()))
            optimizer.log.append("thread")
            optimizer.notes[len(drawn) % 50] = optimizer.beside = group["lr"] = len(drawn)
            seen.add((*map(id, group["params"]), len(optimizer.state)))

    interval, thread = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        for _ in range(150):
            optimizer.step()
    finally:
        done.set()
        thread.join(60)
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn) == optimizer.log.count("thread") > 1000
    assert optimizer.beside == group["lr"] == optimizer.notes[len(drawn) % 50] == len(drawn)
    assert seen == {(*map(id, optimizer.params), 5)} and optimizer.counts() == {151}
    assert optimizer.log.count("step") == 151
