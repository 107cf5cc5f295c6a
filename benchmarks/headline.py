"""One step of the main optimizers, over torch's fused AdamW. Draws the README's chart."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch_optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

import truestep as ts
from benchmarks import median_of_runs, ms, table
from truestep.cli.measure import workload

CHART = Path(__file__).parent.parent / "docs" / "speed.svg"
YARDSTICK = "torch's fused AdamW"
OURS = {
    "AdamW": ts.optim.AdamW,
    "NAdam": ts.optim.NAdam,
    "Lamb": ts.optim.Lamb,
    "fused `torch_optimizer.Lamb`": lambda params: ts.fuse(torch_optimizer.Lamb(params)),
}
PLAIN = {"torch's NAdam": torch.optim.NAdam, "`torch_optimizer.Lamb`": torch_optimizer.Lamb}


class Bare(ts.optim.RuleOptimizer):
    """Reads and writes what AdamW and NAdam do, 28 bytes an element, and hardly computes."""

    def __init__(self, params) -> None:
        super().__init__(params, {"lr": 1e-6})

    @staticmethod
    def initial_state(param):
        return {"first": torch.zeros_like(param), "second": torch.zeros_like(param)}

    @staticmethod
    def rule(param, grad, state, *, lr):
        state["first"], state["second"] = state["first"] + grad, state["second"] - grad
        return param - lr * grad


class BareTwoPasses(Bare):
    """The same for LAMB, whose weights wait for a sum over the tensor: 40 bytes an element."""

    @staticmethod
    def rule(param, grad, state, *, lr):
        state["first"], state["second"] = state["first"] + grad, state["second"] - grad
        update = state["first"] + state["second"]
        return param - lr * (param + update).sum() * update


FLOORS = {
    "a bare kernel of 28 bytes": Bare,
    "a bare kernel of 40 bytes, in two passes": BareTwoPasses,
}
TURNS = {"large": 3, "many": 15}  # in each run
Times = tuple[float, dict[str, float]]  # the peer's seconds, and each contender's time over that


def renew_gradients(model: torch.nn.Module) -> None:
    """New tensors at other addresses, as `zero_grad()` and `backward()` leave them."""
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clone()


def both_ways(steps: dict[str, Callable], peer: str, models: dict, name: str) -> list[Times]:
    """With gradients that stay, and with new ones at every step."""
    renew = lambda label: renew_gradients(models[label])  # noqa: E731
    turns = TURNS[name]
    return [median_of_runs(steps, peer, turns), median_of_runs(steps, peer, turns // 2, renew)]


def contenders(name: str, makers: dict[str, Callable]) -> tuple[dict, dict]:
    """No cache holds large, so there they can share one model."""
    makers = {YARDSTICK: partial(torch.optim.AdamW, fused=True)} | makers
    shared = workload(name) if name == "large" else None
    models = {label: shared or workload(name) for label in makers}
    return {label: make(models[label].parameters()) for label, make in makers.items()}, models


def race(name: str) -> list[Times]:
    optimizers, models = contenders(name, OURS | FLOORS)
    times = both_ways({label: o.step for label, o in optimizers.items()}, YARDSTICK, models, name)
    assert all(ts.explain(optimizers[label]).fused_fraction == 1 for label in OURS | FLOORS)
    return times


def plain_race(name: str) -> dict[str, float]:
    steps = {label: each.step for label, each in contenders(name, PLAIN)[0].items()}
    return median_of_runs(steps, YARDSTICK, 1)[1]


def whole_update(name: str) -> list[Times]:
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

    times = both_ways({"ours": ours.step, "torch": three_calls}, "torch", models, name)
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
    times, whole = race("large") + race("many"), whole_update("large") + whole_update("many")
    table(
        "Time over the peer's.",
        header,
        [
            [f"{YARDSTICK}, ms", *(ms(seconds) for seconds, _ in times)],
            *([key, *(f"{ratios[key]:.2f}" for _, ratios in times)] for key in OURS | FLOORS),
            ["torch's clipping, fused AdamW and EMA, ms", *(ms(seconds) for seconds, _ in whole)],
            ["those as one step", *(f"{ratios['ours']:.2f}" for _, ratios in whole)],
        ],
    )
    draw({name: times[runs.index((name, False))][1] | plain_race(name) for name in TURNS})


if __name__ == "__main__":
    main()
