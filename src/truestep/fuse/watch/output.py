"""Our versions of `print`, `open` and logging, whose effects wait until the step is taken."""

import logging
import sys
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from truestep.fuse.recorder import Keywords
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import attributes, lending, operators
from truestep.fuse.watch.effects import outside_call
from truestep.fuse.watch.files import LaterFile
from truestep.fuse.watch.handlers import serves, serves_each
from truestep.fuse.watch.run import Run


@serves(print)
def _print(run: Run, /, *args: Any, **kwargs: Any) -> None:
    file = kwargs.get("file")
    file = attributes.get_attribute(run, "stdout", sys) if file is None else file
    if file is not None:
        texts = [str(operators.show(run, each)) for each in args]
        outside_call(run, print, texts, kwargs | {"file": file}, True)


@dataclass
class _Text:
    """What an object looked like when it was logged."""

    plain: str
    exact: str
    number: float | None

    def __float__(self) -> float:
        return float(self.number)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return self.plain

    def __repr__(self) -> str:
        return self.exact


def _log_later(run: Run, function: Any, args: Any, kwargs: Keywords) -> None:
    def as_now(value: Any) -> Any:
        if type(value) is dict:
            table = lending.lend(run, value, deeply=False)
            return run.shadow.fresh({key: as_now(item) for key, item in table.items()})
        if type(value) in PLAIN or isinstance(value, (logging.Logger, Number, Tensor, np.ndarray)):
            return value
        shown = operators.show(run, value)
        number = run.invoke(float, (value,)) if hasattr(type(value), "__float__") else None
        return _Text(str(shown), repr(shown), number)

    needs_stack = kwargs.get("exc_info") or kwargs.get("stack_info")
    outside_call(run, function, tuple(map(as_now, args)), kwargs, not needs_stack)


@serves(open)
def _open(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if "r" in mode or "+" in mode or (run.effects.performs and not run.recorder.has_branched):
        return outside_call(run, open, args, kwargs, False)
    file = run.shadow.fresh(LaterFile())
    outside_call(run, LaterFile.open, (file, *args), kwargs, True)
    return file


_LEVELS = ("debug", "info", "warning", "error", "critical")


def _level_of(function: Any) -> int:
    return getattr(logging, function.__name__.upper())


@serves(logging.Logger.log)
def _log_at(run: Run, logger: logging.Logger, level: int, *args: Any, **kwargs: Any) -> None:
    if logger.isEnabledFor(level):
        _log_later(run, logging.Logger.log, (logger, level, *args), kwargs)


@serves_each(*[getattr(logging, name) for name in (*_LEVELS, "log")])
def _log_to_root(function: Any, run: Run, *args: Any, **kwargs: Any) -> None:
    if function is logging.log or logging.root.isEnabledFor(_level_of(function)):
        _log_later(run, function, args, kwargs)


@serves_each(*[getattr(logging.Logger, name) for name in _LEVELS])
def _log(function: Any, run: Run, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    if logger.isEnabledFor(_level_of(function)):
        _log_later(run, function, (logger, *args), kwargs)
