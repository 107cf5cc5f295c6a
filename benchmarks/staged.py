"""Adafactor and Prodigy beside their originals, as a multiple of torch's fused AdamW."""

import prodigyopt
import torch

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload

CONTENDERS = [
    ("Adafactor", torch.optim.Adafactor, {}),
    ("Prodigy", prodigyopt.Prodigy, {}),
    ("Prodigy", prodigyopt.Prodigy, {"slice_p": 11}),
]


def measured(load: str) -> list[list[str]]:
    yardstick = torch.optim.AdamW(workload(load).parameters(), fused=True).step
    params, rows = list(workload(load)), []

    def beside_yardstick(optimizer: torch.optim.Optimizer, rounds: int) -> tuple[float, str]:
        times = interleave({"yardstick": yardstick, "step": optimizer.step}, rounds, warm_up=1)
        return times["step"], f"{times['step'] / times['yardstick']:.2f}"

    for name, original, options in CONTENDERS:
        ours = getattr(ts.optim, name)(params, **options)
        seconds, ratio = beside_yardstick(ours, ROUNDS[load])
        assert ts.explain(ours).fused_fraction == 1
        del ours  # Its state would not fit beside the original's.
        _, theirs = beside_yardstick(original(params, **options), ROUNDS[load] // 3)
        rows.append([ms(seconds), ratio, theirs])
    return rows


def main() -> None:
    loads = ("large", "many")
    titles = [name + "".join(f", `{k}={v}`" for k, v in o.items()) for name, _, o in CONTENDERS]
    columns = ("{}, ms", "over fused AdamW", "the original over fused AdamW")
    table(
        "Optimizers with several stages.",
        ["", *(column.format(load) for load in loads for column in columns)],
        ([title, *large, *many] for title, large, many in zip(titles, *map(measured, loads))),
    )


if __name__ == "__main__":
    main()
