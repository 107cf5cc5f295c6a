"""A sample of every format version opens, and what is written follows docs/format.md."""

import argparse
import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, snapshot
from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.reader import Checkpoint

SAMPLES = Path(__file__).parent / "samples"
VALUES = {
    "args": argparse.Namespace(
        betas=(0.5, float("inf")), by_epoch={1: b"\xff", 2: np.float32(0.5)}
    ),
    "spans": torch.arange(6.0).view(2, 3),
    "boxes": torch.arange(6).view(2, 3).to(torch.complex128),
}


def sample_run(filled):
    """The run in the samples. Its numbers are exact, and so the same on every machine."""
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 if filled else 1, momentum=0.25)
    ema = ts.EMA(model, decay=0.5)
    if filled:
        for number, p in enumerate(model.parameters()):
            p.data = torch.arange(float(p.numel())).view(p.shape) + 10 * number
            p.grad = p.data / 4 + 1
        ema.update()
        optimizer.step()
        ema.update()
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0 if filled else 1.0)
    return {"model": model, "optimizer": optimizer, "ema": ema, "scaler": scaler}


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
def test_the_sample_of_each_version_opens(version):
    folder, run = SAMPLES / f"version-{version}", sample_run(filled=False)
    assert_identical(dict(ts.load(folder, run)), VALUES)
    expected = sample_run(filled=True)
    assert_identical(snapshot(run), snapshot(expected))
    assert run["ema"].updates == 2
    with Checkpoint(folder) as checkpoint:
        assert [checkpoint.entry("position", rank).state for rank in range(2)] == [10, 11]


def test_a_reader_written_from_the_specification_alone(tmp_path):
    run = make_run(0, 1)
    ts.save(tmp_path, run | {"large": torch.randn(700_000)})
    text = (tmp_path / "manifest.json").read_bytes()
    fields = json.loads(text)
    assert text.startswith(b'{"format":"truestep","version":1,"sha256":"')
    assert hashlib.sha256(text[text.index(b'"created"') :]).hexdigest() == fields["sha256"]

    (file,) = fields["files"]
    content = (tmp_path / file["name"]).read_bytes()
    blocks = [content[start : start + 2**20] for start in range(0, file["size"], 2**20)]
    assert len(content) == file["size"] and len(blocks) == 3
    assert "".join(f"{zlib.crc32(block):08x}" for block in blocks) == file["crc32"]

    key = fields["entries"]["model"]["state"]["dict"]["head.weight"]["tensor"]
    record = fields["tensors"][key]
    assert (record["dtype"], record["shape"]) == ("float32", [11, 5])
    values = np.frombuffer(content, "<f4", 55, record["pieces"][0]["offset"])
    assert values.tolist() == run["model"].head.weight.flatten().tolist()
    with safe_open(tmp_path / file["name"], "pt") as opened:
        assert torch.equal(opened.get_tensor(key), run["model"].head.weight)
