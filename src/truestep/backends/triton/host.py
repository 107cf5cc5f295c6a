"""Cells that lie on the host while their tensors are on the GPU, such as torch's `step`.

The kernels get their values as arguments, and the host computes their new values by itself. Only a
new value that depends on the device's data is waited for.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.addresses import Scattered
from truestep.backends.batch import Batch, Integers
from truestep.program import REDUCTIONS, Builder, Program
from truestep.program.builder import needed
from truestep.program.evaluate import compute
from truestep.program.ir import Node

_EXACT = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_IN_NUMPY = "float64 float32 float16 int64 int32 int16 int8 uint8 bool"
# numpy has no bfloat16, whose bits it holds as integers.
_STORED: dict[torch.dtype, Any] = {torch.bfloat16: np.int16} | {
    getattr(torch, name): np.dtype(name) for name in _IN_NUMPY.split()
}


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
    """The host's share of a batch. `on_device` is the rest, with arguments for each member."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._split = split(batch.program, batch.host_slots)
        slots, program = batch.program.slots, self._split.device
        self._kept_slots = [batch.program.slot_index[slot.name] for slot in program.slots]
        self.on_device = replace(
            batch,
            program=program,
            jobs=np.arange(len(batch.sizes)),
            walks={
                (member, program.slot_index[slots[slot].name]): walk
                for (member, slot), walk in batch.walks.items()
                if slots[slot].name in program.slot_index
            },
            host_slots=frozenset(),
        )
        self._pointers: Integers | None = None
        self._addresses = b""
        self._cells: dict[str, Scattered] = {}
        self._argument_rows = batch.jobs if batch.jobs.any() else 0
        self._places = {name: place for place, name in enumerate(batch.program.arguments)}
        # The device's arguments are gathered from a table of the job's own, and then the cells.
        self._dtypes = {name: batch.program.slot(name).dtype for name in sorted(batch.host_slots)}
        self._places |= {_argument(n): len(self._places) + i for i, n in enumerate(self._dtypes)}
        self._wanted = np.array([self._places[name] for name in program.arguments], dtype=np.intp)
        self._values = np.empty((len(batch.sizes), len(self._places)))
        # The host's program: views of its arguments, its constants, and the nodes to compute.
        nodes = self._split.host.nodes
        self._fixed: list[Any] = [None if node.inputs else self._leaf(node) for node in nodes]
        self._varying = [(number, node) for number, node in enumerate(nodes) if node.inputs]

    def _leaf(self, node: Node) -> Any:
        if node.op == "argument":
            return self._values[:, self._places[node.attribute]]
        if node.op == "numel":
            return self._batch.whole_sizes.astype(np.float64)
        return np.array([float.fromhex(node.attribute)], _STORED[node.dtype])

    def point_at(self, pointers: Integers) -> Integers:
        """Returns the device's part of the table: the same object, if `pointers` is."""
        if pointers is not self._pointers:
            slot_index = self._batch.program.slot_index
            own = {name: pointers[:, slot_index[name]] for name in self._dtypes}
            if (addresses := b"".join(c.tobytes() for c in own.values())) != self._addresses:
                self._cells = {n: Scattered(c, _STORED[self._dtypes[n]]) for n, c in own.items()}
                self._addresses = addresses
            self._pointers, self._kept = pointers, pointers.take(self._kept_slots, 1)
        return self._kept

    def arguments(self, given: list[list[float]]) -> NDArray[np.float64]:
        """Read the cells. Returns the device's arguments, with a row for each parameter."""
        values, count = self._values, len(given[0])
        values[:, :count] = np.array(given)[self._argument_rows]
        for place, (name, cells) in enumerate(self._cells.items(), count):
            found = cells.read()
            if self._dtypes[name] is torch.bfloat16:
                found = torch.from_numpy(found).view(torch.bfloat16).float().numpy()
            values[:, place] = found
        return values.take(self._wanted, 1)

    @np.errstate(all="ignore")
    def write(self, made: torch.Tensor | None) -> torch.Tensor | None:
        """Store the cells, given the device's results. Returns the program's own results."""
        host, own = self._split.host, len(self._batch.program.results)
        values = self._fixed.copy()
        for number, node in self._varying:
            values[number] = _compute(node, list(map(values.__getitem__, node.inputs)))
        new = {name: values[number] for name, number in zip(self._split.computed, host.results)}
        if made is not None and self._split.fetched:
            new.update(zip(self._split.fetched, made[:, own:].cpu().numpy().T))
        for name, value in new.items():
            if (dtype := self._dtypes[name]) in (torch.bfloat16, torch.float16):
                value = torch.from_numpy(value).to(dtype).view(torch.int16).numpy()
                value = value.view(_STORED[dtype])
            self._cells[name].write(value)
        if made is None or not own:
            return None
        return made[:, :own] if self._split.fetched else made


def _compute(node: Node, inputs: list[Any]) -> Any:
    """By numpy where that is exact, since a call of torch takes several times as long."""
    if node.op == "cast" and node.dtype.is_floating_point:
        return inputs[0].astype(_STORED[node.dtype])
    if node.op in _EXACT:
        return _EXACT[node.op](*inputs)
    return compute(node, list(map(torch.from_numpy, inputs))).numpy()
