"""Programs in plain torch, for any device, on bounded slices of many tensors at a time.

Small tensors are joined and large ones cut, so that one torch call serves a whole slice and the
temporaries do not grow with the model. Scalars are vectors with an entry for each tensor, and are
never read on the host.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from truestep.backends.batch import Batch, Operands
from truestep.program import OPERATIONS, REDUCTIONS, Kind, Pass, schedule
from truestep.program.evaluate import Scalars, compute, fold, move, scalar_device
from truestep.program.noise import noise, places
from truestep.torch_internals.foreach import copy_all

# Elements in a slice: what stays in a CPU's cache, or enough to hide an accelerator's launches.
CPU_SLICE = 1 << 17
ACCELERATOR_SLICE = 1 << 23


class Part(NamedTuple):
    row: int
    start: int
    stop: int


def prepare(batch: Batch) -> "Sliced":
    return Sliced(batch)


class Sliced:
    """With `whole`, each tensor is a slice of its own in its own shape, as a subclass needs."""

    def __init__(self, batch: Batch, whole: bool = False) -> None:
        self.batch = batch
        self.whole = whole
        self.slices = list(self._cut())
        self._counts: dict[int, torch.Tensor] = {}
        self._whole_sizes: torch.Tensor | None = None

    def _cut(self) -> Iterator[list[Part]]:
        limit = CPU_SLICE if self.batch.device.type == "cpu" else ACCELERATOR_SLICE
        walked = {row for row, _ in self.batch.walks}
        parts: list[Part] = []
        room = limit
        for row, size in enumerate(self.batch.sizes.tolist()):
            alone = self.whole or row in walked or size > limit
            if parts and (alone or size > room or not size):
                yield parts
                parts, room = [], limit
            if size and (self.whole or row in walked):
                yield [Part(row, 0, size)]
            elif alone:
                yield from ([Part(row, at, min(at + limit, size))] for at in range(0, size, limit))
            elif size:
                parts.append(Part(row, 0, size))
                room -= size
        if parts:
            yield parts

    def source(self) -> str:
        return str(self.batch.program)

    def run(self, operands: Operands) -> torch.Tensor | None:
        with torch.no_grad():
            return _Run(self, operands).all_passes()

    def counts(self, index: int) -> torch.Tensor:
        """The sizes of a slice's parts on the device. Kept, for an upload cannot be captured."""
        if index not in self._counts:
            sizes = [part.stop - part.start for part in self.slices[index]]
            self._counts[index] = torch.tensor(sizes, device=self.batch.device)
        return self._counts[index]

    def whole_sizes(self) -> torch.Tensor:
        if self._whole_sizes is None:
            device = scalar_device(self.batch.device)
            self._whole_sizes = torch.tensor(self.batch.whole_sizes.tolist(), device=device)
        return self._whole_sizes


class _Run:
    def __init__(self, launch: Sliced, operands: Operands) -> None:
        self.launch = launch
        self.batch = launch.batch
        self.program = launch.batch.program
        self.operands = operands
        self.column = cache(operands.column)
        self.rows = len(self.batch.sizes)
        self.home = scalar_device(self.batch.device)
        self.totals: dict[int, torch.Tensor] = {}
        self.walked = {row for row, _ in self.batch.walks}

    def all_passes(self) -> torch.Tensor | None:
        plan = schedule(self.program)
        scalars = Scalars(self.program, self.home, self._leaf)
        for sweep in plan.passes:
            self._sweep(sweep, scalars)
        on_host = Scalars(self.program, torch.device("cpu"), self._leaf)
        cells = []
        for name, number in plan.finish.stores:
            source = on_host if name in self.batch.host_slots else scalars
            value = source[number].to(self.program.slot(name).dtype)
            if self.program.skip is not None:
                old = move(self._stack(name), value.device)
                value = torch.where(source[self.program.skip], old, value)
            cells.append((self.column(name), value.expand(self.rows).unbind()))
        results = [scalars[number].expand(self.rows) for number in self.program.results]
        table = torch.stack(results, 1) if results else None
        for targets, values in cells:
            copy_all([_zero_dim(target) for target in targets], values)
        return table

    def _stack(self, name: str) -> torch.Tensor:
        return torch.stack([_zero_dim(cell) for cell in self.column(name)])

    def _leaf(self, number: int) -> torch.Tensor | float:
        node = self.program.nodes[number]
        if node.op == "argument":
            return self.operands.arguments[0][self.program.arguments.index(node.attribute)]
        if node.op == "numel":
            return self.launch.whole_sizes()
        if node.op != "load":
            return self.totals[number]
        if self.program.slot(node.attribute).kind is Kind.SHARED:
            return _zero_dim(self.column(node.attribute)[0])
        return self._stack(node.attribute)

    def _sweep(self, sweep: Pass, scalars: Scalars) -> None:
        partials: dict[int, list[list[torch.Tensor]]] = {
            number: [[] for _ in range(self.rows)] for number in sweep.reductions
        }
        for index in range(len(self.launch.slices)):
            _Slice(self, index, scalars).run(sweep, partials)
        if not partials:
            return
        ops = [self.program.nodes[number].op for number in partials]
        table = torch.stack([self._total(op, rows) for op, rows in zip(ops, partials.values())], 1)
        if self.operands.combine:
            self.operands.combine(table, ops)
        self.totals.update(zip(partials, table.unbind(1)))

    def _total(self, op: str, rows: list[list[torch.Tensor]]) -> torch.Tensor:
        start = torch.full((), REDUCTIONS[op].start, dtype=torch.float64, device=self.home)
        return torch.stack(
            [fold(op, torch.stack(r)) if len(r) > 1 else r[0] if r else start for r in rows]
        )


