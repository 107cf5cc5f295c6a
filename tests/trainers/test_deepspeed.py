"""Folders that DeepSpeed writes on three ranks, against a plain AdamW on the same batches."""

import subprocess
import sys

import pytest
import torch

import truestep as ts
from tests.checkpoint.runs import state_by_name
from tests.trainers import zero_run
from truestep.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    command = [sys.executable, zero_run.__file__, folder]
    ranks = [subprocess.Popen([*command, str(rank), "3"]) for rank in range(3)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", ["no ZeRO", "stage 1", "round robin", "aligned", "elastic"])
def test_weights_and_moments(folder, name, tmp_path):
    plain = zero_run.build(0)
    for step in range(3):
        plain["optimizer"].zero_grad()
        zero_run.loss_of(plain["model"], step).backward()
        plain["optimizer"].step()
    assert main(["convert", str(folder / name), str(tmp_path)]) == 0
    for source in (folder / name, folder / name / "global_step3", tmp_path):
        fresh = zero_run.build(1)
        assert ts.load(source, fresh)["epoch"] == 4
        torch.testing.assert_close(fresh["model"].state_dict(), plain["model"].state_dict())
        torch.testing.assert_close(state_by_name(fresh), state_by_name(plain))


def test_a_16_bit_run_has_float32_weights_too(folder):
    ts.load(folder / "bfloat16", fresh := zero_run.build(1), cast=True)
    found = {name: p for name, p in fresh["model"].named_parameters() if p.requires_grad}
    torch.testing.assert_close(found, torch.load(folder / "expected 0"), rtol=0, atol=0)


def test_stage_3_is_refused_with_the_name_of_the_converter(folder):
    with pytest.raises(ts.TruestepError, match=r"ZeRO-3.*zero_to_fp32\.py"):
        ts.load(folder / "stage 3", zero_run.build(1))
    assert (folder / "stage 3" / "zero_to_fp32.py").exists()
