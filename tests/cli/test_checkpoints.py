"""The commands for checkpoints: their output, their exit status, and what they write."""

import json
import runpy
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import swa_utils

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical, make_run, snapshot, state_by_name, train
from tests.move.models import transformer
from truestep.cli import display, main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return run


@pytest.fixture
def run(tmp_path):
    run = make_run(0, 1)
    run["ema"] = ts.EMA(run["model"], decay=[0.5, 0.9])
    run["ema"].update()
    train(run["model"], run["optimizer"], [1])
    run["ema"].update()
    ts.save(tmp_path / "run", run | {"step": 2})
    return run


def test_inspect(command, run):
    rows = [line.split() for line in command("inspect run --tensors").splitlines()]
    assert ["model", "module", "Net", "15", "800", "B"] in rows
    assert ["step", "value", "2"] in rows
    assert ["model/head.weight", "float32", "(11,", "5)", "220", "B", "model/embed.weight"] in rows
    found = command("inspect run --json")
    assert [entry["kind"] for entry in found["entries"]] == [
        "module",
        "optimizer",
        "average",
        "value",
    ]
    assert found["entries"][1]["tensor_count"] == 3 * 11


def test_check(command, run, tmp_path):
    assert "is whole" in command("check run")
    (path,) = (tmp_path / "run").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert path.name in command("check run", 1)
    assert command("check run --json", 1)["ok"] is False
    assert "does not exist" in command("check nothing --json", 2)["error"]
    torch.save(Net().state_dict(), "plain.pt")
    assert "no checksum for every byte" in command("check plain.pt")


def test_diff(command, run):
    ts.save("same", run | {"step": 2})
    assert "same values" in command("diff run same")
    run["model"].c.bias.data[[1, 3]] += torch.tensor([0.25, -0.5])
    run["optimizer"].param_groups[0]["lr"] = 0.5
    ts.save("other", run | {"epoch": float("nan")})
    found = {d.pop("name"): d for d in command("diff run other --json", 1)["differences"]}
    assert found.keys() == {"model/c.bias", "optimizer/groups/0/lr", "step", "epoch"}
    assert found["model/c.bias"]["detail"] == "2 of 5 values differ, by at most 0.5"
    assert found["step"] == {"first": "2", "second": None, "detail": ""}
    assert "4 differences." in command("diff run other", 1)


def test_diff_compares_bits(command):
    def values(zero, large):
        sparse = torch.sparse_coo_tensor([[1]], [zero], (2,), check_invariants=True)
        floats = {"float": zero, "complex": complex(1, zero), "sparse": sparse}
        tensors = {"tensor": torch.tensor([zero, torch.nan]), "large": torch.tensor([large, 1])}
        return floats | tensors | {"nan": [float("nan"), sparse.abs() * torch.nan]}

    ts.save("one", values(0.0, 2**60))
    ts.save("other", values(-0.0, 2**60 + 1))
    found = {d.pop("name"): d for d in command("diff one other --json", 1)["differences"]}
    assert found.keys() == {"float", "complex", "sparse", "tensor", "large"}
    assert found["float"] == {"first": "0.0", "second": "-0.0", "detail": ""}
    assert found["tensor"]["detail"] == "1 of 2 values differ, by at most 0"
    assert found["large"]["detail"] == "1 of 2 values differ, by at most 1"


def test_convert_to_a_file_that_plain_torch_loads_and_back(command, run):
    command("convert run plain.pt")
    content, plain = torch.load("plain.pt", weights_only=True), make_run(1)
    for key, thing in plain.items():
        thing.load_state_dict(content[key])
    assert_identical(state_by_name(plain), state_by_name(run))
    averaged = swa_utils.AveragedModel(Net(2))
    averaged.load_state_dict(content["ema/1"])
    assert_identical(dict(averaged.module.state_dict()), dict(run["ema"].state_dict(1)))

    assert command("convert plain.pt back --json")["format"] == "truestep"
    fresh = make_run(3, 0, lambda model: torch.optim.AdamW(list(model.parameters())[::-1]))
    assert ts.load("back", fresh)["step"] == 2
    assert_identical(state_by_name(fresh), state_by_name(run))
    command("diff plain.pt back")
    assert "--force" in command("convert run plain.pt", 2)
    command("convert run plain.pt --force")


