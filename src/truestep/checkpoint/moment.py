"""Whether this is a moment to save: no step and no load has left the run half changed.

truestep's own steps hold signal handlers back, and keep a record when they fail. The step of a
plain optimizer does neither, so it is looked for on the stack and in the exception being handled.
"""

import inspect
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import zip_longest
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from truestep.average import refuse_if_applied
from truestep.checkpoint.inner import inner_optimizers
from truestep.checkpoint.run import kind_of
from truestep.checkpoint.storage.nested import path_text, tensors_in
from truestep.engine import stepper_of, why_not_whole
from truestep.errors import TruestepError, warn
from truestep.ranks import Rendezvous, digest
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.memory_layout import version_or_zero
from truestep.torch_internals.step_hooks import hooked_optimizer

Lines = list[tuple[str, int]]  # of a call stack, each with the name of its function

_is_loading = ContextVar("is_loading", default=False)


@contextmanager
def loading() -> Iterator[None]:
    """Mark a load as under way, so that a handler run by a second Ctrl-C cannot save inside it."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def require_whole(objects: Mapping[str, Any]) -> None:
    if _is_loading.get():
        raise TruestepError(
            "Nothing was saved, because this call has interrupted a ts.load, and the run is not "
            "yet restored. The checkpoint that is being loaded still stands."
        )
    if doubt := why_not_whole(tensor for _, tensor in _tensors(objects)):
        raise TruestepError(
            f"Nothing was saved, because {doubt}. Resume from the last checkpoint, or save once a "
            "whole step has been taken."
        )
    optimizers = {key: obj for key, obj in objects.items() if kind_of(obj) == "optimizer"}
    try:  # A model alone may be an export of the averages, even in a handler.
        refuse_if_applied((t for _, t in _tensors(optimizers)), "save a run from a signal handler")
    except TruestepError:
        if _interrupted_frames():
            raise
    is_in_step = any(_is_step(frame) or hooked_optimizer(frame) for frame in _stack())
    if is_in_step and (doubt := _doubt(_interrupted_frames(), objects)):
        raise TruestepError(
            f"Nothing was saved, because a signal has interrupted {doubt}. Have the handler set a "
            "flag, and save after the step; or use ts.optim or ts.fuse, whose steps finish first."
        )
    _warn_of_failed_step(objects)


def _warn_of_failed_step(objects: Mapping[str, Any]) -> None:
    error, seen = sys.exc_info()[1], set()
    while error is not None and error not in seen:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if doubt := _doubt(frames, objects):
            warn(f"A {type(error).__name__} has stopped {doubt}. It is saved as it is.")
            return
        seen.add(error)
        error = error.__context__


def place_of_signal() -> Lines:
    """What the running handler has interrupted; empty outside of one. Call it before a hold."""
    codes = set()
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        function = handler.func if isinstance(handler, partial) else handler
        codes |= {getattr(f, "__code__", None) for f in (function, type(function).__call__)}
    stack = _stack()
    for depth, frame in enumerate(stack):
        # The training loop may call the same function, but would not pass it a frame.
        if frame.f_code in codes and any(isinstance(x, FrameType) for x in _arguments(frame)):
            return [(each.f_code.co_name, each.f_lineno) for each in stack[depth + 1 :]]
    return []


def require_same_step(rendezvous: Rendezvous, objects: Mapping[str, Any], place: Lines) -> None:
    """Collective. Refuse a handler's save if only some ranks may have stepped their DTensors.

    Version counters miss foreach operations and writes to `.data`. So where nothing counts the
    steps, the ranks must be at one place, or none may be between a backward pass and its step.
    """
    shards = [t for _, t in _tensors(objects) if is_dtensor(t) and t.requires_grad]
    optimizers = [obj for obj in objects.values() if kind_of(obj) == "optimizer"]
    marks: list[Any] = [each.steps_begun for each in map(stepper_of, optimizers) if each]
    if not optimizers or not all(map(_counts_steps, optimizers)):
        is_due = any(t.grad is not None for t in shards) or "backward" in dict(place)
        marks += [*map(version_or_zero, shards), is_due and place]
    own = digest(marks) if shards else 0
    ranks = rendezvous.exchange([bool(place), own], list)
    if any(is_handler for is_handler, _ in ranks) and any(mark != own for _, mark in ranks):
        raise TruestepError(
            "Nothing was saved, because the signal may have reached one rank before it stepped its "
            "shards, and another after. Have the handler set a flag, and save between two steps."
        )


def _arguments(frame: FrameType) -> list[Any]:
    names = inspect.getargvalues(frame)
    rest = names.locals.get(names.varargs or "")
    return [*map(names.locals.get, names.args), *(rest if isinstance(rest, tuple) else ())]


def _counts_steps(optimizer: Any) -> bool:
    """A `step` in the state will do, because `replicas` compares it across the ranks."""
    return stepper_of(optimizer) is not None or any(
        isinstance(part, Mapping) and "step" in part
        for each in (optimizer, *inner_optimizers(optimizer).values())
        for part in (*each.param_groups, *_states(each))
    )


def _states(optimizer: Any) -> list[Any]:
    state = getattr(optimizer, "state", None)
    return list(state.values()) if isinstance(state, Mapping) else []


def _stack() -> list[FrameType]:
    """The frames of the call stack, without this call's own, which would make a reference cycle."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]


