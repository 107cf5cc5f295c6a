"""Which tensors a step is in the middle of changing, or has left half changed."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from torch import Tensor
from torch.optim import Optimizer

from truestep import signals
from truestep.engine.optimizers import parameter_names
from truestep.torch_internals.conversion import storage_id
from truestep.torch_internals.memory_layout import version_or_zero

_running: list[Optimizer] = []
# For each tensor of a failed step, by `id`: the tensor, its version then, and what happened.
_left: dict[int, tuple["weakref.ref[Tensor]", int, str]] = {}


class Changing:
    """Around the part of a step that writes. Signals wait, and an exception marks the tensors.

    Code that `may_refuse` can raise before its first write, and then marks nothing. Where the
    parameters' versions would not show that, as when another rank wrote, `has_written` tells.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        may_refuse: bool = False,
        has_written: Callable[[], bool] | None = None,
    ) -> None:
        self._optimizer, self._hold, self._has_written = optimizer, signals.held(), has_written
        self._versions = _versions(optimizer) if may_refuse or has_written else None

    def __enter__(self) -> None:
        self._hold.__enter__()
        _running.append(self._optimizer)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            _running.remove(self._optimizer)
            if error is None:
                for _, tensor in _tensors(self._optimizer) if _left else ():
                    _left.pop(id(tensor), None)
            elif self._versions != _versions(self._optimizer) or (
                self._has_written and self._has_written()
            ):
                _mark(self._optimizer, error)
        finally:
            self._hold.__exit__(None, None, None)


def why_not_whole(tensors: Iterable[Tensor]) -> str:
    """Why one of these tensors may hold the values of no step, or else "".

    A failed step counts until the tensor is written in place, as by a load, or stepped again.
    """
    doubts = {}
    for reference, version, text in list(_left.values()):
        if (tensor := reference()) is not None and version_or_zero(tensor) == version:
            doubts[_memory(tensor)] = text
    for optimizer in list(_running):
        cause = f"a step of {type(optimizer).__name__} is changing it"
        doubts |= {_memory(t): _doubt(name, cause) for name, t in _tensors(optimizer)}
    return next(filter(None, map(doubts.get, map(_memory, tensors))), "") if doubts else ""


def _mark(optimizer: Optimizer, error: BaseException) -> None:
    failure = f"{type(error).__name__}: {error}".removesuffix(": ")
    cause = f"a step of {type(optimizer).__name__} stopped halfway ({failure})"
    for name, tensor in _tensors(optimizer):
        key = id(tensor)
        reference = weakref.ref(tensor, lambda _, key=key: _left.pop(key, None))  # type: ignore[misc]
        _left[key] = reference, version_or_zero(tensor), _doubt(name, cause)


def _doubt(name: str, cause: str) -> str:
    return f"{name} may be half updated: {cause}"


def _tensors(optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
    """The parameters that are being trained, and their state."""
    names = parameter_names(optimizer)
    for p in _parameters(optimizer):
        if p.requires_grad or p.grad is not None:
            yield names[id(p)], p
            state = getattr(optimizer, "state", {}).get(p)
            for key, value in list(state.items()) if isinstance(state, dict) else ():
                if isinstance(value, Tensor):
                    yield f"{key!r} in the state of {names[id(p)]}", value


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable(group["params"] for group in optimizer.param_groups)


def _versions(optimizer: Optimizer) -> list[int]:
    return list(map(version_or_zero, _parameters(optimizer)))


def _memory(tensor: Tensor) -> int:
    return storage_id(tensor) or id(tensor)
