import json
import re
import sys

import pytest

from truestep.cli import main

SOURCE = """
import torch
from scales import SCALE

print("imported")


class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, betas=(0.5, 0.5), nesterov=True, mode="a", dtype=None):
        assert (betas, nesterov, mode, dtype) in [
            ((0.5, 0.5), True, "a", None),
            ((0.9, 0.8), False, "row-wise", torch.float32),
        ]
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(self.direction(p.grad), alpha=group["lr"])

    def direction(self, grad):
        return grad * SCALE
"""
VARIANTS = """
from .plain import Plain


class Sorting(Plain):
    def direction(self, grad):
        return grad.sort().values


class Wrong(Plain):
    def direction(self, grad):
        return super().direction(grad) * 1.001


class Failing(Plain):
    def direction(self, grad):
        raise KeyError("moment")


class Leaving(Plain):
    def direction(self, grad):
        raise SystemExit(0)
"""
QUICK = ["--steps", "6", "--workload", "mlp", "--rounds", "1"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    texts = {"scales.py": "SCALE = 2", "json.py": SOURCE, "mine/__init__.py": ""}
    for name, text in (texts | {"mine/plain.py": SOURCE, "mine/variants.py": VARIANTS}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in sys.modules if re.match(r"mine\b|scales$|verified_", name)]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "target",
    [
        "torch_optimizer.Lamb",
        "torch:optim.SGD",
        "truestep.optim:Lion",
        "mine.plain:Plain",
        "json.py",
    ],
)
def test_it_fuses_is_the_same_and_is_timed(target, capsys):
    assert main(["verify", target, "--strict", *QUICK]) == 0
    out = capsys.readouterr().out
    assert "6 of 6 steps were fused." in out and "The same." in out
    end = " than its reference loop" * target.startswith("truestep")
    timing = rf"mlp: 6 tensors.* ms plain, .* ms fused, \d+\.\dx (faster|slower){end}\n"
    assert re.search(timing, out)


def test_a_plain_class_takes_state_dtype(capsys):
    assert main(["verify", "torch.optim.Adam", "state_dtype=int8", "--strict", *QUICK]) == 0
    assert "the change in the weights is off by" in capsys.readouterr().out


def test_options_reach_the_constructor_and_json_stays_clean(capsys):
    options = ["lr=1e-2", "betas=0.9,0.8", "nesterov=false", "mode=row-wise", "dtype=torch.float32"]
    assert main(["verify", "mine/plain.py:Plain", *options, "--json", *QUICK]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["same"], found["fused_steps"], found["difference"]) == (True, 6, None)
    assert [timing["fused_fraction"] for timing in found["timings"]] == [1]


def test_a_difference_is_named(capsys):
    command = ["verify", "mine/variants.py:Wrong", "--reference", "mine.plain:Plain", *QUICK]
    assert main(command) == 1
    out = capsys.readouterr().out
    assert re.search("NOT the same: data of .* differs at step 1", out) and " ms " not in out


def test_a_step_that_does_not_fuse_is_the_same_and_says_why(capsys):
    assert main(["verify", "mine.variants:Sorting", *QUICK]) == 0
    assert re.search(r"(?s)Not fused: .*sort.*variants.py.*does not fuse", capsys.readouterr().out)
    assert main(["verify", "mine.variants:Sorting", "--strict", *QUICK]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:Lamb"], "absent.py could not be imported: FileNotFoundError"),
        (["absent:Lamb"], "No module named 'absent'\n"),
        (["AdamW"], "as in torch.optim.AdamW"),
        (["mine.variants"], "needs a name after a colon.*Sorting, Wrong"),
        (["torch.optim:Lamb"], "has no class or function 'Lamb'.*AdamW"),
        (["torch.optim:SGD", "speed=1"], "TypeError.*speed"),
        (["mine.variants:Failing"], r"KeyError: 'moment' \(.*variants.py:\d+\)"),
        (["mine.variants:Leaving"], "SystemExit"),
        (["builtins:list"], "must return an Optimizer"),
    ],
)
def test_what_cannot_be_run_is_no_answer(arguments, message, capsys):
    assert main(["verify", *arguments, *QUICK]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("bad", [["lr"], ["lr=(1,"], ["--steps", "0"], ["--device", "meta"]])
def test_bad_arguments(bad):
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "torch.optim:SGD", *bad])
