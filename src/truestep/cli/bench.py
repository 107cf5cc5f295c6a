"""`truestep bench`: what truestep would gain on this machine.

This file reads the arguments. `gains` measures the user's own optimizer, and `races` a few of ours.
"""

import argparse
import platform
import re
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

import truestep as ts
from truestep.checkpoint import tensors_in
from truestep.checkpoint.opening import open_source
from truestep.checkpoint.tools import choosing
from truestep.cli import display, gains, races, targets, timing
from truestep.cli.measure import WORKLOADS, Shape, workload
from truestep.errors import TruestepError

_USUAL = ["many", "large"]

_EXAMPLES = """examples:
  truestep bench
  truestep bench torch.optim.AdamW --model my-model/ --device cuda
  truestep bench my_lamb.py:Lamb lr=0.01 --shapes 16x768:48 768x16:48 --dtype bfloat16"""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help=bench.__doc__,
        description=bench.__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    targets.add_arguments(parser, required=False)
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_shapes,
        metavar="SHAPE[:COUNT]",
        help="your parameters' shapes; 768x3072:12 stands for twelve such matrices",
    )
    parser.add_argument(
        "--model",
        metavar="CHECKPOINT",
        help="take the shapes from saved weights, such as the folder of a model or an adapter",
    )
    parser.add_argument("--entry", metavar="KEY", help="which model, if that has several")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "float64"],
        default="float32",
        help="of the parameters (default: float32)",
    )
    timing.add_options(parser, _USUAL)
    parser.set_defaults(run=bench, workload=None)


def bench(arguments: argparse.Namespace) -> int:
    """Measure the time and memory that truestep would save on this machine."""
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    models = _models(arguments)
    machine = _machine(device)
    if not arguments.json:
        print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    results = []
    for name, shapes in models.items():
        try:
            # What the user's code prints must not end up in the JSON.
            with redirect_stdout(sys.stderr), targets.search_path():
                found = _measure(arguments, shapes, dtype)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise TruestepError(
                f"{name!r} does not fit in memory; choose fewer tensors with --shapes."
            ) from error
        results += [{"workload": name} | each for each in found]
        if not arguments.json:
            print(f"\n{display.text(timing.describe(name, shapes, dtype))}")
            (gains if arguments.optimizer else races).print_results(found)
    if arguments.json:
        display.print_json(machine | {"results": results})
    return 0


def _measure(
    arguments: argparse.Namespace, shapes: list[Shape], dtype: torch.dtype
) -> list[dict[str, Any]]:
    if not arguments.optimizer:
        return list(races.run(workload(shapes, dtype, arguments.device), arguments.rounds))
    factory = partial(targets.find(arguments.optimizer), **dict(arguments.options))
    return list(gains.run(factory, shapes, dtype, arguments.device, arguments.rounds))


def _machine(device: torch.device) -> dict[str, object]:
    return {
        "truestep": ts.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
    }


def _models(arguments: argparse.Namespace) -> dict[str, list[Shape]]:
    """The shapes of each set of parameters to measure on, by its title."""
    models = {name: WORKLOADS[name] for name in arguments.workload or ()}
    if arguments.shapes:
        models["your shapes"] = [shape for shapes in arguments.shapes for shape in shapes]
    if arguments.model:
        models[arguments.model] = _saved_shapes(arguments.model, arguments.entry)
    return models or {name: WORKLOADS[name] for name in _USUAL}


def _shapes(text: str) -> list[Shape]:
    if not (found := re.fullmatch(r"([1-9]\d*(?:x[1-9]\d*)*)(?::([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"expected a shape such as 768x3072:12, not {text!r}")
    return [tuple(map(int, found[1].split("x")))] * int(found[2] or 1)


def _saved_shapes(path: str, key: str | None) -> list[Shape]:
    with open_source(path) as source:
        weights = choosing.weights_of(*choosing.choose(source, key, averaged=False))
        distinct = {id(tensor): tensor for _, tensor in tensors_in(weights)}
    shapes = [tuple(each.shape) for each in distinct.values() if each.dtype.is_floating_point]
    if not shapes:
        raise TruestepError(f"{path} has no floating-point weights. Give --shapes instead.")
    return shapes
