"""Calls that no shadow can hold back, which must happen exactly once however often a step is run.

Output waits until the step is taken. Any other such call is a reason to run the original step. If
the kernels are required, the first run on all parameters makes it, and later ones get its result.
"""

import inspect
import sys
import threading
import types
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from logging import Logger
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from truestep.fuse.errors import CARRIES, CAUGHT_EFFECT, EFFECT, EFFECT_IN_LOOP, Restart, Stop
from truestep.fuse.recorder import Keywords
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import attributes, calling, lending, operators
from truestep.fuse.watch.files import LaterFile
from truestep.fuse.watch.rewriting import catches_errors
from truestep.fuse.watch.run import Run
from truestep.torch_internals.modes import unobserved

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__  # all on one line


Frame = tuple[types.CodeType, int, dict[str, Any]]  # its code, line and globals


class Deferred(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: Keywords
    frames: tuple[Frame, ...]  # the step's that have led to the call, innermost first

    @property
    def verb(self) -> str:
        if getattr(self.function, "__module__", None) == "logging":
            return "logs"
        return {"print": "prints", "warn": "warns"}.get(self.function.__name__, "writes")

    def __call__(self) -> Any:
        """From frames like the step's own, which a warning or a log record names."""
        call = self.function, self.args, self.kwargs
        for code, line, namespace in self.frames:
            relay = _RELAY.replace(
                co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=line
            )
            call = types.FunctionType(relay, namespace), call, {}
        return call[0](*call[1])


class Effects:
    """Serves all runs of one step. Leave `locks` once the step is taken, or is given up."""

    def __init__(self, may_perform: bool) -> None:
        self.may_perform = may_perform
        self.performs = False  # whether a call has been met that cannot wait
        self.is_rehearsing = False  # whether a sample may have effects, which nobody will apply
        self.performed: list[tuple[Any, Any, Exception | None]] = []  # site, result and error
        self.times: list[Any] = []
        self.locks = ExitStack()
        self._held: set[Any] = set()

    def release(self) -> None:
        self.locks.close()
        self._held.clear()

    def hold(self, manager: Any) -> Any:
        """A lock is kept until the step's changes are made. The context to use in its place."""
        if type(manager) not in _LOCKS:
            return None
        if manager not in self._held:
            self.locks.enter_context(manager)
            self._held.add(manager)
        return nullcontext(True)


def steps_frames() -> list[Frame]:
    """Those of the step's own functions that are running, innermost first."""
    found: list[Any] = []
    frame: Any = sys._getframe()
    while frame.f_code is not Run.call.__code__:
        if not frame.f_globals.get("__name__", "").startswith("truestep.fuse.watch"):
            found.append((frame.f_code, frame.f_lineno or 0, frame.f_globals))
        if (frame := frame.f_back) is None:
            break
    return found or [(_RELAY, 0, {})]


def outside_call(run: Run, function: Any, args: Any, kwargs: Keywords, can_wait: bool) -> Any:
    effects, recorder = run.effects, run.recorder
    if recorder.failure is not None:  # the run is being left
        raise Stop
    frames = steps_frames()
    options = {name: lending.frozen(run, value) for name, value in kwargs.items()}
    given = tuple([lending.frozen(run, each) for each in args])
    call = Deferred(function, given, options, tuple(frames))
    reason = EFFECT
    may_raise = can_wait and call.verb in ("writes", "warns")
    if may_raise and (run.suppressing or any(catches_errors(code) for code, _, _ in frames)):
        can_wait, reason = False, CAUGHT_EFFECT
    if can_wait and (recorder.has_branched or not effects.performs):
        if run.loops.turn and not effects.is_rehearsing:
            run.loops.pay(EFFECT_IN_LOOP)
        run.deferred.append(call)
        return None
    reason = reason.format(getattr(function, "__name__", type(function).__name__))
    if recorder.has_branched or not effects.may_perform:
        recorder.stop(reason)
    if run.loops.turn or not effects.is_rehearsing or run.performed == len(effects.performed):
        run.loops.pay(reason)
    if not effects.performs:
        effects.performs = True
        recorder.stop(reason, Restart)
    if getattr(function, "__name__", "") in ("save", "dump") and args:
        call = call._replace(args=(lending.as_changed(run, given[0]), *given[1:]))
    if run.performed == len(effects.performed):
        lending.refuse_changed(run, operands := [*call.args, *options.values()])
        if any(map(inspect.isroutine, operands)) and run.shadow.changed_ids():
            recorder.stop(reason)  # a callback would not see the step's changes
    return _perform(run, call, reason)


def _perform(run: Run, call: Deferred, reason: str) -> Any:
    performed, site = run.effects.performed, call.frames[0][:2]
    if run.performed == len(performed):
        before = repr([x for x in call.args if type(x) in (list, dict, set)])
        try:
            with unobserved():
                performed.append((site, call(), None))
        except Exception as error:
            performed.append((site, None, error))
        if before != repr([x for x in call.args if type(x) in (list, dict, set)]):
            run.recorder.stop(reason)
    known, result, failure = performed[run.performed]
    run.performed += 1
    if known != site:
        run.recorder.stop(reason)
    if failure is not None:
        raise failure
    return result


def print_later(run: Run, args: Any, kwargs: Keywords) -> None:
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


def log_later(run: Run, function: Any, args: Any, kwargs: Keywords) -> None:
    def as_now(value: Any) -> Any:
        if type(value) is dict:
            table = lending.lend(run, value, deeply=False)
            return run.shadow.fresh({key: as_now(item) for key, item in table.items()})
        if type(value) in PLAIN or isinstance(value, (Logger, Number, Tensor, np.ndarray)):
            return value
        shown = operators.show(run, value)
        number = calling.invoke(run, float, (value,)) if hasattr(type(value), "__float__") else None
        return _Text(str(shown), repr(shown), number)

    needs_stack = kwargs.get("exc_info") or kwargs.get("stack_info")
    outside_call(run, function, tuple(map(as_now, args)), kwargs, not needs_stack)


def open_later(run: Run, args: Any, kwargs: Keywords) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if "r" in mode or "+" in mode or (run.effects.performs and not run.recorder.has_branched):
        return outside_call(run, open, args, kwargs, False)
    file = run.shadow.fresh(LaterFile())
    outside_call(run, LaterFile.open, (file, *args), kwargs, True)
    return file


def read_clock(run: Run, function: Any, args: Any, kwargs: Keywords) -> Any:
    """All runs of a step get the same times."""
    if run.loops.turn:
        run.loops.pay(CARRIES)
    times = run.effects.times
    run.timed += 1
    if run.timed > len(times):
        times.append(None)
    if times[run.timed - 1] is None or times[run.timed - 1][0] != function:
        times[run.timed - 1] = function, calling.call_purely(run, function, args, kwargs)
    return times[run.timed - 1][1]
