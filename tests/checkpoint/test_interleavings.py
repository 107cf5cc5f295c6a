"""Savers in every order of their operations, with kills and stale views, leave a whole checkpoint.

Each saver is a thread that is stopped before each operation on the store. After each operation,
the store as it really is must load.
"""

import errno
import os
import random
import threading
from contextlib import suppress

import pytest
import torch

import truestep as ts
from truestep.checkpoint.storage import disk, folder, manifest, places, saves
from truestep.checkpoint.storage.places import Local, place_of
from truestep.checkpoint.storage.remote import Remote

CHANGES = ("create", "reserve", "upload", "rename", "unlink", "remove_if_empty")


class Killed(BaseException):
    pass


class Saver(threading.Thread):
    def __init__(self, work):
        super().__init__(daemon=True)
        self.work, self.turn, self.waiting = work, threading.Semaphore(0), threading.Semaphore(0)
        self.is_killed = self.is_done = False
        self.error, self.view = None, 0

    def run(self):
        try:
            self.pause()
            self.work()
        except Killed:
            pass
        except BaseException as error:
            self.error = error
        self.is_done = True
        self.waiting.release()

    def pause(self):
        if not self.is_killed:
            self.waiting.release()
            assert self.turn.acquire(timeout=60)
        if self.is_killed:
            raise Killed


class Cluster:
    """With `stale`, a saver sees that folder as it was at any time since its own last change."""

    def __init__(self, patch, kind, draw, stale=None):
        self.draw, self.stale, self.history = draw, stale, []
        for name in (*CHANGES, "children", "read"):
            patch.setattr(kind, name, self.gated(name, getattr(kind, name)))

    def gated(self, name, real):
        def operation(place, *arguments):
            saver = threading.current_thread()
            if not isinstance(saver, Saver):
                return real(place, *arguments)
            saver.pause()
            if name in CHANGES:
                saver.view = len(self.history)
            elif self.stale and saver.view < len(self.history):
                saver.view = self.draw.randrange(saver.view, len(self.history))
                names, content = self.history[saver.view]
                if name == "children" and str(place) == str(self.stale):
                    return {each: place / each for each in names}
                if name == "read" and place.name == manifest.NAME:
                    return content[: arguments[0]] if arguments else content
            return real(place, *arguments)

        return operation

    def run(self, works, check, kills):
        savers = [Saver(work) for work in works]
        for saver in savers:
            saver.start()
            saver.waiting.acquire()
        saver = savers[0]
        while live := [each for each in savers if not each.is_done]:
            if saver.is_done or self.draw.random() < 0.2:
                saver = self.draw.choice(live)
            saver.is_killed = self.draw.random() < kills
            before = self.listing()
            saver.turn.release()
            assert saver.waiting.acquire(timeout=60)
            if self.listing() != before:
                check()
        for saver in savers:
            if saver.error and not isinstance(saver.error, ts.TruestepError):
                raise saver.error
        return [saver.error for saver in savers if saver.error]

    def listing(self):
        if not self.stale:
            return object()
        self.history.append((list(self.stale.children()), (self.stale / manifest.NAME).read()))
        return self.history[-1]


@pytest.fixture(params=["disk", "mount", "url"])
def store(request, tmp_path, monkeypatch):
    def no_rename(*_):
        raise OSError(errno.ENOSYS, "no rename")

    monkeypatch.setattr(disk, "make_durable", lambda _: None)
    monkeypatch.setattr(folder, "_COMMIT_SECONDS", 0)
    monkeypatch.setattr(places, "PATIENCE", 0)
    if request.param == "mount":
        monkeypatch.setattr(os, "replace", no_rename)
    return (Remote, f"memory://{tmp_path.name}") if request.param == "url" else (Local, tmp_path)


SEEDS = [range(3), pytest.param(range(3, 100), marks=pytest.mark.slow)]


def state(number):
    return {"number": number, "t": torch.arange(3) + number}


def assert_whole(path):
    loaded = ts.load(path)
    assert loaded["t"].tolist() == state(loaded["number"])["t"].tolist()


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
def test_savers_to_one_folder(store, seeds):
    kind, root = store
    for seed in seeds:
        path, draw = f"{root}/last{seed}x", random.Random(seed)
        ts.save(path, state(0))
        with pytest.MonkeyPatch.context() as patch:
            if seed % 2:  # Each saver is on a machine of its own.
                patch.setattr(saves, "has_ended", lambda _: False)
            works = [
                lambda first=first, path=path: [ts.save(path, state(first + n)) for n in (0, 1)]
                for first in (10, 20, 30)
            ]
            cluster = Cluster(patch, kind, draw, place_of(path))
            refusals = cluster.run(works, lambda path=path: assert_whole(path), seed % 3 * 0.005)
        assert not refusals


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
def test_savers_that_take_each_other_for_dead(store, seeds):
    """As after an hour's pause. One of them may be turned away."""
    kind, root = store
    for seed in seeds:
        path, draw = f"{root}/last{seed}x", random.Random(seed)
        ts.save(path, state(0))
        with pytest.MonkeyPatch.context() as patch:
            # The hour does not pass in the midst of the upload of a manifest.
            patch.setattr(saves.Save, "is_over", lambda save, _: save.copy is None)
            works = [lambda n=n, path=path: ts.save(path, state(n)) for n in (1, 2, 3)]
            Cluster(patch, kind, draw).run(works, lambda path=path: assert_whole(path), 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
@pytest.mark.parametrize("steps", [[(1, 3), (2, 4)], [(1, 2), (0, 1)]], ids=["apart", "same names"])
def test_savers_that_prune_one_series_beside_latest(store, seeds, steps):
    kind, root = store
    for seed in seeds:
        runs, draw = f"{root}/{seed}", random.Random(seed)

        def keep_saving(own, runs=runs):
            for step in own:
                ts.save(f"{runs}/step-{step}", state(step), keep=1)

        def keep_asking(runs=runs):
            for _ in range(3):
                assert "step-" in str(ts.latest(runs))

        def check(runs=runs):
            for step in range(5):
                with suppress(FileNotFoundError):
                    return assert_whole(f"{runs}/step-{step}")
            pytest.fail("no checkpoint is left")

        ts.save(f"{runs}/best", state(0))
        ts.save(f"{runs}/step-0", state(0))
        with pytest.MonkeyPatch.context() as patch:
            works = [lambda: keep_saving(steps[0]), lambda: keep_saving(steps[1]), keep_asking]
            assert not Cluster(patch, kind, draw).run(works, check, seed % 2 * 0.003)


def test_a_slow_deletion_hits_a_folder_that_has_been_saved_anew(store, monkeypatch):
    """The second saver must then not prune the first one's checkpoint, which is all there is."""
    kind, root = store
    unlink = kind.unlink

    def late(place):
        if place.name == manifest.NAME:
            monkeypatch.setattr(kind, "unlink", unlink)
            ts.save(f"{root}/step-1", state(3), keep=1)
        return unlink(place)

    ts.save(f"{root}/step-1", state(1))
    monkeypatch.setattr(kind, "unlink", late)
    ts.save(f"{root}/step-2", state(2), keep=1)
    assert ts.load(ts.latest(root))["number"] == 2
