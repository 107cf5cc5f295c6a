"""The benchmark workloads, and a timer that is fair on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping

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
    "mlp": [(256, 784), (256,), (128, 256), (128,), (10, 128), (10,)],
}


def workload(
    name: str, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> torch.nn.ParameterList:
    """A module with the workload's parameters, each with a gradient; the same at every call."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: Shape) -> torch.Tensor:
        values = torch.empty(shape, device=device)
        return values.uniform_(-0.05, 0.05, generator=generator).to(dtype)

    module = torch.nn.ParameterList(draw(shape) for shape in WORKLOADS[name])
    for parameter in module:
        parameter.grad = draw(parameter.shape)
    return module


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 11,
    warm_up: int = 3,
    before: Callable[[str], object] | None = None,
) -> dict[str, float]:
    """Median seconds a call. The contenders take turns, so that drift hits them all alike.

    `before` is called with a contender's name ahead of each of its turns, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, call in contenders.items():
            if before:
                before(name)
            start = _now()
            call()
            times[name].append(_now() - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
