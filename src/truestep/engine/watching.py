"""Following `optimizer.step` to its end, however it has been wrapped, overridden or replaced.

Clipping happens inside our own step, and an EMA updates there or in a step hook. That is enough
only while nothing else stands between the caller and that step. So the class of an optimizer with
either gets a descriptor as its `step`, in the way that torch gives it the wrapper that calls hooks.
The descriptor finds what Python would. If that is someone else's code, it puts a `Watch` around it.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep import signals
from truestep.engine.layout import PLAIN_TYPES
from truestep.engine.optimizers import around_closures
from truestep.engine.stepper import stepper_of
from truestep.errors import TruestepError
from truestep.torch_internals import step_hooks
from truestep.torch_internals.distributed import local_part
from truestep.torch_internals.dynamo import not_compiled
from truestep.torch_internals.memory_layout import version_of

Function = TypeVar("Function", bound=Callable[..., Any])

_SAMPLED_TENSORS = _SAMPLED_ELEMENTS = 32

# Functions are marked here, since `functools.wraps` would copy an attribute to any wrapper.
_own_steps: "weakref.WeakSet[Any]" = weakref.WeakSet()
_forwarders: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Each function that `_watched` has made, with the id of the optimizer class that it was made for.
_watching_for: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def own_step(step: Function) -> Function:
    """Marks a `step` that makes a `Step`, and changes no weight after that has run."""
    _own_steps.add(step)
    return step


def forwarding(step: Function) -> Function:
    """Marks a wrapper that calls its `__wrapped__` once, and changes no weight itself."""
    _forwarders.add(step)
    return step


def is_own_step(step: Any) -> bool:
    inner = _inside_forwarders(step)
    return _is_in(_own_steps, _inside_forwarders(step_hooks.without_hook_calls(inner) or inner))


def takes_own_step(optimizer: Optimizer) -> bool:
    """Whether `optimizer.step()` runs our step, with no one else's code around it."""
    step = _inside_forwarders(optimizer.step)
    while (inner := _inside_forwarders(unwatched(step))) is not step:
        step = inner
    return is_own_step(step)


def unwatched(step: Any) -> Any:
    """The function that `optimizer.step` stood for, if it was given with a `Watch` around it."""
    return getattr(step, "__wrapped__", step) if _is_in(_watching_for, step) else step


class Follower(Protocol):
    """What has to happen after each step: an attached EMA."""

    def follows_a_hook(self) -> bool:
        """Whether someone else's post-hook has its turn first."""

    def open(self) -> None:
        """A watched call begins. It may refuse."""

    def close(self, has_stepped: bool) -> None:
        """It has ended, and has taken a step whether or not the follower was told of one."""


class Watch:
    """What an optimizer keeps as `_truestep_watch`. A copy has no followers."""

    def __init__(self) -> None:
        self.followers: list[Follower] = []
        self.is_open = False
        self.is_last = False  # whether the end of the open call is later than its post-hooks
        self.hooked_steps = 0  # counted by the followers of an optimizer that is not ours
        self._delegating: object = None  # the code that was last seen to call the real step
        self._nature: tuple[Any, ...] = (None,)  # the last step function, and what it is like
        self._own: tuple[Any, bool] = None, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()

    def is_own(self, step: Any) -> bool:
        """`is_own_step`, which is asked of the same function at every step."""
        if step is not self._own[0]:
            self._own = step, is_own_step(step)
        return self._own[1]

    def is_needed(self, optimizer: Optimizer, step: Any) -> bool:
        stepper = stepper_of(optimizer)
        if not (self.followers or (stepper and stepper.needs_norm)):
            return False
        function = step.__func__ if isinstance(step, MethodType) else step
        if function is not self._nature[0]:
            inner = _inside_forwarders(function)
            watched = _watching_for[inner] if _is_in(_watching_for, inner) else None
            has_hooks = bool(step_hooks.without_hook_calls(inner))
            self._nature = function, watched, is_own_step(inner), has_hooks
        _, watched, is_own, has_hooks = self._nature
        if watched == id(type(optimizer)):
            return False
        if stepper is not None and not is_own:
            return True
        if not has_hooks:
            return bool(self.followers)
        return stepper is not None and any(each.follows_a_hook() for each in self.followers)

    @not_compiled
    def call(self, optimizer: Optimizer, step: Any, args: Any, kwargs: Any) -> Any:
        stepper, function = stepper_of(optimizer), _inside_forwarders(step)
        code = getattr(function, "__code__", type(function))
        runs_hooks = step_hooks.without_hook_calls(function)
        code = getattr(runs_hooks, "__code__", code)
        is_seen = stepper is not None or step_hooks.runs_hooks(optimizer)
        weights = _Weights(optimizer, code is not self._delegating) if is_seen else None
        steps = stepper.steps_begun if stepper else self.hooked_steps
        # A handler must not find the weights of this step beside the averages of the one before.
        holds = stepper is not None and bool(self.followers)
        if holds:
            args, kwargs = around_closures(args, kwargs, signals.released)
        with signals.held() if holds else nullcontext():
            for follower in self.followers:
                follower.open()
            try:
                self.is_open, self.is_last = True, not runs_hooks
                result = step(*args, **kwargs)
            finally:
                self.is_open = self.is_last = False
            delegated = steps != (stepper.steps_begun if stepper else self.hooked_steps)
            bypassed = not delegated and weights is not None and weights.have_changed()
            if delegated:
                self._delegating = code
            for follower in list(self.followers):
                follower.close(bypassed or not is_seen)
        if bypassed and stepper is not None and stepper.needs_norm:
            raise TruestepError(
                f"The step of this {type(optimizer).__name__} has been replaced by "
                f"{getattr(code, 'co_name', None) or code.__name__}, which changed the weights "
                "without calling it. So this step was taken without clip_grad_norm and "
                "skip_nonfinite. Call the optimizer's own step from the new one, or leave out "
                "those options and call torch.nn.utils.clip_grad_norm_."
            )
        return result


