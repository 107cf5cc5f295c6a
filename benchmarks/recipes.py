"""The optimizers of real training recipes, unchanged, through `ts.fuse`.

python -m benchmarks.recipes [PART OF A NAME ...]
"""

import sys
from functools import partial

import came_pytorch
import prodigyopt
import pytorch_optimizer
import torch
from transformers.optimization import Adafactor

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload


class GlobalNormLamb(torch.optim.Optimizer):
    """LAMB after clipping by the norm of all gradients, as BERT's and ViT's recipes run it."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "decay": 0.01})

    @torch.no_grad()
    def step(self):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        excess = torch.stack([p.grad.norm() for p in params]).norm().clamp(min=1.0)
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            count = group["step"] = group.get("step", 0) + 1
            for p in filter(lambda p: p.grad is not None, group["params"]):
                state, grad = self.state[p], p.grad / excess
                if not state:
                    state.update(mean=torch.zeros_like(p), square=torch.zeros_like(p))
                mean = state["mean"].lerp_(grad, 1 - beta1)
                square = state["square"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                spread = square.sqrt() / (1 - beta2**count) ** 0.5 + group["eps"]
                update = (mean / (1 - beta1**count) / spread).add_(p, alpha=group["decay"])
                size, length = p.norm(), update.norm()
                trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
                p.sub_(update * trust, alpha=group["lr"])


OPTIMIZERS = {
    "prodigyopt's `Prodigy`": prodigyopt.Prodigy,
    "a LAMB with a global norm": GlobalNormLamb,
    "`pytorch_optimizer.Lamb(pre_norm=True)`": partial(pytorch_optimizer.Lamb, pre_norm=True),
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
