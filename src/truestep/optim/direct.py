"""A rule called on real tensors, one parameter at a time: the loop and the differentiable form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from truestep.errors import TruestepError
from truestep.optim.rule import RuleCall, hyperparameters_of, plain
from truestep.optim.shared import Shared, Totals
from truestep.precision import Storage, eager, encoded, slot_of
from truestep.precision.keys import codes_key, scales_key
from truestep.program.evaluate import has_float64, scalar_device, to_device
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.memory_layout import version_of

_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_SPECIAL = frozenset(["sqrt", "view", "view_as", "dot", *_NORMS])


class DirectCall(NamedTuple):
    """A parameter on which the rule itself is called."""

    call: RuleCall
    group: Mapping[str, Any]
    param: torch.Tensor
    grad: torch.Tensor
    reason: str


class SharedStep:
    """What the calls of one step have in common, for a rule that takes `shared`."""

    def __init__(
        self,
        calls: Sequence[DirectCall],
        states: Sequence[dict[str, Any]],
        scale: torch.Tensor | None,
        keys: Sequence[str],
    ) -> None:
        def rehearse(direct: DirectCall, state: dict[str, Any], totals: Totals) -> None:
            call, group, param, grad, _ = direct
            with torch.set_grad_enabled(bool(group.get("differentiable"))):
                shared = self._view(group, totals)
                _evaluate(call, param, grad.to_dense(), state, group, scale, None, shared, True)

        self._keys = keys
        self._totals = Totals([partial(rehearse, *pair) for pair in zip(calls, states)])
        self._last: tuple[Mapping[str, Any], Shared] | None = None

    def _view(self, group: Mapping[str, Any], totals: Totals) -> Shared:
        return Shared({key: _widen(group[key]) for key in self._keys}, totals)

    def view(self, group: Mapping[str, Any]) -> Shared:
        self._last = group, self._view(group, self._totals)
        return self._last[1]

    def store(self) -> None:
        """After the last call, so that all have seen the old numbers."""
        assert self._last is not None
        group, shared = self._last
        with torch.set_grad_enabled(bool(group.get("differentiable"))):
            for key, value in shared.changed.items():
                group[key].copy_(value)


def step_directly(
    call: RuleCall,
    param: torch.Tensor,
    grad: torch.Tensor,
    state: dict[str, Any],
    group: Mapping[str, Any],
    scale: torch.Tensor | None,
    rows_only: bool,
    shared: Shared | None = None,
) -> None:
    """Update `param` and `state`. With `rows_only`, just where a sparse gradient has entries."""
    differentiable = torch.is_grad_enabled()
    index: tuple[torch.Tensor, ...] | None = None
    if rows_only and not differentiable and not encoded(state):
        grad = grad.coalesce()
        index, grad = tuple(grad.indices()), grad.values()
    elif grad.is_sparse:
        grad = grad.to_dense()
    # Autograd saves the inputs, and the update then overwrites them.
    new, changed = _evaluate(call, param, grad, state, group, scale, index, shared, differentiable)
    _write(param, new, index)
    for key, value in changed.items():
        if differentiable or state.get(key) is None:
            state[key] = value.clone()
        else:
            _write(state[key], value, None if _is_count(call, key) else index)


def _evaluate(
    call: RuleCall,
    param: torch.Tensor,
    grad: torch.Tensor,
    state: Mapping[str, Any],
    group: Mapping[str, Any],
    scale: torch.Tensor | None,
    index: tuple[torch.Tensor, ...] | None,
    shared: Shared | None,
    on_copies: bool,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The new parameter and the entries that change, in the shapes and dtypes of the old."""

    def read(tensor: torch.Tensor) -> torch.Tensor:
        tensor = as_real(tensor if index is None else tensor[index])
        return tensor.clone() if on_copies else tensor

    pairs = {part for pair in encoded(state).values() for part in pair}
    held = {
        key: _scalar(value) if _is_count(call, key) else read(value)
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
        and (
            _is_count(call, key) or key in (*call.own_shapes, *pairs) or value.shape == param.shape
        )
    }
    # `grad += ...` in a rule must not reach the caller's gradient.
    weights, grad = read(param), as_real(grad).clone()
    storing = _Storing(call, weights, held)
    arguments = arguments_of(call.rule, group)
    tensors = (param, scale, *held.values(), *_flat(tuple(arguments.values())))
    on_host = all(t.is_cpu for t in tensors if isinstance(t, torch.Tensor))
    with _LikeKernels(param.device, on_host) as mode:
        if scale is not None:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) * scale
        new, changed = call(storing.weights, grad, storing.state, arguments, shared)
    mode.refuse_lost_writes()

    # A new value that is an input, or a view of one, must outlive the writes.
    inputs = {None, *map(storage_id, (weights, *held.values()))}
    new, changed = storing.encode(new, changed)
    for key, value in changed.items():
        if _is_count(call, key):
            changed[key] = value.to(state[key].device, state[key].dtype).reshape(state[key].shape)
            continue
        value = value.clone() if storage_id(value) in inputs else value
        is_own_shape = key in call.own_shapes or key in pairs
        changed[key] = value if is_own_shape else shaped_like(value, param, index is None)
    new = new.clone() if storage_id(new) in inputs else new
    return shaped_like(new, param, index is None), changed


