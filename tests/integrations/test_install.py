"""`make install-test`: a wheel and a git URL, each in a clean environment without a compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
JOB = """
import shutil, sys, torch, truestep as ts

assert ts.__file__.startswith(sys.prefix), ts.__file__
assert not any(map(shutil.which, ["cc", "gcc", "g++", "clang", "as", "ld"]))


def train(make):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(9, 1).double(), torch.randn(64, 9).double()
    optimizer = make(model.parameters(), lr=0.02)
    ema = ts.EMA(model, 0.5).attach(optimizer)
    for _ in range(20):
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
    return model, optimizer, ema


for make in (ts.optim.NAdam, lambda params, lr: ts.fuse(torch.optim.NAdam(params, lr))):
    model, optimizer, ema = train(make)
    torch.testing.assert_close(model.weight, train(torch.optim.NAdam)[0].weight)
    report = ts.explain(optimizer)
    assert (report.backend, report.fused_fraction) == ("cpu", 1), report
ts.save("run", {"model": model, "optimizer": optimizer, "ema": ema})
ts.load("run", {"model": (fresh := torch.nn.Linear(9, 1).double())})
assert torch.equal(fresh.weight, model.weight)
try:
    import truestep.integrations.lightning
except ImportError as error:
    print(error)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build_wheel(folder):
    """From a copy, so that nothing that an earlier build has left in the checkout gets in."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "source")
    shutil.rmtree(folder / "source")
    (wheel,) = folder.glob("truestep-*-py3-none-any.whl")
    return wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_trains_and_runs_its_commands(tmp_path, source):
    package = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(os.environ.get("PYTHON", sys.executable), "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    (programs / "git").symlink_to(shutil.which("git"))
    own = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CC", "CXX")}

    def inside(program, *arguments):
        environment = own | {"PATH": str(programs)}
        return run(programs / program, *arguments, cwd=tmp_path, env=environment)

    inside("pip", "install", "--no-compile", os.environ.get("TORCH", "torch==2.13.0"))
    inside("pip", "install", "--no-compile", package)
    assert 'pip install "truestep[lightning]"' in inside("python", "-c", JOB)
    inside("truestep", "check", "run")
    inside("truestep", "export", "run", "exported", "--averaged")
    assert (tmp_path / "exported" / "model.safetensors").is_file()
    print(inside("truestep", "verify", "torch.optim:RAdam", "--strict", "--workload", "mlp"))
    bench = json.loads(inside("truestep", "bench", "--workload", "mlp", "--json"))
    assert {result["backend"] for result in bench.pop("results")} == {"cpu"}
    print(source, bench)
    shutil.rmtree(tmp_path / "venv")
