"""Programs that are made once the dtypes of their tensors are known."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch

from truestep.program.builder import chain
from truestep.program.ir import Program


class GenericProgram(Protocol):
    """A program for any dtypes. Equal ones must give equal programs.

    A `Program` is one too. The engine refuses a tensor whose dtype is not that of its slot.
    """

    def __hash__(self) -> int: ...

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program: ...


class Built(NamedTuple):
    """The program `build(*options, *dtypes)`, given the dtypes of the slots that it names."""

    build: Callable[..., Program]
    slots: tuple[str, ...]
    options: tuple[Hashable, ...] = ()

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        return _built(self.build, *self.options, *(dtypes[slot] for slot in self.slots))


@lru_cache(maxsize=1024)
def _built(build: Callable[..., Program], *arguments: Hashable) -> Program:
    return build(*arguments)


class Chained(NamedTuple):
    """Two programs as one; see `chain`."""

    first: GenericProgram
    second: GenericProgram
    keep: bool = True

    def specialise(self, dtypes: Mapping[str, torch.dtype]) -> Program:
        return _chain(self.first.specialise(dtypes), self.second.specialise(dtypes), self.keep)


_chain = lru_cache(maxsize=1024)(chain)
