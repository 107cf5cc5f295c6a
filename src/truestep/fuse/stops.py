"""How a recording ends early, and where in the optimizer's source it did."""

import inspect
import linecache
import os
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STAGE = os.path.join(os.path.dirname(__file__), "stage.py")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_paths()["stdlib"]

BETWEEN_PARAMETERS = "one parameter's update depends on another's data"
WITH_AUTOGRAD = "it computes with autograd on; step under torch.no_grad()"


class Stop(BaseException):
    """Ends a recording. It is no `Exception`, so that the step's own handlers let it through."""


class Obstacle(NamedTuple):
    """Why a step cannot be fused."""

    reason: str
    line: str = ""  # "file:number: text"

    def __str__(self) -> str:
        return f"{self.reason} ({self.line})" if self.line else self.reason


class Unfusable(Exception):
    """The recording was abandoned, and has left no trace."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason, line)

    @property
    def obstacle(self) -> Obstacle:
        return Obstacle(*self.args)


class Unlike(Unfusable):
    """The step may only have failed because it met stand-ins in place of its parameters."""


class Raised(Unlike):
    """The step raised `__cause__`, and nothing speculative had been recorded by then."""


class Unrepeatable(Unfusable):
    """Each further recording would disturb the step further."""


class Again(Exception):
    """The recording has learnt something about the step, and must start over."""


def is_the_optimizers(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith(_TORCH):
        return file.startswith(_TORCH + "optim") and os.path.basename(file) != "optimizer.py"
    return not file.startswith(_OURS) and os.path.dirname(file) != _STANDARD


def callers_frame() -> FrameType | None:
    """The innermost frame of the optimizer's own code."""
    frame = inspect.currentframe()
    while frame is not None and not is_the_optimizers(frame):
        frame = None if frame.f_code.co_filename == _STAGE else frame.f_back
    return frame


def current_line() -> str:
    frame = callers_frame()
    return "" if frame is None else _line(frame.f_code.co_filename, frame.f_lineno)


def line_of_error(error: BaseException) -> str:
    line, trace = "", error.__traceback__
    while trace is not None:
        if is_the_optimizers(trace.tb_frame):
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


def _line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}:{number}: {text}" if text else f"{file}:{number}"
