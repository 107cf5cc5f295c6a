"""How a recording ends early, and at which line of the optimizer's source it did."""

import inspect
import linecache
import os
import sysconfig
from collections.abc import Callable
from types import FrameType

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SANDBOX = os.path.join(os.path.dirname(__file__), "sandbox.py")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_paths()["stdlib"]

BETWEEN_PARAMETERS = "one parameter's update depends on another's data"
WITH_AUTOGRAD = "it computes with autograd on; step under torch.no_grad()"


class Stop(BaseException):
    """Unwinds the step. It is no `Exception`, so that the step's own handlers let it through."""


class Pause(BaseException):
    """The same, raised in place of a call of the closure."""


class Paused(Exception):
    """The step has called its closure, and the run has been undone."""

    def __init__(self, at_start: bool) -> None:
        self.at_start = at_start  # whether the step had yet to look at or change anything


class Restart(Exception):
    """The recording has learnt something about the step, and must start over."""


class Unfusable(Exception):
    """The recording was abandoned, and has left no trace."""

    def __init__(self, reason: str, line: str = "", parameter: torch.Tensor | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.line = line  # "file:number: text"
        self.parameter = parameter  # where one in particular is the cause


class NeedsRealParameters(Unfusable):
    """The step may only have failed because it met stand-ins in place of its parameters."""


class StepRaised(NeedsRealParameters):
    """The original step raises `__cause__` too: no guess about the data has led there."""


class Unrepeatable(Unfusable):
    """Each further recording would disturb the step further."""


def optimizers_frame() -> FrameType | None:
    """The innermost frame of the optimizer's own code."""
    frame = inspect.currentframe()
    while frame is not None and not _is_optimizers(frame):
        frame = None if frame.f_code.co_filename == _SANDBOX else frame.f_back
    return frame


def current_line() -> str:
    frame = optimizers_frame()
    return "" if frame is None else _line(frame.f_code.co_filename, frame.f_lineno)


def line_of_error(error: BaseException) -> str:
    line, trace = "", error.__traceback__
    while trace is not None:
        if _is_optimizers(trace.tb_frame):
            line = _line(trace.tb_frame.f_code.co_filename, trace.tb_lineno)
        trace = trace.tb_next
    return line


def line_of_function(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return ""
    number = code.co_firstlineno
    while linecache.getline(code.co_filename, number).lstrip().startswith("@"):
        number += 1
    return _line(code.co_filename, number)


def _is_optimizers(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith(_TORCH):
        return file.startswith(_TORCH + "optim") and os.path.basename(file) != "optimizer.py"
    return not file.startswith(_OURS) and os.path.dirname(file) != _STANDARD


def _line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}:{number}: {text}" if text else f"{file}:{number}"
