"""A save from a signal handler, or after a failure, holds a whole step or says why it cannot."""

import random
import signal
import sys

import pytest
import torch

import truestep as ts
from tests.checkpoint.runs import assert_identical, handled_by, make_run, snapshot
from truestep.checkpoint.storage import datafile

OPTIMIZERS = {
    "built in": lambda model: ts.optim.AdamW(model.parameters()),
    "fused": lambda model: ts.fuse(torch.optim.AdamW(model.parameters())),
    "plain": lambda model: torch.optim.AdamW(model.parameters()),
}


def signalled(work, at):
    """Raise the signal as `work` makes its call number `at`. Returns the number of its calls."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += 1
        if calls == at:
            signal.raise_signal(signal.SIGTERM)

    before = sys.getprofile()
    sys.setprofile(lambda *event: event[1] == "call" and count(*event))
    try:
        work()
    finally:
        sys.setprofile(before)
    return calls


def saved(path, build=OPTIMIZERS["plain"]):
    ts.load(path, run := make_run(9, build=build))
    return snapshot(run)


def is_one_of(found, *allowed):
    for expected in allowed:
        try:
            assert_identical(found, expected)
        except AssertionError:
            continue
        return True
    return False


@pytest.mark.parametrize("kind", ["built in", "fused", "plain"])
def test_a_handler_during_a_step(tmp_path, kind):
    run, draw, outcomes = make_run(0, 3, OPTIMIZERS[kind]), random.Random(0), []

    def handler(number, frame):
        try:
            outcomes.append(ts.save(tmp_path, run))
        except ts.TruestepError as error:
            outcomes.append(str(error))

    calls = signalled(run["optimizer"].step, 0)
    with handled_by(handler):
        for at in draw.sample(range(1, calls * 9 // 10), 12):
            before = snapshot(run)
            signalled(run["optimizer"].step, at)
            if outcomes[-1] is None:
                assert is_one_of(saved(tmp_path, OPTIMIZERS[kind]), before, snapshot(run))
    refusals = set(filter(None, outcomes))
    assert len(outcomes) == 12 and bool(refusals) == (kind == "plain")
    assert all("step of AdamW, so model/idle may be half updated" in text for text in refusals)


def test_a_plain_step_is_whole_in_its_closure_and_its_hooks_and_for_other_tensors(tmp_path):
    run, other = make_run(0, 1), make_run(1, 1)
    before = snapshot(run)
    with handled_by(lambda *_: ts.save(tmp_path / "closure", run)):
        run["optimizer"].step(lambda: signal.raise_signal(signal.SIGTERM))
    assert_identical(saved(tmp_path / "closure"), before)
    with handled_by(lambda *_: ts.save(tmp_path / "other", other)):
        signalled(run["optimizer"].step, 60)
    assert_identical(saved(tmp_path / "other"), snapshot(other))
    run["optimizer"].register_step_post_hook(lambda *_: ts.save(tmp_path / "hook", run))
    run["optimizer"].step()
    assert_identical(saved(tmp_path / "hook"), snapshot(run))


def test_a_handler_never_saves_new_weights_beside_the_average_of_the_step_before(tmp_path):
    model, outcomes = torch.nn.Linear(3, 2), []
    optimizer, ema = torch.optim.SGD(model.parameters(), 0.1), ts.EMA(model)
    ema.attach(optimizer)
    model(torch.ones(3)).sum().backward()

    def handler(number, frame):
        try:
            ts.save(tmp_path, {"model": model, "ema": ema})
            outcomes.append((ema.updates > updates, not torch.equal(model.bias, bias)))
        except ts.TruestepError as error:
            assert "a signal has interrupted a step of SGD" in str(error)

    optimizer.step()
    calls = signalled(optimizer.step, 0)
    with handled_by(handler):
        for at in range(1, calls, 2):
            updates, bias = ema.updates, model.bias.detach().clone()
            signalled(optimizer.step, at)
    assert outcomes and all(is_averaged == is_stepped for is_averaged, is_stepped in outcomes)


def test_a_handler_does_not_save_averages_in_the_place_of_the_weights(tmp_path):
    run = make_run(0, 1)
    with ts.EMA(run["model"]).applied(), handled_by(lambda *_: ts.save(tmp_path, run)):
        with pytest.raises(ts.TruestepError, match=r"signal handler inside ema\.applied"):
            signal.raise_signal(signal.SIGTERM)
        assert ts.latest(tmp_path) is None
        with handled_by(lambda *_: ts.save(tmp_path, {"model": run["model"]})):
            signal.raise_signal(signal.SIGTERM)
        assert ts.latest(tmp_path) == tmp_path


def test_a_handler_during_a_save_comes_after_it(tmp_path, monkeypatch):
    write = datafile.write

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGTERM)
        return write(*arguments)

    monkeypatch.setattr(datafile, "write", interrupted)
    with handled_by(lambda *_: ts.save(tmp_path, {"t": torch.tensor(2)})):
        ts.save(tmp_path, {"t": torch.tensor(1)})
    assert ts.load(tmp_path)["t"] == 2 and len(list(tmp_path.iterdir())) == 2


def test_a_handler_during_a_load_saves_the_run_before_or_after_it(tmp_path):
    ts.save(tmp_path / "old", trained := make_run(0, 2))
    calls, late = signalled(lambda: ts.load(tmp_path / "old", make_run(1, 1)), 0), 0
    for at in random.Random(0).sample(range(1, calls // 2), 10):
        run = make_run(1, 1)
        before = snapshot(run)
        with handled_by(lambda *_, run=run: ts.save(tmp_path / "new", run)):
            signalled(lambda run=run: ts.load(tmp_path / "old", run), at)
        found = saved(tmp_path / "new")
        assert is_one_of(found, before, snapshot(trained))
        late += is_one_of(found, snapshot(trained))
    assert late >= 8


class Failing(torch.optim.Optimizer):
    """Changes its first parameter, and raises before the second."""

    def __init__(self, params):
        super().__init__(params, {"fails": False})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.add_(torch.rand_like(p))
            if self.param_groups[0]["fails"]:
                raise MemoryError("out of memory")


def test_weights_that_a_failed_step_has_left_are_refused_until_a_load(tmp_path):
    with pytest.warns(ts.TruestepWarning):
        run = make_run(0, 1, lambda model: ts.fuse(Failing(model.parameters())))
    ts.save(tmp_path, run)
    before = snapshot(run)
    run["optimizer"].param_groups[0]["fails"] = True
    with pytest.raises(MemoryError):
        run["optimizer"].step()
    for part in (run, {"model": run["model"]}, {"weights": run["model"].state_dict()}):
        with pytest.raises(ts.TruestepError, match=r"half updated: .* \(MemoryError"):
            ts.save(tmp_path, part)
    ts.load(tmp_path, run)
    ts.save(tmp_path, run)
    assert_identical(snapshot(run), before)


def test_a_rescue_after_a_plain_step_has_failed_gets_a_warning(tmp_path):
    run = make_run(0, 1, lambda model: Failing(model.parameters()))
    run["optimizer"].param_groups[0]["fails"] = True
    try:
        run["optimizer"].step()
    except MemoryError:
        with pytest.warns(ts.TruestepWarning, match="MemoryError has stopped a step of Failing"):
            ts.save(tmp_path, run)
    assert ts.latest(tmp_path) == tmp_path
