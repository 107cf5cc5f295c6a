"""Every tensor of a module under every name, without the prefixes that wrappers add."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from truestep.errors import TruestepError
from truestep.torch_internals.modules import (
    WRAPPED_CHILD_NAMES,
    buffers_of,
    children_of,
    parameters_of,
    unsaved_buffers_of,
    wrapped_child,
)


class Registration(NamedTuple):
    """One name of a tensor, and the place where the tensor is registered under it."""

    name: str
    tensor: Tensor
    owner: nn.Module
    attribute: str
    is_parameter: bool

    @property
    def persistent(self) -> bool:
        """Whether the name is in the module's state dict."""
        return self.is_parameter or self.attribute not in unsaved_buffers_of(self.owner)

    def put(self, tensor: Tensor) -> None:
        """Register `tensor` here instead, in the same position and without running any hook."""
        (parameters_of if self.is_parameter else buffers_of)(self.owner)[self.attribute] = tensor


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any outer wrappers."""
    while (child := wrapped_child(module)) is not None:
        module = children_of(module)[child]
    return module


def named_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module once for each path to it, with the prefix of its names: "" or "a.b."."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(root).__name__}")
    found = [("", root)]
    _descend("", root, found, set())
    return found


def _descend(
    prefix: str, module: nn.Module, found: list[tuple[str, nn.Module]], ancestors: set[int]
) -> None:
    # As an inner function this would be a reference cycle, and keep the model alive.
    ancestors.add(id(module))
    for name, child in children_of(module).items():
        if child is None or id(child) in ancestors:
            continue
        wrapped = name in WRAPPED_CHILD_NAMES and name == wrapped_child(module)
        path = prefix if wrapped else f"{prefix}{name}."
        found.append((path, child))
        if children_of(child):
            _descend(path, child, found, ancestors)
    ancestors.remove(id(module))


def slots(module: nn.Module) -> list[Registration]:
    """Every name of every parameter, then of every buffer, in torch's order."""
    return slots_in(named_modules(module))


def named_tensors(
    module: nn.Module, *, parameters: bool = True, buffers: bool = True
) -> dict[str, Tensor]:
    """Parameters, then buffers, in torch's order. A tied tensor is there under each name."""
    modules = named_modules(module)
    pairs = [
        (prefix + attribute, tensor)
        for registry_of in compress((parameters_of, buffers_of), (parameters, buffers))
        for prefix, owner in modules
        for attribute, tensor in registry_of(owner).items()
        if tensor is not None
    ]
    named = dict(pairs)
    if len(named) < len(pairs):
        _refuse_repeats(name for name, _ in pairs)
    return named


def state_dict_names(module: nn.Module, keys: Iterable[str] | None = None) -> dict[str, str]:
    """Map the keys of `module.state_dict()` to names, by dropping what wrappers add to them.

    Keys that are not tensors of the module (extra state, the work of hooks) are mapped too.
    """
    return {key: _name(module, key) for key in (module.state_dict() if keys is None else keys)}


def incoming_tensors(
    module: nn.Module, state_dict: Mapping[str, Any], prefix: str
) -> dict[str, Tensor]:
    """By name, the tensors that a state dict has for `module`, whose keys begin with `prefix`."""
    return {
        _name(module, key.removeprefix(prefix)): value
        for key, value in state_dict.items()
        if key.startswith(prefix) and isinstance(value, Tensor)
    }


def slots_in(modules: list[tuple[str, nn.Module]]) -> list[Registration]:
    """As `slots`, given the `named_modules`."""
    found = [
        Registration(prefix + attribute, tensor, owner, attribute, is_parameter)
        for registry_of, is_parameter in ((parameters_of, True), (buffers_of, False))
        for prefix, owner in modules
        for attribute, tensor in registry_of(owner).items()
        if tensor is not None
    ]
    if len({slot.name for slot in found}) < len(found):
        _refuse_repeats(slot.name for slot in found)
    return found


def _refuse_repeats(names: Iterable[str]) -> NoReturn:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    raise TruestepError(
        f"A wrapper and the module inside it both register {', '.join(repeated)}. "
        "Rename the wrapper's tensors, or pass the module inside it."
    )


def _name(module: nn.Module, key: str) -> str:
    head, dot, rest = key.partition(".")
    children, wrapped = children_of(module), wrapped_child(module)
    if dot and head in children and children[head] is not None:
        return ("" if head == wrapped else head + dot) + _name(children[head], rest)
    # Some wrappers take their own prefix out of the state dict.
    return key if wrapped is None else _name(children[wrapped], key)
