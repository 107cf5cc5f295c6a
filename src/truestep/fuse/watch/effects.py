"""Calls that no shadow can hold back, which must happen exactly once however often a step is run.

Output waits until the step is taken. Any other such call is a reason to run the original step. If
the kernels are required, the first run on all parameters makes it, and later ones get its result.
"""

import inspect
import sys
from typing import Any

from truestep.fuse.errors import EFFECT_IN_LOOP, Reason, Restart, Stop
from truestep.fuse.recorder import Keywords
from truestep.fuse.watch import lending
from truestep.fuse.watch.deferred import RELAY, Deferred, Frame
from truestep.fuse.watch.members import is_hook
from truestep.fuse.watch.reasons import CAUGHT_EFFECT, EFFECT
from truestep.fuse.watch.rewriting import catches_errors
from truestep.fuse.watch.run import Run
from truestep.torch_internals.modes import unobserved


def _steps_frames() -> list[Frame]:
    """The frames of the step's own functions, innermost first."""
    found: list[Any] = []
    frame: Any = sys._getframe()
    while frame.f_code is not Run.call.__code__:
        if not is_hook(frame):
            found.append((frame.f_code, frame.f_lineno or 0, frame.f_globals))
        if (frame := frame.f_back) is None:
            break
    return found or [(RELAY, 0, {})]


def outside_call(
    run: Run, function: Any, args: Any, kwargs: Keywords, can_wait: bool, reason: Reason = EFFECT
) -> Any:
    effects, recorder = run.effects, run.recorder
    if recorder.failure is not None:  # the run is being left
        raise Stop
    frames = _steps_frames()
    options = {name: lending.frozen(run, value) for name, value in kwargs.items()}
    given = tuple([lending.frozen(run, each) for each in args])
    call = Deferred(function, given, options, tuple(frames))
    may_raise = can_wait and call.verb in ("writes", "warns")
    if may_raise and (run.suppressing or any(catches_errors(code) for code, _, _ in frames)):
        can_wait, reason = False, CAUGHT_EFFECT
    if can_wait and (recorder.has_branched or not effects.performs):
        if run.loops.turn and not effects.is_rehearsing:
            run.loops.pay(EFFECT_IN_LOOP)
        run.deferred.append(call)
        return None
    reason = reason.naming(getattr(function, "__name__", type(function).__name__))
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
