"""`truestep verify`: whether an optimizer fuses, whether it is the same, and how much faster."""

import argparse
import ast
import importlib
import importlib.util
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.cli import bench, display
from truestep.cli.measure import interleave, workload
from truestep.errors import TruestepError, TruestepWarning
from truestep.explain import explain
from truestep.fuse import fuse, use_plain_form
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
    parser.add_argument(
        "optimizer",
        help="module:Class or file.py:Class, or a function of the parameters; a file with one "
        "optimizer needs no name",
    )
    parser.add_argument(
        "options",
        nargs="*",
        type=_option,
        metavar="NAME=VALUE",
        help="for the constructor: Python literals, dtypes such as torch.bfloat16, or words",
    )
    parser.add_argument(
        "--reference", metavar="OPTIMIZER", help="compare with this one, given the same options"
    )
    parser.add_argument("--steps", type=bench.positive, default=24, help="how many to compare")
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless all steps fuse")
    parser.add_argument("--no-timing", action="store_true", help="only compare")
    bench.add_timing_options(parser, ["mlp", "many"])
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Check that an optimizer fuses and keeps its result, and time it."""
    options = dict(arguments.options)
    # What the user's code prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), _search_path():
        factory = partial(_find(arguments.optimizer), **options)
        reference = partial(_find(arguments.reference), **options) if arguments.reference else None
        with _reporting_errors(f"{arguments.optimizer} could not be run"):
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


def _print(found: Verification, timings: list[dict[str, Any]]) -> None:
    print("\n".join(map(display.text, str(found).splitlines())))
    if found.ok and not found.fused_steps:
        print("It does not fuse: ts.fuse runs the original step, at the original speed.")
    for timing in timings:
        if "error" in timing:
            result = f"not timed: {display.text(timing['error'])}"
        else:
            plain, fused = timing["plain_seconds"], timing["fused_seconds"]
            change = (
                f"{plain / fused:.1f}x faster" if fused < plain else f"{fused / plain:.1f}x slower"
            )
            result = f"{plain * 1000:.2f} ms plain, {fused * 1000:.2f} ms fused, {change}"
            if timing["fused_fraction"] < 1:
                result += f" ({timing['fused_fraction']:.0%} of the elements on kernels)"
        print(f"{bench.describe(timing['workload'])}: {result}")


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
            for optimizer in (plain, fused):
                getattr(optimizer, "train", lambda: None)()
            steps = {
                label: bench.until_done(optimizer.step, device)
                for label, optimizer in (("plain", plain), ("fused", fused))
            }
            times = interleave(steps, rounds, before=renew)
    except Exception as error:
        return {"workload": name, "error": _describe(error)}
    seconds = {f"{label}_seconds": value for label, value in times.items()}
    return {"workload": name, **seconds, "fused_fraction": explain(fused).fused_fraction}


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as lr=0.01, but got {text!r}")
    # As a string, "false" would be true.
    words = {"true": True, "false": False, "none": None, "inf": torch.inf}
    if value.lower() in words:
        return name, words[value.lower()]
    if value.startswith("torch.") and isinstance(dtype := vars(torch).get(value[6:]), torch.dtype):
        return name, dtype
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if value.replace("-", "_").isidentifier():
            return name, value
        raise argparse.ArgumentTypeError(
            f"{value!r} is neither a literal nor a word; put a string in quotes"
        ) from None


def _find(target: str) -> Any:
    place, colon, name = target.rpartition(":")
    if not colon or not name.replace(".", "_").isidentifier():
        place, name = target, ""
    with _reporting_errors(f"{place} could not be imported"):
        is_file = place.endswith(".py") or os.sep in place
        module = _import_file(Path(place)) if is_file else importlib.import_module(place)
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
    }
    own = [value for value in classes.values() if value.__module__ == module.__name__]
    if not name and len(own) == 1:
        return own[0]
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        problem = f"has no class or function {name!r}" if name else "needs a name after a colon"
        raise TruestepError(f"{place} {problem}. Its optimizers: {', '.join(classes) or 'none'}.")
    return found


def _import_file(path: Path) -> ModuleType:
    """As a member of its package, if it has one, and with its neighbours importable."""
    path = path.resolve(strict=True)
    root, parts = path.parent, [path.stem] if path.stem != "__init__" else []
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if root != path.parent:
        module = importlib.import_module(".".join(parts))
        if Path(module.__file__ or "").resolve() != path:
            raise ImportError(
                f"the name {module.__name__} is taken by {module.__file__}; rename your file"
            )
        return module
    # Under its own name, it could be mistaken for a module that is imported already.
    spec = importlib.util.spec_from_file_location(f"verified_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _search_path() -> Iterator[None]:
    """An installed command does not look in the working folder, as `python -m` does."""
    before = list(sys.path)
    sys.path.insert(0, os.getcwd())
    try:
        yield
    finally:
        sys.path[:] = before


@contextmanager
def _reporting_errors(what: str) -> Iterator[None]:
    """Turn what the user's code raises into status 2. Its `sys.exit(0)` would mean "the same"."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise TruestepError(f"{what}: {_describe(error)}") from error


def _describe(error: BaseException) -> str:
    """The error, with the line that raised it unless that is ours or the import system's."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_theirs = package != "truestep" and package not in sys.stdlib_module_names
    where = f" ({frame.f_code.co_filename}:{line})" if is_theirs else ""
    return f"{type(error).__name__}: {error}{where}"