def _interrupted_frames() -> list[FrameType]:
    """What the running signal handler has interrupted, outermost first, if this is in one."""
    stack = _stack()[1:]
    for depth, frame in enumerate(stack):
        # A handler is the one function that is called with its caller's frame.
        if frame.f_back and any(argument is frame.f_back for argument in _arguments(frame)):
            return stack[:depth:-1]
    return []


def _is_step(frame: FrameType) -> bool:
    return frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), Optimizer)


def _doubt(frames: list[FrameType], objects: Mapping[str, Any]) -> str:
    """Describe a plain optimizer's step among these frames that may have half changed the run."""
    for frame, callee in zip_longest(frames, frames[1:]):
        if not _is_step(frame) or stepper_of(optimizer := frame.f_locals["self"]):
            continue
        # Except for LBFGS, torch's own steps call the closure before they change anything.
        if (
            callee
            and _is_torchs(frame)
            and not (_is_torchs(callee) or isinstance(optimizer, LBFGS))
        ):
            continue
        stepped = {_memory(p) for group in optimizer.param_groups for p in group["params"]}
        for name, tensor in _tensors(objects):
            if _memory(tensor) in stepped:
                return f"a step of {type(optimizer).__name__}, so {name} may be half updated"
    # An attached average is updated by a hook, which runs when the step itself has returned.
    around = [] if any(map(_is_step, frames)) else frames
    for optimizer in filter(None, map(hooked_optimizer, around)):
        for key, obj in objects.items() if stepper_of(optimizer) is None else ():
            if kind_of(obj) == "average" and obj._checkpoint_optimizer() is optimizer:
                return f"a step of {type(optimizer).__name__}, so {key!r} may be a step behind"
    return ""


def _is_torchs(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("torch."))


def _memory(tensor: Tensor) -> int:
    return storage_id(tensor) or id(tensor)


def _tensors(objects: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for key, obj in objects.items():
        match kind_of(obj):
            case "module":
                yield from ((f"{key}/{name}", p) for name, p in obj.named_parameters())
            case "optimizer":
                held = [[g["params"] for g in obj.param_groups], *_states(obj)]
                yield from ((repr(key), tensor) for _, tensor in tensors_in(held))
            case "value":
                with suppress(RecursionError):  # The save explains what is wrong with such a value.
                    yield from ((path_text(path), t) for path, t in tensors_in(obj, (key,)))