def _is_count(call: RuleCall, key: str) -> bool:
    return key in call.counters or key == call.keeper.stream


class _Storing:
    """Between the tensors as they are stored, and the plain values that a rule computes with."""

    def __init__(
        self, call: RuleCall, weights: torch.Tensor, held: dict[str, torch.Tensor]
    ) -> None:
        self._call, self._like = call, weights
        self._tensors = {slot_of(key): value for key, value in held.items()} | {"param": weights}
        keys = call.keeper.plain_keys(held)
        decoded = eager.read(self._storage(keys), self._tensors, weights)
        self.weights = decoded.get("param", weights)
        self.state = {key: held[key] if key in held else decoded[slot_of(key)] for key in keys}
        for key in self.state.keys() - held.keys() - call.counters:
            self.state[key] = self.state[key].view(held[codes_key(key)].shape)
        if weights.dtype == torch.float64:
            self.state = {k: v if k in call.counters else v.double() for k, v in self.state.items()}

    def _storage(self, keys: Iterable[str]) -> Storage:
        call, found = self._call, {name: value.dtype for name, value in self._tensors.items()}
        tensors = [key for key in keys if key not in call.counters]
        return call.keeper.storage(dict.fromkeys(tensors, call.state_dtype(found["param"])), found)

    def encode(
        self, new: torch.Tensor, changed: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The weights and the entries to store."""
        call, like = self._call, self._like
        dtype, made = call.state_dtype(like.dtype), dict(changed)
        values = {"param": (_spread_like(new, like), like.dtype)}
        for key in changed.keys() - call.counters:
            value = _spread_like(changed[key], self.state[key] if key in call.own_shapes else like)
            if value.numel() == like.numel():
                values[slot_of(key)] = value.reshape(like.shape), dtype
            else:
                made[key] = value.to(self._tensors[slot_of(key)].dtype)
        stores = eager.write(self._storage(changed), self._tensors, values, like)
        for key in [*changed, *call.keeper.own_keys]:
            parts = [
                part for part in (key, codes_key(key), scales_key(key)) if slot_of(part) in stores
            ]
            for part in parts:
                value, old = stores[slot_of(part)], self._tensors.get(slot_of(part))
                made[part] = (
                    value.reshape(old.shape)
                    if key in call.own_shapes and old is not None
                    else value
                )
            if parts and key not in parts:
                del made[key]
        return stores["param"], made


def _spread_like(value: Any, like: Any) -> torch.Tensor:
    """`value` in the shape of `like`, and cut over the ranks as that is."""
    spread = value.expand_as(like)
    return spread.redistribute(like.device_mesh, like.placements) if is_dtensor(spread) else spread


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

    Scalars from any device meet the tensors. Norms and dots are summed in float64. `view` works
    whatever the strides are. And the square root has the derivative 0 at 0, where a moment that is
    exactly 0 would otherwise give NaN.
    """

    def __init__(self, device: torch.device, on_host: bool) -> None:
        super().__init__()
        self._device = device
        self._on_host = on_host
        self._false_views: list[tuple[torch.Tensor, int]] = []  # both sides, with their versions

    def refuse_lost_writes(self) -> None:
        if any(version_of(tensor) != version for tensor, version in self._false_views):
            raise TruestepError(
                "The rule takes a view of a tensor that is not contiguous, and then changes one of "
                "the two in place. Assign the new value to the state, or return it."
            )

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
        if name in ("view", "view_as") and not args[0].is_contiguous():
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                copy = args[0].contiguous()
                self._false_views += [(each, version_of(each)) for each in (args[0], copy)]
                return func(copy, *args[1:], **kwargs)
        if name == "sqrt" and operands and operands[0].requires_grad:
            zero = operands[0] == 0
            return torch.where(zero, 0.0, torch.where(zero, 1.0, operands[0]).sqrt())
        if not has_float64(self._device) and self._device in devices:
            given = (*args, *kwargs.values())
            if name == "double" or any(each is torch.float64 for each in given):
                return self._widened(func, args, kwargs)
        if name == "dot" and has_float64(self._device):
            return func(*(operand.double() for operand in operands)).to(operands[0].dtype)
        if name in _NORMS and has_float64(self._device):
            tensor, *rest = args or [kwargs.pop("input" if "input" in kwargs else "x")]
            dtype = kwargs.pop("dtype", None) or tensor.dtype
            return func(tensor.double(), *rest, **kwargs).to(dtype)
        return func(*args, **kwargs)

    def _widened(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The device lacks float64: one number gets it on the host, and more stay in float32."""

        def narrow(value: Any) -> Any:
            return torch.float32 if value is torch.float64 else value

        func = torch.Tensor.float if func.__name__ == "double" else func
        made = func(*map(narrow, args), **{key: narrow(value) for key, value in kwargs.items()})
        return made if made.ndim else made.cpu().double()

    def _bring(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.device == self._device:
            return value
        if not has_float64(self._device) and value.dtype == torch.float64:
            value = value.float()
        return to_device(value, self._device)
