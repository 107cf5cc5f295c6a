"""What an optimizer's state starts as, learned from a copy of it that steps one small parameter.

The parameter has random weights and a gradient of zero. So state that stays uniform does not come
from the weights, and state that equals them is a copy of them. Nothing is known of any other.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.checkpoint.inner import inner_optimizers
from truestep.checkpoint.storage.nested import KeyPath, children, tensors_in
from truestep.checkpoint.storage.regions import Shape
from truestep.optim import RuleOptimizer
from truestep.torch_internals.optimizers import FORM_OPTIONS

_STEPS = 10  # Slow weights may appear only at the first of their rare updates.
_LARGE = 128  # From this size on, some optimizers factor their state.
_OURS = ("step", "_truestep", "_truestep_watch", "_planner", "_checker")


class Start(NamedTuple):
    axes: tuple[int | range, ...]
    """For each dimension of the state: the parameter's that it follows, or its own extent."""
    value: complex | None
    """What each element starts as, if that is one number."""
    is_weights: bool

    def shape_for(self, parameter: Shape) -> Shape:
        return tuple(parameter[axis] if type(axis) is int else len(axis) for axis in self.axes)  # type: ignore[arg-type]


def starts(
    optimizer: Any, options: dict[str, Any], p: Tensor, later: tuple[dict[str, Any], dict[str, Any]]
) -> dict[KeyPath, Start]:
    """The first value of each state tensor of a parameter like `p`. Empty if probing fails.

    `later` has the numbers in the group and in the parameter's state at a later step of the run.
    """
    order = sorted(range(p.ndim), key=p.shape.__getitem__)
    devices = [] if p.is_cpu else [p.device]
    for way in product((False, True), repeat=2):
        with (
            suppress(Exception),  # The step may need anything: a closure, a model, other ranks.
            warnings.catch_warnings(),
            torch.random.fork_rng(devices, device_type=p.device.type if devices else "cuda"),
            torch.inference_mode(False),
        ):
            warnings.simplefilter("ignore")
            found = []
            for shift in (0, 1):  # What comes out alike for both does not depend on the size.
                sizes = [
                    1 if n == 1 else min(n, _LARGE) + order.index(axis) + shift
                    for axis, n in enumerate(p.shape)
                ]
                weights = torch.rand(sizes, generator=torch.Generator(), device="cpu").add_(1)
                small = nn.Parameter(weights.to(p.device, p.dtype))
                found.append(_observe(optimizer, options, small, later, *way))
            return {path: start for path, start in found[0].items() if found[1].get(path) == start}
    return {}


def _observe(
    optimizer: Any, options: dict[str, Any], p: Tensor, later: Any, is_early: bool, is_sparse: bool
) -> dict[KeyPath, Start]:
    """Step a copy of the optimizer on `p`, and see how each state tensor starts.

    `is_early` takes the state from the constructor, and `is_sparse` gives a sparse gradient.
    """
    group = copy.deepcopy(options) | {"params": [p]}
    forms = FORM_OPTIONS if isinstance(optimizer, RuleOptimizer) else group.keys() & FORM_OPTIONS
    group |= dict.fromkeys(forms, False) | dict.fromkeys(group.keys() & {"weight_decay"}, 0.0)
    twin, weights = _twin(optimizer, group), p.detach().clone()
    if is_early:
        known, (_, *wanted) = vars(twin) | group, inspect.signature(type(twin)).parameters
        twin.state[p].update(type(twin)([p], **{name: known[name] for name in wanted}).state[p])
    with _Filling(state := twin.state[p]):
        if callable(getattr(twin, "train", None)):
            twin.train()
        for step in range(_STEPS + 2):
            if step == _STEPS:  # Some state begins to follow the weights late in a run.
                group.update(later[0])
                for key in later[1].keys() & state.keys():
                    own, number = state[key], later[1][key]
                    state[key] = torch.full_like(own, number) if isinstance(own, Tensor) else number
            zeros = torch.zeros_like(p)
            p.grad = zeros.to_sparse(1) if is_sparse else zeros
            twin.step()

    found, saved_at = {}, {}
    with suppress(Exception):  # A state dict may keep the same tensors under other keys.
        saved_at = {id(t): path for path, t in tensors_in(twin.state_dict()["state"][0])}
    for path, last in tensors_in(twin.state[p]):
        first = state.first.get(path, last)
        axes = tuple(p.shape.index(n) if n in p.shape and n > 1 else range(n) for n in last.shape)
        is_weights = _is_copy(first, weights) or (_is_copy(last, p) and not _is_uniform(p))
        is_number = last.numel() and not is_weights and _is_uniform(first) and _is_uniform(last)
        value = first.flatten()[0].item() if is_number else None
        found[saved_at.get(id(last), path)] = Start(axes, value, is_weights)
    return found


