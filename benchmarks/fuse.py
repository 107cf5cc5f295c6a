"""Other people's optimizers, fused over unfused; what a fallback costs, and what starting does."""

import time
import warnings

import pytorch_optimizer
import torch
import torch_optimizer

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import WORKLOADS, interleave, workload
from truestep.fuse.planner import CHECK_INTERVAL

INTERVAL = max(CHECK_INTERVAL, 1000)  # on many, which has that many tensors
OPTIMIZERS = {
    "`torch_optimizer.Lamb`": torch_optimizer.Lamb,
    "`pytorch_optimizer.AdaBelief`": pytorch_optimizer.AdaBelief,
    "`torch.optim.NAdam`": torch.optim.NAdam,
}
UNFUSABLE = {
    "`pytorch_optimizer.StableSPAM`": pytorch_optimizer.StableSPAM,
}


class LayerwiseSGD(torch.optim.SGD):
    """It tells parameters apart, by their position."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for depth, p in enumerate(group["params"]):
                momentum = self.state[p].get("momentum")
                if momentum is None:
                    momentum = self.state[p]["momentum"] = torch.zeros_like(p)
                momentum.mul_(0.9).add_(p.grad)
                p.mul_(0.999).sub_(momentum, alpha=group["lr"] * 0.99**depth)


def seconds(call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def steady(name: str):
    yardstick = torch.optim.AdamW(workload(name).parameters(), fused=True)
    for label, kind in OPTIMIZERS.items():
        plain, fused = (kind(workload(name).parameters()) for _ in range(2))
        steps = {"unfused": plain.step, "fused": ts.fuse(fused).step, "AdamW": yardstick.step}
        times = interleave(steps, ROUNDS[name] // 2)
        assert ts.explain(fused).fused_fraction == 1
        ratios = [f"{times['fused'] / times[peer]:.2f}" for peer in ("unfused", "AdamW")]
        yield label, name, ms(times["unfused"]), ms(times["fused"]), *ratios


def fallbacks(name: str):
    for label, kind in UNFUSABLE.items():
        plain, fused = (kind(workload(name).parameters()) for _ in range(2))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ts.TruestepWarning)
            times = interleave({"plain": plain.step, "ours": ts.fuse(fused).step}, ROUNDS[name])
        yield label, name, ms(times["plain"]), f"{times['ours'] / times['plain']:.2f}"


def paying(name: str):
    plain, chosen, strict = (LayerwiseSGD(workload(name).parameters()) for _ in range(3))
    steps = {"plain": plain.step, "chosen": ts.fuse(chosen).step}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ts.TruestepWarning)
        times = interleave(steps | {"strict": ts.fuse(strict, True).step}, ROUNDS[name] // 2)
    way = "full recording" if ts.explain(chosen).fused_fraction else "original step"
    ratios = [f"{times[key] / times['plain']:.2f}" for key in ("chosen", "strict")]
    return name, ms(times["plain"]), way, *ratios


def parameters(count: int) -> list[torch.nn.Parameter]:
    shapes = WORKLOADS["many"]
    params = [torch.nn.Parameter(torch.randn(shapes[i % len(shapes)])) for i in range(count)]
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def starts(count: int):
    for label, kind in OPTIMIZERS.items():
        plain, fused = kind(parameters(count)), ts.fuse(kind(parameters(count)))
        unfused = min(seconds(plain.step) for _ in range(3))
        first = [seconds(fused.step) for _ in range(3)]
        yield label, count, ms(unfused), *map(ms, first)


def checks():
    """The medians above leave out the full recording that comes once in an interval."""
    for label, kind in OPTIMIZERS.items():
        fused = ts.fuse(kind(workload("many").parameters()))
        times = sorted([seconds(fused.step) for _ in range(INTERVAL + 3)][3:])
        yield label, ms(times[len(times) // 2]), ms(times[-1]), ms(sum(times) / len(times))


def main() -> None:
    # Starting comes first, while nothing is compiled.
    header = ["Optimizer", "Tensors", "Unfused", "Step 1", "Step 2", "Step 3"]
    table("Starting, in ms", header, (row for count in (100, 10_000) for row in starts(count)))
    header = ["Optimizer", "Workload", "Unfused, ms", "Fused, ms", "Over unfused", "Over AdamW"]
    rows = (row for name in ("large", "many") for row in steady(name))
    table("One step; AdamW is torch's fused one", header, rows)
    header = ["Optimizer", "Median", "With the check", "Mean"]
    table(f"{INTERVAL} steps on many, in ms", header, checks())
    header = ["Workload", "Unfused, ms", "Way", "Over unfused", "With `strict=True`"]
    table("A step that pays", header, map(paying, ("large", "many")))
    header = ["Optimizer", "Workload", "Original, ms", "Through `ts.fuse`, over that"]
    table("Fallbacks", header, (row for name in ("many", "mlp") for row in fallbacks(name)))


if __name__ == "__main__":
    main()