def watch(optimizer: Optimizer) -> Watch:
    """Watch an optimizer's steps from now on."""
    if not is_watched(optimizer):
        kind: Any = type(optimizer)
        type.__setattr__(kind, "step", StepAttribute(kind, vars(kind).get("step")))
    if "_truestep_watch" not in vars(optimizer):
        vars(optimizer).update({"_truestep_watch": Watch()})
    found: Watch = vars(optimizer)["_truestep_watch"]
    return found


def keep_watching(optimizer: Optimizer) -> None:
    """After a change of its class or its options: watch it, if it clips or has been watched."""
    stepper = vars(optimizer).get("_truestep")  # which a framework's proxy does not have itself
    if (stepper and stepper.needs_norm) or "_truestep_watch" in vars(optimizer):
        watch(optimizer)


def is_watched(optimizer: Optimizer) -> bool:
    return type(vars(type(optimizer)).get("step")) is StepAttribute


class StepAttribute:
    """A class's `step`: its own function, or else the one that it inherits."""

    def __init__(self, owner: type, function: Any) -> None:
        self._owner, self._function = owner, function

    def __get__(self, optimizer: Any, kind: Any = None) -> Any:
        if optimizer is None or not self._is_first_for(kind):  # `Class.step` or `super().step`
            return self._of_class(optimizer, kind)
        attributes = vars(optimizer)
        step = attributes["step"] if "step" in attributes else self._of_class(optimizer, kind)
        found = attributes.get("_truestep_watch")
        if found is None or found.is_open or not found.is_needed(optimizer, step):
            return step
        return MethodType(_watched(optimizer, step), optimizer)

    def __set__(self, optimizer: Any, step: Any) -> None:
        vars(optimizer)["step"] = step

    def __delete__(self, optimizer: Any) -> None:
        if vars(optimizer).pop("step", self) is self:
            raise AttributeError("step")

    def _is_first_for(self, kind: type) -> bool:
        for each in kind.__mro__:
            if "step" in vars(each):
                return each is self._owner
        return False

    def _of_class(self, optimizer: Any, kind: type) -> Any:
        if self._function is None:
            return super(self._owner, kind if optimizer is None else optimizer).step  # type: ignore[arg-type]
        if hasattr(self._function, "__get__"):
            return self._function.__get__(optimizer, kind)
        return self._function


def _watched(optimizer: Optimizer, step: Any) -> Callable[..., Any]:
    """A function that does not hold the optimizer, since a scheduler stores it there."""
    is_method = isinstance(step, MethodType) and step.__self__ is optimizer
    function, kind = step.__func__ if is_method else step, type(optimizer)

    def watched_step(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        bound = MethodType(function, self) if is_method else function
        found = vars(self).get("_truestep_watch")
        if found is None or found.is_open or type(self) is not kind:
            return bound(*args, **kwargs)
        return found.call(self, bound, args, kwargs)

    functools.update_wrapper(watched_step, function)
    if not is_method:  # Its signature has no `self` for the method to drop.
        del watched_step.__wrapped__  # type: ignore[attr-defined]
    _watching_for[watched_step] = id(kind)
    return watched_step


def _is_in(functions: Any, step: Any) -> bool:
    return type(step) is FunctionType and step in functions


def _inside_forwarders(step: Any) -> Any:
    while True:
        step = step.__func__ if isinstance(step, MethodType) else step
        if not (_is_in(_forwarders, step) or step_hooks.is_schedulers_wrapper(step)):
            return step
        step = step.__wrapped__


class _Weights:
    """Tells a call that stepped by itself from one that did not step, as when it accumulates."""

    def __init__(self, optimizer: Optimizer, is_thorough: bool) -> None:
        """Code that is known to call the real step gets only a glance at the first and the last."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if is_thorough:
            trained = list(filter(_is_trained, parameters))
        else:
            ends = (filter(_is_trained, each) for each in (parameters, reversed(parameters)))
            trained = [p for each in ends for p in islice(each, 1)]
        self._parameters = [p for p in trained if not p.is_inference()]
        self._versions = list(map(version_of, self._parameters))
        # A write through `.data` advances no version, so some values are compared too.
        with_values = list(filter(_has_values, map(local_part, trained)))
        self._sampled = with_values[:: len(with_values) // _SAMPLED_TENSORS + 1]
        self._samples = list(map(_sample, self._sampled))

    def have_changed(self) -> bool:
        if self._versions != list(map(version_of, self._parameters)):
            return True
        return not all(map(torch.equal, self._samples, map(_sample, self._sampled)))


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _has_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_plain and not tensor.is_meta and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    """The bytes of some of its elements, so that a NaN equals itself."""
    values = tensor.detach() if tensor.is_contiguous() else tensor.detach()[0]
    values = values.reshape(-1)
    values = values[:: len(values) // _SAMPLED_ELEMENTS + 1]
    return values.new_empty(values.shape).copy_(values).view(torch.uint8)
