import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from truestep.checkpoint.opening import open_source
from truestep.checkpoint.storage.nested import materialize

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded.py"
UNSHARDED = f"""
import runpy, sys, truestep
truestep.shard = lambda optimizer: optimizer
sys.path.insert(0, {str(EXAMPLE.parent)!r})
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def torchrun(ranks, *arguments, script=EXAMPLE):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command = [*launcher, script, *arguments, "--small", "--steps=10"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo_stops_on_two_ranks_and_resumes_on_three(tmp_path):
    assert "over 2 ranks in even shares" in torchrun(2, tmp_path / "stopped", "--stop=5")
    output = torchrun(3, tmp_path / "stopped")
    assert "Resumed at step 5 on 3 ranks" in output
    assert output.splitlines()[-1] == torchrun(1, tmp_path / "whole").splitlines()[-1]
    # DDP's order of summation depends on the ranks, so only runs on as many can be equal.
    (script := tmp_path / "unsharded.py").write_text(UNSHARDED)
    assert "shares" not in torchrun(2, tmp_path / "unsharded", "--stop=5", script=script)
    torchrun(3, tmp_path / "unsharded", script=script)
    averages = []
    for name in ("stopped", "unsharded"):
        with open_source(tmp_path / name / "step-10") as source:
            averages.append(materialize(source.entry("ema").state["averages"][0]))
    torch.testing.assert_close(*averages, rtol=0, atol=0)
