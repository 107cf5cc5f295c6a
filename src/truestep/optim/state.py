"""Creating a parameter's state."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truestep.engine import Share
from truestep.optim.direct import arguments_of, as_real, shaped_like
from truestep.optim.traced import FLOATS
from truestep.program import compute_dtype
from truestep.torch_internals.optimizers import counters_on_device

Group = Mapping[str, Any]
Entries = dict[str, Any]
InitialState = Callable[..., Entries]

_ELEMENTWISE = {"zeros_like", "ones_like", "full_like", "clone", "detach", "abs", "square"}
_ELEMENTWISE |= {"add", "sub", "mul", "div", "neg"}


def first_state(
    initial_state: InitialState, param: torch.Tensor, group: Group, share: Share | None = None
) -> Entries:
    """The state before the first step; with `share`, that of this rank's piece."""
    if share is not None:
        if _is_elementwise(initial_state, group):
            return first_state(initial_state, share.piece(param), group)
        whole = first_state(initial_state, param, group)
        return {key: share.own_part(param, tensor) for key, tensor in whole.items()}
    like = as_real(param.detach())
    if like.dtype not in FLOATS:
        return {}
    if group.get("master_weights"):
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


def _is_elementwise(initial_state: InitialState, group: Group) -> bool:
    """Whether it looks neither at its tensor's shape nor across its elements."""
    probe = torch.zeros(2, device="cpu")
    with _CallNames() as called:
        initial_state(probe, **arguments_of(initial_state, group))
    return called.names <= _ELEMENTWISE


class _CallNames(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))
