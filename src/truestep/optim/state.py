"""Creating a parameter's state, and finding out what keys and shapes it has."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from truestep.optim.direct import arguments_of, as_real, shaped_like
from truestep.optim.rule import OwnShape
from truestep.optim.traced import FLOATS
from truestep.precision import Precision
from truestep.strides import is_expanded
from truestep.torch_internals.memory_layout import version_of
from truestep.torch_internals.modes import without_modes
from truestep.torch_internals.operators import without_dispatch_modes
from truestep.torch_internals.optimizers import counters_on_device
from truestep.trace import ParameterShape

Group = Mapping[str, Any]
Entries = dict[str, Any]
InitialState = Callable[..., Entries]

_ELEMENTWISE = {"zeros_like", "ones_like", "full_like", "clone", "detach", "abs", "square"}
_ELEMENTWISE |= {"add", "sub", "mul", "div", "neg"}


class Outline(NamedTuple):
    """The keys that `initial_state` gives a parameter."""

    keys: tuple[str, ...]
    counters: frozenset[str]
    own_shapes: tuple[tuple[str, OwnShape], ...] = ()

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
    if any(not is_counter(value) and value.shape != probe.shape for value in entries.values()):
        return None
    return Outline.of(entries)


def outline_for(initial_state: InitialState, param: torch.Tensor, group: Group) -> Outline:
    like, arguments = as_real(param.detach()), arguments_of(initial_state, group)

    def without_data(sizes: Sequence[int]) -> Entries:
        """It takes no memory and draws no random numbers."""
        with without_modes(), torch.device("meta"):
            return initial_state(torch.empty(sizes, dtype=like.dtype), **arguments)

    try:
        entries = without_data(like.shape)
    except (RuntimeError, TypeError):  # It reads the values.
        entries = initial_state(like, **arguments)
    # A square matrix does not show whether a vector is for its rows or its columns, so ask again.
    probe = _distinct_sizes(like.shape) if param.ndim or param.is_complex() else ()
    try:
        probed = {k: v.shape for k, v in without_data(probe).items() if torch.is_tensor(v)}
    except Exception:  # It needs the values, or these very sizes.
        probed = {}
    outline = Outline.of(entries)
    own_shapes = {
        key: _own_shape(value.shape, like.shape, probed.get(key), probe)
        for key, value in entries.items()
        if key not in outline.counters
        and (value.shape != like.shape or probed.get(key, probe) != probe)
    }
    return outline._replace(own_shapes=tuple(own_shapes.items()))


def _distinct_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    """Sizes in the same order of length, with enough elements to show the step of a sample."""
    least = 2 ** (24 // len(sizes))
    by_length = sorted(range(len(sizes)), key=sizes.__getitem__)
    return tuple(max(size, least) + 1 + by_length.index(d) for d, size in enumerate(sizes))


def _own_shape(
    sizes: Sequence[int], param: Sequence[int], probed: Sequence[int] | None, probe: Sequence[int]
) -> OwnShape:
    """The traced shape of `sizes` beside `param`, and if possible of `probed` beside `probe`."""
    shape = ParameterShape(param)
    likely = () if probed is None else ParameterShape(probe).candidates(probed)
    for dims in chain(likely, shape.candidates(sizes)):
        if shape.sizes_of(dims) == tuple(sizes):
            return OwnShape(dims)
    return OwnShape(None, tuple(sizes))


def first_state(
    initial_state: InitialState,
    param: torch.Tensor,
    group: Group,
    precision: Precision | None = None,
    own_shapes: Container[str] = (),
    may_expand: bool = False,
) -> Entries:
    """The state before the first step, as plain values.

    With `may_expand`, a tensor of equal elements may come with strides of 0, and take no memory.
    """
    like = as_real(param.detach())
    if like.dtype not in FLOATS:
        return {}
    dtype = (precision or Precision.of(group)).plain_dtype(like.dtype)
    # State may start from a hyperparameter that is being learned.
    with torch.set_grad_enabled(bool(group.get("differentiable"))):
        start = partial(initial_state, **arguments_of(initial_state, group))
        entries = _expanded(start, like, dtype) if may_expand else start(like.to(dtype))
        state = {}
        for key, value in entries.items():
            if is_counter(value):
                state[key] = counter(value, param, group)
            elif key in own_shapes:  # `torch.zeros(len(param))` says nothing of device or dtype
                # A copy, for it may be a view of the parameter, or be expanded.
                state[key] = value.to(like.device, dtype, copy=not may_expand)
            else:
                state[key] = shaped_like(value, param)
        return state


def _expanded(start: InitialState, like: torch.Tensor, dtype: torch.dtype) -> Entries:
    mode = _Expanding(dtype)
    with suppress(RuntimeError), mode:  # It may write to such a tensor.
        entries = start(like)
        is_wide = like.dtype == dtype or all(
            is_counter(v) or is_expanded(v) for v in entries.values()
        )
        if is_wide and not any(map(version_of, mode.made)):
            return entries
    return start(like.to(dtype))


def is_counter(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.ndim == 0


def counter_dtype() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def counter(
    value: Any, param: torch.Tensor, group: Group, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A new 0-d tensor where the group keeps its counters, by default in torch's dtype for them."""
    device = param.device if counters_on_device(group) else torch.device("cpu")
    dtype = dtype or counter_dtype()
    if isinstance(value, torch.Tensor):
        return value.reshape(()).to(device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)


class _Expanding(TorchFunctionMode):
    """Makes `zeros_like` and its kin give one element, expanded."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.made: list[torch.Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in (torch.zeros_like, torch.ones_like, torch.full_like) or not args:
            return func(*args, **(kwargs or {}))
        self.made.append(func(args[0].new_empty((), dtype=self._dtype), *args[1:], **kwargs or {}))
        return self.made[-1].expand(args[0].shape)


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
