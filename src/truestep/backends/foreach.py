"""Programs in plain torch, for any device, on bounded slices of many tensors at a time.

Small tensors are joined and large ones cut, so that one torch call serves a whole slice and the
temporaries do not grow with the model. Tensors are visited in the order of their sizes: those of
one size form a matrix, whose rows one call reduces. Scalars are vectors with an entry for each
tensor, and are never read on the host.

Nothing computes on the results of `split` or `unbind`: on the `lazy` device they are CPU tensors
that claim to be lazy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby

import torch
from torch import Tensor

from truestep.backends.batch import Batch, Operands
from truestep.program import REDUCTIONS, SHARED, Pass, schedule
from truestep.program.evaluate import Scalars, compute, fold, scalar_device, to_device
from truestep.program.noise import noise, places
from truestep.torch_internals.foreach import copy_all

# Elements in a slice: what stays in a CPU's cache, or enough to hide an accelerator's launches.
CPU_SLICE = 1 << 17
ACCELERATOR_SLICE = 1 << 23


@dataclass
class Slice:
    """Several small tensors joined in one vector, a stretch of a large one, or one as it is."""

    first: int  # the position of its first tensor in `Sliced.order`
    sizes: list[int]  # its elements in each tensor
    offset: int | None = None  # where the stretch begins
    keeps_shape: bool = False

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """How many tensors in a row have one size, and that size."""
        return [(len(list(equal)), size) for size, equal in groupby(self.sizes)]

    def views(self, column: list[Tensor]) -> list[Tensor]:
        if self.keeps_shape:
            return [_real(column[self.first])]
        if self.offset is not None:
            return [_flat(column[self.first])[self.offset : self.offset + self.sizes[0]]]
        return list(map(_flat, column[self.first : self.first + len(self.sizes)]))

    def spread(self, scalar: Tensor) -> Tensor:
        """Each tensor's entry of `scalar`, beside that tensor's elements."""
        if scalar.ndim == 0 or len(self.sizes) == 1:
            return scalar[self.first] if scalar.ndim else scalar
        parts, at = [], self.first
        for count, size in self.runs:
            parts.append(scalar[at : at + count, None].expand(count, size).reshape(-1))
            at += count
        return _join(parts)

    def reduce(self, op: str, terms: Tensor) -> Tensor:
        """An entry for each tensor."""
        terms = terms.reshape(-1)
        parts, at = [], 0
        for count, size in self.runs:
            parts.append(fold(op, terms[at : at + count * size].reshape(count, size)))
            at += count * size
        return _join(parts)


class Sliced:
    """The foreach back end. With `whole`, the loop: each tensor as it is, as a subclass needs."""

    def __init__(self, batch: Batch, whole: bool = False) -> None:
        self.batch = batch
        self.scalar_device = scalar_device(batch.device)
        sizes = batch.sizes.tolist()
        self.order = sorted(filter(sizes.__getitem__, range(len(sizes))), key=sizes.__getitem__)
        """The rows that have elements."""
        strided = {row for row, _ in batch.walks}
        limit = CPU_SLICE if batch.device.type == "cpu" else ACCELERATOR_SLICE
        self.slices = _cut([(sizes[row], whole or row in strided) for row in self.order], limit)

    def source(self) -> str:
        return str(self.batch.program)

    def run(self, operands: Operands) -> Tensor | None:
        with torch.no_grad():
            return _Run(self, operands).all_passes()

    # These are kept, because an upload cannot be captured in a CUDA graph.

    @cached_property
    def order_on_device(self) -> Tensor:
        return torch.tensor(self.order, dtype=torch.int64, device=self.batch.device)

    @cached_property
    def positions(self) -> Tensor:
        """Each row's position in `order`; one past the end for an empty row."""
        found = [len(self.order)] * len(self.batch.sizes)
        for position, row in enumerate(self.order):
            found[row] = position
        return torch.tensor(found, dtype=torch.int64, device=self.scalar_device)

    @cached_property
    def whole_sizes(self) -> Tensor:
        return torch.tensor(self.batch.whole_sizes.tolist(), device=self.scalar_device)


