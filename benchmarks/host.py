"""The host's share of a GPU step, measured without a GPU.

Our steps go through the Triton back end and Triton's own dispatch, to a driver that launches
nothing. torch's fused AdamW has its two kernels stubbed out. So neither side pays for CUDA's calls,
and torch not for packing its kernels' arguments either. The tensors are on the CPU, and are smaller
than the workloads' own, which the host's time does not depend on.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import truestep as ts
from benchmarks import median_of_runs, ms, table
from benchmarks.headline import YARDSTICK, renew_gradients
from truestep import backends
from truestep.backends.batch import Batch
from truestep.backends.triton import launch, selftest
from truestep.cli.measure import WORKLOADS
from truestep.program import CELL

ROUNDS = {"large": 101, "many": 31}


class NullDriver:
    """An H100 to Triton, which compiles real kernels for it."""

    utils = SimpleNamespace(
        load_binary=lambda *_: (0, 0, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 1 << 17},
    )

    def __init__(self) -> None:
        self.launches = 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, *_: object) -> Callable[..., None]:
        return self._launch

    def _launch(self, *_: object) -> None:
        self.launches += 1


@contextmanager
def without_kernels(driver: NullDriver) -> Iterator[None]:
    prepare = launch.Launcher.__init__

    def with_counters_on_the_host(self: launch.Launcher, batch: Batch) -> None:
        """Where they are when the parameters are on a GPU."""
        counters = (s.name for s in batch.program.slots if s.axes is CELL and "step" in s.name)
        prepare(self, replace(batch, host_slots=frozenset(counters)))

    triton.runtime.driver.set_active(driver)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(backends.KERNELS, cpu="triton"))
        for owner, name, stub in [
            (launch.Launcher, "__init__", with_counters_on_the_host),
            (launch, "_require_reachable", lambda _: None),
            (selftest, "difference", lambda *_: ""),
            (torch, "_fused_adamw_", lambda *_, **__: None),
            (torch, "_foreach_add_", lambda *_, **__: None),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stub))
        yield


def small_model(name: str) -> torch.nn.Module:
    shapes = ([size // 128 + 2 for size in shape] for shape in WORKLOADS[name])
    model = torch.nn.ParameterList(map(torch.ones, shapes))
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    return model


def with_clipping_and_ema(model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = ts.optim.AdamW(model.parameters(), clip_grad_norm=1.0)
    ts.EMA(model).attach(optimizer)
    return optimizer


MAKERS = {
    YARDSTICK: lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    "`ts.optim.AdamW`": lambda model: ts.optim.AdamW(model.parameters()),
    "with clipping and an EMA": with_clipping_and_ema,
    "`ts.fuse(torch.optim.AdamW)`": lambda model: ts.fuse(torch.optim.AdamW(model.parameters())),
}


def measure(name: str, renew: bool) -> list[str]:
    models = {label: small_model(name) for label in MAKERS}
    optimizers = {label: make(models[label]) for label, make in MAKERS.items()}
    steps = {label: optimizer.step for label, optimizer in optimizers.items()}
    before = (lambda label: renew_gradients(models[label])) if renew else None
    seconds, ratios = median_of_runs(steps, YARDSTICK, ROUNDS[name], before)
    del optimizers[YARDSTICK]
    assert all(ts.explain(each).backend == "triton" for each in optimizers.values())
    return [ms(seconds), *(f"{ratios[label]:.2f}" for label in optimizers)]


def main() -> None:
    if triton.knobs.runtime.interpret:
        raise SystemExit("This benchmark needs Triton's compiler; unset TRITON_INTERPRET.")
    runs = [(name, renew) for name in ROUNDS for renew in (False, True)]
    with without_kernels(driver := NullDriver()):
        columns = [measure(*run) for run in runs]
    assert driver.launches
    table(
        "The host's time for a step, over torch's.",
        ["", *(name + ", new gradients" * renew for name, renew in runs)],
        zip([f"{YARDSTICK}, ms", *list(MAKERS)[1:]], *columns),
    )


if __name__ == "__main__":
    main()
