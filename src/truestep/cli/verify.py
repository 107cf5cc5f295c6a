"""`truestep verify`: whether an optimizer fuses, whether it is the same, and how much faster."""

import argparse
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from truestep.cli import display, targets, timing
from truestep.cli.measure import WORKLOADS, interleave, workload
from truestep.errors import TruestepWarning
from truestep.explain import explain
from truestep.fuse import Fused, drop_narrow_state, fuse, use_plain_form
from truestep.optim import RuleOptimizer
from truestep.verify import Factory, Verification, verify

_EXAMPLES = """examples:
  truestep verify torch.optim:NAdam
  truestep verify my_lamb.py:Lamb lr=0.01 "betas=(0.9, 0.95)"

The exit status is 0 if the result is the same, 1 if it is not, and 2 if it could not be run."""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help=run.__doc__,
        description=run.__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    targets.add_arguments(parser, required=True)
    parser.add_argument(
        "--reference", metavar="OPTIMIZER", help="compare with this one, given the same options"
    )
    parser.add_argument("--steps", type=timing.positive, default=24, help="how many to compare")
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless all steps fuse")
    parser.add_argument("--no-timing", action="store_true", help="only compare")
    timing.add_options(parser, ["mlp", "many"])
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Check that an optimizer fuses and keeps its result, and time it."""
    options = dict(arguments.options)
    # What the user's code prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), targets.search_path():
        factory = _factory(arguments.optimizer, options)
        reference = _factory(arguments.reference, options) if arguments.reference else None
        with targets.reporting_errors(f"{arguments.optimizer} could not be run"):
            found = verify(factory, reference, steps=arguments.steps, device=arguments.device)
        is_timed = found.ok and found.fused_steps and not arguments.no_timing
        timings = [
            _time(factory, reference, name, arguments.rounds, arguments.device)
            for name in (arguments.workload if is_timed else ())
        ]
    if arguments.json:
        facts = {key: getattr(found, key) for key in ("steps", "fused_steps", "reasons", "notes")}
        difference = found.difference and asdict(found.difference)
        display.print_json(
            {"same": found.ok, "difference": difference, **facts, "timings": timings}
        )
    else:
        _print(found, timings)
    return 0 if found.ok and not (arguments.strict and found.fused_steps < found.steps) else 1


def _factory(target: str, options: dict[str, Any]) -> Factory:
    """A class that lacks `state_dtype` gets it from `ts.fuse`."""
    if "state_dtype" in options:
        return partial(Fused, optimizer=targets.find(target), options=options)
    return partial(targets.find(target), **options)


def _print(found: Verification, timings: list[dict[str, Any]]) -> None:
    print("\n".join(map(display.text, str(found).splitlines())))
    if found.ok and not found.fused_steps:
        print("It does not fuse: ts.fuse runs the original step, at the original speed.")
    for each in timings:
        if "error" in each:
            result = f"not timed: {display.text(each['error'])}"
        else:
            plain, fused = each["plain_seconds"], each["fused_seconds"]
            change = (
                f"{plain / fused:.1f}x faster" if fused < plain else f"{fused / plain:.1f}x slower"
            )
            result = f"{plain * 1000:.2f} ms plain, {fused * 1000:.2f} ms fused, {change}"
            result += " than its reference loop" * each["plain_is_loop"]
            if each["fused_fraction"] < 1:
                result += f" ({each['fused_fraction']:.0%} of the elements on kernels)"
        print(f"{timing.describe(each['workload'], WORKLOADS[each['workload']])}: {result}")


def _time(
    factory: Factory, reference: Factory | None, name: str, rounds: int, device: torch.device
) -> dict[str, Any]:
    models = {label: workload(name, device=device) for label in ("plain", "fused")}
    gradients = [parameter.grad.clone() for parameter in models["plain"]]

    def renew(label: str) -> None:
        """A step may overwrite its gradients, or drop them."""
        for parameter, gradient in zip(models[label], gradients):
            parameter.grad = gradient.clone()

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TruestepWarning)
            plain = (reference or factory)(list(models["plain"]))
            fused = fuse(factory(list(models["fused"])))
            use_plain_form(plain)
            drop_narrow_state(plain)
            for optimizer in (plain, fused):
                getattr(optimizer, "train", lambda: None)()
            steps = {"plain": plain.step, "fused": fused.step}
            times = interleave(steps, rounds, before=renew, device=device)
    except Exception as error:
        return {"workload": name, "error": targets.describe_error(error)}
    seconds = {f"{label}_seconds": value for label, value in times.items()}
    fraction, is_loop = explain(fused).fused_fraction, isinstance(plain, RuleOptimizer)
    return {"workload": name, **seconds, "fused_fraction": fraction, "plain_is_loop": is_loop}
