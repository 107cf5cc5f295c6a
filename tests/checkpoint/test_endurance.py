"""Two savers at once are killed at random moments, on the stores of a cluster. Nothing is lost."""

import multiprocessing
import random
import time
import warnings

import pytest

import truestep as ts
from tests.checkpoint.runs import assert_identical
from tests.checkpoint.stores import Bucket, s3_server, two_clients
from tests.checkpoint.test_saving import generation, in_a_fork, needs_fork
from truestep.checkpoint.storage import saves
from truestep.checkpoint.storage.places import place_of

pytestmark = [pytest.mark.slow, needs_fork]
KILLS = 200


def keep_saving(root, options, first, pipe):
    """Into one folder and into a series by turns. Tells the number of each save that returns."""
    warnings.simplefilter("error", ts.TruestepWarning)
    saves.socket.gethostname = lambda: f"machine-{first % 2}"  # Neither sees the other's processes.
    place_of(root, options).exists()  # An S3 client takes long to start.
    pipe.send(None)
    for number in range(first, first + 1000, 2):
        if number // 2 % 2:
            ts.save(f"{root}/last", generation(number), storage_options=options)
        else:
            ts.save(f"{root}/runs/{number}", generation(number), keep=1, storage_options=options)
        pipe.send(number)


def whole_generation(path, options):
    loaded = ts.load(path, storage_options=options)
    assert_identical(dict(loaded), generation(loaded["number"]))
    return loaded["number"]


def files(place):
    inside = place.children().values()
    return sum(files(child) if child.is_folder() else 1 for child in inside)


def endure(truth, roots, options, monkeypatch, between=lambda: None):
    ts.save(f"{truth}/last", generation(0), storage_options=options)
    start = time.perf_counter()
    ts.save(f"{truth}/runs/0", generation(0), storage_options=options)
    duration, draw, returned, unfinished = time.perf_counter() - start, random.Random(0), 0, 0
    for turn in range(1, KILLS // 2 + 1):
        first, before = 1000 * turn, files(place_of(truth, options))
        pipes = [multiprocessing.Pipe() for _ in roots]
        processes = [
            in_a_fork(keep_saving, root, options, first + index + 2 * draw.randrange(2), theirs)
            for index, (root, (_, theirs)) in enumerate(zip(roots, pipes))
        ]
        try:
            assert all(ours.poll(60) for ours, _ in pipes)
            for process in draw.sample(processes, 2):
                time.sleep(draw.uniform(0, 5 * duration))
                process.kill()
        finally:
            for process in processes:
                process.kill()
                process.join(60)
        assert [process.exitcode for process in processes] == [-9, -9]
        between()
        done = [number for ours, _ in pipes for number in received(ours) if number]
        latest = ts.latest(f"{truth}/runs", storage_options=options)
        for in_one_folder, path in enumerate([latest, f"{truth}/last"]):
            number = whole_generation(path, options)
            assert number >= first or not any(n // 2 % 2 == in_one_folder for n in done)
        returned += len(done)
        unfinished += files(place_of(truth, options)) > before
        if turn % 5 == 0:  # An hour later, one save to each clears everything away.
            with monkeypatch.context() as patch:
                patch.setattr(saves, "ABANDONED", -2)
                ts.save(f"{truth}/last", generation(0), storage_options=options)
                ts.save(
                    f"{truth}/runs/{first + 999}", generation(0), keep=1, storage_options=options
                )
            assert files(place_of(truth, options)) == 4
    print(
        f"{KILLS} kills, {returned} whole saves, {unfinished} of {KILLS // 2} rounds left remains"
    )
    assert returned and unfinished


def received(pipe):
    while pipe.poll():
        yield pipe.recv()


def test_two_clients_of_one_file_system(tmp_path, monkeypatch):
    with two_clients(tmp_path, seconds=0.1) as (server, *clients):
        endure(server, clients, None, monkeypatch)


def test_an_object_store(monkeypatch):
    with s3_server() as port:
        bucket = Bucket(port)
        endure(bucket.url, [bucket.url] * 2, bucket.options, monkeypatch, bucket.spoil)
