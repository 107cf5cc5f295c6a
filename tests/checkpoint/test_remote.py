"""Checkpoints behind URLs, mostly on a real S3 server whose requests fail or drag."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load, save_file
from torch import nn

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, snapshot
from tests.checkpoint.stores import ISOLATED, Bucket, s3_server
from tests.shard.pool import run as on_ranks
from tests.shard.runs import assert_same, train, whole_state
from truestep.checkpoint import save_values
from truestep.checkpoint.storage import folder, reader, remote, saves
from truestep.cli import main
from truestep.errors import DamagedCheckpointError

DATA, MANIFEST = r"\.safetensors", r"manifest\.json"


@pytest.fixture(scope="module")
def port():
    with s3_server() as port:
        yield port


@pytest.fixture
def bucket(port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Bucket(port)


def save(bucket, name, run, **options):
    return ts.save(f"{bucket.url}/{name}", run, storage_options=bucket.options, **options)


def restore(bucket, name, run=None):
    return ts.load(f"{bucket.url}/{name}", run, storage_options=bucket.options)


def latest(bucket, name):
    return ts.latest(f"{bucket.url}/{name}", storage_options=bucket.options)


def test_a_series_on_s3(bucket):
    assert latest(bucket, "runs") is None
    run, fresh = make_run(0, 2), make_run(1)
    for step in (1, 2, 3):
        pending = save(bucket, f"runs/step-{step}", run | {"step": step}, keep=2, background=True)
    pending.wait()
    assert latest(bucket, "runs/") == f"{bucket.url}/runs/step-3"
    assert restore(bucket, "runs/step-3", fresh) == {"step": 3}
    assert_identical(snapshot(fresh), snapshot(run))
    assert [key.split("/")[1] for key in bucket.files()] == ["step-2"] * 2 + ["step-3"] * 2
    assert os.listdir() == []
    with pytest.raises(FileNotFoundError, match=r"It holds checkpoints"):
        restore(bucket, "runs")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        restore(bucket, "runs/step-1")


def test_the_commit_is_one_upload_after_the_data(bucket):
    save(bucket, "last", {"t": torch.zeros(3)})
    bucket.spoil()
    save(bucket, "last", {"t": torch.ones(3)})
    writes = [r["line"] for r in bucket.spoil() if not r["line"].startswith(("GET", "HEAD"))]
    kinds = [f"{line.split()[0]} {line.rpartition('.')[2]}" for line in writes]
    assert kinds.count("PUT json") == 1
    assert kinds.index("PUT safetensors") < kinds.index("PUT json")
    assert kinds.index("PUT json") < kinds.index("DELETE safetensors")
    assert len(bucket.files()) == 2 and restore(bucket, "last")["t"].sum() == 3


def test_a_bucket_that_does_not_exist_is_not_created(bucket):
    with pytest.raises(ts.TruestepError, match=r"Could not save .*bucket does not exist"):
        ts.save("s3://mistyped/run", {"step": 1}, storage_options=bucket.options)
    assert not bucket.client().exists("mistyped")


@pytest.mark.parametrize(
    ("fault", "files"),
    [
        ({"match": "PUT .*draft", "status": 403}, 2),
        ({"match": f"PUT .*{DATA}", "status": 500}, 2),
        ({"match": f"PUT .*{MANIFEST}", "status": 403}, 2),
        ({"match": f"PUT .*{MANIFEST}", "status": 500}, 4),  # It may yet arrive, so its data stays.
    ],
)
def test_a_failed_request_leaves_the_old_checkpoint(bucket, monkeypatch, fault, files):
    save(bucket, "last", {"t": torch.zeros(3)})
    bucket.spoil(fault)
    with pytest.raises(ts.TruestepError, match=f"Could not save {bucket.url}/last"):
        save(bucket, "last", {"t": torch.ones(3)})
    bucket.spoil()
    assert restore(bucket, "last")["t"].sum() == 0 and len(bucket.files()) == files
    monkeypatch.setattr(saves, "ABANDONED", -1)
    save(bucket, "last", {"t": torch.ones(3)})
    assert len(bucket.files()) == 2


def test_a_commit_whose_answer_is_lost_has_succeeded(bucket):
    save(bucket, "last", {"t": torch.zeros(3)})
    bucket.spoil({"match": f"PUT .*{MANIFEST}", "lost": True})
    save(bucket, "last", {"t": torch.ones(3)})
    assert restore(bucket, "last")["t"].sum() == 3


def test_a_commit_that_arrives_after_the_next_one_finds_its_data(bucket, monkeypatch):
    """The client gives a slow request up and repeats it, but the first one is still on its way."""
    monkeypatch.setattr(folder, "_SLOW_UPLOAD", 0.1)
    bucket.spoil({"match": f"PUT .*{MANIFEST}", "delay": 0.2, "times": 1})
    save(bucket, "last", {"t": torch.zeros(3)})
    late = bucket.client().cat_file(f"{bucket.url}/last/manifest.json")
    save(bucket, "last", {"t": torch.ones(3)})
    bucket.client().pipe_file(f"{bucket.url}/last/manifest.json", late)
    assert restore(bucket, "last")["t"].sum() == 0


def test_requests_that_fail_once_or_drag_do_no_harm(bucket):
    run, fresh = make_run(0, 2), make_run(1)
    bucket.spoil(
        {"match": f"PUT .*{DATA}", "status": 503, "times": 1},
        {"match": f"GET .*{DATA}", "cut": True, "times": 1},
        {"match": MANIFEST, "delay": 0.03},
    )
    save(bucket, "last", run)
    restore(bucket, "last", fresh)
    assert_identical(snapshot(fresh), snapshot(run))


def test_a_failed_upload_in_parts_is_called_off(bucket):
    bucket.spoil({"match": "PUT .*partNumber", "status": 403})
    with pytest.raises(ts.TruestepError, match="AccessDenied"):
        save(bucket, "last", {"t": torch.zeros(14 << 20)})
    uploads = bucket.client().call_s3("list_multipart_uploads", Bucket=bucket.url[5:])
    assert bucket.files() == [] and not uploads.get("Uploads")


def test_a_load_whose_last_request_fails_or_is_damaged_changes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCKS_PER_JOB", 1)
    saved, model = nn.Linear(800, 900), nn.Linear(800, 900)
    save(bucket, "last", {"model": saved})
    before = snapshot({"model": model})
    bucket.spoil({"match": f"GET .*{DATA}", "status": 403, "skip": 2})
    with pytest.raises(ts.TruestepError, match=r"Cannot read .*AccessDenied") as caught:
        restore(bucket, "last", {"model": model})
    assert not isinstance(caught.value, DamagedCheckpointError)
    assert_identical(snapshot({"model": model}), before)

    bucket.spoil({"match": f"GET .*{DATA}", "status": 403, "skip": 3})  # No block is read twice.
    restore(bucket, "last", {"model": model})
    assert_identical(snapshot({"model": model}), before := snapshot({"model": saved}))

    bucket.spoil()
    save(bucket, "last", {"model": nn.Linear(800, 900)})
    client, path = bucket.client(), f"{bucket.url}/{bucket.files()[1]}"
    client.pipe_file(path, client.cat_file(path)[:-4] + b"oops")
    with pytest.raises(DamagedCheckpointError, match="do not match their checksum"):
        restore(bucket, "last", {"model": model})
    assert_identical(snapshot({"model": model}), before)


@pytest.mark.parametrize("what", [MANIFEST, DATA])
def test_latest_does_not_pass_over_what_the_store_withholds(bucket, what):
    for step in (1, 2):
        save(bucket, f"runs/step-{step}", {"t": torch.ones(3)})
    bucket.spoil({"match": f"step-2/.*{what}", "status": 403})
    with pytest.raises(ts.TruestepError, match=r"Cannot read .*step-2"):
        latest(bucket, "runs")


def sharded(group, bucket, is_saving):
    os.environ.update(ISOLATED)
    model = nn.ParameterList([torch.ones(3 << 20)])
    optimizer = ts.shard(ts.optim.SGD(model.parameters(), momentum=0.5), group)
    url, options = f"{bucket.url}/step-1", {"names": model, "storage_options": bucket.options}
    if is_saving:
        train(model, optimizer, [0])
        ts.save(url, {"optimizer": optimizer}, background=True, keep=1, **options).wait()
    else:
        ts.load(url, {"optimizer": optimizer}, **options)
        plain = ts.optim.SGD(model.parameters(), momentum=0.5)
        train(model, plain, [0])
        assert_same(whole_state(optimizer)["state"], plain.state_dict()["state"])


def test_each_rank_writes_its_share_and_downloads_only_its_new_one(bucket):
    on_ranks(sharded, 2, bucket, True)
    assert len(bucket.files()) == 3
    bucket.spoil()
    on_ranks(sharded, 3, bucket, False)
    reads = [r for r in bucket.spoil() if r["line"].endswith(".safetensors") and r["sent"]]
    assert all(read["range"] for read in reads)
    assert 12 << 20 <= sum(read["sent"] for read in reads) < 15 << 20  # Blocks overlap at the cuts.


@pytest.mark.slow
def test_exit_waits_for_a_background_save_to_s3(bucket):
    """A host name needs a thread pool, and those close as the interpreter exits."""
    options = bucket.options | {"endpoint_url": f"http://localhost:{bucket.port}"}
    options["config_kwargs"] = options["config_kwargs"] | {
        "connector_args": {"use_dns_cache": False}
    }
    bucket.spoil({"match": "PUT", "delay": 0.1})
    script = "import torch, truestep as ts; ts.save(%r, {'t': torch.ones(3)}, **%r)"
    script %= (f"{bucket.url}/last", {"background": True, "storage_options": options})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, timeout=120, check=True)
    assert restore(bucket, "last")["t"].sum() == 3


def test_the_command_line_takes_urls(bucket, capsys):
    def truestep(*arguments):
        status = main([*arguments, "--storage-options", json.dumps(bucket.options)])
        return status, "".join(capsys.readouterr())

    run, url = make_run(0, 2), bucket.url
    ts.save("local", run)
    assert truestep("convert", "local", f"{url}/copy", "--to", "truestep")[0] == 0
    assert truestep("diff", "local", f"{url}/copy")[0] == 0
    assert truestep("check", f"{url}/copy")[1].startswith(f"{url}/copy is whole")
    assert truestep("convert", f"{url}/copy", f"{url}/plain.pt")[0] == 0
    assert "Pass --force" in truestep("convert", f"{url}/copy", f"{url}/plain.pt")[1]
    assert truestep("inspect", f"{url}/plain.pt")[1].startswith(f"{url}/plain.pt: torch.save")
    assert truestep("export", f"{url}/copy", f"{url}/weights")[0] == 0
    weights = load(bucket.client().cat_file(f"{url}/weights/model.safetensors"))
    assert torch.equal(weights["a.weight"], run["model"].a.weight)
    restore(bucket, "plain.pt", fresh := make_run(1))
    assert_identical(snapshot(fresh)["model"], snapshot(run)["model"])
    assert os.listdir() == ["local"]


def test_another_tools_folder_is_downloaded_and_any_other_is_not(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    saved, model = nn.Linear(3, 2), nn.Linear(3, 2)
    save_file(saved.state_dict(), "weights")
    for key in ("hub/model.safetensors", "data/part-0.parquet"):
        bucket.client().put_file("weights", f"{bucket.url}/{key}")
    restore(bucket, "hub", {"model": model})
    assert_identical(model.state_dict(), saved.state_dict())
    bucket.spoil()
    with pytest.raises(FileNotFoundError, match=f"no checkpoint at {bucket.url}/data"):
        restore(bucket, "data")
    assert not [r for r in bucket.spoil() if r["line"].endswith("parquet")]
    bucket.client().pipe_file(f"{bucket.url}/empty.pt", b"")
    with pytest.raises(ts.TruestepError, match=f"{bucket.url}/empty.pt is not a checkpoint"):
        restore(bucket, "empty.pt")
    assert os.listdir() == ["weights"]


@pytest.mark.parametrize(
    "root",
    [
        "memory://{name}",
        "file://{path}",
        "simplecache::memory://cached{name}",
        "simplecache::file://{path}",
        "filecache::file://{path}",
        "~",
    ],
)
def test_other_spellings_of_a_place(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    root = root.format(name=tmp_path.name, path=tmp_path.as_posix())
    for step in (1, 2, 2, 3):
        ts.save(f"{root}/runs/step-{step}", {"t": torch.tensor(step)}, keep=2)
    assert ts.load(ts.latest(f"{root}/runs"))["t"] == 3
    store, path = fsspec.core.url_to_fs(f"{root}/runs")
    assert [Path(file).parent.name for file in store.find(path)] == ["step-2"] * 2 + ["step-3"] * 2


def test_a_series_in_a_folder_that_is_named_tilde_goes_on_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    ts.save(tmp_path / "~" / "runs" / "step-1", {"step": 1})
    assert ts.load(ts.latest("~/runs")) == {"step": 1}
    ts.save("~/runs/step-2", {"step": 2})
    assert ts.latest("~/runs") == tmp_path / "home" / "runs" / "step-2"


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_does_not_hide_what_another_process_has_saved(cache, tmp_path):
    url, options = f"memory://{tmp_path.name}", {cache: {"cache_storage": str(tmp_path)}}
    for run in ({"step": 1}, {"step": 2}, {"t": torch.ones(3)}, {"t": torch.zeros(3)}):
        ts.save(url, run)
        assert_identical(dict(ts.load(f"{cache}::{url}", storage_options=options)), run)
        with fsspec.open(f"{url}.pt", "wb") as file:
            torch.save({"run": run}, file)
        assert_identical(ts.load(f"{cache}::{url}.pt", storage_options=options)["run"], run)


def test_a_download_that_is_cut_short_is_an_error(tmp_path, monkeypatch):
    url, store = f"memory://{tmp_path.name}.pt", type(fsspec.filesystem("memory"))
    with fsspec.open(url, "wb") as file:
        torch.save({"t": torch.ones(3)}, file)
    monkeypatch.setattr(store, "cat_file", lambda *_, **__: b"PK")
    with pytest.raises(ts.TruestepError, match=r"a request for [\d,]+ bytes got 2"):
        ts.load(url)


def test_a_store_with_folders_and_a_rename_commits_by_that(tmp_path, monkeypatch):
    renamed, move = [], LocalFileSystem.mv
    monkeypatch.setattr(LocalFileSystem, "mv", lambda *a: (renamed.append(a[2]), move(*a)))
    options = {"path": str(tmp_path), "target_protocol": "file"}
    for step in (1, 2, 2, 3):
        run = {"t": torch.tensor(step)}
        ts.save(f"dir://deep/runs/step-{step}", run, keep=1, storage_options=options)
    url = ts.latest("dir://deep/runs", storage_options=options)
    assert url == "dir://deep/runs/step-3" and ts.load(url, storage_options=options)["t"] == 3
    assert [Path(path).name for path in renamed] == ["manifest.json"] * 4
    assert len(list((tmp_path / "deep" / "runs").rglob("*"))) == 3


def test_a_load_starts_again_if_the_checkpoint_is_replaced_under_it(tmp_path, monkeypatch):
    url, read_range = f"memory://{tmp_path.name}", remote.Remote.read_range

    def replace_first(place, start, stop):
        if place.name.endswith("safetensors"):
            monkeypatch.undo()
            save_values(place.parent, {"t": torch.ones(3)})
        return read_range(place, start, stop)

    ts.save(url, {"t": torch.zeros(3)})
    monkeypatch.setattr(remote.Remote, "read_range", replace_first)
    assert ts.load(url)["t"].sum() == 3


def test_urls_that_cannot_work_say_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for url, cause in [
        ("gs://bucket/run", "pip install gcsfs"),
        ("nothing://me:secret@place/run", r"nothing://me:\*\*\*@place/run: Protocol not known"),
        (Path("s3://bucket/run"), "lost a slash"),
    ]:
        for call in (lambda url: ts.save(url, {}), ts.load, ts.latest):
            with pytest.raises(ts.TruestepError, match=cause):
                call(url)
    assert os.listdir() == []
