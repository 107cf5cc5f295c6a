"""How a recording ends early, and at which line of the optimizer's source it did."""

import linecache
import os
import sys
import sysconfig
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SANDBOX = os.path.join(os.path.dirname(__file__), "sandbox.py")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_paths()["stdlib"]

Place = tuple[str, int] | None  # a file and a line's number
Site = tuple[int, int]  # one instruction: the id of its code, and its offset


class Reason(str):
    """Why a step pays or falls back, and how to avoid that. `watch/reasons.py` has more."""

    advice: str
    may_follow_a_branch: bool  # whether it can go away once a branch's outcome is assumed

    def __new__(cls, text: str, advice: str = "", may_follow_a_branch: bool = False) -> "Reason":
        reason = super().__new__(cls, text)
        reason.advice, reason.may_follow_a_branch = advice, may_follow_a_branch
        return reason

    def naming(self, name: object) -> "Reason":
        """With a name in the place of `{}`."""
        return Reason(self.format(name), self.advice, self.may_follow_a_branch)


BETWEEN_PARAMETERS = Reason(
    "what it computes from one parameter depends on another's data",
    "let the parameters meet only in totals, such as a sum of their norms",
)
NEEDS_NUMBER = Reason(
    "it needs a number from the data in plain Python",
    "use torch's or math's functions on it, or use only a total, after the loop",
)
LEAK = Reason(
    "it keeps or returns a parameter's data outside of that parameter's state",
    "keep it in state[p], and read it from there after the step",
)
SHARED_BRANCH = Reason(
    "a branch on one parameter's data changes what all of them share",
    "add up the numbers in the loop, and branch on their total after it",
)
MID_STEP = "it calls its closure in the middle of the step, or more than once"
WITH_AUTOGRAD = "it computes with autograd on; step under torch.no_grad()"
RANDOM = "it draws random numbers"
COLLECTIVE = "it calls a collective"

# Why a kernel, which sums in another order than torch, would not give the same result.
CHANGE_OF_TOTAL = "it takes a total's change since the last step, which magnifies rounding errors"
BY_DOT_PRODUCT = "it divides by a dot product in float64, which magnifies rounding errors"

# Why a sample of the parameters cannot stand for all of them.
BY_GROUP_OR_ATTRIBUTE = (
    "give such parameters a group of their own, or mark them with an attribute such as p.scale"
)
POSITION = Reason("it tells parameters apart by their position", BY_GROUP_OR_ATTRIBUTE)
KEEPS_LIST = Reason(
    "it stores or returns a collection with an item for each parameter",
    "keep each parameter's item in state[p]",
)
FROM_OUTSIDE = Reason(
    "it uses a parameter that it did not take from param_groups",
    "loop over param_groups at each step",
)
NEIGHBOUR = Reason(
    "it tells parameters apart, by reaching for one outside of its turn in the loop",
    BY_GROUP_OR_ATTRIBUTE,
    may_follow_a_branch=True,
)
CARRIES = Reason(
    "it tells parameters apart, by carrying a value from one to the next",
    "change shared values before or after the loop, and keep counters in state[p]",
    may_follow_a_branch=True,
)
LEAVES_EARLY = Reason(
    "it tells parameters apart, by leaving a loop over them early",
    "decide in a loop of its own, before the updates, or use continue",
    may_follow_a_branch=True,
)
EFFECT_IN_LOOP = Reason(
    "it prints, warns, logs or has another side effect inside a loop over the parameters",
    "do that once, before or after the loop",
    may_follow_a_branch=True,
)
COUPLED = Reason(
    f"{BETWEEN_PARAMETERS}, through a branch",
    "use torch.where in place of the branch, or pass skip_nonfinite=True to ts.fuse",
    may_follow_a_branch=True,
)


def advice_for(reason: str) -> str:
    return reason.advice if isinstance(reason, Reason) else "rewrite that part of the step"


