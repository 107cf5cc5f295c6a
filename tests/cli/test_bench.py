import json
import re

import torch

from truestep.cli import bench, main

QUICK = ["bench", "--workload", "mlp", "--rounds", "1"]


def test_every_step_is_timed_on_the_kernels(capsys):
    assert main([*QUICK, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(each["backend"], each["reasons"]) for each in results] == [("cpu", [])] * 4
    assert all(each["truestep_seconds"] > 0 < each["torch_seconds"] for each in results)


def test_a_timed_step_waits_for_its_own_accelerator(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "synchronize", calls.append)
    for device in ("cpu", "cuda:1"):
        bench.until_done(lambda: calls.append("step"), torch.device(device))()
    assert calls == ["step", "step", torch.device("cuda:1")]


def test_the_table_says_when_no_kernel_ran(capsys, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    assert main(QUICK) == 0
    out = capsys.readouterr().out
    assert len(re.findall(r"\d\.\dx +foreach\n", out)) == 4
    assert "mlp: 6 tensors, 235,146 float32 elements" in out and "TRUESTEP_BACKEND" in out
