"""`move` and `materialize`: convert everything first, then put it all in place."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep import names
from truestep.average import follow_move
from truestep.errors import TruestepError
from truestep.move import optimizers
from truestep.move.conversion import Conversion
from truestep.torch_internals.conversion import (
    apply_to_tensors,
    can_set_data,
    gradient_hooks,
    parse_to,
)
from truestep.torch_internals.modules import buffers_of, parameters_of, reshard

Model = TypeVar("Model", bound=nn.Module)


def move(
    model: Model,
    *args: Any,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    **kwargs: Any,
) -> Model:
    """Move or cast a model, like `model.to`, and keep its ties. Returns the model.

    A shared tensor is transferred once, and views of one storage stay views. `requires_grad`,
    gradients, gradient hooks and attributes survive. Nothing is replaced until everything is
    converted, so a failure leaves the model as it was.

    Args:
        model: The module, which is changed in place.
        *args, **kwargs: The arguments of `Module.to`, such as a device and a dtype.
        optimizer: An optimizer, or a list of them. Their parameters, state and attached averages
            move with the model.

    Example:
        >>> model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        >>> model[1].weight = model[0].weight
        >>> ts.ties(ts.move(model, "meta", torch.bfloat16))
        [('0.weight', '1.weight')]
    """
    conversion = Conversion(*parse_to(*args, **kwargs))
    if (dtype := conversion.dtype) and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"a module converts only to a floating or complex dtype, not to {dtype}")
    _convert(model, conversion, optimizers.all_of(optimizer))
    return model


def materialize(model: Model, device: torch.device | str | int | None) -> Model:
    """Give memory to a model on the meta device, like `model.to_empty`, and keep its ties.

    Tensors that were on the meta device are left uninitialised, so load or initialise them next.
    Any other tensor keeps its values. Views of one storage stay views. Returns the model.

    Example:
        >>> with torch.device("meta"):
        ...     model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        >>> model[1].weight = model[0].weight
        >>> ts.ties(ts.materialize(model, "cpu"))
        [('0.weight', '1.weight')]
    """
    _convert(model, Conversion(None if device is None else torch.device(device), empty=True), [])
    return model


class _TensorMove:
    """One tensor's registrations, its converted data, and the attributes and hooks to keep."""

    def __init__(
        self, slots: list[names.Registration], data: Tensor, conversion: Conversion
    ) -> None:
        self.slots, self.data = slots, data
        self.tensor = tensor = slots[0].tensor
        self.cls, self.attributes = type(tensor), dict(vars(tensor))
        self.old_data, self.old_grad, self.grad = tensor.data, None, None
        self.settings: dict[str, Any] = {}
        if not tensor.is_leaf or nn.parameter.is_lazy(tensor):
            return
        self.settings = {"requires_grad": tensor.requires_grad, **gradient_hooks(tensor)}
        if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
            self.settings["grad_dtype"] = tensor.grad_dtype
            conversion = replace(conversion, dtype=None)
        if tensor.grad is not None:
            self.old_grad, self.grad = tensor.grad, conversion(tensor.grad)

    def to_register(self) -> Tensor:
        """What torch should register. A parameter stays the same object wherever it can."""
        keep = any(slot.is_parameter for slot in self.slots)
        if keep and not torch.__future__.get_overwrite_module_params_on_conversion():
            with suppress(RuntimeError):  # A weak reference or a live graph prevents a swap.
                self._set_data(self.data)
                self.data = self.tensor
        return self.data

    def commit(self) -> Tensor:
        """Register the tensor that torch has put under the first name under all the others too."""
        first = self.slots[0]
        tensor = (parameters_of if first.is_parameter else buffers_of)(first.owner)[first.attribute]
        self._install(tensor, self.grad)
        return tensor

    def undo(self) -> None:
        if self.data is self.tensor:
            self._set_data(self.old_data)
        self._install(self.tensor, self.old_grad)

    def _set_data(self, data: Tensor) -> None:
        if data is self.tensor:
            return
        is_plain = type(data).__torch_dispatch__ is Tensor.__torch_dispatch__
        if can_set_data(self.tensor, data) and is_plain:
            self.tensor.data = data
        else:
            torch.utils.swap_tensors(self.tensor, nn.Parameter(data, self.tensor.requires_grad))

    def _install(self, tensor: Tensor, grad: Tensor | None) -> None:
        """Give `tensor` the original's class, attributes and hooks, and register it everywhere."""
        if type(tensor) is nn.Parameter and issubclass(self.cls, nn.Parameter):
            tensor.__class__ = self.cls
        for name, value in self.attributes.items():
            vars(tensor).setdefault(name, value)
        for name, value in self.settings.items():
            setattr(tensor, name, value)
        if grad is not None:
            tensor.grad = grad.to(getattr(tensor, "grad_dtype", None) or grad.dtype)
        for slot in self.slots:
            slot.put(tensor)


def _convert(model: nn.Module, conversion: Conversion, stepping: list[Optimizer]) -> None:
    reshard(module for _, module in names.named_modules(model))
    slots = {slot.name: slot for slot in names.slots(model)}
    named = {name: slot.tensor for name, slot in slots.items()}
    _refuse_meta(named, conversion)
    with torch.no_grad():
        views = _converted_views(named, conversion)
        moving: dict[int, _TensorMove] = {}
        for tied, tensor in names.distinct(named):
            with torch.set_grad_enabled(not tensor.is_leaf):
                data = views[tied[0]] if tied[0] in views else conversion(tensor)
            moving[id(tensor)] = _TensorMove([slots[name] for name in tied], data, conversion)
        originals = {key: item.tensor for key, item in moving.items()}
        writes = optimizers.converted_state(stepping, originals, conversion)

    # Left in place, the gradient of a tied parameter would be converted once for each name.
    for item in moving.values():
        if item.old_grad is not None:
            item.tensor.grad = None
    try:
        apply_to_tensors(
            model, lambda t: moving[id(t)].to_register() if id(t) in moving else conversion(t)
        )
    except BaseException:
        for item in moving.values():
            item.undo()
        raise
    successors = {key: item.commit() for key, item in moving.items()}
    for container, key, value in writes:
        container[key] = value
    for optimizer in stepping:
        optimizers.repoint(optimizer, successors)
    follow_move(moving)


def _refuse_meta(named: dict[str, Tensor], conversion: Conversion) -> None:
    if conversion.empty or conversion.device is None or conversion.device.type == "meta":
        return
    if on_meta := [name for name, tensor in named.items() if tensor.is_meta]:
        raise _MetaTensorError(
            f"These tensors are on the meta device, so they have no values to move to "
            f"{conversion.device}: {', '.join(on_meta)}. Use ts.materialize, then load them."
        )


class _MetaTensorError(TruestepError, NotImplementedError):
    """`Module.to` raises NotImplementedError for this, and callers catch that."""


def _converted_views(named: dict[str, Tensor], conversion: Conversion) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for views in names.find_views(named):
        members = [named[name] for name in views.placements]
        if any(map(conversion.changes_strides, members)):
            views.refuse(f"{conversion.memory_format} would lay one of them out anew")
        probes = [member.new_empty(0) for member in members]
        if all(conversion(probe) is probe for probe in probes):
            converted |= dict(zip(views.placements, members))
        elif views.obstacle:
            views.refuse(views.obstacle)
        else:
            converted |= views.over(conversion(views.span(members[0])))
    return converted
