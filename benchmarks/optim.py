"""Every built-in optimizer beside torch's fastest form of it, and its rate in bytes."""

import inspect
from functools import partial

import torch

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload
from truestep.program import schedule

OPTIONS = {"SGD": {"momentum": 0.9}}
APART = {"RuleOptimizer", "Adafactor", "Prodigy", "Muon"}  # see staged.py and muon.py
NAMES = sorted(set(ts.optim.__all__) - APART, key=str.lower)


def torch_forms(name: str) -> dict[str, dict[str, bool]]:
    if not hasattr(torch.optim, name):
        return {}
    forms = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
    has_fused = "fused" in inspect.signature(getattr(torch.optim, name)).parameters
    return {"fused": {"fused": True}} if has_fused else forms


def bytes_an_element(optimizer: torch.optim.Optimizer) -> int:
    """What the passes of the step's program read and write."""
    program = next(iter(optimizer._truestep.outcomes())).program
    slots = [
        name
        for each in schedule(program).passes
        for name in (*each.loads.values(), *dict(each.stores))
    ]
    return sum(program.slot(name).dtype.itemsize for name in slots)


def built_in(name: str, yardsticks: dict[str, torch.optim.Optimizer]) -> list[str]:
    cells = []
    for load, yardstick in yardsticks.items():
        options, params = OPTIONS.get(name, {}), list(workload(load))
        ours = getattr(ts.optim, name)(params, **options)
        peers = {
            form: getattr(torch.optim, name)(params, **options, **keywords).step
            for form, keywords in torch_forms(name).items()
        }
        rounds = ROUNDS[load] // (2 if len(peers) > 1 else 1)
        # The yardstick runs between the two, so that ours does not find the peer's data cached.
        times = interleave(peers | {"yardstick": yardstick.step, "ours": ours.step}, rounds, 2)
        assert ts.explain(ours).fused_fraction == 1
        best = min(peers, key=times.__getitem__, default=None)
        cells += [ms(times["ours"]), f"{times['ours'] / times[best]:.2f} ({best})" if best else ""]
        if load == "large":
            size = bytes_an_element(ours)
            rate = size / times["ours"] / (28 / times["yardstick"])
    return [name, str(size), f"{rate:.0%}", *cells]


def small(name: str) -> list[str]:
    makers = {"ours": getattr(ts.optim, name), "torch": getattr(torch.optim, name)}
    options = OPTIONS.get(name, {})
    steps = {
        key: make(workload("mlp").parameters(), **options).step for key, make in makers.items()
    }
    times = interleave(steps, ROUNDS["mlp"])
    return [name, ms(times["ours"]), f"{times['ours'] / times['torch']:.2f}"]


def main() -> None:
    fused = partial(torch.optim.AdamW, fused=True)
    yardsticks = {load: fused(workload(load).parameters()) for load in ("large", "many")}
    table(
        "Each optimizer at its defaults; SGD with momentum.",
        [
            *("", "bytes an element", "rate over fused AdamW's"),
            *("large, ms", "over torch's fastest", "many, ms", "over torch's fastest"),
        ],
        (built_in(name, yardsticks) for name in NAMES),
    )
    yardsticks.clear()
    rows = (small(name) for name in NAMES if hasattr(torch.optim, name))
    table("A three-layer MLP.", ["", "ms", "over torch's default"], rows)


if __name__ == "__main__":
    main()