def _cut(tensors: list[tuple[int, bool]], limit: int) -> list[Slice]:
    """Slices of at most `limit` elements, given each tensor's size and whether it keeps shape."""
    slices: list[Slice] = []
    room = 0  # in the last slice
    for position, (size, keeps_shape) in enumerate(tensors):
        if keeps_shape:
            slices.append(Slice(position, [size], keeps_shape=True))
            room = 0
        elif size > limit:
            slices += [Slice(position, [min(limit, size - at)], at) for at in range(0, size, limit)]
            room = 0
        elif size > room:
            slices.append(Slice(position, [size]))
            room = limit - size
        else:
            slices[-1].sizes.append(size)
            room -= size
    return slices


class _Run:
    """One step of a batch."""

    def __init__(self, launch: Sliced, operands: Operands) -> None:
        self.launch, self.operands = launch, operands
        self.batch, self.program = launch.batch, launch.batch.program
        self.column = cache(operands.column)
        self.totals: dict[int, Tensor] = {}

    def all_passes(self) -> Tensor | None:
        program, rows = self.program, len(self.batch.sizes)
        plan = schedule(program)
        scalars = Scalars(program, self.launch.scalar_device, self._leaf)
        for sweep in plan.passes:
            self._sweep(sweep, scalars)
        on_host = Scalars(program, torch.device("cpu"), self._leaf)
        cells = []
        for name, number in plan.finish.stores:
            source = on_host if name in self.batch.host_slots else scalars
            value = source[number].to(program.slot(name).dtype)
            if program.skip is not None:
                old = to_device(self._stack(name), value.device)
                value = torch.where(source[program.skip], old, value)
            cells.append((self.column(name), value.expand(rows).unbind()))
        results = [scalars[number].expand(rows) for number in program.results]
        table = torch.stack(results, 1) if results else None
        for targets, values in cells:
            copy_all(list(map(_zero_dim, targets)), values)
        return table

    def _leaf(self, number: int) -> Tensor | float:
        node = self.program.nodes[number]
        if node.op == "argument":
            return self.operands.arguments[0][self.program.arguments.index(node.attribute)]
        if node.op == "numel":
            return self.launch.whole_sizes
        if node.op != "load":
            return self.totals[number]
        if self.program.slot(node.attribute).axes is SHARED:
            return _zero_dim(self.column(node.attribute)[0])
        return self._stack(node.attribute)

    def _stack(self, name: str) -> Tensor:
        return torch.stack(list(map(_zero_dim, self.column(name))))

    def _sweep(self, sweep: Pass, scalars: Scalars) -> None:
        work = _Sweep(self, sweep, scalars)
        partials = [(each.first, work.run(each)) for each in self.launch.slices]
        if not sweep.reductions:
            return
        ops = [self.program.nodes[number].op for number in sweep.reductions]
        columns = [[(first, made[i]) for first, made in partials] for i in range(len(ops))]
        table = torch.stack(list(map(self._total, ops, columns)), 1)
        if self.operands.combine:
            self.operands.combine(table, ops)
        self.totals.update({number: table[:, i] for i, number in enumerate(sweep.reductions)})

    def _total(self, op: str, partials: list[tuple[int, Tensor]]) -> Tensor:
        """An entry for each row, from each slice's first position and its partial results."""
        totals = []
        for _, same_tensor in groupby(partials, key=lambda partial: partial[0]):
            parts = [part for _, part in same_tensor]
            totals.append(parts[0] if len(parts) == 1 else fold(op, torch.stack(parts, 1)))
        device = self.launch.scalar_device
        empty = torch.full((1,), REDUCTIONS[op].start, dtype=torch.float64, device=device)
        return torch.cat([*totals, empty]).index_select(0, self.launch.positions)


