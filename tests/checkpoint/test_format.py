"""A sample of every format version opens, and what is written follows docs/format.md."""

import argparse
import hashlib
import json
import re
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, snapshot
from truestep.checkpoint.storage import manifest, values
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.precision import decode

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


def every_value():
    """The values in the second sample. Like the sample, they never change."""
    return {
        "scalars": [None, True, -3, 2.0, -0.0, "é\ud800", -(2**70), float("nan"), 1 - 2j],
        "sequences": [{1}, frozenset("a"), torch.Size([2]), deque([1], 3), range(2, 9, 3)],
        "mappings": [OrderedDict(b=1, a=2), Counter([3, 3]), defaultdict(list, a=[])],
        "namespace": SimpleNamespace(a=1),
        "bytes": [bytearray(b"ab"), bytes(range(256)) * 5, np.arange(6, dtype=">i2").reshape(2, 3)],
        "torch": [torch.bfloat16, torch.device("cuda:1"), type(torch.__version__)("2.1.0")],
        "path": Path("a/b"),
        "times": [date(2020, 1, 2), datetime(2020, 1, 2, 3, 4, 5, 6), timedelta(1, 2, 3)],
        "tensors": [
            torch.empty(0, 3),
            torch.tensor(True),
            torch.eye(2).to_sparse(),
            torch.tensor([1 + 2j]),
            torch.arange(3).to(torch.bfloat16),
            torch.arange(3.0).to(torch.float8_e4m3fnuz),
        ],
    }


class WithExtras(torch.optim.SGD):
    count = 0

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = state_dict["count"]


class WithLayout(torch.optim.SGD):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inner"])


def every_entry(filled):
    """The objects in the second sample: two models, each layout of an optimizer, two decays."""
    body = nn.Conv2d(2, 1, 2, bias=False).to(memory_format=torch.channels_last)
    head = nn.Linear(2, 1)
    head.save_pretrained, head.config = None, SimpleNamespace(to_json_string=lambda: "{}")
    parameters = [*body.parameters(), *head.parameters()]
    optimizers = [kind(parameters, lr=0.5, momentum=0.25) for kind in (WithExtras, WithLayout)]
    ema = ts.EMA(head, decay=[0.5, 0.75], start=1)
    if filled:
        for number, p in enumerate(parameters):
            p.data.copy_(torch.arange(p.numel()).view(p.shape) + 10 * number)
            p.grad = p.data / 4 + 1
        for optimizer in optimizers:
            ema.update()
            ema.update()
            optimizer.step()
        optimizers[0].count, optimizers[0].state["total"] = 3, 7
    generator = np.random.Generator(np.random.PCG64(int(filled)))
    return {"body": body, "head": head, "optimizers": optimizers, "ema": ema, "numpy": generator}


def test_the_sample_of_every_value_and_entry_opens():
    def states(run):
        things = [run["body"], run["head"], *run["optimizers"]]
        averages = [run["ema"].state_dict(index) for index in (0, 1)]
        return [*(thing.state_dict() for thing in things), *averages, run["numpy"].random()]

    run = every_entry(filled=False)
    assert_identical(dict(ts.load(SAMPLES / "version-1-everything", run)), every_value())
    assert_identical(states(run), states(every_entry(filled=True)))
    assert run["ema"].updates == 3


def narrow_run():
    """The run in the 8-bit sample, which was saved after one step on these gradients."""
    model = nn.Linear(65, 64).bfloat16()
    for p in model.parameters():
        p.data.fill_(1.0)
        p.grad = (torch.arange(p.numel()) % 31 - 15.5).view(p.shape).bfloat16()
    groups = [{"params": [model.weight], "master_weights": "split", "state_dtype": "int8"}]
    groups.append({"params": [model.bias], "master_weights": True})
    return {"model": model, "optimizer": ts.optim.AdamW(groups, lr=2**-12, weight_decay=0)}


def test_the_sample_of_8_bit_state_and_masters_opens():
    run = narrow_run()
    ts.load(SAMPLES / "version-1-8-bit", run)
    model, state = run["model"], run["optimizer"].state
    held, grad = state[model.weight], model.weight.grad.float()
    for key, expected in (("exp_avg", 0.1 * grad), ("exp_avg_sq", 0.001 * grad**2)):
        found = decode(held[f"{key}_codes_v1"], held[f"{key}_scales_v1"])
        torch.testing.assert_close(found, expected, rtol=0.08, atol=0)
    bits = model.weight.detach().float().view(torch.int32) + held["master_remainder"]
    torch.testing.assert_close(bits.view(torch.float32), 1 - 2**-12 * grad.sign())
    torch.testing.assert_close(state[model.bias]["master"], 1 - 2**-12 * grad.flatten()[:64].sign())


def test_the_samples_hold_every_field_that_the_specification_names():
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    fields = {name for cell in cells for name in re.findall(r'`"?(\w+)', cell)}
    samples = "".join(path.read_text() for path in SAMPLES.glob("*/manifest.json"))
    assert len(fields) > 40 and fields >= {*values._ATOM_READERS, *values._TAGS.values()}
    assert {field for field in {*fields, "order"} if f'"{field}"' not in samples} == set()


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
