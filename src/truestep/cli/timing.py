"""What the commands that time a step share: their options, and how they name a workload."""

import argparse
import math
from collections.abc import Sequence

import torch

from truestep.cli.measure import WORKLOADS, Shape


def describe(name: str, shapes: Sequence[Shape], dtype: torch.dtype = torch.float32) -> str:
    elements, kind = sum(map(math.prod, shapes)), str(dtype).removeprefix("torch.")
    return f"{name}: {len(shapes):,} tensors, {elements:,} {kind} elements"


def add_options(parser: argparse.ArgumentParser, workloads: list[str]) -> None:
    parser.add_argument(
        "--workload",
        nargs="+",
        choices=WORKLOADS,
        default=workloads,
        help="large: GPT-2 small, which needs about 6 GB; many: 1,000 small tensors; lora: 500 "
        f"thin matrices; mlp: 6 tensors (default: {' '.join(workloads)})",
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
