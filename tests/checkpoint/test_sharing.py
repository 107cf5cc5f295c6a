"""A folder that other clients, other processes and earlier killed jobs use too."""

import errno
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.checkpoint.stores import two_clients
from tests.checkpoint.test_saving import in_a_fork, needs_fork
from tests.shard.pool import run as on_ranks
from truestep.checkpoint.storage import datafile, saves
from truestep.checkpoint.storage.places import Local


def state(step):
    return {"step": step, "t": torch.full((3,), step), "log": "x" * 10 * step}


def names(folder):
    return sorted(os.listdir(folder))


def age(folder, seconds):
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (time.time() - seconds,) * 2)


def remains_from_another_machine(folder):
    folder.mkdir(exist_ok=True)
    for end in (".draft", "-00000-000.safetensors"):
        (folder / f"truestep-0123456789abcdef{end}").write_bytes(b"")


def save_together(group, clients):
    folder = clients[group.rank() % 2] / "runs" / "step-1"
    assert not folder.exists()  # This client now remembers the miss.
    ts.save(folder, {"rank": torch.tensor(group.rank())}, per_rank=["rank"])
    assert ts.load(ts.latest(folder.parent))["rank"] == group.rank()


def test_clients_that_remember_misses_and_sizes(tmp_path):
    with two_clients(tmp_path, seconds=0.5) as (_, left, right):
        on_ranks(save_together, 4, (left, right))
        assert ts.latest(right / "last") is None
        for step in (1, 2):  # The second manifest is longer than the other client remembers.
            ts.save(left / "last", state(step))
            assert ts.load(right / "last")["step"] == step
            time.sleep(0.02)


@pytest.fixture
def no_rename(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)


@needs_fork
def test_a_kill_as_a_mount_writes_the_manifest_loses_nothing(tmp_path, no_rename):
    def die_after_opening():
        upload = Local.upload

        def dying(place, content):
            upload(place, content[: 0 if place.name == "manifest.json" else None])
            if place.name == "manifest.json":
                os._exit(0)

        Local.upload = dying
        ts.save(tmp_path / "step-2", state(3))

    for step in (1, 2):
        ts.save(tmp_path / f"step-{step}", state(step))
    in_a_fork(die_after_opening).join(60)
    assert (tmp_path / "step-2" / "manifest.json").read_bytes() == b""
    assert ts.load(ts.latest(tmp_path))["step"] == 3
    ts.save(tmp_path / "step-2", state(4))
    ts.save(tmp_path / "step-2", state(5))
    assert ts.load(tmp_path / "step-2")["step"] == 5 and len(names(tmp_path / "step-2")) == 2


def test_a_mount_that_can_neither_overwrite_nor_delete_takes_new_folders(
    tmp_path, no_rename, monkeypatch
):
    def forbidden(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    upload = Local.upload
    monkeypatch.setattr(Path, "unlink", forbidden)
    monkeypatch.setattr(Local, "upload", lambda p, c: (forbidden if p.exists() else upload)(p, c))
    ts.save(tmp_path, state(1))
    with pytest.raises(ts.TruestepError, match="not permitted"):
        ts.save(tmp_path, state(2))
    assert ts.load(tmp_path)["step"] == 1


def test_a_rename_that_is_carried_out_and_reported_as_failed(tmp_path, monkeypatch):
    ts.save(tmp_path, state(1))
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), replace(*paths)))
    ts.save(tmp_path, state(2))
    assert ts.load(tmp_path)["step"] == 2 and len(names(tmp_path)) == 2


def test_another_machines_save_is_spared_until_it_has_been_idle_for_an_hour(tmp_path):
    for step in (1, 2):
        remains_from_another_machine(tmp_path / f"step-{step}")
    remains_from_another_machine(tmp_path / "other-1")
    age(tmp_path, saves.ABANDONED - 60)
    ts.save(tmp_path / "step-2", state(2), keep=1)
    assert [len(names(tmp_path / name)) for name in names(tmp_path)] == [2, 2, 4]
    age(tmp_path, saves.ABANDONED + 60)
    ts.save(tmp_path / "step-2", state(2), keep=1)
    assert names(tmp_path) == ["other-1", "step-2"] and len(names(tmp_path / "step-2")) == 2