def _twin(optimizer: Any, group: dict[str, Any]) -> Any:
    """A copy of the optimizer with only this group.

    It has no state, hooks or large tensors, and nothing that `ts.fuse` or `ts.shard` has added.
    """
    originals = [optimizer, *inner_optimizers(optimizer).values()]
    copies: dict[int, Any] = {}
    for each in originals:
        kind = getattr(each, "_unsharded", type(each))
        copies[id(each)] = object.__new__(getattr(kind, "_unfused", kind))
        copies |= {id(each.state): defaultdict(_State), id(each.param_groups): [group]}
    for each in originals:
        attributes, blank = {}, vars(torch.optim.SGD(group["params"]))
        for name, value in vars(each).items():
            if name in blank and name.startswith("_"):  # where torch keeps the hooks
                attributes[name] = blank[name]
            elif id(value) in copies or not (name in _OURS or _is_bulky(value)):
                with suppress(Exception):  # A step that needs it will raise.
                    attributes[name] = copy.deepcopy(value, copies)
        twin = copies[id(each)]
        vars(twin).update(attributes)
        if isinstance(twin, RuleOptimizer):
            twin.__setstate__({"_truestep": type(each._truestep)()})
    return copies[id(optimizer)]


def _is_bulky(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return isinstance(value, nn.Module | nn.Parameter) or value.numel() > 1
    return any(_is_bulky(key) or _is_bulky(item) for key, item in children(value))


class _State(dict[Any, Any]):
    """A parameter's state, which remembers what each tensor in it was given first."""

    def __init__(self) -> None:
        self.first: dict[KeyPath, Tensor] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        for path, tensor in tensors_in(value, (key,)):
            self.first.setdefault(path, tensor.detach().clone())
        super().__setitem__(key, value)

    def update(self, *others: Any, **more: Any) -> None:
        for key, value in dict(*others, **more).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self[key] = self.get(key, default)
        return self[key]


class _Filling(TorchFunctionMode):
    """A tensor that is put into the state empty has its first value only once it is filled."""

    def __init__(self, state: _State) -> None:
        self._state = state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        untouched = []
        if func in (Tensor.fill_, Tensor.copy_, Tensor.zero_):
            untouched = [
                (path, tensor)
                for path, tensor in tensors_in(self._state)
                if tensor.data_ptr() == args[0].data_ptr()
                and _is_equal(tensor, self._state.first.get(path, tensor))
            ]
        result = func(*args, **kwargs or {})
        self._state.first |= {path: tensor.detach().clone() for path, tensor in untouched}
        return result


def _is_equal(one: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(one, other.to(one.dtype), 0, 0, equal_nan=True).all())


def _is_uniform(tensor: Tensor) -> bool:
    """Whether all elements are equal, up to the rounding differences of vector and scalar code."""
    return bool(torch.isclose(tensor, tensor.flatten()[0], atol=0, equal_nan=True).all())


def _is_copy(tensor: Tensor, weights: Tensor) -> bool:
    """Whether the tensor equals the weights, up to the rounding of a few lerps toward them."""
    if tensor.shape != weights.shape or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    rounding = max(torch.finfo(each.dtype).eps for each in (tensor, weights))
    return torch.allclose(tensor.to(weights.dtype), weights, rtol=_STEPS * rounding, atol=0)