class Stop(BaseException):
    """Unwinds the step. It is no `Exception`, so that the step's own handlers let it through."""


class Pause(BaseException):
    """The same, raised in place of a call of the closure."""


class Paused(Exception):
    """The step has called its closure, which ends the run."""

    def __init__(self, at_start: bool, reads: Any = None, line: str = "") -> None:
        self.line = line  # of the call
        self.reads = reads  # its `EarlyReads`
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
    """A sample will not do. The step pays: it is recorded on all parameters, or runs as it is."""


class NotWorthPaying(Unfusable):
    """A full recording would do, but the tensors are so small that the original step is quicker."""


class NeedsValues(Unfusable):
    """Recording every path will not do, but a recording that measures each number as it goes."""


class Unexpected(NeedsRealParameters):
    """The data takes a branch that all parameters were assumed to leave alone."""

    def __init__(self, is_unanimous: bool) -> None:
        super().__init__(COUPLED)
        self.is_unanimous = is_unanimous  # whether all parameters take it


class Question(NeedsRealParameters):
    """The step needs a total whose terms depend on branches, which must be recorded first."""


class RaisedOnGuess(NeedsRealParameters):
    """The step has raised on a path or a number that the real data may not give."""


class StepRaised(NeedsRealParameters):
    """The original step raises `__cause__` too: no guess about the data has led there."""


class Obstacle(NamedTuple):
    """An `Unfusable` to keep for a while. The error itself would keep the run's tensors alive."""

    kind: type[Unfusable]
    reason: str
    line: str
    parameter: torch.Tensor | None = None
    cause: BaseException | None = None
    # The reason and the line to report, if the step would pay even without its guards.
    root: tuple[str, str] | None = None

    @classmethod
    def of(cls, error: Unfusable) -> "Obstacle":
        cause = error.__cause__ if isinstance(error, StepRaised) else None
        return cls(type(error), error.reason, error.line, error.parameter, cause)

    def error(self) -> Unfusable:
        error = self.kind(self.reason, self.line, self.parameter)
        error.__cause__ = self.cause
        return error

    @property
    def blamed(self) -> tuple[str, str]:
        return self.root or (self.reason, self.line)

    @property
    def needs_values(self) -> bool:
        return self.kind is NeedsValues or self.reason == BETWEEN_PARAMETERS

    @property
    def may_be_a_wrong_guess(self) -> bool:
        """Whether the run may have failed only because its data was not real."""
        return self.kind is RaisedOnGuess or self.reason == COUPLED


def refusal(error: Exception) -> Unfusable:
    """The engine's sentence about a tensor, as a reason."""
    return Unfusable(str(error)[0].lower() + str(error)[1:].rstrip("."))


def optimizers_frame() -> FrameType | None:
    """The innermost frame of the optimizer's own code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_optimizers(file := frame.f_code.co_filename):
        frame = None if file == _SANDBOX else frame.f_back
    return frame


def current_site() -> Site:
    frame = optimizers_frame()
    return (0, 0) if frame is None else (id(frame.f_code), frame.f_lasti)


def current_place() -> Place:
    frame = optimizers_frame()
    return (
        None
        if frame is None
        else (frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)
    )


def line_at(place: Place) -> str:
    return "" if place is None else _line(*place)


def line_of_error(error: BaseException) -> str:
    line, trace = "", error.__traceback__
    while trace is not None:
        if _is_optimizers(trace.tb_frame.f_code.co_filename):
            line = _line(trace.tb_frame.f_code.co_filename, trace.tb_lineno or 0)
        trace = trace.tb_next
    return line


@cache
def _is_optimizers(file: str) -> bool:
    if file.startswith(_TORCH):
        return file.startswith(_TORCH + "optim") and os.path.basename(file) != "optimizer.py"
    is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
    return not (file.startswith(_OURS) or is_standard)


def _line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}:{number}: {text}" if text else f"{file}:{number}"
