"""Calls of a torch function on whole matrices, and cutting a program into parts at them.

A `call` node's first input is a value over all elements, seen as a matrix whose rows are the
parameter's first dimension. The other inputs are arguments. No kernel computes such a node. The
program is run in parts, and the function is called between them, on a buffer that one part has
written and the later ones read.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from truestep.program.builder import Builder
from truestep.program.ir import Program


class Call(NamedTuple):
    """The attribute of a `call` node."""

    function: Callable[..., torch.Tensor]
    dtype: torch.dtype  # of the matrices, before and after
    # The further arguments and the keywords, with `...` in the place of each further input.
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "a function")

    def __call__(self, matrices: torch.Tensor, numbers: Iterator[float]) -> torch.Tensor:
        arguments, keywords = _filled((self.arguments, self.keywords), numbers)
        if torch.amp.is_autocast_available(kind := matrices.device.type):
            with torch.autocast(kind, enabled=False):
                result = self.function(matrices, *arguments, **dict(keywords))
        else:
            result = self.function(matrices, *arguments, **dict(keywords))
        if not isinstance(result, torch.Tensor) or result.shape != matrices.shape:
            found = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result)
            raise ValueError(
                f"{self} must return a tensor of the shape that it is given, "
                f"{tuple(matrices.shape)}, but returned {found}."
            )
        return result


def _filled(structure: Any, numbers: Iterator[float]) -> Any:
    """A program's numbers are all floats, so whole ones are made ints again, for `range`."""
    if structure is ...:
        number = next(numbers)
        return int(number) if number.is_integer() else number
    if type(structure) is tuple:
        return tuple([_filled(item, numbers) for item in structure])
    return structure


class Part(NamedTuple):
    """A program without calls. Unless it is the last, it only fills `buffer` for its `call`."""

    program: Program
    buffer: str = ""
    call: Call | None = None
    inputs: tuple[str, ...] = ()  # the names of the call's arguments

    def apply(self, matrices: torch.Tensor, arguments: Mapping[str, float]) -> torch.Tensor:
        assert self.call is not None
        return self.call(matrices, (arguments[name] for name in self.inputs))


def has_calls(program: Program) -> bool:
    return len(parts_of(program)) > 1


@lru_cache(maxsize=1024)
def parts_of(program: Program) -> tuple[Part, ...]:
    """The last part does all of the program's stores, and so recomputes what they need."""
    if all(node.op != "call" for node in program.nodes):
        return (Part(program),)
    builder, numbers, parts = Builder(), list[int](), list[Part]()
    builder.slots = dict(program.named_slots)
    for op, inputs, dtype, attribute in program.nodes:
        if op != "call":
            numbers.append(builder.node(op, tuple(numbers[i] for i in inputs), dtype, attribute))
            continue
        buffer, names = f"call.{len(parts)}", [program.nodes[i].attribute for i in inputs[1:]]
        numbers.append(builder.load(buffer, attribute.dtype))
        filling = builder.finish({buffer: numbers[inputs[0]]})
        parts.append(Part(filling, buffer, attribute, tuple(names)))
    stores = {name: numbers[source] for name, source in program.stores}
    skip = None if program.skip is None else numbers[program.skip]
    return (*parts, Part(builder.finish(stores, [numbers[i] for i in program.results], skip)))
