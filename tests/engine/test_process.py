"""Threads, forks, interrupts and imports."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import truestep as ts
from tests.sameness import assert_identical, assert_ran_on, contents, parameters, train
from truestep.backends.cpu import threads

# The last ten have two chunks each: one thread takes them whole, and more threads divide them.
SHAPES = [(700, 301), (5,), *[(40, 33)] * 60, *[(260, 260 + i) for i in range(10)]]


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run():
    params = parameters(shapes=SHAPES)
    params[-1] = params[-1].t().contiguous().t()  # its gradient has other strides
    optimizer = train(ts.optim.Lamb(params, clip_grad_norm=1.0), 3)
    assert_ran_on(optimizer, "cpu")
    return contents(optimizer)


@pytest.mark.parametrize("openmp", [True, False])
def test_any_thread_count_gives_the_same_bits(thread_count, openmp, monkeypatch):
    thread_count(1)
    expected = run()
    if not openmp:
        monkeypatch.setattr(threads, "openmp_parallel", lambda: None)
    for count in (2, 5):
        thread_count(count)
        assert_identical(run(), expected)


def test_flushing_denormals_holds_on_every_thread_and_for_no_longer(thread_count):
    thread_count(2)
    param = torch.zeros(1 << 22)
    param.grad = torch.full_like(param, 2.0**-120)
    optimizer = ts.optim.SGD([param], lr=2.0**-10)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert not param.any()
    assert (param.grad * 2.0**-10).all()  # torch's own threads have their modes back
    optimizer.step()
    assert param.eq(-(2.0**-130)).all()


def test_optimizers_on_two_python_threads():
    expected = run()
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(run) for _ in range(4)]:
            assert_identical(future.result(60), expected)


def step_and_send(optimizer, connection):
    optimizer.step()
    connection.send(ts.explain(optimizer).backend)
    connection.send_bytes(optimizer.param_groups[0]["params"][0].numpy().tobytes())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_steps_on_several_threads(thread_count):
    thread_count(2)
    optimizer = train(ts.optim.Lamb(parameters(shapes=SHAPES)), 2, idle=False)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=step_and_send, args=(optimizer, theirs))
    child.start()
    try:
        assert ours.poll(60) and ours.recv() == "cpu"
        optimizer.step()
        assert ours.recv_bytes() == optimizer.param_groups[0]["params"][0].numpy().tobytes()
    finally:
        child.kill()


SPAWNING = """
import gc, sys, warnings, weakref, torch, truestep as ts

def step(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones_like(param)
    optimizer.step()
    return ts.explain(optimizer).backend, param.mean().item()

if __name__ == "__main__":
    assert not {"llvmlite", "triton"} & sys.modules.keys()
    gc.disable()  # Even the first optimizer of a process is freed at once.
    assert weakref.ref(ts.optim.SGD([torch.ones(1)]))() is None
    gc.enable()
    optimizer = ts.optim.SGD([torch.ones(100_000)], lr=0.25)
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(step, [optimizer]) == ("cpu", 0.75)
    sys.modules["llvmlite"] = None
    with warnings.catch_warnings(record=True) as seen:
        assert step(ts.optim.SGD([torch.ones(3)], lr=0.5)) == ("foreach", 0.5)
    assert ["llvmlite" in str(warning.message) for warning in seen] == [True]
"""


def test_a_light_import_a_spawned_child_and_a_missing_llvm(tmp_path):
    script = tmp_path / "spawning.py"
    script.write_text(SPAWNING)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script], check=True, timeout=200, env=environment)


def test_ctrl_c_after_the_first_launch_waits_for_the_end_of_the_step(monkeypatch):
    expected = contents(train(ts.optim.Lamb(parameters()), 1))
    optimizer, launch, passes = ts.optim.Lamb(parameters()), threads.run, []

    def interrupted(*arguments):
        launch(*arguments)
        passes.append(arguments)
        if len(passes) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(threads, "run", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(optimizer, 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert_identical(contents(optimizer), expected)


@pytest.mark.parametrize("backend", ["cpu", "foreach", "loop"])
def test_the_environment_forces_a_back_end(backend, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", backend)
    assert_ran_on(train(ts.optim.Lamb(parameters(), foreach=True), 1), backend)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "gpu")
    with pytest.raises(ts.TruestepError, match="use one of cpu, triton, foreach, loop"):
        train(ts.optim.Lamb(parameters()), 1)
