import json
import re

from truestep.cli import main

QUICK = ["bench", "--workload", "mlp", "--rounds", "1"]


def test_every_step_is_timed_on_the_kernels(capsys):
    assert main([*QUICK, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(each["backend"], each["reasons"]) for each in results] == [("cpu", [])] * 4
    assert all(each["truestep_seconds"] > 0 < each["torch_seconds"] for each in results)


def test_the_table_says_when_no_kernel_ran(capsys, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    assert main(QUICK) == 0
    out = capsys.readouterr().out
    assert len(re.findall(r"\d\.\dx +foreach\n", out)) == 4
    assert "mlp: 6 tensors, 235,146 float32 elements" in out and "TRUESTEP_BACKEND" in out
