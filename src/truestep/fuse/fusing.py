"""`ts.fuse`: giving an optimizer a subclass of its own class, whose step is ours."""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, Literal, SupportsIndex, TypeVar

import torch
from torch.optim import Optimizer

from truestep.engine import (
    StepAttribute,
    Stepper,
    behind_proxies,
    keep_watching,
    one_for_each_class,
    own_step,
    stepper_of,
    unwatched,
)
from truestep.errors import TruestepError
from truestep.fuse.closures import StepCall
from truestep.fuse.stepper import FusedStepper
from truestep.fuse.storage import FusedStorage
from truestep.fuse.switches import SWITCHES, on_masters
from truestep.precision.options import OPTIONS, Precision
from truestep.torch_internals import step_hooks
from truestep.torch_internals.optimizers import FORM_OPTIONS, counters_on_device

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_REPORTS = ("grad_norm", "skipped")


def fuse(
    optimizer: AnyOptimizer,
    strict: bool | None = None,
    clip_grad_norm: float | None = None,
    *,
    skip_nonfinite: bool | None = None,
    record_in_full: bool | None = None,
    state_dtype: Literal["int8", "bfloat16", "float32"] | torch.dtype | None = None,
    master_weights: bool | Literal["split"] | None = None,
    stochastic_rounding: bool | None = None,
    rounding_seed: int | None = None,
) -> AnyOptimizer:
    """Speed up any optimizer by running its own `step`, unchanged, on generated kernels.

    The result is the original's. A step that cannot be fused runs as it is, with one warning, and
    `ts.explain` says how the last step ran. Each option is off at first, and a second call changes
    only those that you pass.

    Args:
        optimizer: It is changed in place, and returned.
        strict: Raise `TruestepError` where a step cannot be fused.
        clip_grad_norm: Scale the gradients, inside the step, to at most this global norm.
            `optimizer.grad_norm` then holds the last step's norm before clipping.
        skip_nonfinite: Take no step when that norm is not finite; see `optimizer.skipped`.
        record_in_full: Record the step on every parameter each time, which is slower, and not
            only where it tells parameters apart.
        state_dtype: Keep the state as "int8" codes, or in "bfloat16" or "float32". A parameter
            group may have its own, as it may for the next three.
        master_weights: Step 16-bit weights as float32 ones, which are kept in the state. With
            "split", only the bits that bfloat16 weights lack are kept.
        stochastic_rounding: Step 16-bit weights as float32 ones, and round them at random.
        rounding_seed: The seed of that rounding, and of the rounding of narrow state.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = ts.fuse(torch.optim.SGD(model.parameters()), clip_grad_norm=1.0)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> ts.explain(optimizer).fused_fraction
        1.0
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"ts.fuse takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if behind_proxies(optimizer) is not optimizer:
        raise TruestepError(
            f"{type(optimizer).__name__} is a framework's proxy, which may hold on to the unfused "
            "step. Call ts.fuse on the optimizer before you hand it over."
        )
    given = Stepper(clip_grad_norm, bool(skip_nonfinite))
    stepper = stepper_of(optimizer)
    for name in _REPORTS if given.needs_norm and not (stepper and stepper.needs_norm) else ():
        if getattr(optimizer, name, None) is not None:
            raise TruestepError(
                f"{type(optimizer).__name__} has an attribute {name!r} of its own, in which "
                "clipping and skipping would report. Clip with torch.nn.utils.clip_grad_norm_."
            )
    values = (state_dtype, master_weights, stochastic_rounding, rounding_seed)
    storage = {name: value for name, value in zip(OPTIONS, values) if value is not None}
    _check_storage(optimizer, storage)
    if stepper is None:
        stepper = _install(optimizer)
    stepper.clip_grad_norm = given.clip_grad_norm or stepper.clip_grad_norm
    if skip_nonfinite is not None:
        stepper.skip_nonfinite = bool(skip_nonfinite)
    if strict is not None:
        stepper.strict = bool(strict)
    if isinstance(stepper, FusedStepper):
        if record_in_full is not None:
            stepper.planner.always_in_full = bool(record_in_full)
        stepper.storage.choose(optimizer, storage)
    else:
        for group in (*optimizer.param_groups, optimizer.defaults):
            group.update({k: v for k, v in storage.items() if _is_inherited(optimizer, group, k)})
    keep_watching(optimizer)
    return optimizer


def _check_storage(optimizer: Optimizer, given: dict[str, Any]) -> None:
    stepper = stepper_of(optimizer)
    if stepper is None or isinstance(stepper, FusedStepper):
        FusedStorage((stepper.storage.options if stepper else {}) | given).keepers(optimizer)
        return
    for group in optimizer.param_groups if given else ():
        own = {k: v for k, v in given.items() if _is_inherited(optimizer, group, k)}
        Precision.of(group | own)


def _is_inherited(optimizer: Optimizer, group: dict[str, Any], key: str) -> bool:
    return group.get(key) == optimizer.defaults.get(key)


def use_plain_form(optimizer: Optimizer) -> None:
    """Make a fused optimizer take its original step from now on, and a built-in one its loop."""
    stepper = stepper_of(optimizer)
    if isinstance(stepper, FusedStepper):
        stepper.is_enabled = False
    elif stepper is not None:
        for group in optimizer.param_groups:
            group.update(foreach=False, fused=False)


def drop_narrow_state(optimizer: Optimizer) -> bool:
    """Take a `state_dtype` that approximates from a new optimizer. Returns whether it had one."""
    if (stepper := stepper_of(optimizer)) is None:
        return False
    defaults, groups = getattr(optimizer, "defaults", {}), getattr(optimizer, "param_groups", ())
    holders = [defaults, *groups]
    if isinstance(stepper, FusedStepper):  # A class's own option of that name is not ours.
        holders = [stepper.storage.options, *(() if "state_dtype" in defaults else groups)]
    narrow = [x for x in holders if Precision.of({"state_dtype": x.get("state_dtype")}).is_narrow]
    for options in narrow:
        options["state_dtype"] = None
    if narrow and optimizer.state:  # which its constructor has made
        optimizer.load_state_dict(optimizer.state_dict())
    return bool(narrow)


def use_kernels_at_any_cost(optimizer: Optimizer) -> None:
    """For a check on small tensors, of what a fused optimizer does with large ones."""
    if isinstance(stepper := stepper_of(optimizer), FusedStepper):
        stepper.wants_kernels = True


def _install(optimizer: Optimizer) -> FusedStepper:
    unfused: Any = type(optimizer)
    stepper = FusedStepper()
    if not hasattr(unfused, "_unfused"):
        optimizer.__class__ = _fused_class(unfused)
    _attach(optimizer, stepper)
    patch = vars(optimizer).pop("step", None)
    if patch is not None:
        # It holds the unfused step. A scheduler's can be made anew; another becomes the original.
        is_schedulers = step_hooks.is_schedulers_wrapper(patch)
        if not (is_schedulers and unwatched(patch.__wrapped__) is unfused.step):
            stepper.instance_step = patch
        if step_hooks.has_schedulers_mark(patch):
            step = step_hooks.as_schedulers_wrapper(type(optimizer).step, weakref.ref(optimizer))
            vars(optimizer)["step"] = step
    return stepper


def _attach(optimizer: Optimizer, stepper: FusedStepper) -> None:
    vars(optimizer)["_truestep"] = stepper
    for name in _REPORTS:
        if name not in vars(optimizer) and not hasattr(type(optimizer), name):
            vars(optimizer)[name] = None
    keep_watching(optimizer)


@one_for_each_class
def _fused_class(unfused: Any) -> Any:
    calls_hooks = step_hooks.without_hook_calls(unfused.step) is not None
    takes_norm = "grad_norm" in inspect.signature(unfused.step).parameters

    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        stepper = stepper_of(self) or _install(self)
        assert isinstance(stepper, FusedStepper)
        norm = None if takes_norm else kwargs.pop("grad_norm", None)
        original = _original_step(unfused, stepper)
        return stepper.step(StepCall(original, self, args, kwargs, calls_hooks), norm)

    # Within `torch.compile`, the step breaks the graph and runs as it does outside.
    uncompiled = torch.compiler.disable(step)

    @own_step
    @functools.wraps(unfused.step, updated=())
    def entry(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self, *args, **kwargs)

    def __reduce_ex__(self: Optimizer, protocol: SupportsIndex) -> Any:
        make, arguments, *state = unfused.__reduce_ex__(self, 2)
        if make is not copyreg.__newobj__:  # type: ignore[attr-defined]
            # The class rebuilds itself in a way of its own, and so unfused.
            if _storage_of(self).keepers(self):
                raise TruestepError(
                    f"{unfused.__name__} copies itself in a way that drops the storage options of "
                    "ts.fuse. Use state_dict() or ts.save."
                )
            make, *given = (unfused if x is type(self) else x for x in (make, *arguments))
            return make, tuple(given), *state
        stepper = stepper_of(self) or FusedStepper()
        return _revive, (unfused, *stepper.__reduce__()[1]), *state

    def __setstate__(self: Optimizer, state: Any) -> None:
        # `load_state_dict` comes through here, and would take the saving run's form.
        groups = state.get("param_groups", ()) if isinstance(state, dict) else ()
        for own, loaded in zip(vars(self).get("param_groups", ()), groups):
            _keep_form(own, loaded, state.get("state", {}))
        unfused.__setstate__(self, state)
        if "param_groups" in vars(self):
            _storage_of(self).adopt(self)

    @functools.wraps(unfused.state_dict)
    def state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return _storage_of(self).saved(self, lambda: unfused.state_dict(self, *args, **kwargs))

    @functools.wraps(unfused.load_state_dict)
    def load_state_dict(self: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        def load(rest: Any) -> Any:
            return unfused.load_state_dict(self, rest, *args, **kwargs)

        return _storage_of(self).load(self, state_dict, load)

    members = {
        "step": step_hooks.with_hook_calls(entry) if calls_hooks else entry,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "state_dict": state_dict,
        "load_state_dict": load_state_dict,
        "_unfused": unfused,
        "__slots__": (),
    }
    members |= {name: getattr(unfused, name) for name in ("__module__", "__qualname__", "__doc__")}
    for name in SWITCHES:
        if inspect.isfunction(inspect.getattr_static(unfused, name, None)):
            members[name] = on_masters(name, unfused, _storage_of)
    metaclass: Any = type(unfused)
    return _forwarding(metaclass)(unfused.__name__, (unfused,), members)


def _storage_of(optimizer: Optimizer) -> FusedStorage:
    stepper = stepper_of(optimizer)
    return stepper.storage if isinstance(stepper, FusedStepper) else FusedStorage()


def call_of_step(optimizer: Any) -> StepCall:
    """A fused optimizer's original `step()`, for a caller that runs its hooks."""
    original = _original_step(optimizer._unfused, optimizer._truestep)
    return StepCall(original, optimizer, (), {}, step_hooks.runs_hooks(optimizer))


