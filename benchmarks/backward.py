"""Peak memory and time of a training step, with and without `ts.step_in_backward`. Linux only.

Each figure comes from two processes, with a shallow and a deep model of the same layers and a batch
of one token. The difference of their peaks, over that of their parameters, leaves out what does
not grow with the model: Python, torch, LLVM, and the bucket. Activations are under 0.01 byte.
"""

import os
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import truestep as ts
from benchmarks import RUNS, ms, table
from benchmarks.resources import in_a_new_process, resident

WIDTH = 1024
DEPTHS = (8, 72)
BUCKET_BYTES = 4 << 20
SETTINGS = {
    "float32": (torch.float32, {}),
    "bfloat16, split masters, 8-bit state": (
        torch.bfloat16,
        {"master_weights": "split", "state_dtype": "int8"},
    ),
    "bfloat16, stochastic rounding, 8-bit state": (
        torch.bfloat16,
        {"stochastic_rounding": True, "state_dtype": "int8"},
    ),
}


def train(depth: int, setting: str, inside: bool) -> tuple[int, float]:
    """The peak in bytes from before the model exists, the first step included; a step's seconds."""
    dtype, options = SETTINGS[setting]
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(depth)))
    optimizer, times = ts.optim.AdamW(model.parameters(), **options), []
    for _ in range(1 + RUNS):
        loss = model(torch.ones(1, WIDTH, dtype=dtype)).square().mean()
        start = time.perf_counter()
        if inside:
            with ts.step_in_backward(optimizer, bucket_bytes=BUCKET_BYTES):
                loss.backward()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    assert ts.explain(optimizer).fused_fraction == 1
    return resident("VmHWM") - before, statistics.median(times[1:])


def measure(setting: str, inside: bool) -> list[str]:
    """Each model in a process of its own."""
    (small, _), (large, seconds) = (in_a_new_process(train, d, setting, inside) for d in DEPTHS)
    each = (large - small) / ((DEPTHS[1] - DEPTHS[0]) * WIDTH * (WIDTH + 1))
    fixed = large - each * DEPTHS[1] * WIDTH * (WIDTH + 1)
    return [f"{each:.2f}", f"{fixed / 1e6:.0f}", ms(seconds)]


def main() -> None:
    # glibc would keep freed gradients for reuse, more or fewer from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 16)
    table(
        f"AdamW. The time is that of backward and the step, on {DEPTHS[1]} layers.",
        ["", "Step", "Peak, bytes a parameter", "Fixed, MB", "ms"],
        (
            [setting, "inside backward" if inside else "after backward", *measure(setting, inside)]
            for setting in SETTINGS
            for inside in (False, True)
        ),
    )


if __name__ == "__main__":
    main()
