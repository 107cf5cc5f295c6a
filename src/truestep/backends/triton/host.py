"""Cells that lie on the host while their tensors are on the GPU, such as torch's `step`.

The kernels get their values as arguments, and the host computes their new values by itself. Only a
new value that depends on the device's data is waited for.
"""

from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.backends.batch import Batch, Integers, Operands
from truestep.program import REDUCTIONS, Builder, Program
from truestep.program.builder import needed
from truestep.program.evaluate import Scalars

_CPU = torch.device("cpu")


class Split(NamedTuple):
    """Both programs know a host cell as the argument `_argument(name)`."""

    device: Program  # after the program's own results, it gives the new values of `fetched`
    host: Program  # its results are the new values of `computed`
    fetched: tuple[str, ...]
    computed: tuple[str, ...]


def _argument(name: str) -> str:
    return f"{name} (on the host)"


@lru_cache(maxsize=512)
def split(program: Program, host_slots: frozenset[str]) -> Split:
    builder = Builder()
    old = {
        slot.name: builder.convert(builder.argument(_argument(slot.name)), slot.dtype)
        for slot in program.slots
        if slot.name in host_slots
    }
    numbers = builder.inline(program, old)
    skip = None if program.skip is None else numbers[program.skip]
    stores: dict[str, int] = {}
    fetched: dict[str, int] = {}
    computed: dict[str, int] = {}
    for name, source in program.stores:
        new = numbers[source]
        if name not in host_slots:
            stores[name] = new
            continue
        if skip is not None:
            new = builder.apply("select", skip, old[name], new)
        new = builder.convert(new, torch.float64)
        ops = {builder.nodes[number].op for number in needed(builder.nodes, [new])}
        (fetched if ops & {"load", *REDUCTIONS} else computed)[name] = new
    results = [*(numbers[number] for number in program.results), *fetched.values()]
    return Split(
        builder.finish(stores, results, skip),
        builder.finish({}, list(computed.values())),
        tuple(fetched),
        tuple(computed),
    )


class HostCells:
    """The host's share of a batch. `on_device` is the rest, with arguments for each row."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._split = split(batch.program, batch.host_slots)
        slots, program = batch.program.slots, self._split.device
        self.kept_slots = [batch.program.slot_index[slot.name] for slot in program.slots]
        self.on_device = replace(
            batch,
            program=program,
            argument_rows=np.arange(len(batch.sizes)),
            walks={
                (row, program.slot_index[slots[slot].name]): walk
                for (row, slot), walk in batch.walks.items()
                if slots[slot].name in program.slot_index
            },
            host_slots=frozenset(),
        )

    def read(self, operands: Operands) -> dict[str, NDArray[np.float64]]:
        """Each argument and each host cell, with a value for every row."""
        program = self._batch.program
        given = np.array(operands.arguments, dtype=np.float64)[self._batch.argument_rows]
        values = dict(zip(program.arguments, given.T))
        for name in self._batch.host_slots:
            memory, index = self._bytes(name, operands.pointers)
            cells = torch.from_numpy(memory[index]).view(program.slot(name).dtype)
            values[_argument(name)] = cells.double().numpy()[:, 0]
        return values

    def arguments(self, values: dict[str, NDArray[np.float64]]) -> NDArray[np.float64]:
        return np.array([values[name] for name in self._split.device.arguments]).T

    def write(
        self, values: dict[str, NDArray[np.float64]], pointers: Integers, made: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Store the cells, given the device's results. Returns the program's own results."""
        batch, host = self._batch, self._split.host
        own = len(batch.program.results)

        def leaf(number: int) -> torch.Tensor:
            node = host.nodes[number]
            return torch.from_numpy(
                batch.whole_sizes if node.op == "numel" else values[node.attribute]
            )

        scalars = Scalars(host, _CPU, leaf)
        new = {name: scalars[number] for name, number in zip(self._split.computed, host.results)}
        if made is not None and self._split.fetched:
            new.update(zip(self._split.fetched, made[:, own:].to(_CPU).unbind(1)))
        for name, value in new.items():
            memory, index = self._bytes(name, pointers)
            cells = torch.empty((len(index), 1), dtype=batch.program.slot(name).dtype, device=_CPU)
            memory[index] = cells.copy_(value.reshape(-1, 1)).view(torch.uint8).numpy()
        return made[:, :own] if made is not None and own else None

    def _bytes(self, name: str, pointers: Integers) -> tuple[NDArray[np.uint8], Integers]:
        """An array over the span of a slot's cells, and the index of their bytes in it.

        One gather by address is a hundred times as fast as a torch call for each cell.
        """
        program = self._batch.program
        addresses = pointers[:, program.slot_index[name], None]
        size = program.slot(name).dtype.itemsize
        low, high = int(addresses.min()), int(addresses.max()) + size
        span = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
        memory = np.asarray(SimpleNamespace(__array_interface__=span))
        return memory, addresses - low + np.arange(size)