def test_a_converted_file_keeps_its_spellings_and_prefixes(command):
    saved, fresh = make_run(0, 2), make_run(1)
    weights = torch.nn.DataParallel(saved["model"]).state_dict()
    torch.save({"state_dict": weights, "optim": saved["optimizer"].state_dict()}, "old.pt")
    command("convert old.pt new")
    ts.load("new", fresh)
    assert_identical(snapshot(fresh), snapshot(saved))
    command("export old.pt out")
    assert_identical(load_file("out/model.safetensors"), dict(saved["model"].state_dict()))


def test_export(command, run):
    expected = {
        "": run["model"].state_dict(),
        "--averaged": run["ema"].state_dict(),
        "--entry ema --index 1": run["ema"].state_dict(1),
        "--dtype bfloat16": {
            name: tensor.bfloat16() if tensor.is_floating_point() else tensor
            for name, tensor in run["model"].state_dict().items()
        },
    }
    for options, weights in expected.items():
        command(f"export run out --force {options}")
        assert_identical(load_file("out/model.safetensors"), dict(weights))
    assert "--force" in command("export run out", 2)
    assert "does not hold the weights" in command("export run new --entry optimizer", 2)


def test_export_counts_the_decays_of_a_state_dict_as_the_ema_does(command, run):
    torch.save({"ema": run["ema"].state_dict(1)}, "ema.pt")
    for options, index in {"": 1, "--index 0": 0, "--index 1": 1}.items():
        command(f"export ema.pt out --force --averaged {options}")
        assert_identical(load_file("out/model.safetensors"), dict(run["ema"].state_dict(index)))


def test_export_asks_which_one(command):
    averaged = swa_utils.AveragedModel(Net(2))
    ts.save("run", {"g": Net(0), "d": Net(1), "slow": averaged})
    assert "more than one model. Choose with --entry from: g, d." in command("export run out", 2)
    command("export run out --averaged")
    assert_identical(load_file("out/model.safetensors"), dict(averaged.module.state_dict()))


def test_names_are_printed_as_text(command):
    name = "[red]\x1b[2J\x9b\u202e\r\ud800é"
    ts.save("run", {name: {name: torch.ones(1)}, "text": name})
    ts.save("empty", {})
    for output in (
        command("inspect run --tensors"),
        command("diff run empty", 1),
        command("export run out", 2),
    ):
        assert r"[red]\x1b[2J\x9b\u202e\r\ud800é" in output
        assert output.replace("\n", "").isprintable()


def test_long_work_shows_progress_on_stderr(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(display, "_QUIET_SECONDS", 0)
    main(["check", str(tmp_path / "run"), "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["ok"] and err.startswith("Checking 100% of ")


def test_a_phase_that_reports_no_bytes_shows_that_it_goes_on(capsys, monkeypatch):
    monkeypatch.setattr(display, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(display, "_TICK_SECONDS", 0.01)
    shown, deadline = "", time.monotonic() + 60
    with display.progress("Reading"):
        while not shown.endswith("\n") and time.monotonic() < deadline:
            time.sleep(0.01)
            shown += capsys.readouterr().err
    assert shown.startswith("Reading, ")


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["truestep", "check", "no such path"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("truestep", run_name="__main__")
    assert "no such path" in capsys.readouterr().err


def test_an_ema_comes_back_from_a_torch_file_with_its_counts_and_decays(tmp_path):
    saved, fresh = make_run(0), make_run(1)
    for run in (saved, fresh):
        run["ema"] = ts.EMA(run["model"], [0.5, 0.9], every=2).attach(run["optimizer"])
    train(saved["model"], saved["optimizer"], range(4))
    ts.save(tmp_path / "run", saved)
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "run.pt")]) == 0
    ts.load(tmp_path / "run.pt", fresh)
    for run in (saved, fresh):
        train(run["model"], run["optimizer"], range(4, 7))
    for index in (0, 1):
        assert_identical(fresh["ema"].state_dict(index), saved["ema"].state_dict(index))


def test_from_pretrained_does_not_round_the_exported_average_of_a_16_bit_model(tmp_path):
    model = transformer("bart").bfloat16()
    model.config.dtype = torch.bfloat16
    ema = ts.EMA(model)
    ema["model.shared.weight"] = ema["model.shared.weight"] + 1e-4
    ts.save(tmp_path / "run", {"model": model, "ema": ema})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--averaged"]) == 0
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_identical(loaded.lm_head.weight.data, ema["model.shared.weight"])
