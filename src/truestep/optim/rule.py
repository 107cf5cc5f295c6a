"""What a rule sees, and the one place where it is called: on tensors, or on traced values."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.errors import TruestepError
from truestep.optim.shared import Shared
from truestep.precision import Keeper
from truestep.program import compute_dtype
from truestep.trace import Dims, ParameterShape, Priority, Value

# A float, or a 0-d float64 tensor where the optimizer was given a tensor.
Scalar = Any
Rule = Callable[..., torch.Tensor]

_hyperparameters: "weakref.WeakKeyDictionary[Any, tuple[str, ...]]" = weakref.WeakKeyDictionary()


def is_tensor(hyperparameter: Scalar) -> bool:
    """Whether the optimizer was given a tensor for it, whether or not the rule is being traced."""
    if isinstance(hyperparameter, Value):
        return hyperparameter.priority is not Priority.NUMBER
    return isinstance(hyperparameter, torch.Tensor)


def is_set(hyperparameter: Scalar) -> bool:
    """Whether a hyperparameter may be other than 0. A tensor is not read, so it always may."""
    return is_tensor(hyperparameter) or bool(hyperparameter)


def plain(hyperparameter: Any) -> Any:
    """NumPy's values as Python's, and any sequence, such as a configuration's list, as a tuple."""
    if isinstance(hyperparameter, (np.ndarray, np.generic)):
        hyperparameter = hyperparameter.tolist()
    is_text = isinstance(hyperparameter, (str, bytes))
    if isinstance(hyperparameter, Sequence) and not is_text:
        return tuple(map(plain, hyperparameter))
    return hyperparameter


def hyperparameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """The keys of a parameter group that a function asks for, as keyword-only arguments."""
    key = getattr(function, "__func__", function)
    if key not in _hyperparameters:
        parameters = inspect.signature(function).parameters.values()
        _hyperparameters[key] = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    return _hyperparameters[key]


def takes_shared(rule: Rule) -> bool:
    """Whether a rule has the fourth positional argument, through which it sees all parameters."""
    parameters = inspect.signature(rule).parameters.values()
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters) > 3


def real_shape(param: torch.Tensor) -> tuple[int, ...]:
    """The shape in which a rule sees a parameter: as real numbers, and with a dimension."""
    return (*param.shape, 2) if param.is_complex() else tuple(param.shape) or (1,)


class OwnShape(NamedTuple):
    """The shape of a state tensor that does not have its parameter's, such as a row statistic."""

    dims: Dims | None  # None if it is not made of the parameter's dimensions, so no program has it
    sizes: tuple[int, ...] = ()  # only then

    def beside(self, param: torch.Tensor) -> tuple[int, ...]:
        if self.dims is None:
            return self.sizes
        return ParameterShape(real_shape(param)).sizes_of(self.dims)


class State:
    """One parameter's state. Tensors read as float32 at least, and counters as float64.

    Assign an entry to change it, or to add a tensor of the parameter's shape.
    """

    def __init__(self, stored: Mapping[str, Any], counters: frozenset[str]) -> None:
        self._stored = stored
        self._counters = counters
        self.changed: dict[str, Any] = {}
        self.read: dict[str, Any] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.changed or key in self._stored

    def __getitem__(self, key: str) -> torch.Tensor:
        known = self.changed if key in self.changed else self.read
        value = known[key] if key in known else self._stored[key]
        dtype = torch.float64 if key in self._counters else compute_dtype(value.dtype)
        wide: torch.Tensor = value if value.dtype == dtype else value.to(dtype)
        known[key] = wide
        return wide

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __setitem__(self, key: str, value: torch.Tensor) -> None:
        if not isinstance(value, (torch.Tensor, Value)):
            raise TypeError(f"state[{key!r}] takes a tensor, not {type(value).__name__}.")
        self.changed[key] = self.rounded(key, value) if key in self._counters else value

    def rounded(self, key: str, value: torch.Tensor) -> torch.Tensor:
        """`value` at the precision in which the counter `key` is stored."""
        return value.to(self._stored[key].dtype).double()


class RuleCall(NamedTuple):
    """A rule, and all that is done around it for any rule."""

    rule: Rule
    counters: frozenset[str]
    maximize: bool
    keeper: Keeper
    own_shapes: Mapping[str, OwnShape]

    def state_dtype(self, param_dtype: torch.dtype) -> torch.dtype:
        """That of the state beside such a parameter, where it is not made narrower."""
        return self.keeper.precision.plain_dtype(param_dtype)

    def __call__(
        self,
        param: Any,
        grad: Any,
        stored: Mapping[str, Any],
        hyperparameters: Mapping[str, Any],
        shared: Shared | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """The new parameter and the state entries that change, not yet rounded to their dtypes."""
        wide = compute_dtype(param.dtype)
        weights, grad = param.to(wide), grad.to(wide)
        state = State(stored, self.counters)
        views = (state, shared) if shared is not None and takes_shared(self.rule) else (state,)
        new = self.rule(weights, -grad if self.maximize else grad, *views, **hyperparameters)
        for key in self.keeper.own_keys.intersection(state.changed):
            raise TruestepError(
                f"The rule assigns state[{key!r}], where state_dtype, master_weights or "
                "stochastic_rounding keeps a tensor. Create that key in initial_state, and the "
                "option takes another."
            )
        if not isinstance(new, (torch.Tensor, Value)):
            raise TypeError(f"A rule returns the new parameter, not {type(new).__name__}.")
        # An entry that was only read may have been changed in place, as by `average *= beta`.
        return new, state.read | state.changed
