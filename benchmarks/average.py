"""Weight averaging: beside torch's `AveragedModel`, and as an addition to an AdamW step."""

from functools import partial

from torch.optim import swa_utils

import truestep as ts
from truestep.measure import interleave, workload

ROUNDS = {"large": 9, "many": 41}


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
    print("| One update | Workload | ms | torch's `AveragedModel`, ms | Ratio |")
    print("|---|---|---|---|---|")
    for name in ROUNDS:
        for label, ours, theirs in drop_in(name):
            figures = f"{ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f}"
            print(f"| {label} | {name} | {figures} |")
    print("\n| Workload | `ts.optim.AdamW` step, ms | An attached EMA adds | With two decays |")
    print("|---|---|---|---|")
    for name in ROUNDS:
        times = attached(name)
        one, two = (times[label] / times["none"] - 1 for label in ("one", "two"))
        print(f"| {name} | {times['none'] * 1e3:.2f} | {one:.0%} | {two:.0%} |")


if __name__ == "__main__":
    main()
