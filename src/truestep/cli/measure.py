"""The benchmark workloads, a timer that is fair on a noisy machine, and a memory meter."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]


def _gpt2_small() -> list[Shape]:
    width = 768
    norm: list[Shape] = [(width,), (width,)]
    attention: list[Shape] = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp: list[Shape] = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * 12, *norm]


WORKLOADS: dict[str, list[Shape]] = {
    "large": _gpt2_small(),
    "many": [(8, 256), (256, 8), (256,), (64, 64)] * 250,
    "lora": [(16, 768), (768, 16)] * 250,
    "mlp": [(256, 784), (256,), (128, 256), (128,), (10, 128), (10,)],
}


def workload(
    name: str | Sequence[Shape],
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> torch.nn.ParameterList:
    """A module with the workload's parameters, each with a gradient; the same at every call."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: Shape) -> torch.Tensor:
        values = torch.empty(shape, device=device)
        return values.uniform_(-0.05, 0.05, generator=generator).to(dtype)

    shapes = WORKLOADS[name] if isinstance(name, str) else name
    module = torch.nn.ParameterList(draw(shape) for shape in shapes)
    for parameter in module:
        parameter.grad = draw(parameter.shape)
    return module


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 11,
    warm_up: int = 3,
    before: Callable[[str], object] | None = None,
    device: torch.device | str = "cpu",
) -> dict[str, float]:
    """Median seconds a call. The contenders take turns, so that drift hits them all alike.

    `before` is called with a contender's name ahead of each of its turns, and is not timed. A turn
    lasts until `device` has done the work that was queued on it.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, call in contenders.items():
            if before:
                before(name)
            start = _now(device)
            call()
            times[name].append(_now(device) - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def _now(device: torch.device | str) -> float:
    kind = torch.device(device).type
    if kind != "cpu" and kind == getattr(torch.accelerator.current_accelerator(), "type", None):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@dataclass
class Memory:
    peak: int = 0


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Memory]:
    """Measures the most bytes that the tensors created in the block hold on `device` at once."""
    memory = Memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and its stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield memory
    assert profile.kineto_results is not None
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.nbytes() and event.device_type().name.lower() == device.type
    )
    memory.peak = max(itertools.accumulate(size for _, size in changes), default=0)