class _Slice:
    """One pass over one slice."""

    def __init__(self, run: _Run, index: int, scalars: Scalars) -> None:
        self.owner = run
        self.program = run.program
        self.index = index
        self.parts = run.launch.slices[index]
        self.sizes = [part.stop - part.start for part in self.parts]
        self.shaped = run.launch.whole or self.parts[0].row in run.walked
        self.scalars = scalars
        self.values: dict[int, torch.Tensor] = {}
        self.views: dict[str, list[torch.Tensor]] = {}
        self.part_of_element: torch.Tensor | None = None

    def run(self, sweep: Pass, partials: dict[int, list[list[torch.Tensor]]]) -> None:
        nodes = self.program.nodes
        kept = {n for _, n in sweep.stores} | {nodes[n].inputs[0] for n in sweep.reductions}
        last_use = {i: n for n in sweep.elements if n not in sweep.reloads for i in nodes[n].inputs}
        for number in sweep.elements:
            self.values[number] = self._compute(number, sweep)
            for source in nodes[number].inputs:
                if last_use.get(source) == number and source not in kept:
                    self.values.pop(source, None)
        for number in sweep.reductions:
            terms = self._split(self._value(nodes[number].inputs[0]))
            for part, term in zip(self.parts, terms):
                partials[number][part.row].append(self._reduce(nodes[number].op, term))
        stores = [(name, self._to_store(name, number, sweep)) for name, number in sweep.stores]
        for name, value in stores:
            copy_all(self._views(name), self._split(value))

    def _compute(self, number: int, sweep: Pass) -> torch.Tensor:
        node = self.program.nodes[number]
        if node.op == "load" or number in sweep.reloads:
            return self._read(sweep.reloads.get(number, node.attribute)).to(node.dtype)
        if node.op == "noise":
            return noise(self._value(node.inputs[0]), self._places())
        return compute(node, [self._value(i) for i in node.inputs])

    def _value(self, number: int) -> torch.Tensor:
        if number not in self.values:
            self.values[number] = self._spread(self.scalars[number])
        return self.values[number]

    def _spread(self, scalar: torch.Tensor) -> torch.Tensor:
        """A scalar of each tensor, beside that tensor's elements."""
        scalar = move(scalar, self.owner.batch.device)
        first = self.parts[0].row
        if scalar.ndim == 0 or len(self.parts) == 1:
            return scalar[first] if scalar.ndim else scalar
        if self.part_of_element is None:
            counts = self.owner.launch.counts(self.index)
            self.part_of_element = torch.repeat_interleave(counts, output_size=sum(self.sizes))
        return scalar[first:].index_select(0, self.part_of_element)

    def _views(self, name: str) -> list[torch.Tensor]:
        column = self.owner.column(name)
        if self.shaped:
            return [_real(column[self.parts[0].row])]
        if name not in self.views:
            self.views[name] = [_flat(column[row], start, stop) for row, start, stop in self.parts]
        return self.views[name]

    def _read(self, name: str) -> torch.Tensor:
        views = self._views(name)
        return views[0] if len(views) == 1 else torch.cat(views)

    def _first_slot(self) -> str:
        return next(slot.name for slot in self.program.slots if slot.kind is Kind.ELEMENTS)

    def _split(self, value: torch.Tensor) -> Sequence[torch.Tensor]:
        if not self.shaped:
            return value.expand(sum(self.sizes)).split(self.sizes)
        return [value.expand(self._read(self._first_slot()).shape) if value.ndim == 0 else value]

    def _places(self) -> torch.Tensor:
        starts = self.owner.batch.starts
        if self.shaped:
            name = "param" if "param" in self.program.slot_index else self._first_slot()
            return places(self._read(name)) + int(starts[self.parts[0].row])
        count = partial(torch.arange, device=self.owner.batch.device)
        return torch.cat([count(a, b) + int(starts[row]) for row, a, b in self.parts])

    def _reduce(self, op: str, terms: torch.Tensor) -> torch.Tensor:
        home = self.owner.home
        wide = terms.double() if home == terms.device else terms
        if REDUCTIONS[op].squares:
            wide = OPERATIONS["mul"].torch(wide, wide)
        return move(fold(op, wide.reshape(-1)), home).double()

    def _to_store(self, name: str, number: int, sweep: Pass) -> torch.Tensor:
        value = self._value(number)
        if self.program.skip is not None:
            old = self._read(name)
            return torch.where(self._value(self.program.skip), old, value.to(old.dtype))
        # A loaded value may be a view of a slot that another store is about to change.
        loaded = self.program.nodes[number].op == "load" or number in sweep.reloads
        return value.clone() if loaded else value


def _zero_dim(cell: torch.Tensor) -> torch.Tensor:
    return cell.reshape(()) if cell.ndim else cell


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _flat(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Elements of a dense tensor, in the order of its memory."""
    tensor = _real(tensor)
    flat = tensor.view(-1) if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))
    return flat if stop - start == flat.numel() else flat[start:stop]