class _Sweep:
    """One pass, with all that its slices have in common worked out once."""

    def __init__(self, run: _Run, sweep: Pass, scalars: Scalars) -> None:
        self.launch = launch = run.launch
        self.sweep = sweep
        self.column = cache(lambda name: list(map(run.column(name).__getitem__, launch.order)))
        self.program = program = run.program
        nodes = program.nodes
        outputs = {n for _, n in sweep.stores} | {nodes[n].inputs[0] for n in sweep.reductions}
        skip = () if program.skip is None else (program.skip,)
        last_use = {i: n for n in sweep.elements if n not in sweep.loads for i in nodes[n].inputs}
        self.dead: dict[int, list[int]] = {number: [] for number in sweep.elements}
        """After each node, the values that nothing needs any more."""
        for number in last_use.keys() - outputs.union(skip):
            self.dead[last_use[number]].append(number)

        self.scalars: dict[int, Tensor] = {}
        for number in (*sweep.broadcast, *skip):
            scalar = to_device(scalars[number], launch.batch.device)
            if scalar.ndim:
                scalar = scalar.index_select(0, launch.order_on_device)
            self.scalars[number] = scalar

    def run(self, part: Slice) -> list[Tensor]:
        """Run the pass on one slice. Returns its partial results for each reduction."""
        program, nodes = self.program, self.program.nodes
        views = cache(lambda name: part.views(self.column(name)))
        values = {number: part.spread(scalar) for number, scalar in self.scalars.items()}
        for number, dead in self.dead.items():
            node = nodes[number]
            if number in self.sweep.loads:
                values[number] = _join(views(self.sweep.loads[number])).to(node.dtype)
            elif node.op == "noise":
                values[number] = noise(values[node.inputs[0]], self._places(part))
            else:
                values[number] = compute(node, [values[i] for i in node.inputs])
            for each in dead:
                del values[each]

        shape = views("param")[0].shape if part.keeps_shape else (sum(part.sizes),)
        partials = [
            self._reduce(nodes[n].op, _expand(values[nodes[n].inputs[0]], shape), part)
            for n in self.sweep.reductions
        ]
        stores = []
        for name, number in self.sweep.stores:
            value = values[number]
            if program.skip is not None:
                old = _join(views(name))
                value = torch.where(values[program.skip], old, value.to(old.dtype))
            elif number in self.sweep.loads:
                value = value.clone()  # It may be a view of a slot that another store changes.
            stores.append((views(name), _expand(value, shape)))
        for targets, value in stores:
            copy_all(targets, value.split(part.sizes) if len(targets) > 1 else [value])
        return partials

    def _reduce(self, op: str, terms: Tensor, part: Slice) -> Tensor:
        device = self.launch.scalar_device
        wide = terms.double() if device == terms.device else terms
        return to_device(
            part.reduce(op, wide * wide if REDUCTIONS[op].squares else wide), device
        ).double()

    def _places(self, part: Slice) -> Tensor:
        batch = self.launch.batch
        rows = self.launch.order[part.first : part.first + len(part.sizes)]
        starts = (batch.starts[rows] + (part.offset or 0)).tolist()
        if part.keeps_shape:
            return places(part.views(self.column("param"))[0]) + int(starts[0])
        return _join(
            [torch.arange(at, at + n, device=batch.device) for at, n in zip(starts, part.sizes)]
        )


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _expand(value: Tensor, shape: Sequence[int]) -> Tensor:
    """A value that is the same for all elements is 0-d until here."""
    return value if value.ndim else value.expand(shape)


def _zero_dim(cell: Tensor) -> Tensor:
    return cell.reshape(()) if cell.ndim else cell


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _flat(tensor: Tensor) -> Tensor:
    """A view of a dense tensor's elements, in the order of its memory."""
    tensor = _real(tensor)
    return tensor.ravel() if tensor.is_contiguous() else tensor.as_strided((tensor.numel(),), (1,))
