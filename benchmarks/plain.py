"""The foreach back end beside torch's foreach form: bytes, calls and time.

`python -m benchmarks.plain many AdamW` runs one workload, or some optimizers.

Bytes and calls are counted with a dispatch mode, on the CPU but with an accelerator's slices. A
foreach call counts once, although a GPU needs several launches for a long list.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import truestep as ts
from benchmarks import table
from truestep.backends.foreach import slices
from truestep.cli.measure import WORKLOADS, interleave, workload

OPTIONS = {"SGD": {"momentum": 0.9}}
WARM_UP = 6  # RAdam takes its usual branch from the sixth step on.


def shared_with_torch() -> list[str]:
    peers = {name: getattr(torch.optim, name, None) for name in ts.optim.__all__}
    return sorted(n for n, p in peers.items() if p and "foreach" in inspect.signature(p).parameters)


class Traffic(TorchDispatchMode):
    """The bytes that torch's operations read and write, and the number of those operations.

    Views move nothing. Operations on tensors of one number count as neither.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self.calls = 0

    def __torch_dispatch__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **kwargs or {})
        if not function.is_view and function.namespace == "aten":
            overwrites = function._schema.name.endswith(("copy_", "fill_"))
            read = _sizes((args[overwrites:], kwargs))
            written = _sizes(args[0] if function._schema.is_mutable else made)
            self.bytes += read + written
            self.calls += read + written > 0
        return made


def _sizes(tree: object) -> int:
    tensors = {id(x): x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.numel() > 1}
    return sum(
        torch.Size(n for n, stride in zip(x.shape, x.stride()) if stride).numel() * x.element_size()
        for x in tensors.values()
    )


def traffic(step: Callable[[], object]) -> Traffic:
    with Traffic() as counted:
        step()
    return counted


def compare(name: str, params: list[torch.Tensor], rounds: int) -> Iterator[str]:
    options = OPTIONS.get(name, {}) | {"foreach": True}
    ours, peer = (getattr(home, name)(params, **options) for home in (ts.optim, torch.optim))
    for optimizer in (ours, peer):
        optimizer.step()
        for state in optimizer.state.values():
            if "step" in state:
                state["step"].fill_(WARM_UP)
    with mock.patch.object(slices, "CPU_SLICE", slices.ACCELERATOR_SLICE):
        moved, wanted = traffic(ours.step), traffic(peer.step)
    times = interleave({"ours": ours.step, "peer": peer.step}, rounds, warm_up=0)
    assert ts.explain(ours).backend == "foreach"
    elements = sum(param.numel() for param in params)
    yield f"{moved.bytes / elements:.0f} / {wanted.bytes / elements:.0f}"
    yield f"{moved.calls} / {wanted.calls}"
    yield f"{times['ours'] / times['peer']:.2f}"


def main() -> None:
    os.environ.pop("TRUESTEP_BACKEND", None)
    torch.set_num_threads(1)
    names = [name for name in sys.argv[1:] if name not in WORKLOADS] or shared_with_torch()
    for load, rounds in (("many", 15), ("large", 3)):
        if load in sys.argv or not WORKLOADS.keys() & sys.argv:
            params = list(workload(load))
            table(
                f"foreach=True on {load}, ours / torch's; SGD with momentum.",
                ["", "bytes an element", "calls", "time over torch's"],
                ([name, *compare(name, params, rounds)] for name in names),
            )


if __name__ == "__main__":
    main()