def _original_step(unfused: Any, stepper: FusedStepper) -> Callable[..., Any]:
    if stepper.instance_step is not None:
        return _unbound(stepper.instance_step)
    return step_hooks.without_hook_calls(unfused.step) or unfused.step


def _keep_form(own: dict[str, Any], loaded: dict[str, Any], states: dict[Any, Any]) -> None:
    """torch has put each `step` where the saved form keeps it, so it may have to move."""
    was_on_device = counters_on_device(loaded)
    loaded.update({key: own[key] for key in FORM_OPTIONS if key in own})
    if counters_on_device(loaded) != was_on_device:
        for parameter in loaded["params"]:
            state = states.get(parameter, {})
            if isinstance(step := state.get("step"), torch.Tensor):
                place = ("cpu", step.dtype) if was_on_device else (parameter.device, torch.float32)
                state["step"] = step.to(*place)


@one_for_each_class
def _forwarding(metaclass: Any) -> Any:
    """So that `type(self).count += 1` reaches the optimizer's own class, as it did."""

    def __setattr__(cls: Any, name: str, value: Any) -> None:
        ours = cls.__mro__[: cls.__mro__.index(cls._unfused)]
        if name.startswith(("__", "_abc_")) or any(name in vars(each) for each in ours):
            if name == "step" and type(vars(cls).get(name)) is StepAttribute:
                value = StepAttribute(cls, value)
            metaclass.__setattr__(cls, name, value)
        else:
            setattr(cls._unfused, name, value)

    return type(metaclass.__name__, (metaclass,), {"__setattr__": __setattr__})


def _unbound(patch: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: patch(*args, **kwargs)


def _revive(unfused: Any, *options: Any) -> Optimizer:
    """Pickles name this function."""
    fused = _fused_class(unfused)
    optimizer: Optimizer = fused.__new__(fused)
    _attach(optimizer, FusedStepper(*options))
    return optimizer
