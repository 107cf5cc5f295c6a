"""Finding the user's optimizer and its options from words on the command line."""

import argparse
import ast
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

import truestep as ts
from truestep.errors import TruestepError


def add_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "optimizer",
        nargs=None if required else "?",
        help="module.Class, file.py:Class, or module:function of the parameters; a file with one "
        "optimizer needs no name",
    )
    parser.add_argument(
        "options",
        nargs="*",
        type=option,
        metavar="NAME=VALUE",
        help="for the constructor: Python literals, dtypes such as torch.bfloat16, or words",
    )


def option(text: str) -> tuple[str, Any]:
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


def find(target: str) -> Any:
    """The class or function at "module.Class", "module:name", "file.py:name" or "file.py"."""
    if target in ts.optim.__all__:
        package = "torch" if hasattr(torch.optim, target) else "truestep"
        raise TruestepError(f"Give the module of {target} too, as in {package}.optim.{target}.")
    place, colon, name = target.rpartition(":")
    if not colon or not name.replace(".", "_").isidentifier():
        place, name = target, ""
        # Classes are capitalised and modules are not, which tells pkg.Lamb from pkg.lamb.
        if os.sep not in target and (dotted := re.fullmatch(r"(.+)\.([A-Z]\w*)", target)):
            place, name = dotted.groups()
    with reporting_errors(f"{place} could not be imported"):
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
def search_path() -> Iterator[None]:
    """An installed command does not look in the working folder, as `python -m` does."""
    before = list(sys.path)
    sys.path.insert(0, os.getcwd())
    try:
        yield
    finally:
        sys.path[:] = before


@contextmanager
def reporting_errors(what: str) -> Iterator[None]:
    """Turn what the user's code raises into status 2. Its `sys.exit(0)` would mean "the same"."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise TruestepError(f"{what}: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """The error, with the line that raised it unless that is ours or the import system's."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_theirs = package != "truestep" and package not in sys.stdlib_module_names
    where = f" ({frame.f_code.co_filename}:{line})" if is_theirs else ""
    return f"{type(error).__name__}: {error}{where}"
