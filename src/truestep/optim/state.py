"""Creating a parameter's state."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from truestep.optim.direct import arguments_of, as_real, shaped_like
from truestep.optim.traced import FLOATS
from truestep.program import compute_dtype
from truestep.torch_internals.operators import without_dispatch_modes
from truestep.torch_internals.optimizers import counters_on_device

Group = Mapping[str, Any]
Entries = dict[str, Any]
InitialState = Callable[..., Entries]

_ELEMENTWISE = {"zeros_like", "ones_like", "full_like", "clone", "detach", "abs", "square"}
_ELEMENTWISE |= {"add", "sub", "mul", "div", "neg"}


class Outline(NamedTuple):
    """The keys that `initial_state` gives a parameter."""

    keys: tuple[str, ...]
    counters: frozenset[str]

    @classmethod
    def of(cls, entries: Entries) -> "Outline":
        return cls(tuple(entries), frozenset(k for k, v in entries.items() if is_counter(v)))


def common_outline(initial_state: InitialState, group: Group) -> Outline | None:
    """That of all parameters. None if it looks at a tensor's shape, or across its elements."""
    arguments = arguments_of(initial_state, group)
    devices = (value.device for value in arguments.values() if isinstance(value, torch.Tensor))
    try:
        with without_dispatch_modes():
            probe = torch.zeros(2, device=next(devices, "cpu"))
            with _OnlyElementwise():
                entries = initial_state(probe, **arguments)
    except _NotElementwise:
        return None
    return Outline.of(entries)


def outline_for(initial_state: InitialState, param: torch.Tensor, group: Group) -> Outline:
    like, arguments = as_real(param.detach()), arguments_of(initial_state, group)
    try:  # Without data, it takes no memory and draws no random numbers.
        nothing = torch.empty(like.shape, dtype=like.dtype, device="meta")
        return Outline.of(initial_state(nothing, **arguments))
    except (RuntimeError, TypeError):  # It reads the values.
        return Outline.of(initial_state(like, **arguments))


def first_state(
    initial_state: InitialState, param: torch.Tensor, group: Group, may_have_masters: bool = True
) -> Entries:
    """The state before the first step."""
    like = as_real(param.detach())
    if like.dtype not in FLOATS:
        return {}
    if may_have_masters and group.get("master_weights"):
        like = like.to(compute_dtype(like.dtype))
    # State may start from a hyperparameter that is being learned.
    with torch.set_grad_enabled(bool(group.get("differentiable"))):
        entries = initial_state(like, **arguments_of(initial_state, group))
        return {
            key: counter(value, param, group) if is_counter(value) else shaped_like(value, param)
            for key, value in entries.items()
        }


def is_counter(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.ndim == 0


def counter(
    value: Any, param: torch.Tensor, group: Group, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A new 0-d tensor where the group keeps its counters, by default in torch's dtype for them."""
    device = param.device if counters_on_device(group) else torch.device("cpu")
    dtype = dtype or torch.promote_types(torch.get_default_dtype(), torch.float32)
    if isinstance(value, torch.Tensor):
        return value.reshape(()).to(device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)


class _NotElementwise(BaseException):
    pass


class _OnlyElementwise(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func.__name__ not in _ELEMENTWISE:
            raise _NotElementwise
        return func(*args, **(kwargs or {}))
