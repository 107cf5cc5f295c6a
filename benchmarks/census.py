"""Every optimizer class of the installed packages, fused and unfused, compared by `ts.verify`.

    python -m benchmarks.census [--steps N] [--settings default,...] [--write PAGE] [NAME ...]

A NAME picks the classes whose full name ends with it, or a whole package. The exit status is 1 if
any class differs. `--write docs/census.md` puts the new rows into that page, and counts them again.
"""

import argparse
import importlib
import inspect
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim import Optimizer

import truestep as ts

PACKAGES = ("torch.optim", "pytorch_optimizer", "torch_optimizer", "pytorch_lamb")
SETTINGS = ("default", "decay", "flags")
STEPS = 120

# Switches that choose a form of the step, and not what it computes.
_FORMS = ("foreach", "fused", "capturable", "differentiable", "compile")
_REQUIRED = {"lr": 0.01, "num_iterations": 200, "num_data": 100, "base_optimizer": torch.optim.Adam}


class Result(NamedTuple):
    setting: str
    report: object  # a verification, or the error with which the plain optimizer failed

    @property
    def ran(self) -> bool:
        return not isinstance(self.report, Exception)


def classes(packages=PACKAGES) -> dict[str, type]:
    found = {}
    for package in packages:
        module = importlib.import_module(package)
        for name, member in sorted(vars(module).items()):
            is_optimizer = inspect.isclass(member) and issubclass(member, Optimizer)
            own = is_optimizer and member.__name__ == name and member not in found.values()
            if own and member is not Optimizer and not inspect.isabstract(member):
                found[f"{package}.{name}"] = member
    return found


def factory(kind: type, **options):
    """Builds a class from what its constructor asks for: parameters, a model or an optimizer."""
    parameters = inspect.signature(kind).parameters
    first = next(iter(parameters))
    required = {name for name, p in parameters.items() if p.default is inspect.Parameter.empty}
    options = {name: _REQUIRED[name] for name in required & _REQUIRED.keys() - {first}} | options
    wants_flags = any(
        "use_muon" in inspect.getsource(base.__init__)
        for base in kind.__mro__[:-1]
        if inspect.isfunction(base.__init__)
    )

    def make(params):
        if first in ("optimizer", "base_optimizer"):
            return kind(torch.optim.Adam(params), **options)
        if first == "model":
            return kind(torch.nn.ParameterList(params), **options)
        if wants_flags:
            split = {flag: [p for p in params if (p.ndim >= 2) == flag] for flag in (True, False)}
            params = [{"params": each, "use_muon": flag} for flag, each in split.items() if each]
        return kind(params, **options)

    return make


def options_for(kind: type, setting: str) -> dict:
    """Weight decay and momentum: in the plain loop, or with every switch flipped."""
    if setting == "default":
        return {}
    parameters = inspect.signature(kind).parameters
    wanted = {"weight_decay": 0.02, "momentum": 0.8, "foreach": setting == "flags"}
    if setting == "flags":
        flags = {name: p.default for name, p in parameters.items() if type(p.default) is bool}
        wanted |= {name: not on for name, on in flags.items() if not name.startswith(_FORMS)}
    options: dict = {}
    for name in (name for name in wanted if name in parameters):
        if _takes_a_step(factory(kind, **options, **{name: wanted[name]})):
            options[name] = wanted[name]
    return options


def _takes_a_step(make) -> bool:
    params = [torch.nn.Parameter(torch.randn(4, 4)) for _ in range(2)]
    try:
        optimizer = make(params)
        getattr(optimizer, "train", lambda: None)()
        for p in params:
            p.grad = torch.randn(4, 4)
        optimizer.step()
    except Exception:
        return False
    return True


def survey(kind: type, settings=SETTINGS, steps: int = STEPS) -> Iterator[Result]:
    tried = []
    for setting in settings:
        options = options_for(kind, setting)
        if options in tried:
            continue
        tried.append(options)
        make = factory(kind, **options)
        try:
            yield Result(setting, ts.verify(make, steps=steps))
        except Exception as error:
            if any("truestep/fuse" in frame.filename for frame in inspect.trace(0)):
                raise
            yield Result(setting, error)


def kind_of_step(report) -> str:
    """What the last step's program holds, or why there is none."""
    if report.fused_fraction < 1:
        reason = report.reasons[-1] if report.reasons else "nothing is updated"
        return re.sub(r", for param_groups\S+| \(\S+\.py:\d+.*", "", reason)
    passes = max(tensor.passes for tensor in report._last_step.tensors)
    return "elementwise" if passes == 1 else f"reductions, {passes} passes"


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    if not result.ran:
        return "does not run"
    report = result.report
    if not report.ok:
        return f"**DIFFERS**: {report.difference}"
    if report.fused_steps in (0, report.steps):
        return "fused" if report.fused_steps else "original"
    return f"fused in {report.fused_steps} step{'s' * (report.fused_steps > 1)}"


def rewrite(page: Path, rows: list[str]) -> None:
    """Replace the page's rows of these classes."""
    new = {row.split("|")[1]: row for row in rows}
    lines = [new.get(f"{line}|".split("|")[1], line) for line in page.read_text().splitlines()]
    fused = sum(bool(re.match(r"\| `[\w.]+` \| fused \|", line)) for line in lines)
    page.write_text(re.sub(r"\d+(?= are fused in)", str(fused), "\n".join(lines)) + "\n")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--settings", default=",".join(SETTINGS))
    parser.add_argument("--packages", default=",".join(PACKAGES))
    parser.add_argument("--write", type=Path, metavar="PAGE")
    options = parser.parse_args(arguments)
    settings = options.settings.split(",")
    if options.write and (tuple(settings), options.steps) != (SETTINGS, STEPS):
        parser.error(f"the page is for {STEPS} steps at all settings")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    print(f"| class | {' | '.join(settings)} | its step |\n|---|{'---|' * len(settings)}---|")
    counts: Counter[str] = Counter()
    for name, kind in classes(options.packages.split(",")).items():
        if options.names and not any(name.endswith(n) or name.startswith(n) for n in options.names):
            continue
        results = {result.setting: result for result in survey(kind, settings, options.steps)}
        first = results[settings[0]]
        step = kind_of_step(first.report) if first.ran else "needs a special set-up"
        cells = " | ".join(_cell(results.get(setting)) for setting in settings)
        print(row := f"| `{name}` | {cells} | {step} |", flush=True)
        if options.write:
            rewrite(options.write, [row])
        counts["classes"] += 1
        counts["run"] += first.ran
        counts["fused"] += first.ran and first.report.fused_steps == options.steps
        counts["differ"] += any(each.ran and not each.report.ok for each in results.values())
    print(
        f"\n{counts['classes']} classes, of which {counts['run']} take plain steps. "
        f"{counts['fused']} are fused in each of {options.steps} steps at {settings[0]} settings. "
        f"{counts['differ']} differ from the unfused class at some setting."
    )
    return int(counts["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
