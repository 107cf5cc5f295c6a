"""What ties the parameters of a step together: sums over all of them, and common numbers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from truestep.errors import TruestepError
from truestep.program.evaluate import fold, scalar_device
from truestep.torch_internals.distributed import is_dtensor

# Takes "sum", "max" or "min", a name, and one parameter's values; gives the result for all.
Combine = Callable[[str, str, Any], Any]
Key = tuple[str, str]


class Shared:
    """A rule's view of the whole step. A rule gets it if it has a fourth positional argument.

    `shared.sum(name, values)` is the sum of `values` over their elements and over all parameters
    that ask for `name` in this step, as a 0-d float64 tensor. `max` and `min` work alike.
    """

    def __init__(self, numbers: Mapping[str, Any], combine: Combine) -> None:
        self._numbers = numbers
        self._combine = combine
        self._asked: set[str] = set()
        self.changed: dict[str, Any] = {}

    def sum(self, name: str, values: torch.Tensor | float) -> torch.Tensor:
        return self._ask("sum", name, values)

    def max(self, name: str, values: torch.Tensor | float) -> torch.Tensor:
        return self._ask("max", name, values)

    def min(self, name: str, values: torch.Tensor | float) -> torch.Tensor:
        return self._ask("min", name, values)

    def _ask(self, op: str, name: str, values: Any) -> torch.Tensor:
        if not isinstance(name, str):
            raise TruestepError(f'shared.{op} takes a name first, as in shared.{op}("squares", x).')
        if name in self._asked:
            raise TruestepError(
                f"The rule asks for the shared result {name!r} twice for one parameter. Keep the "
                "first result in a variable, or give the second another name."
            )
        self._asked.add(name)
        result: torch.Tensor = self._combine(op, name, values)
        return result

    def __getitem__(self, key: str) -> Any:
        """One of the class's `_shared_keys`. Every parameter sees its value before the step."""
        return self.changed[key] if key in self.changed else self._numbers[key]

    def __setitem__(self, key: str, value: torch.Tensor) -> None:
        """All parameters must assign the same value."""
        self.changed[key] = value


class Totals:
    """The results of `shared.sum` for a rule that is called on one parameter at a time.

    They are found before the step, in rehearsals that change nothing. A rehearsal calls the rule on
    every parameter, and a result that is not known yet is stood in for by the parameter's own part.
    Only what the rule asked for before its first stand-in can be trusted, so each rehearsal
    finds at least one more result.
    """

    def __init__(self, rehearsals: Sequence[Callable[["Totals"], object]]) -> None:
        self._known: dict[Key, torch.Tensor] = {}
        self._parts: dict[Key, torch.Tensor] | None = None
        while asked := list(filter(None, map(self._rehearse, rehearsals))):
            later = {key for parts in asked for key in list(parts)[1:]}
            ready = [key for key in dict.fromkeys(next(iter(p)) for p in asked) if key not in later]
            if not ready:
                raise TruestepError(
                    f"The rule asks for the shared results {sorted(name for _, name in later)} in "
                    "one order for some parameters, and in another for others. Use one order."
                )
            for key in ready:
                parts = [each[key] for each in asked if key in each]
                with torch.enable_grad():  # Only a differentiable step's parts have a history.
                    stacked = torch.stack([part.to(parts[0].device) for part in parts])
                    self._known[key] = fold(key[0], stacked)
        self._parts = None

    def _rehearse(self, call: Callable[["Totals"], object]) -> dict[Key, torch.Tensor]:
        parts = self._parts = {}
        try:
            call(self)
        except Exception:
            if not parts:  # Otherwise a stand-in may be the cause, and a later rehearsal will tell.
                raise
        return parts

    def __call__(self, op: str, name: str, values: Any) -> torch.Tensor:
        if (op, name) in self._known:
            return self._known[op, name].clone()
        if self._parts is None:
            raise TruestepError(f"The rule asks for the shared result {name!r} in some calls only.")
        part = self._parts[op, name] = _reduced(op, values)
        return part.clone()


def _reduced(op: str, values: torch.Tensor | float) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    values = values.to(scalar_device(values.device))
    if op != "sum" and is_dtensor(values):  # torch takes no maximum of an empty shard.
        values = values.full_tensor()  # type: ignore[attr-defined]
    if op == "sum":
        part = values.sum(dtype=torch.float64)
    elif values.numel():
        part = (values.amax() if op == "max" else values.amin()).double()
    else:
        part = values.sum(dtype=torch.float64) + (-math.inf if op == "max" else math.inf)
    return part.full_tensor() if is_dtensor(part) else part  # type: ignore[union-attr]
