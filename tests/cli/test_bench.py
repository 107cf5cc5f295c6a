import json
import re

import pytest
import torch

import truestep as ts
from truestep.cli import main, measure, races

QUICK = ["bench", "--workload", "mlp", "--rounds", "1"]


def test_every_step_is_timed_on_the_kernels(capsys):
    assert main([*QUICK, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(each["backend"], each["reasons"]) for each in results] == [("cpu", [])] * len(
        races._RACES
    )
    assert all(each["truestep_seconds"] > 0 < each["torch_seconds"] for each in results)


def test_a_timed_step_waits_for_its_own_accelerator(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "synchronize", calls.append)
    for device in ("cpu", "cuda:1"):
        measure.interleave({"one": lambda: calls.append("step")}, 1, warm_up=0, device=device)
    assert calls == ["step", "cuda:1", "step", "cuda:1"]


def test_the_table_says_when_no_kernel_ran(capsys, monkeypatch):
    monkeypatch.setenv("TRUESTEP_BACKEND", "foreach")
    assert main(QUICK) == 0
    out = capsys.readouterr().out
    assert len(re.findall(r"\d\.\dx +foreach\n", out)) == len(races._RACES)
    assert "mlp: 6 tensors, 235,146 float32 elements" in out and "TRUESTEP_BACKEND" in out


def results_of(capsys, *arguments):
    assert main(["bench", *map(str, arguments), "--rounds", "1", "--json"]) == 0
    return {each["step"]: each for each in json.loads(capsys.readouterr().out)["results"]}


def test_the_users_optimizer_is_measured_on_the_users_shapes(capsys):
    found = results_of(capsys, "torch.optim.Adam", "amsgrad=true", "--shapes", "256x512:2", "70")
    elements = 2 * 256 * 512 + 70
    plain, fused, ours = (found[k] for k in ("Adam, as it is", "ts.fuse(Adam)", "ts.optim.Adam"))
    for each in (plain, fused, ours):
        assert each["state_bytes"] == 12 * elements + 3 * 4 and each["seconds"] > 0
    assert plain["peak_bytes"] > 22 * elements  # with its temporaries
    for each in (fused, ours):
        assert each["backend"] == "cpu" and 20 * elements < each["peak_bytes"] < 20.1 * elements
    state, weights, gradients = (each["peak_bytes"] / elements for each in list(found.values())[3:])
    assert (round(state), round(weights), round(gradients)) == (11, 7, 6)


def test_shapes_come_from_a_checkpoint_with_ties_counted_once(tmp_path, capsys):
    model = torch.nn.Sequential(torch.nn.Embedding(7, 5), torch.nn.Linear(5, 7))
    model[1].weight = model[0].weight
    ts.save(tmp_path, {"model": model})
    found = results_of(capsys, "truestep.optim.Lion", "--model", tmp_path, "--dtype", "float64")
    assert found["Lion, as it is"]["state_bytes"] == 8 * (35 + 7)


def test_an_optimizer_that_cannot_run_is_no_answer(capsys):
    assert main(["bench", "torch.optim.SGD", "speed=1", "--shapes", "3"]) == 2
    assert re.search("SGD could not be run.*speed", capsys.readouterr().err)


@pytest.mark.parametrize("shape", ["3x", "0", "3:0", "3,4"])
def test_a_bad_shape_is_shown_a_good_one(shape, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--shapes", shape])
    assert "768x3072:12" in capsys.readouterr().err
