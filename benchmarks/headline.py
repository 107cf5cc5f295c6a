"""One step of the main optimizers, over torch's fused AdamW. Draws the README's chart."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch_optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload

CHART = Path(__file__).parent.parent / "docs" / "speed.svg"
YARDSTICK = "torch's fused AdamW"
OURS = {
    "AdamW": ts.optim.AdamW,
    "NAdam": ts.optim.NAdam,
    "Lamb": ts.optim.Lamb,
    "fused `torch_optimizer.Lamb`": lambda params: ts.fuse(torch_optimizer.Lamb(params)),
}
PLAIN = {"torch's NAdam": torch.optim.NAdam, "`torch_optimizer.Lamb`": torch_optimizer.Lamb}


def renew_gradients(model: torch.nn.Module) -> None:
    """New tensors at other addresses, as `zero_grad()` and `backward()` leave them."""
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clone()


def both_ways(steps: dict[str, Callable], models: dict, rounds: int) -> list[dict[str, float]]:
    """The times with gradients that stay, and with new ones at every step."""
    renew = lambda label: renew_gradients(models[label])  # noqa: E731
    return [interleave(steps, rounds), interleave(steps, rounds, 1, before=renew)]


def race(name: str, makers: dict[str, Callable], timer: Callable) -> list[dict[str, float]]:
    makers = {YARDSTICK: partial(torch.optim.AdamW, fused=True)} | makers
    models = {label: workload(name) for label in makers}
    optimizers = {label: make(models[label].parameters()) for label, make in makers.items()}
    times = timer({label: each.step for label, each in optimizers.items()}, models, ROUNDS[name])
    assert all(ts.explain(optimizers[label]).fused_fraction == 1 for label in makers.keys() & OURS)
    return times


def whole_update(name: str) -> list[dict[str, float]]:
    """Clipping, AdamW and an EMA: one step of ours, and torch's three calls."""
    models = {"ours": workload(name), "torch": workload(name)}
    ours = ts.optim.AdamW(models["ours"].parameters(), clip_grad_norm=1.0)
    ts.EMA(models["ours"]).attach(ours)
    params = list(models["torch"].parameters())
    theirs, average = torch.optim.AdamW(params, fused=True), get_ema_multi_avg_fn(0.999)
    averages = [parameter.detach().clone() for parameter in params]

    def three_calls() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        theirs.step()
        average(averages, params, None)

    times = both_ways({"ours": ours.step, "torch": three_calls}, models, ROUNDS[name])
    assert ts.explain(ours).fused_fraction == 1
    return times


def draw(ratios: dict[str, dict[str, float]]) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "truestep"})
    labels = {
        YARDSTICK: "torch.optim.AdamW(fused=True)",
        "AdamW": "ts.optim.AdamW",
        "torch's NAdam": "torch.optim.NAdam",
        "NAdam": "ts.optim.NAdam",
        "`torch_optimizer.Lamb`": "torch_optimizer.Lamb",
        "fused `torch_optimizer.Lamb`": "ts.fuse(torch_optimizer.Lamb)",
        "Lamb": "ts.optim.Lamb",
    }
    titles = {"large": "GPT-2 small: 148 tensors", "many": "1,000 small tensors"}
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, 2, sharey=True), ratios.items()):
        colours = ["#1f6feb" if key in OURS else "#9aa4b1" for key in labels]
        bars = axes.barh(list(labels.values()), [found[key] for key in labels], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=titles[name], xlabel="step time over fused AdamW's (less is better)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    runs = [(name, renew) for name in ("large", "many") for renew in (False, True)]
    header = ["", *(name + ", new gradients" * renew for name, renew in runs)]
    times = dict(zip(runs, race("large", OURS, both_ways) + race("many", OURS, both_ways)))
    whole = dict(zip(runs, whole_update("large") + whole_update("many")))
    table(
        "Time over the peer's.",
        header,
        [
            [f"{YARDSTICK}, ms", *(ms(t[YARDSTICK]) for t in times.values())],
            *([k, *(f"{t[k] / t[YARDSTICK]:.2f}" for t in times.values())] for k in OURS),
            [
                "torch's clipping, fused AdamW and EMA, ms",
                *(ms(t["torch"]) for t in whole.values()),
            ],
            ["those as one step", *(f"{t['ours'] / t['torch']:.2f}" for t in whole.values())],
        ],
    )
    ratios = {}
    for name in ("large", "many"):
        plain = race(name, PLAIN, lambda steps, _, rounds: [interleave(steps, rounds // 2, 1)])
        found = times[name, False], *plain
        ratios[name] = {key: each[key] / each[YARDSTICK] for each in found for key in each}
    draw(ratios)


if __name__ == "__main__":
    main()
