"""AdamW's time and bytes under each storage option, and those of bitsandbytes and torchao.

The two libraries are measured where they are installed, as by `make bench-8-bit`.
"""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import truestep as ts
from benchmarks import ROUNDS, table
from truestep.cli.measure import interleave, workload

FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16
SETTINGS: list[tuple[torch.dtype, dict[str, Any]]] = [
    (FLOAT32, {}),
    (FLOAT32, {"state_dtype": "bfloat16"}),
    (FLOAT32, {"state_dtype": "int8"}),
    (BFLOAT16, {}),
    (BFLOAT16, {"master_weights": True}),
    (BFLOAT16, {"master_weights": "split"}),
    (BFLOAT16, {"master_weights": "split", "state_dtype": "int8"}),
    (BFLOAT16, {"stochastic_rounding": True}),
    (BFLOAT16, {"stochastic_rounding": True, "state_dtype": "int8"}),
]

Make = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


def peers() -> dict[str, Any]:
    """The 8-bit AdamW of each library that is installed."""
    installed = filter(find_spec, ("bitsandbytes", "torchao"))
    return {name: importlib.import_module(f"{name}.optim").AdamW8bit for name in installed}


def stored_bytes(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    if isinstance(value, dict):
        return sum(map(stored_bytes, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def main() -> None:
    loads = {
        (load, d): list(workload(load, d))
        for load in ("large", "many")
        for d in (FLOAT32, BFLOAT16)
    }
    yardsticks = {
        n: torch.optim.AdamW(workload(n).parameters(), fused=True) for n, _ in loads if _ == FLOAT32
    }

    def row(label: str, dtype: torch.dtype, make: Make, is_slow: bool = False) -> list[str]:
        cells = [str(dtype).removeprefix("torch."), label]
        for load, yardstick in yardsticks.items():
            optimizer = make(params := loads[load, dtype])
            steps = {"own": optimizer.step, "yardstick": yardstick.step}
            times = interleave(steps, 3 if is_slow else ROUNDS[load] // 2, warm_up=2)
            if load == "large":
                size = stored_bytes(optimizer.state) / sum(map(torch.Tensor.numel, params))
                cells.append(f"{size:.2f}")
            cells.append(f"{times['own'] / times['yardstick']:.2f}")
        return cells

    def label(options: dict[str, Any]) -> str:
        return ", ".join(f"`{key}={value!r}`" for key, value in options.items())

    def fused(params: list[torch.Tensor]) -> torch.optim.Optimizer:
        return ts.fuse(torch.optim.AdamW(params), strict=True, state_dtype="int8")

    contenders = [
        *((label(o), d, lambda p, o=o: ts.optim.AdamW(p, **o)) for d, o in SETTINGS),
        ("`ts.fuse` of torch's, `state_dtype='int8'`", FLOAT32, fused),
        *((f"{name}'s AdamW8bit", FLOAT32, make, True) for name, make in peers().items()),
    ]
    table(
        "AdamW: its state's bytes for each parameter, and its time over torch's fused AdamW's.",
        ["weights", "", "bytes", "large", "many"],
        (row(*contender) for contender in contenders),
    )


if __name__ == "__main__":
    main()
