"""A save is atomic and durable, touches only its own files, and cannot fail unnoticed."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, snapshot
from truestep.checkpoint.storage import datafile

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def generation(number):
    # numpy fills them, because torch's thread pool does not survive a fork.
    tensors = [torch.empty(size) for size in (300_000, 7, 1_000_000)]
    for index, tensor in enumerate(tensors):
        tensor.numpy().fill(number + index)
    return {"number": number, "tensors": tensors}


def whole_generation(path):
    loaded = ts.load(path)
    assert_identical(dict(loaded), generation(loaded["number"]))
    return loaded["number"]


def in_a_fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@needs_fork
@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_a_kill_at_a_random_moment_loses_nothing(tmp_path, kills):
    def keep_saving(number, pipe):
        while True:
            run = generation(number := number + 1)
            pipe.send(number)
            ts.save(tmp_path, run)

    start = time.perf_counter()
    ts.save(tmp_path, generation(0))
    duration, draw, number = time.perf_counter() - start, random.Random(0), 0
    interrupted = 0
    for _ in range(kills):
        ours, theirs = multiprocessing.Pipe()
        process = in_a_fork(keep_saving, number, theirs)
        try:
            assert ours.poll(60)
            time.sleep(draw.uniform(0, 3 * duration))
        finally:
            process.kill()
            process.join(60)
        while ours.poll():
            begun = ours.recv()
        number = whole_generation(tmp_path)
        assert number in (begun - 1, begun)
        interrupted += len(list(tmp_path.iterdir())) > 2
        assert len(list(tmp_path.iterdir())) <= 4
    print(f"{interrupted} of {kills} kills left the files of an unfinished save")
    ts.save(tmp_path, generation(0))
    assert len(list(tmp_path.iterdir())) == 2


@needs_fork
@pytest.mark.parametrize(
    ("function", "call", "survivor"),
    [
        ("fsync", 1, 0),
        ("fsync", 2, 0),
        ("fsync", 3, 0),
        ("replace", 1, 0),
        ("fsync", 4, 1),
        ("unlink", 1, 1),
    ],
)
def test_a_kill_at_each_step_of_the_commit(tmp_path, function, call, survivor):
    def save_and_die():
        real, calls = getattr(os, function), []

        def dying(*arguments, **options):
            calls.append(arguments)
            if len(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        setattr(os, function, dying)
        type(tmp_path).unlink = lambda path: os.unlink(path)
        ts.save(tmp_path, generation(1))

    ts.save(tmp_path, generation(0))
    process = in_a_fork(save_and_die)
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert whole_generation(tmp_path) == survivor


@needs_fork
def test_everything_is_durable_before_the_manifest_names_it(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    folder = tmp_path / "new"
    ts.save(folder, {"t": torch.ones(1)})
    paths = [tmp_path, *folder.glob("*.safetensors"), folder / "manifest.json", folder]
    assert events == [*(path.stat().st_ino for path in paths), "rename", folder.stat().st_ino]


@needs_fork
@pytest.mark.parametrize(
    "run", [generation(1), {"text": "x" * 2_000_000}], ids=["data", "manifest"]
)
def test_a_full_disk_leaves_everything_as_it_was(tmp_path, run):
    import resource

    ts.save(tmp_path / "old", generation(0))
    before = contents(tmp_path / "old")

    def save_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))
        for path in (tmp_path / "old", tmp_path / "new" / "deeper"):
            with pytest.raises(ts.TruestepError, match=r"Could not save .* too large"):
                ts.save(path, run)

    process = in_a_fork(save_without_room)
    process.join(60)
    assert process.exitcode == 0
    assert contents(tmp_path / "old") == before and not (tmp_path / "new").exists()


@needs_fork
def test_processes_that_save_to_one_folder_take_turns_and_readers_see_whole_ones(tmp_path):
    def save_several(first):
        for number in range(first, first + 6):
            ts.save(tmp_path, generation(number))

    ts.save(tmp_path, generation(0))
    processes = [in_a_fork(save_several, first) for first in (10, 20)]
    while any(process.is_alive() for process in processes):
        whole_generation(tmp_path)
    assert [process.exitcode for process in processes] == [0, 0]
    assert whole_generation(tmp_path) in (15, 25)


def test_other_files_are_never_deleted_or_replaced(tmp_path):
    others = {"notes.txt": b"1", "model.safetensors": b"2", "truestep-backup.safetensors": b"3"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    for number in range(2):
        ts.save(tmp_path, generation(number))
    assert others.items() <= contents(tmp_path).items() and len(contents(tmp_path)) == 5
    with pytest.raises(ts.TruestepError, match="is a file"):
        ts.save(tmp_path / "notes.txt", {})
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(ts.TruestepError, match="belongs to something else"):
        ts.save(tmp_path / "app", {})
    assert contents(tmp_path / "app") == {"manifest.json": b'{"name": "an app"}'}


def test_keep_deletes_only_older_checkpoints_of_the_series(tmp_path):
    ts.save(tmp_path / "best", {"step": 0})
    (tmp_path / "step-3").mkdir()
    for seed in (1, 2):
        ts.save(tmp_path / f"seed{seed}-5", {}, keep=1)
    for step in (8, 9, 10, 11):
        ts.save(tmp_path / f"step-{step}", {"t": torch.ones(1)}, keep=2)
        if step == 8:
            (tmp_path / "step-8" / "notes.txt").write_text("mine")
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"best", "seed1-5", "seed2-5", "step-3", "step-8", "step-10", "step-11"}
    assert contents(tmp_path / "step-8") == {"notes.txt": b"mine"}
    for path, keep in [("step-12", 0), ("step-12", 1.5), ("last", 2)]:
        with pytest.raises(ValueError, match="keep"):
            ts.save(tmp_path / path, {}, keep=keep)


def test_a_damaged_checkpoint_does_not_count_as_one_that_is_kept(tmp_path):
    for step in (1, 2):
        ts.save(tmp_path / str(step), {"t": torch.ones(1)})
    next((tmp_path / "2").glob("*.safetensors")).unlink()
    ts.save(tmp_path / "3", {}, keep=2)
    assert ts.load(tmp_path / "1")["t"] == 1


def test_latest_is_the_last_complete_save(tmp_path):
    assert ts.latest(tmp_path) is None and ts.latest(tmp_path / "absent") is None
    for step in (300, 100, 200, 400):
        ts.save(tmp_path / f"step-{step}", {"t": torch.ones(3)})
    (tmp_path / "log.txt").write_text("")
    (tmp_path / "step-400" / "manifest.json").unlink()
    assert ts.latest(tmp_path) == tmp_path / "step-200"
    with pytest.raises(ts.TruestepError, match="never finished"):
        ts.load(tmp_path / "step-400")
    next((tmp_path / "step-200").glob("*.safetensors")).write_bytes(b"")
    with pytest.warns(ts.TruestepWarning, match="step-200"):
        assert ts.latest(tmp_path) == tmp_path / "step-100"


def test_a_background_save_holds_the_state_of_its_call(tmp_path, monkeypatch):
    go, write = threading.Event(), datafile.write
    monkeypatch.setattr(datafile, "write", lambda *arguments: go.wait(60) and write(*arguments))
    run, fresh, log = make_run(0, 2), make_run(1), [1]
    expected = snapshot(run)
    pending = ts.save(tmp_path, run | {"log": log}, background=True)
    run["optimizer"].step()
    log.append(2)
    assert not pending.done()
    go.set()
    assert ts.load(tmp_path, fresh)["log"] == [1]
    assert pending.done()
    assert_identical(snapshot(fresh), expected)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs pthread_kill")
def test_a_save_after_ctrl_c_in_a_wait_still_follows_the_background_save(tmp_path, monkeypatch):
    go, write = threading.Event(), datafile.write

    def interrupt_and_write(*arguments):
        monkeypatch.undo()
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        go.wait(60)
        return write(*arguments)

    monkeypatch.setattr(datafile, "write", interrupt_and_write)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            (pending := ts.save(tmp_path, generation(1), background=True)).wait()
        assert not pending.done()
    finally:
        signal.signal(signal.SIGINT, before)
        go.set()
    ts.save(tmp_path, generation(2))
    assert pending.done() and whole_generation(tmp_path) == 2


@pytest.mark.parametrize("noticed_by", ["wait", "save", "load", "latest"])
def test_a_background_failure_is_raised_once_by_whatever_comes_next(
    tmp_path, monkeypatch, noticed_by
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ts.save(tmp_path, {"step": 1})
    monkeypatch.setattr(datafile, "write", no_space)
    pending = ts.save(tmp_path, {"t": torch.ones(1)}, background=True)
    with pytest.raises(ts.TruestepError, match=r"background save .* No space left"):
        {
            "wait": pending.wait,
            "save": lambda: ts.save(tmp_path, {}),
            "load": lambda: ts.load(tmp_path),
            "latest": lambda: ts.latest(tmp_path),
        }[noticed_by]()
    assert ts.load(tmp_path) == {"step": 1}


@needs_fork
def test_exit_waits_for_a_background_save_and_fails_with_it(tmp_path):
    script = """
import multiprocessing, sys, torch, truestep as ts
def save(path):
    ts.save(path, {"t": torch.empty(2_000_000)}, background=True)
for path in ("good", "file/bad"):
    process = multiprocessing.get_context("fork").Process(target=save, args=(path,))
    process.start()
    process.join()
    print(process.exitcode)
save("file/bad")
"""
    (tmp_path / "file").write_text("")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout.split()) == (1, [b"0", b"1"])
    assert b"exiting with status 1. The background save" in result.stderr
    assert ts.load(tmp_path / "good")["t"].shape == (2_000_000,)
