"""Signal handlers see whole steps, and steps that fail halfway are remembered."""

import random
import signal

import pytest
import torch
from torch import nn

import truestep as ts
from tests.sameness import FORMS
from truestep.backends.cpu import threads
from truestep.engine import why_not_whole


class Counting(ts.optim.RuleOptimizer):
    """After n steps, every weight and every tensor of the state is n."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 1.0}, **options)

    @staticmethod
    def initial_state(param):
        return {"step": 0, "total": torch.zeros_like(param)}

    @staticmethod
    def rule(param, grad, state, *, lr):
        state["step"] = state["step"] + 1
        state["total"] = state["total"] + lr
        return param + lr


class Extended(Counting):
    def step(self, closure=None):
        return super().step(closure)


class Stop(BaseException):
    pass


def zeros():
    shapes = [(3, 5, torch.float32), (7, 1, torch.float64), (2, 9, torch.float32)]
    model = nn.ParameterList([torch.zeros(a, b, dtype=dtype) for a, b, dtype in shapes])
    for p in model:
        p.grad = torch.ones_like(p)
    return model


def counts(model, optimizer, ema):
    tensors = [*model, *(t for state in optimizer.state.values() for t in state.values())]
    return {value for t in tensors for value in t.reshape(-1).tolist()} | {ema.updates}


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def with_signals(count, handler, work):
    """Repeat `work` until that many signals have come, each after a random time."""
    generator, left = random.Random(0), [count]

    def counted(*_):
        left[0] -= 1
        handler()

    before = signal.signal(signal.SIGALRM, counted)
    timer = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        while due := left[0]:
            try:
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, 6e-4))
                while left[0] == due:
                    work()
            except Stop:
                continue
            assert not getattr(handler, "raises", False), "an exception was lost"
        assert signal.getsignal(signal.SIGALRM) is counted
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)


@pytest.mark.parametrize("action", ["looks", "raises", "steps"])
@pytest.mark.parametrize("kind", ["kernels", "loop", "subclass", "hook"])
def test_a_handler_sees_a_whole_step_at_any_moment(kind, action):
    model, faults = zeros(), []
    options = FORMS["loop"] if kind == "loop" else {"clip_grad_norm": 1.0}
    optimizer = (Extended if kind == "subclass" else Counting)(model.parameters(), **options)
    if kind == "hook":
        optimizer.register_step_post_hook(lambda *_: None)
    ema = ts.EMA(model, 0.0).attach(optimizer)
    optimizer.step()

    def handler():
        if action == "steps":
            optimizer.step()
        found = counts(model, optimizer, ema) | {ema["2"][0, 0].item()}
        if len(found) > 1 or why_not_whole(model):
            faults.append(found)
        if action == "raises":
            raise Stop

    handler.raises = action == "raises"
    with_signals(250, handler, optimizer.step)
    assert not faults and len(counts(model, optimizer, ema)) == 1 and torch.is_grad_enabled()


def test_a_handler_sees_a_whole_update_of_an_ema():
    model, faults = zeros(), []
    model.register_buffer("count", torch.zeros((), dtype=torch.int64))
    ema = ts.EMA(model, 0.0)

    def work():
        for tensor in model.state_dict().values():
            tensor.fill_(ema.updates + 1)
        ema.update()

    def handler():
        if len({ema.updates, *(t.max().item() for t in ema.state_dict().values())}) > 1:
            faults.append(ema.updates)

    work()
    with_signals(250, handler, work)
    assert not faults


@pytest.mark.parametrize("kind", [Counting, Extended])
def test_a_handler_runs_at_once_in_a_closure(kind, on_signal):
    model, seen = zeros(), []
    optimizer = kind(model.parameters())
    ts.EMA(model).attach(optimizer)
    on_signal(lambda *_: seen.append("handler"))
    optimizer.step(lambda: (signal.raise_signal(signal.SIGUSR1), seen.append("closure")))
    assert seen == ["handler", "closure"]


def test_a_step_that_fails_halfway_is_remembered_until_the_next_write(monkeypatch):
    model, during, launch = zeros(), [], threads.run
    optimizer = Counting(model.named_parameters())
    optimizer.step()

    def failing(*arguments):
        launch(*arguments)
        during.append(why_not_whole([model[1]]))
        raise MemoryError("no room")

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(threads, "run", failing)
        optimizer.step()
    assert during == ["1 may be half updated: a step of Counting is changing it"]
    assert why_not_whole(model.state_dict().values()) == (
        "0 may be half updated: a step of Counting stopped halfway (MemoryError: no room)"
    )
    assert not why_not_whole(zeros())
    model.load_state_dict(zeros().state_dict())
    assert not why_not_whole(model)
    assert why_not_whole([optimizer.state[model[2]]["total"]]).startswith("'total' in the state")
    optimizer.step()
    assert not why_not_whole([optimizer.state[model[2]]["total"]])


@pytest.mark.parametrize(("rows", "is_whole"), [(3, True), (2, False)])
def test_a_rule_that_raises_in_the_loop_counts_only_after_a_write(rows, is_whole):
    class Choosy(Counting):
        @staticmethod
        def rule(param, grad, state, *, lr):
            assert len(param) != rows
            return param + lr

    model = zeros()
    with pytest.raises(AssertionError):
        Choosy(model.parameters(), **FORMS["loop"]).step()
    assert (not why_not_whole(model)) == is_whole
