"""The optimizers of real training recipes, unchanged, through `ts.fuse`.

python -m benchmarks.recipes [PART OF A NAME ...]
"""

import sys
from functools import partial

import came_pytorch
import torch
from transformers.optimization import Adafactor

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload

OPTIMIZERS = {
    "transformers' `Adafactor`": Adafactor,
    "the same, as Trainer sets it up": partial(
        Adafactor, lr=1e-3, scale_parameter=False, relative_step=False
    ),
    "`torch.optim.Adafactor`": torch.optim.Adafactor,
    "came-pytorch's `CAME`": partial(came_pytorch.CAME, lr=1e-3),
    "`torch.optim.AdamW(fused=True)`": partial(torch.optim.AdamW, fused=True),
}


def steps(name: str, chosen: dict):
    yardstick = torch.optim.AdamW(workload(name).parameters(), fused=True)
    for label, kind in chosen.items():
        optimizer = kind(workload(name).parameters())
        # An unfused step takes so long that a few turns must do.
        plain = interleave({"unfused": optimizer.step, "AdamW": yardstick.step}, 3, warm_up=1)
        contenders = {"fused": ts.fuse(optimizer).step, "AdamW": yardstick.step}
        times = interleave(contenders, ROUNDS[name] // 2, warm_up=2)
        assert ts.explain(optimizer).fused_fraction == 1
        ratios = [plain["unfused"] / plain["AdamW"], times["fused"] / times["AdamW"]]
        yield label, name, ms(times["fused"]), *(f"{ratio:.2f}" for ratio in ratios)


def main(parts: list[str]) -> None:
    chosen = {
        label: kind
        for label, kind in OPTIMIZERS.items()
        if not parts or any(part in label for part in parts)
    }
    header = ["Optimizer", "Workload", "Fused, ms", "Unfused over AdamW", "Fused over AdamW"]
    rows = (row for name in ("large", "many") for row in steps(name, chosen))
    table("One step; AdamW is torch's fused one", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
