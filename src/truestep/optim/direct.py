"""A rule called on real tensors, one parameter at a time: the loop and the differentiable form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truestep.engine import Job, Template
from truestep.optim.precision import state_dtype
from truestep.optim.rule import RuleCall, hyperparameters_of, plain
from truestep.optim.traced import check_dtypes, slot_of
from truestep.program import CELL, ELEMENTS, SHARED, Builder, Program
from truestep.program.evaluate import scalar_device, to_device
from truestep.torch_internals.conversion import storage_id

_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_SPECIAL = frozenset(["sqrt", *_NORMS])


def step_directly(
    call: RuleCall,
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
    if rows_only and not differentiable:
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
    arguments = arguments_of(call.rule, group)
    tensors = (param, scale, *stored.values(), *_flat(tuple(arguments.values())))
    on_host = all(t.is_cpu for t in tensors if isinstance(t, torch.Tensor))
    with _LikeKernels(param.device, on_host):
        if scale is not None:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) * scale
        new, changed = call(weights, grad, stored, arguments)

    # A new value that is an input, or a view of one, must outlive the writes.
    inputs = {None, *map(storage_id, (weights, *stored.values()))}
    dtype = call.state_dtype(weights.dtype)
    for key, value in changed.items():
        if key in call.counters:
            changed[key] = value.to(state[key].device, state[key].dtype).reshape(state[key].shape)
        else:
            value = value.to(dtype, copy=storage_id(value) in inputs)
            changed[key] = shaped_like(value.expand_as(weights), param, index is None)
    new = new.to(weights.dtype, copy=storage_id(new) in inputs)
    _write(param, shaped_like(new, param, index is None), index)
    for key, value in changed.items():
        if differentiable or state.get(key) is None:
            state[key] = value.clone()
        else:
            _write(state[key], value, None if key in call.counters else index)


def differentiable_norm(grads: list[torch.Tensor]) -> torch.Tensor | None:
    """The norm of all gradients under autograd; None if there is nothing to differentiate."""
    if not any(grad.requires_grad for grad in grads):
        return None
    with torch.enable_grad():
        wide = [g.to_dense().to(torch.promote_types(g.dtype, torch.float64)) for g in grads]
        norms = [torch.linalg.vector_norm(grad).to(grads[0].device) for grad in wide]
        narrow = all(grad.dtype not in (torch.float64, torch.complex128) for grad in grads)
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm.float() if narrow else norm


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


def _flat(value: Any) -> list[Any]:
    return [x for item in value for x in _flat(item)] if isinstance(value, tuple) else [value]


def _widen(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_widen, value))
    return _scalar(value).double() if isinstance(value, torch.Tensor) else value


class _LikeKernels(TorchFunctionMode):
    """Makes torch treat a rule's text as the kernels do.

    Scalars from any device meet the tensors. Norms are summed in float64. And the square
    root has the derivative 0 at 0, where a moment that is exactly 0 would otherwise give NaN.
    """

    def __init__(self, device: torch.device, on_host: bool) -> None:
        super().__init__()
        self._device = device
        self._on_host = on_host

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.__name__
        if name not in _SPECIAL and self._on_host:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = dict(kwargs or {})
        operands = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        devices = {a.device for a in operands}
        if len(devices) > 1 and self._device in devices:
            args = tuple(map(self._bring, args))
            kwargs = {key: self._bring(value) for key, value in kwargs.items()}
        if name == "sqrt" and operands and operands[0].requires_grad:
            zero = operands[0] == 0
            return torch.where(zero, 0.0, torch.where(zero, 1.0, operands[0]).sqrt())
        if name in _NORMS and scalar_device(self._device) == self._device:
            tensor, *rest = args or [kwargs.pop("input" if "input" in kwargs else "x")]
            dtype = kwargs.pop("dtype", None) or tensor.dtype
            return func(tensor.double(), *rest, **kwargs).to(dtype)
        return func(*args, **kwargs)

    def _bring(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.device == self._device:
            return value
        if scalar_device(self._device) != self._device and value.dtype == torch.float64:
            value = value.float()
        return to_device(value, self._device)


def checking_job(call: RuleCall, columns: dict[str, list[torch.Tensor]]) -> Job:
    """A job that is prepared and never run, so that the loop refuses what the kernels refuse."""
    cells = frozenset(map(slot_of, call.counters))
    options = tuple(columns), cells, call.master_weights
    recipe = Template(_checking_program, tuple(columns), options)
    return Job(recipe, columns, backend="loop")


def _checking_program(
    slots: tuple[str, ...], cells: frozenset[str], master_weights: bool, *found: torch.dtype
) -> Program:
    dtypes = dict(zip(slots, found))
    check_dtypes(dtypes["param"], dtypes.get("grad", dtypes["param"]))
    stored = state_dtype(dtypes["param"], master_weights)
    builder = Builder()
    stores = {}
    results = []
    for name, dtype in dtypes.items():
        if name == "grad":
            results.append(builder.reduce("sum", builder.load(name, dtype)))
        elif name == "param" or name.startswith("state["):
            axes = CELL if name in cells else ELEMENTS
            builder.declare(name, dtype if name in cells or name == "param" else stored, axes)
            stores[name] = builder.constant(0)
        else:
            results.append(builder.load(name, dtype, SHARED))
    return builder.finish(stores, results)
