"""`torch.compile` as a peer. It needs a C++ compiler and minutes, so it runs only when named."""

import time

import torch

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload


def main() -> None:
    steps = {
        "`ts.optim.NAdam`": ts.optim.NAdam(workload("large").parameters()).step,
        "`torch.compile` of torch's NAdam": torch.compile(
            torch.optim.NAdam(workload("large").parameters()).step
        ),
    }
    first = {}
    for label, step in steps.items():
        start = time.perf_counter()
        step()
        first[label] = time.perf_counter() - start
    times = interleave(steps, ROUNDS["large"])
    rows = ([label, f"{first[label]:.1f}", ms(times[label])] for label in steps)
    table("On large.", ["", "first step, s", "later steps, ms"], rows)


if __name__ == "__main__":
    main()
