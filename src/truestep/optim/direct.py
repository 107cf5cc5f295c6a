"""A rule called on real tensors, one parameter at a time: the loop and the differentiable form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truestep.engine import Job
from truestep.optim.rule import Call, hyperparameters_of, plain
from truestep.optim.traced import check_dtypes, slot_of
from truestep.program import Builder, Kind, Program
from truestep.program.evaluate import move, scalar_device


def step_directly(
    call: Call,
    param: torch.Tensor,
    grad: torch.Tensor,
    state: dict[str, Any],
    group: Mapping[str, Any],
    scale: torch.Tensor | None,
    rows_only: bool,
) -> None:
    """Update `param` and `state`. With `rows_only`, just where a sparse gradient has entries."""
    differentiable = torch.is_grad_enabled()
    index: tuple[torch.Tensor, ...] | None = None
    if grad.is_sparse and rows_only and not differentiable:
        grad = grad.coalesce()
        index, grad = tuple(grad.indices()), grad.values()
    elif grad.is_sparse:
        grad = grad.to_dense()

    def read(tensor: torch.Tensor) -> torch.Tensor:
        tensor = as_real(tensor if index is None else tensor[index])
        # Autograd saves the inputs, and the update then overwrites them.
        return tensor.clone() if differentiable else tensor

    stored = {
        key: _scalar(value) if key in call.counters else read(value)
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and (key in call.counters or value.shape == param.shape)
    }
    # `grad += ...` in a rule must not reach the caller's gradient.
    weights, grad = read(param), as_real(grad).clone()
    with _LikeKernels(param.device):
        if scale is not None:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) * scale
        new, changed = call(weights, grad, stored, arguments_of(call.rule, group))

    inputs = [weights, grad, *stored.values()]
    dtype = call.state_dtype(weights.dtype)
    for key, value in changed.items():
        if key in call.counters:
            changed[key] = value.to(state[key].device, state[key].dtype).reshape(state[key].shape)
        else:
            value = value.to(dtype, copy=any(value is tensor for tensor in inputs))
            changed[key] = shaped_like(value.expand_as(weights), param, index is None)
    _write(param, shaped_like(new.to(weights.dtype).clone(), param, index is None), index)
    for key, value in changed.items():
        if differentiable or state.get(key) is None:
            state[key] = value.clone()
        else:
            _write(state[key], value, None if key in call.counters else index)


def arguments_of(function: Callable[..., Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters that a function asks for, as a rule sees them."""
    return {name: _widen(plain(group[name])) for name in hyperparameters_of(function)}


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """As a rule sees it: real, and with a dimension, so that a scalar never decides the dtype."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.ndim else tensor.unsqueeze(0)


def shaped_like(value: torch.Tensor, param: torch.Tensor, whole: bool = True) -> torch.Tensor:
    """The inverse of `as_real`."""
    if param.is_complex():
        return torch.view_as_complex(value if value.stride(-1) == 1 else value.contiguous())
    return value.squeeze(0) if whole and not param.ndim else value


def _write(
    target: torch.Tensor, value: torch.Tensor, index: tuple[torch.Tensor, ...] | None
) -> None:
    if index is None:
        target.copy_(value)
    else:
        target[index] = value


def _scalar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(()).to(scalar_device(tensor.device), copy=True)


def _widen(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_widen, value))
    return _scalar(value).double() if isinstance(value, torch.Tensor) else value


class _LikeKernels(TorchFunctionMode):
    """Makes torch treat a rule's text as the kernels do.

    Scalars from any device meet the tensors. Norms are summed in float64. And the square
    root has the derivative 0 at 0, where a moment that is exactly 0 would otherwise give NaN.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, dict(kwargs or {})
        operands = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        devices = {a.device for a in operands}
        if len(devices) > 1 and self._device in devices:
            args = tuple(map(self._bring, args))
            kwargs = {key: self._bring(value) for key, value in kwargs.items()}
        if name == "sqrt" and operands and operands[0].requires_grad:
            zero = operands[0] == 0
            return torch.where(zero, 0.0, torch.where(zero, 1.0, operands[0]).sqrt())
        if name == "norm" and scalar_device(self._device) == self._device:
            dtype = kwargs.pop("dtype", None) or args[0].dtype
            return func(args[0].double(), *args[1:], **kwargs).to(dtype)
        return func(*args, **kwargs)

    def _bring(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.device == self._device:
            return value
        if scalar_device(self._device) != self._device and value.dtype == torch.float64:
            value = value.float()
        return move(value, self._device)


def checking_job(call: Call, columns: dict[str, list[torch.Tensor]]) -> Job:
    """A job that is prepared and never run, so that the loop refuses what the kernels refuse."""
    return Job(_Outline(call), columns, backend="loop")


@dataclass(frozen=True)
class _Outline:
    call: Call

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        check_dtypes(dtypes["param"], dtypes.get("grad", dtypes["param"]))
        cells = frozenset(map(slot_of, self.call.counters))
        return _outline(tuple(dtypes.items()), cells, self.call.state_dtype(dtypes["param"]))


@cache
def _outline(
    dtypes: tuple[tuple[str, torch.dtype], ...], cells: frozenset[str], state_dtype: torch.dtype
) -> Program:
    builder = Builder()
    stores = {}
    results = []
    for name, dtype in dtypes:
        if name == "grad":
            results.append(builder.reduce("sum", builder.load(name, dtype)))
        elif name == "param" or name.startswith("state["):
            kind = Kind.CELL if name in cells else Kind.ELEMENTS
            builder.declare(name, dtype if name in cells or name == "param" else state_dtype, kind)
            stores[name] = builder.constant(0)
        else:
            results.append(builder.load(name, dtype, Kind.SHARED))
    return builder.finish(stores, results)
