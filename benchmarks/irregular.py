"""Steps that are not one group of tensors in a steady state, as real training has them."""

import random
import statistics
import time
from functools import partial

import torch
import torch_optimizer
from pytorch_optimizer import AdaBelief, Lion
from torch import nn

import truestep as ts
from benchmarks import RUNS, median_of_runs, ms, table
from benchmarks.fuse import parameters
from truestep.cli.measure import workload


def adapted_model() -> nn.Module:
    """About 7,000 modules, with 560 frozen layers that each have two adapters of rank 8."""

    def layer() -> nn.Module:
        parts = {
            "base": nn.Linear(8, 8).requires_grad_(False),
            "down": nn.Linear(320, 8, bias=False),
            "up": nn.Linear(8, 320, bias=False),
            "dropout": nn.Identity(),
        }
        wrapped = {name: nn.ModuleDict({"default": part}) for name, part in parts.items()}
        return nn.ModuleDict(wrapped | {str(i): nn.Identity() for i in range(3)})

    return nn.Sequential(*(nn.Sequential(layer(), layer()) for _ in range(280)))


def adapters() -> list[list[str]]:
    models = [adapted_model() for _ in range(4)]
    trained = [[p for p in model.parameters() if p.requires_grad] for model in models]
    for p in (*trained[2], *trained[3]):
        p.grad = torch.full_like(p, 0.01)
    live = [p.detach() for p in trained[0]]
    lerp = partial(torch._foreach_lerp_, [p.clone() for p in live], live, 0.001)
    alone, attached = ts.optim.AdamW(trained[2]), ts.optim.AdamW(trained[3])
    ts.EMA(models[3], trainable_only=True).attach(attached)
    update = ts.EMA(models[1], trainable_only=True).update
    title = f"{len(live):,} adapter tensors among {len(list(models[0].modules())):,} modules"
    return [
        row(f"`EMA(trainable_only=True).update()`, {title}", update, "one `_foreach_lerp_`", lerp),
        row("`ts.optim.AdamW` with that EMA attached", attached.step, "without it", alone.step),
    ]


def transformer_in_groups() -> list[dict]:
    """The 298 tensors of a narrow ViT of 24 blocks, in 52 groups, as layer decay makes them."""
    block = [(192, 64), (64, 64), (256, 64), (64, 256), (192,), (256,), *[(64,)] * 6]
    layers = [
        [(64, 768), (197, 64), (64,), (64,)],
        *[block] * 24,
        [(100, 64), (100,), *[(64,)] * 4],
    ]
    groups = []
    for depth, shapes in enumerate(layers):
        for ndim in (1, 2):
            params = [nn.Parameter(torch.randn(s)) for s in shapes if len(s) == ndim]
            for p in params:
                p.grad = torch.randn_like(p)
            decay = 0.05 * (ndim - 1)
            groups.append(
                {"params": params, "lr": 1e-3 * 0.9 ** (25 - depth), "weight_decay": decay}
            )
    return groups


def many_in_groups() -> list[dict]:
    params = list(workload("many"))
    return [{"params": params[i::52], "lr": 1e-3 * 0.9 ** (i // 2)} for i in range(52)]


def layer_decay(title: str, make_groups) -> list[str]:
    optimizers = {
        "ours": ts.optim.AdamW(make_groups()),
        "peer": torch.optim.AdamW(make_groups(), fused=True),
    }
    schedules = {}
    for label, optimizer in optimizers.items():
        schedules[label] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
        optimizer.step()
    return row(
        f"`ts.optim.AdamW`, 52 groups and a schedule, {title}",
        optimizers["ours"].step,
        "torch's fused AdamW",
        optimizers["peer"].step,
        lambda label: schedules[label].step(),
    )


def changing_gradients(title: str, make) -> list[str]:
    """Each step leaves out 6 of 48 unlike blocks; the steady one always the same 6."""
    models = {"ours": workload("many"), "peer": workload("many")}
    gradients = {label: [(p, p.grad) for p in model] for label, model in models.items()}
    optimizers = {label: make(model.parameters()) for label, model in models.items()}
    for optimizer in optimizers.values():
        optimizer.step()
    generator = random.Random(0)

    def drop_blocks(label: str) -> None:
        dropped = generator.sample(range(48), 6) if label == "ours" else range(6)
        for index, (p, gradient) in enumerate(gradients[label]):
            p.grad = None if index // 21 in dropped else gradient.clone()

    title = f"{title}, another set of gradients at each step"
    return row(
        title, optimizers["ours"].step, "a steady step", optimizers["peer"].step, drop_blocks
    )


def row(title: str, ours, peers_title: str, peer, before=None) -> list[str]:
    seconds, ratios = median_of_runs({"ours": ours, "peer": peer}, "peer", 15, before)
    return [title, peers_title, ms(seconds), f"{ratios['ours']:.2f}"]


def first_steps(label: str, kind: type) -> list[str]:
    """Each run has a new optimizer. Only the first has to compile kernels."""
    totals = []
    for _ in range(RUNS):
        optimizer = ts.fuse(kind(parameters(10_000)))
        start = time.perf_counter()
        for _ in range(3):
            optimizer.step()
        totals.append(time.perf_counter() - start)
        assert ts.explain(optimizer).fused_fraction == 1
    return [label, f"{totals[0]:.2f}", f"{statistics.median(totals):.2f}"]


def main() -> None:
    kinds = {
        "`torch_optimizer.Lamb`": torch_optimizer.Lamb,
        "`torch.optim.NAdam`": torch.optim.NAdam,
        "`pytorch_optimizer.AdaBelief`": AdaBelief,
    }
    table(
        "The first three fused steps on 10,000 tensors, in seconds.",
        ["", "compiling too", "median"],
        (first_steps(*each) for each in kinds.items()),
    )
    rows = [
        *adapters(),
        layer_decay("298 tensors", transformer_in_groups),
        layer_decay("many", many_in_groups),
        changing_gradients("`ts.optim.AdamW` on many", ts.optim.AdamW),
        changing_gradients("`ts.fuse` of Lion", lambda params: ts.fuse(Lion(params))),
    ]
    table("Time over the peer's.", ["", "Peer", "its ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
