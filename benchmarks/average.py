"""Weight averaging: beside torch's `AveragedModel`, and as an addition to an AdamW step."""

from functools import partial

from torch.optim import swa_utils

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload

WORKLOADS = ("large", "many")


def drop_in(name: str) -> list[tuple[str, float, float]]:
    model, rows = workload(name), []
    model.zero_grad()
    modes = {"SWA": {}, "EMA": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.999)}}
    for mode, options in modes.items():
        kinds = {"ours": ts.NameMatchedAveragedModel, "torch": swa_utils.AveragedModel}
        contenders = {
            key: partial(kind(model, **options).update_parameters, model)
            for key, kind in kinds.items()
        }
        if mode == "EMA":
            contenders["ema"] = ts.EMA(model).update
        times = interleave(contenders, ROUNDS[name])
        rows.append((f"`NameMatchedAveragedModel`, {mode}", times["ours"], times["torch"]))
    return [*rows, ("`ts.EMA.update()`", times["ema"], times["torch"])]


def attached(name: str) -> dict[str, float]:
    optimizers = {}
    for label, decay in {"none": None, "one": 0.999, "two": [0.999, 0.9999]}.items():
        model = workload(name)
        optimizers[label] = ts.optim.AdamW(model.parameters())
        if decay:
            ts.EMA(model, decay).attach(optimizers[label])
    times = interleave({label: each.step for label, each in optimizers.items()}, ROUNDS[name])
    assert all(ts.explain(each).fused_fraction == 1 for each in optimizers.values())
    return times


def main() -> None:
    table(
        "One update.",
        ["", "Workload", "ms", "torch's `AveragedModel`, ms", "Ratio"],
        (
            [label, name, ms(ours), ms(theirs), f"{ours / theirs:.2f}"]
            for name in WORKLOADS
            for label, ours, theirs in drop_in(name)
        ),
    )
    times = {name: attached(name) for name in WORKLOADS}
    table(
        "What an attached EMA adds to a step.",
        ["Workload", "`ts.optim.AdamW` step, ms", "One decay", "Two decays"],
        (
            [name, ms(t["none"]), *(f"{t[label] / t['none'] - 1:.0%}" for label in ("one", "two"))]
            for name, t in times.items()
        ),
    )


if __name__ == "__main__":
    main()
