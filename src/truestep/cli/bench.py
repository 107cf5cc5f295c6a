"""`truestep bench`: truestep against torch, on this machine."""

import argparse
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

import truestep as ts
from truestep.cli import display
from truestep.cli.measure import WORKLOADS, interleave, workload
from truestep.errors import TruestepError

Race = tuple[Optimizer, list[Callable[[], object]]]
"""Our optimizer, and torch's ways to do what its step does. The fastest of them counts."""


def register(commands: Any) -> None:
    parser = commands.add_parser("bench", help=bench.__doc__, description=bench.__doc__)
    add_timing_options(parser, ["many", "large"])
    parser.set_defaults(run=bench)


def add_timing_options(parser: argparse.ArgumentParser, workloads: list[str]) -> None:
    parser.add_argument(
        "--workload",
        nargs="+",
        choices=WORKLOADS,
        default=workloads,
        help="large: GPT-2 small, which needs about 6 GB; many: 1,000 small tensors; mlp: 6 "
        f"tensors (default: {' '.join(workloads)})",
    )
    parser.add_argument("--rounds", type=positive, default=7, help="timed steps of each contender")
    parser.add_argument("--device", type=_device, default="cpu", help="such as cuda (default: cpu)")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        probe = torch.ones(1, device=text)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"cannot compute on {text!r}: {reason}") from error
    return probe.device


def until_done(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """`step`, and then a wait for the accelerator that it has only queued its work on."""
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return step

    def step_and_wait() -> None:
        step()
        torch.accelerator.synchronize(device)

    return step_and_wait


def _adamw(model: nn.Module) -> Race:
    theirs = torch.optim.AdamW(model.parameters(), fused=True)
    return ts.optim.AdamW(model.parameters()), [theirs.step]


def _loop_and_foreach(cls: Any, model: nn.Module) -> list[Callable[[], object]]:
    return [cls(model.parameters(), foreach=foreach).step for foreach in (False, True)]


def _nadam(model: nn.Module) -> Race:
    return ts.optim.NAdam(model.parameters()), _loop_and_foreach(torch.optim.NAdam, model)


def _fused_rmsprop(model: nn.Module) -> Race:
    ours = ts.fuse(torch.optim.RMSprop(model.parameters()))
    return ours, _loop_and_foreach(torch.optim.RMSprop, model)


def _whole_update(model: nn.Module) -> Race:
    params = list(model.parameters())
    ours = ts.optim.AdamW(params, clip_grad_norm=1.0)
    ts.EMA(model).attach(ours)
    theirs, averages = torch.optim.AdamW(params, fused=True), [p.detach().clone() for p in params]
    average = partial(get_ema_multi_avg_fn(), averages, params, None)
    clip = partial(nn.utils.clip_grad_norm_, params, 1.0, foreach=True)
    return ours, [lambda: (clip(), theirs.step(), average())]


_RACES: dict[str, tuple[str, Callable[[nn.Module], Race]]] = {
    "ts.optim.AdamW": ("fused AdamW", _adamw),
    "ts.optim.NAdam": ("NAdam, loop or foreach", _nadam),
    "ts.fuse(torch.optim.RMSprop)": ("RMSprop, loop or foreach", _fused_rmsprop),
    "clipping, AdamW and EMA": ("its three calls", _whole_update),
}


def _race(name: str, label: str, model: nn.Module, rounds: int) -> dict[str, Any]:
    peer, prepare = _RACES[label]
    ours, theirs = prepare(model)
    steps = {"ours": ours.step} | {f"torch {index}": step for index, step in enumerate(theirs)}
    device = next(model.parameters()).device
    times = interleave(
        {k: until_done(step, device) for k, step in steps.items()}, rounds, warm_up=2
    )
    report = ts.explain(ours)
    return {
        "workload": name,
        "step": label,
        "against": peer,
        "truestep_seconds": times.pop("ours"),
        "torch_seconds": min(times.values()),
        "backend": report.backend,
        "reasons": report.reasons,
    }


def bench(arguments: argparse.Namespace) -> int:
    """Time truestep's steps against torch's on this machine."""
    device = arguments.device
    machine = {
        "truestep": ts.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
    }
    if not arguments.json:
        print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    results = []
    for name in arguments.workload:
        try:
            model = workload(name, device=device)
            found = [_race(name, label, model, arguments.rounds) for label in _RACES]
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise TruestepError(f"{name!r} does not fit in memory; try --workload many.") from error
        results += found
        if not arguments.json:
            print(f"\n{describe(name)}")
            _print(found)
    if arguments.json:
        display.print_json(machine | {"results": results})
    return 0


def describe(name: str) -> str:
    shapes = WORKLOADS[name]
    elements = sum(torch.Size(shape).numel() for shape in shapes)
    return f"{name}: {len(shapes):,} tensors, {elements:,} float32 elements"


def _print(results: list[dict[str, Any]]) -> None:
    header = ["step", "ms", "against torch's", "torch ms", "speed-up", "back end"]
    rows = [
        [
            r["step"],
            f"{r['truestep_seconds'] * 1000:.2f}",
            r["against"],
            f"{r['torch_seconds'] * 1000:.2f}",
            f"{r['torch_seconds'] / r['truestep_seconds']:.1f}x",
            r["backend"],
        ]
        for r in results
    ]
    display.print_table(header, rows, right=["ms", "torch ms", "speed-up"])
    for reason in dict.fromkeys(reason for r in results for reason in r["reasons"]):
        print(f"No kernel ran, because {display.text(reason)}")
