"""examples/trainer_lora.py: killed, resumed, and its average exported."""

import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.checkpoint.runs import assert_identical

EXAMPLE = Path(__file__).parents[2] / "examples" / "trainer_lora.py"


def adapter(folder):
    return load_file(folder / "averaged" / "adapter_model.safetensors")


def test_with_a_tiny_model_and_a_save_that_was_cut_short(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    letters = {letter: number for number, letter in enumerate(" etaoinsr")}
    tokenizer = Tokenizer(models.BPE(letters, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    sizes = {"vocab_size": 9, "n_positions": 48, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(tmp_path / "base")
    options = ["--model", tmp_path / "base", "--output", tmp_path, "--steps", 4, "--save-every", 2]
    monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLE, *options])))

    runpy.run_path(str(EXAMPLE), run_name="__main__")
    expected = {name: tensor.clone() for name, tensor in adapter(tmp_path).items()}
    (tmp_path / "checkpoint-4" / "trainer_state.json").write_text("{")
    capsys.readouterr()
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert re.search(r"(?s)Resuming from \S+-2\n.*100.0% of the updated", capsys.readouterr().out)
    assert_identical(adapter(tmp_path), expected)


@pytest.mark.slow
def test_distilgpt2_survives_a_kill(tmp_path):
    def command(name):
        options = ["--output", tmp_path / name, "--steps", "12", "--save-every", "4"]
        return [sys.executable, EXAMPLE, *options]

    with subprocess.Popen(command("killed")) as process:
        try:
            saved = tmp_path / "killed" / "checkpoint-4" / "trainer_state.json"
            while process.poll() is None and not (saved.exists() and saved.stat().st_size):
                time.sleep(0.1)
            time.sleep(0.3)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL

    out = subprocess.run(command("killed"), check=True, stdout=subprocess.PIPE, text=True).stdout
    print(out)
    assert "Resuming from" in out and "100.0% of the updated elements" in out
    before, exported = re.search(r"loss: (\S+) before, .* (\S+) exported", out).groups()
    assert float(exported) < float(before)
    subprocess.run(command("whole"), check=True)
    assert_identical(adapter(tmp_path / "killed"), adapter(tmp_path / "whole"))
