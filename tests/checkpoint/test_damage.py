"""A damaged checkpoint gives a clear refusal or the identical state, and nothing else."""

import hashlib
import json
import os
import random
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, snapshot
from truestep.checkpoint.storage import manifest
from truestep.errors import DamagedCheckpointError

VALUES = {"step": 3, "more": {1: (b"x", np.arange(3), torch.arange(4).view(2, 2).T)}}


def build(seed, steps):
    run = make_run(seed, steps)
    return run | {"scheduler": lr_scheduler.StepLR(run["optimizer"], 2)}


def sign(folder, fields):
    """Write a manifest with a right checksum, as docs/format.md describes it."""
    body = {k: v for k, v in fields.items() if k not in ("format", "version", "sha256")}
    signed = json.dumps(body, separators=(",", ":"))[1:]
    digest = hashlib.sha256(signed.encode()).hexdigest()
    head = f'{{"format":"truestep","version":{fields["version"]},"sha256":"{digest}",'
    (folder / "manifest.json").write_text(head + signed)


def fields_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def mutate_bytes(content, draw):
    # The first bytes are the structure: the manifest's head and the safetensors header.
    at = draw.randrange(len(content) if draw.random() < 0.8 else 130)
    end = at + draw.choice([1, 2, 8, 100])
    noise = draw.randbytes(end - at)
    return draw.choice(
        [
            content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :],
            content[:at] + noise + content[end:],
            content[:at] + bytes(end - at) + content[end:],
            content[:at] + content[end : 2 * end - at] + content[at:end] + content[2 * end - at :],
            content[:at] + content[end:],
            content[:at] + noise + content[at:],
            content[:at],
            content + noise,
        ]
    )


def meaning(content):
    """White space and the spelling of a number are no part of a manifest's."""
    with suppress(ValueError):
        return repr(json.loads(content))
    return content


def mutate_tree(fields, draw):
    node = fields[draw.choice(["entries", "entries", "tensors", "files"])]
    while True:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key]) or draw.random() < 0.15:
            break
        node = node[key]
    odd = [None, True, -1, 0, 1, 2**62, 1.5, "", "../outside", "/outside", "float16", "module"]
    odd += [[], [[]], [2**40, 2**40], {}, {"tensor": "model/idle"}, {"dict": []}, {"tuple": 1}]
    if draw.random() < 0.2:
        del node[key]
    else:
        node[key] = draw.choice(odd)


SEEDS = [(0, 150), *(pytest.param(seed, 2500, marks=pytest.mark.slow) for seed in range(1, 5))]


@pytest.mark.parametrize(("seed", "count"), SEEDS)
def test_mutated_bytes(tmp_path, seed, count):
    saved, run = build(0, 2), build(1, 1)
    ts.save(tmp_path, saved | VALUES)
    before, draw = snapshot(run), random.Random(seed)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    for _ in range(count):
        path = draw.choice(list(originals))
        mutated = mutate_bytes(originals[path], draw)
        if meaning(mutated) != meaning(originals[path]):
            path.write_bytes(mutated)
            with pytest.raises(ts.TruestepError, match=path.name):
                ts.load(tmp_path, run)
            path.write_bytes(originals[path])
    assert_identical(snapshot(run), before)
    assert_identical(dict(ts.load(tmp_path, run)), VALUES)
    assert_identical(snapshot(run), snapshot(saved))


@pytest.mark.parametrize(("seed", "count"), SEEDS)
def test_mutated_manifests_with_a_right_checksum(tmp_path, monkeypatch, seed, count):
    """These are other checkpoints, so some load. None may crash, or lead out of the folder."""
    ts.save(tmp_path / "start", build(1, 1))
    ts.save(folder := tmp_path / "mutated", build(0, 2) | VALUES)
    text, draw, opened, real_open = (
        json.dumps(fields_of(folder)),
        random.Random(seed),
        set(),
        os.open,
    )
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.add(path) or real_open(path, *rest))
    run, refused = build(1, 1), 0
    before = snapshot(run)
    for _ in range(count):
        mutate_tree(fields := json.loads(text), draw)
        sign(folder, fields)
        try:
            ts.load(folder, run)
        except ts.TruestepError:
            refused += 1
            assert_identical({key: thing.state_dict() for key, thing in run.items()}, before)
        else:
            run = build(1, 1)
    assert count / 2 < refused < count
    assert {Path(path).parent for path in opened} == {folder}


def test_only_the_blocks_that_are_read_must_be_whole(tmp_path):
    ts.save(tmp_path, {"step": torch.tensor(4), "model": torch.nn.Linear(1000, 1000)})
    (path,) = tmp_path.glob("*.safetensors")
    content = bytearray(path.read_bytes())
    content[3_000_000] ^= 1
    path.write_bytes(content)
    assert ts.load(tmp_path)["step"] == 4
    with pytest.raises(DamagedCheckpointError, match=f"{path.name} is damaged: bytes 2,097,152 to"):
        ts.load(tmp_path, {"model": torch.nn.Linear(1000, 1000)})