@needs_fork
def test_the_remains_of_this_machines_killed_save_go_at_once(tmp_path):
    def die_after_writing():
        write = datafile.write
        datafile.write = lambda *arguments: (write(*arguments), os._exit(0))
        ts.save(tmp_path / "step-1", state(1))

    in_a_fork(die_after_writing).join(60)
    assert len(names(tmp_path / "step-1")) == 2 and ts.latest(tmp_path) is None
    ts.save(tmp_path / "step-2", state(2), keep=2)
    assert names(tmp_path) == ["step-2"]


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_pruning_spares_what_links_lead_to(tmp_path):
    runs = tmp_path / "runs"
    runs.mkdir()
    (runs / "best").symlink_to("step-1")
    (runs / "good.json").symlink_to("step-2/manifest.json")
    (tmp_path / "chosen").symlink_to(runs / "step-3")
    for step in range(1, 8):
        ts.save(runs / f"step-{step}", state(step), keep=2)
    assert names(runs) == ["best", "good.json", *(f"step-{step}" for step in (1, 2, 3, 6, 7))]
    (runs / "best").unlink()
    ts.save(runs / "step-8", state(8), keep=2)
    assert not (runs / "step-1").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_a_link_to_a_checkpoint_that_is_not_there(tmp_path):
    ts.save(tmp_path / "step-1", state(1))
    (tmp_path / "step-2").symlink_to("unmounted/step-2")
    with pytest.warns(ts.TruestepWarning, match="step-2"):
        assert ts.latest(tmp_path).name == "step-1"
    with pytest.raises(FileNotFoundError, match="does not exist"):
        ts.load(tmp_path / "step-2")


def test_a_job_that_moves_to_a_machine_with_a_slow_clock_goes_forward(tmp_path, monkeypatch):
    ts.save(tmp_path / "step-9", state(9))
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    for step in (10, 11, 3, 4):
        ts.save(tmp_path / f"step-{step}", state(step), keep=2)
        assert ts.latest(tmp_path).name == f"step-{step}"
    assert names(tmp_path) == ["step-3", "step-4"]


@pytest.mark.parametrize("content", [b"", b"\0" * 300])
def test_latest_tells_of_a_manifest_that_a_crash_has_wiped(tmp_path, content):
    for step in (1, 2):
        ts.save(tmp_path / f"step-{step}", {"step": step})
    (tmp_path / "step-2" / "manifest.json").write_bytes(content)
    with pytest.warns(ts.TruestepWarning, match="step-2"):
        assert ts.latest(tmp_path).name == "step-1"


@pytest.mark.filterwarnings("error")
def test_latest_and_folders_that_cannot_be_read(tmp_path, monkeypatch):
    def failing(name, error):
        def lstat(path, **options):
            if Path(path).parent.name == name:
                raise error
            return real(path, **options)

        monkeypatch.setattr(os, "lstat", lstat)

    real = os.lstat
    (tmp_path / "lost+found").mkdir()
    age(tmp_path, 60)
    for step in (1, 2):
        ts.save(tmp_path / f"step-{step}", state(step))
    failing("lost+found", PermissionError(errno.EACCES, "Permission denied"))
    assert ts.latest(tmp_path).name == "step-2"
    failing("step-2", PermissionError(errno.EACCES, "Permission denied"))
    with pytest.warns(ts.TruestepWarning, match="step-2, which may hold a later checkpoint"):
        assert ts.latest(tmp_path).name == "step-1"
    failing("step-2", OSError(errno.EIO, "Input/output error"))
    with pytest.raises(ts.TruestepError, match="step-2: Input/output error"):
        ts.latest(tmp_path)


def test_a_checkpoint_of_the_first_release_is_replaced_and_pruned(tmp_path):
    for name in ("step-1", "step-2"):
        shutil.copytree(Path(__file__).parent / "samples" / "version-1", tmp_path / name)
    ts.save(tmp_path / "step-2", state(2), keep=1)
    assert names(tmp_path) == ["step-2"] and len(names(tmp_path / "step-2")) == 2


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_the_manuals_recipe_resumes_a_pre_empted_job_bit_for_bit(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    recipe = page.partition("## Pre-emption")[2].partition("```python\n")[2].partition("```")[0]
    pre_empted = recipe.replace(
        "    optimizer.step()\n",
        "    step == 130 and signal.raise_signal(signal.SIGTERM)\n    optimizer.step()\n",
    )

    def run(folder, text):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        exec(text, space := {})
        return ts.load(ts.latest("job"))["step"], space["model"].weight.tolist()

    assert run("parts", pre_empted)[0] == 130
    assert run("parts", pre_empted) == run("whole", recipe)
