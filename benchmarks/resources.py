"""Bytes moved a second, peak memory, the first step, and how time and memory grow. Linux only."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch_optimizer

import truestep as ts
from benchmarks import ROUNDS, ms, table
from truestep.cli.measure import interleave, workload

MAKERS = {
    "torch's fused AdamW": partial(torch.optim.AdamW, fused=True),
    "torch's foreach NAdam": partial(torch.optim.NAdam, foreach=True),
    "`ts.optim.NAdam`": ts.optim.NAdam,
    "`ts.optim.NAdam(foreach=True)`": partial(ts.optim.NAdam, foreach=True),
    "`ts.optim.Lamb`": ts.optim.Lamb,
    "`torch_optimizer.Lamb`": torch_optimizer.Lamb,
    "fused `torch_optimizer.Lamb`": lambda params: ts.fuse(torch_optimizer.Lamb(params)),
}


def in_a_new_process(function: Callable, *arguments: object) -> list[str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def first_steps(optimizer: torch.optim.Optimizer) -> list[str]:
    """The first step's time, a later one's, and the peak memory beyond the state, over all."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    optimizer.step()
    first = time.perf_counter() - start
    later = interleave({"step": optimizer.step}, 5, 1)["step"]
    entries = [value for each in optimizer.state.values() for value in each.values()]
    state = sum(value.nbytes for value in entries if isinstance(value, torch.Tensor))
    return [ms(first), ms(later), f"{(resident('VmHWM') - before - state) / 1e6:.0f}"]


def on_large(label: str) -> list[str]:
    return [label, *first_steps(MAKERS[label](workload("large").parameters()))]


def scaled(name: str, count: int, size: int) -> list[str]:
    params = [torch.ones(size) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(size)
    return [name, f"{count:,}", f"{count * size:,}", *first_steps(getattr(ts.optim, name)(params))]


def bandwidth() -> list[list[str]]:
    elements = sum(parameter.numel() for parameter in workload("large"))
    contenders = {"a bare `add_`": (partial(torch.ones(elements).add_, torch.ones(elements)), 12)}
    for label, size in (
        ("torch's fused AdamW", 28),
        ("`ts.optim.NAdam`", 28),
        ("`ts.optim.Lamb`", 40),
    ):
        contenders[label] = MAKERS[label](workload("large").parameters()).step, size
    times = interleave({label: call for label, (call, _) in contenders.items()}, ROUNDS["large"])
    return [[k, str(n), f"{n * elements / times[k] / 1e9:.0f}"] for k, (_, n) in contenders.items()]


def main() -> None:
    table("On large.", ["", "bytes an element", "GB/s"], bandwidth())
    costs = ["first step, ms", "later steps, ms", "peak MB beyond the state"]
    table(
        "On large, each in a new process.",
        ["", *costs],
        (in_a_new_process(on_large, k) for k in MAKERS),
    )
    sizes = [("AdamW", count, 2048) for count in (100, 1000, 10_000)]
    sizes += [("SGD", 100, size) for size in (10**5, 10**6, 10**7)]
    rows = (in_a_new_process(scaled, *size) for size in sizes)
    table("Growth.", ["", "tensors", "elements", *costs], rows)


if __name__ == "__main__":
    main()
