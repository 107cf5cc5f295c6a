"""Parameter groups in which some numbers are kept on the device, such as Prodigy's `d`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from truestep.program.evaluate import scalar_device


class DeviceNumbers:
    """Numbers that kernels change at every step, and that all groups of an optimizer show."""

    def __init__(self, types: Mapping[str, type]) -> None:
        self.types = types
        self.tensors: dict[str, torch.Tensor] = {}

    def show_in(self, groups: list[dict[str, Any]]) -> None:
        """Put a `LiveGroup` in the place of each other dict, and follow the parameters' device.

        Where the first group is such a dict, as it is after a load, its numbers are taken.
        """
        params = (param for group in groups for param in group["params"] if not param.is_meta)
        device = scalar_device(next((param.device for param in params), torch.device("cpu")))
        for key in self.types:
            if key not in self.tensors:
                with torch.inference_mode(False):
                    self.tensors[key] = torch.zeros((), dtype=torch.float64, device=device)
            elif self.tensors[key].device != device:
                self.tensors[key] = self.tensors[key].to(device)
        for number, group in enumerate(groups):
            if isinstance(group, LiveGroup) and group.numbers is self:
                group.follow()
                continue
            if number == 0:
                for key in self.types.keys() & group.keys():
                    self.write(key, group[key])
            groups[number] = LiveGroup(group | dict.fromkeys(self.types), self)

    def follow(self, group: dict[str, Any], given: dict[str, Any]) -> None:
        """Keep the caller's dict in step with the `LiveGroup` that has taken its place.

        It loses the numbers, which would be out of date there.
        """
        if isinstance(group, LiveGroup) and not isinstance(given, LiveGroup):
            for key in self.types:
                given.pop(key, None)
            group.given = given

    def beside(self, params: list[Any]) -> dict[str, torch.Tensor]:
        """The tensors for a step. One on the meta device has no values to leave in them."""
        if params and getattr(params[0], "is_meta", False):
            return {key: tensor.to("meta") for key, tensor in self.tensors.items()}
        return self.tensors

    def read(self, key: str) -> Any:
        return self.types[key](self.tensors[key].item())

    def write(self, key: str, value: Any) -> None:
        """The tensor keeps its memory, which a captured graph reads, and drops its history."""
        self.tensors[key] = self.tensors[key].detach().fill_(float(value))


def _on_current_values(name: str) -> Callable[..., Any]:
    def method(self: "LiveGroup", *args: Any) -> Any:
        for group in (self, *args):
            if isinstance(group, LiveGroup):
                group.follow()
                dict.update(group, {key: group[key] for key in group.numbers.types})
        return getattr(dict, name)(self, *args)

    return method


class LiveGroup(dict[str, Any]):
    """A group that reads those numbers as Python's, and only then waits for the device.

    A copy or a pickle of it is a plain dict of that moment.
    """

    def __init__(self, entries: Mapping[str, Any], numbers: DeviceNumbers) -> None:
        super().__init__(entries)
        self.numbers = numbers
        self.given: dict[str, Any] = {}  # the caller's own dict, in which an edit counts too

    def follow(self) -> None:
        super().update({key: value for key, value in self.given.items() if key in self})

    def __getitem__(self, key: str) -> Any:
        if key in self.numbers.types:
            return self.numbers.read(key)
        return self.given.get(key, super().__getitem__(key))

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self.numbers.types:
            self.numbers.write(key, value)
        else:
            self.given[key] = value
        super().__setitem__(key, value)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> "LiveGroup":  # type: ignore[override, misc]
        self.update(other)
        return self

    def __iter__(self) -> Iterator[str]:
        """Without this, `dict(group)` would copy the entries and not ask `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    items, values = _on_current_values("items"), _on_current_values("values")
    pop, setdefault = _on_current_values("pop"), _on_current_values("setdefault")
    __eq__, __ne__ = _on_current_values("__eq__"), _on_current_values("__ne__")
    __repr__ = _on_current_values("__repr__")