@pytest.mark.parametrize(
    "replace",
    [
        lambda path: None,
        Path.mkdir,
        pytest.param(
            lambda path: os.mkfifo(path),
            marks=pytest.mark.skipif(sys.platform == "win32", reason=""),
        ),
    ],
)
def test_a_data_file_that_is_missing_or_no_file(tmp_path, replace):
    ts.save(tmp_path, {"t": torch.ones(2)})
    (path,) = tmp_path.glob("*.safetensors")
    path.unlink()
    replace(path)
    with pytest.raises(DamagedCheckpointError, match=path.name):
        ts.load(tmp_path)


def test_a_data_file_of_another_save(tmp_path):
    for name, value in (("one", 1.0), ("other", 2.0)):
        ts.save(tmp_path / name, {"t": torch.full((2,), value)})
    shutil.copy(*(next((tmp_path / name).glob("*.safetensors")) for name in ("other", "one")))
    with pytest.raises(DamagedCheckpointError, match="do not match their checksum"):
        ts.load(tmp_path / "one")


def pretty(text, **options):
    return json.dumps(json.loads(text), indent=4, **options)


EDITS = {
    "a final newline": lambda text: (text + "\n").encode(),
    "git on Windows": lambda text: (pretty(text) + "\n").replace("\n", "\r\n").encode(),
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: pretty(text).encode("utf-16"),
    "unescaped": lambda text: pretty(text, ensure_ascii=False).encode(),
    "a formatter": lambda text: (" \n" + text.replace("1e-08", "1e-8")).encode(),
}


@pytest.mark.parametrize("value", [1, torch.ones(1)], ids=["plain", "tensor"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_what_an_editor_does_to_a_manifest_is_no_damage_but_a_changed_value_is(
    tmp_path, value, edit
):
    values = {"v": value, "eps": 1e-8, "lr": 2.0, "note": "caf\xe9 au lait"}
    ts.save(tmp_path / "step-1", {})
    ts.save(folder := tmp_path / "step-2", values)
    path = folder / "manifest.json"
    text = path.read_text()
    for old, new in [("2.0", "2"), ("1e-08", "1e-07"), (" au ", " au  "), ('"eps"', '"Eps"')]:
        path.write_bytes(edit(text.replace(old, new)))
        with pytest.raises(DamagedCheckpointError, match=r"manifest\.json is damaged: .*edit"):
            ts.load(folder)
    path.write_bytes(edit(text))
    assert ts.latest(tmp_path) == folder
    assert_identical(dict(ts.load(folder)), values)
    ts.save(folder, {})
    assert os.listdir(folder) == ["manifest.json"]
    path.write_bytes(edit(path.read_text()))
    ts.save(tmp_path / "step-3", {}, keep=1)
    assert os.listdir(tmp_path) == ["step-3"]


def test_a_manifest_with_sorted_keys_has_lost_the_order_of_its_dicts(tmp_path):
    ts.save(tmp_path, {"v": torch.ones(1)})
    (path := tmp_path / "manifest.json").write_text(pretty(path.read_text(), sort_keys=True))
    with pytest.raises(DamagedCheckpointError, match="keys were sorted"):
        ts.load(tmp_path)


def test_a_data_file_that_git_lfs_has_not_fetched(tmp_path):
    ts.save(tmp_path, {"t": torch.ones(2)})
    next(tmp_path.glob("*.safetensors")).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DamagedCheckpointError, match="git lfs pull"):
        ts.load(tmp_path)


def test_a_newer_version_is_refused_by_name(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format":"truestep","version":2,"anything":0}')
    with pytest.raises(ts.TruestepError, match=r"format version 2, .* up to version 1"):
        ts.load(tmp_path)


def test_limits_are_checked_before_the_work(tmp_path, monkeypatch):
    ts.save(tmp_path, {"v": 0})
    fields = fields_of(tmp_path)
    sign(tmp_path, fields | {"count": 16_000_001})
    with pytest.raises(ts.TruestepError, match="16,000,001 tensors, and the limit is 16,000,000"):
        ts.load(tmp_path)

    sign(tmp_path, fields)
    os.truncate(tmp_path / "manifest.json", 5 << 30)
    with pytest.raises(ts.TruestepError, match="the limit is 4,294,967,296"):
        ts.load(tmp_path)

    for depth in (101, 100_000):
        signed = '"created":0,"count":0,"files":[],"tensors":{},"entries":{"v":{"kind":"value",'
        signed += f'"type":"","state":{"[" * (depth + 1)}{"]" * (depth + 1)}}}}}}}'
        digest = hashlib.sha256(signed.encode()).hexdigest()
        head = f'{{"format":"truestep","version":1,"sha256":"{digest}",'
        (tmp_path / "manifest.json").write_text(head + signed)
        with pytest.raises(ts.TruestepError, match="nested"):
            ts.load(tmp_path)

    monkeypatch.setattr(manifest, "MAX_TENSORS", 2)
    with pytest.raises(ts.TruestepError, match="3 tensors, and the limit is 2"):
        ts.save(tmp_path / "new", {"v": [torch.ones(1) for _ in range(3)]})
    assert not (tmp_path / "new").exists()
