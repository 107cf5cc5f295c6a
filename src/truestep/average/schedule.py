"""When an average moves, and how far."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.engine import is_capturing, refuse_capture
from truestep.program.evaluate import to_device

Decay = float | Callable[[Any], Any] | Literal["equal"]


@dataclass(frozen=True)
class Schedule:
    decays: tuple[Decay, ...]
    warmup: float
    start: int
    every: int

    @classmethod
    def of(
        cls, decay: Decay | Sequence[Decay], warmup: float, start: int, every: int
    ) -> "Schedule":
        decays = tuple(decay) if isinstance(decay, list | tuple) else (decay,)
        if not decays:
            raise ValueError("Invalid decay: the list is empty. Pass at least one, such as 0.999.")
        for each in decays:
            in_range = isinstance(each, numbers.Real) and 0 <= float(each) <= 1
            if not (in_range or callable(each) or (isinstance(each, str) and each == "equal")):
                raise ValueError(
                    f'Invalid decay: {each!r}. Pass a number from 0 to 1, "equal", a function of '
                    "the update count, or a list of these."
                )
        if isinstance(warmup, bool) or not (warmup == 0 or warmup >= 1):
            raise ValueError(
                f"Invalid warmup: {warmup!r}. Pass 0 for none, or a number such as 10."
            )
        return cls(
            decays, warmup, checked_count("start", start, 0), checked_count("every", every, 1)
        )

    def __str__(self) -> str:
        decays = ", ".join("a function" if callable(d) else str(d) for d in self.decays)
        return f"decay {decays}, warmup {self.warmup:g}, start {self.start}, every {self.every}"

    @property
    def needs_count(self) -> bool:
        """Whether an update depends on more than that there has been one before."""
        constant = all(isinstance(decay, numbers.Real) for decay in self.decays)
        return not constant or (self.warmup, self.start, self.every) != (0, 0, 1)

    def is_due(self, steps: Any) -> Any:
        """Whether the step that follows `steps` earlier ones, a number or a tensor, updates."""
        return (steps >= self.start) & ((steps - self.start) % self.every == 0)

    def steps_for(self, updates: int) -> int:
        """The step count just after that many updates."""
        return self.start + (updates - 1) * self.every + 1 if updates else 0

    def weights(self, updates: int) -> list[float]:
        """The model's share in each average, at the update that follows `updates` earlier ones."""
        if updates == 0:
            return [1.0] * len(self.decays)
        weights = []
        for decay in self.decays:
            if callable(decay):
                decay = float(decay(updates))
                if not 0 <= decay <= 1:
                    raise ValueError(
                        f"Invalid decay: {decay} after {updates} updates. The decay function must "
                        "return a number from 0 to 1."
                    )
            weights.append(float(self._weight(decay, updates, max)))
        return weights

    def weights_on_device(self, updates: Tensor) -> Tensor:
        """`weights` for a float64 count, without reading it."""
        weights = []
        for decay in self.decays:
            value: Any = decay
            if callable(decay):
                with _RefuseReading():
                    value = decay(updates)
            if isinstance(value, numbers.Real):
                value = torch.full_like(updates, float(value))
            weights.append(self._weight(value, updates, torch.maximum))
        return torch.stack(weights).where(updates > 0, 1.0)

    def _weight(self, decay: Any, updates: Any, larger: Callable[[Any, Any], Any]) -> Any:
        weight = 1 / (updates + 1) if isinstance(decay, str) else 1 - decay
        if self.warmup:
            weight = larger(weight, 1 - (1 + updates) / (self.warmup + updates))
        return weight


class Clock:
    """Counts steps and updates: on the host, or on a device that must not be waited for."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._host = 0, 0
        self._counts: Tensor | None = None
        self._weights: list[Tensor] = []

    @property
    def device(self) -> torch.device | None:
        return None if self._counts is None else self._counts.device

    def read(self) -> tuple[int, int]:
        """Steps and updates so far."""
        if self._counts is None:
            return self._host
        steps, updates = self._counts.tolist()
        return int(steps), int(updates)

    def set(self, steps: int, updates: int) -> None:
        self._host = steps, updates
        if self._counts is not None:  # In place, because a captured graph holds the address.
            self._counts.copy_(torch.tensor(self._host))

    def keep_on(self, device: torch.device | None) -> None:
        """Count on `device` from now on, or on the host."""
        if device == self.device:
            return
        self._host, self._counts = self.read(), None
        if device is not None:
            with torch.inference_mode(False):
                self._counts = torch.tensor(self._host, dtype=torch.float64, device=device)
                self._weights = [self._counts.new_zeros(()) for _ in self.schedule.decays]

    def next_weights(self) -> list[float] | list[Tensor] | None:
        """The model's share in each average at the coming step; None if that is known to be 0."""
        if self._counts is None:
            steps, updates = self._host
            return self.schedule.weights(updates) if self.schedule.is_due(steps) else None
        counts = self._counts
        if any(map(callable, self.schedule.decays)) and not is_capturing():
            weights = counts.new_tensor(self.schedule.weights(self.read()[1]))
        else:
            weights = self.schedule.weights_on_device(counts[1])
        for slot, weight in zip(self._weights, weights * self.schedule.is_due(counts[0])):
            slot.copy_(weight)
        return self._weights

    def advance(self, skipped: Tensor | None = None) -> Tensor | None:
        """Count a step, unless `skipped`. On a device, returns whether it was an update."""
        if self._counts is None:
            steps, updates = self._host
            self._host = steps + 1, updates + bool(self.schedule.is_due(steps))
            return None
        due: Tensor = self.schedule.is_due(self._counts[0])
        taken = torch.ones_like(due)
        if skipped is not None:  # It is on the host after `step(grad_norm=a_number)`.
            taken = to_device(skipped.reshape(()) == 0, due.device)
        due = due & taken
        self._counts.add_(torch.stack([taken, due]))
        for weight in self._weights:
            weight.mul_(due)
        return due


class _RefuseReading(TorchFunctionMode):
    """Refuses to read a tensor in a capture, which CUDA would answer with an obscure error."""

    _READS = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy", "cpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._READS:
            refuse_capture(
                "the EMA's decay function needs the update count as a Python number, and here it "
                "is a tensor. Use torch.where, torch.clamp and the like in place of if, min and "
                "math; or pass warmup=."
            )
        return func(*args, **kwargs or {})


def checked_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"Invalid {name}: {value!r}. Pass a whole number, {least} or more.")
    return int(value)
