"""A batch in plain torch: its passes, its totals, and then its counters and results."""

import math
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.backends.batch import Batch, Operands
from truestep.backends.foreach import slices
from truestep.backends.foreach.calls import Call, lower
from truestep.backends.foreach.reuse import Routine, arrange
from truestep.backends.foreach.scalars import Leaves, StepScalars, known_to_host, zero_dim
from truestep.backends.foreach.slices import Slice
from truestep.backends.foreach.sweep import Sweep
from truestep.program import REDUCTIONS, Program, schedule
from truestep.program.evaluate import fold, scalar_device, to_device
from truestep.torch_internals.foreach import ONE_LAUNCH, copy_all
from truestep.torch_internals.modes import tracing

# These devices compile a graph anew whenever a Python number in it changes, so they get tensors.
_RECORDING = ("lazy", "xla")


class Sliced:
    """The foreach back end. With `whole`, the loop: each tensor as it is, as a subclass needs."""

    def __init__(self, batch: Batch, whole: bool = False) -> None:
        self.batch, self.whole = batch, whole
        takes_numbers = not whole and batch.device.type not in _RECORDING
        self.known = known_to_host(batch) if takes_numbers else frozenset()
        self._slices: dict[float, list[Slice]] = {}
        # Tensors on the device are kept, because an upload cannot be captured in a CUDA graph.
        self._indices: dict[tuple[object, ...], Tensor] = {}

    def source(self) -> str:
        return str(self.batch.program)

    def run(self, operands: Operands) -> Tensor | None:
        with torch.no_grad():
            return _Run(self, operands).all_passes()

    def slices(self, leaders: list[Tensor], bounded: bool) -> list[Slice]:
        limit = slices.usual_limit(self.batch.device) if bounded else math.inf
        if limit not in self._slices:
            self._slices[limit] = (
                self._each() if self.whole else slices.cut(self.batch, leaders, limit)
            )
        return self._slices[limit]

    def _each(self) -> list[Slice]:
        sizes = self.batch.sizes.tolist()
        return [Slice([member], [size], dense=False) for member, size in enumerate(sizes) if size]

    def whole_sizes(self, device: torch.device) -> Tensor:
        return self.indices(self.batch.whole_sizes.tolist(), device)

    def indices(self, numbers: list[int], device: torch.device) -> Tensor:
        key = (device, *numbers)
        if key not in self._indices:
            self._indices[key] = torch.tensor(numbers, dtype=torch.int64, device=device)
        return self._indices[key]


class _Setting(NamedTuple):
    """All that decides which calls a pass makes."""

    program: Program
    position: int  # of the pass
    numbers: frozenset[int]
    conditions: tuple[tuple[int, bool], ...]
    skips: bool  # whether some tensors may have to stand still
    broadcasts: bool
    in_place: bool
    joined: bool = False


@lru_cache(maxsize=1024)
def _routine(setting: _Setting) -> Routine:
    program = setting.program
    work = schedule(program).passes[setting.position]
    lowered = lower(program, work, setting.numbers, dict(setting.conditions), setting.broadcasts)
    borrowed = [
        n
        for n, name in lowered.loads.items()
        if not setting.joined and _is_as_stored(program, n, name)
    ]
    writable = program.written if setting.in_place and not setting.skips else ()
    return arrange(lowered, borrowed, writable, setting.in_place)


class _Run:
    """One step of a batch."""

    def __init__(self, launch: Sliced, operands: Operands) -> None:
        self.launch, self.operands = launch, operands
        self.batch, self.program = launch.batch, launch.batch.program
        self.tensors = cache(lambda name: _real(operands.tensors(name)))
        known = frozenset() if operands.recorded or tracing() else launch.known
        self.leaves = Leaves(
            self.program, operands.arguments[0], self.tensors, launch.whole_sizes, known, {}
        )
        self.scalars = StepScalars(self.leaves, self.batch.device)

    def all_passes(self) -> Tensor | None:
        program, scalars, members = self.program, self.scalars, len(self.batch.sizes)
        plan = schedule(program)
        skip = program.skip
        if skip in scalars.known and not scalars.on_host[skip].any():
            skip = None
        for position in range(len(plan.passes)):
            self._sweep(position, skip)
        cells = []
        for name, n in plan.finish.stores:
            source = scalars.on_host if name in self.batch.host_slots else scalars.on_device
            value = source[n].to(program.slot(name).dtype)
            if skip is not None:
                value = torch.where(
                    source[skip], to_device(self.leaves.stacked(name), value.device), value
                )
            # A copy, for it may be a view of a cell that changes first.
            cells.append(
                (name, value.clone().unbind() if value.ndim else [value.clone()] * members)
            )
        results = [scalars.on_device[n].expand(members) for n in program.results]
        table = torch.stack(results, 1) if results else None
        for name, values in cells:
            copy_all(list(map(zero_dim, self.tensors(name))), values)
        return table

    def _sweep(self, position: int, skip: int | None) -> None:
        launch, scalars, nodes = self.launch, self.scalars, self.program.nodes
        work = schedule(self.program).passes[position]
        known = {n: scalars.on_host[n] for n in work.scalars if n in scalars.known}
        numbers = frozenset(n for n in known if nodes[n].dtype.is_floating_point)
        shared = frozenset(n for n, value in known.items() if not value.ndim)
        tests = [n for n in work.broadcast if n in shared and nodes[n].dtype == torch.bool]
        conditions = tuple((n, bool(known[n].tolist())) for n in tests)
        one_launch = self.batch.device.type in ONE_LAUNCH
        setting = _Setting(
            self.program, position, numbers, conditions,
            skips=skip is not None, broadcasts=bool(numbers) and not one_launch,
            in_place=not launch.whole,
        )  # fmt: skip
        routine = _routine(setting)
        parts = launch.slices(
            self.tensors("param"), bounded=not _is_one_trip(self.program, routine)
        )
        joins = _worth_joining(
            self.program, routine, numbers - shared, skip is not None, one_launch
        )

        @cache
        def sweep(joined: bool) -> Sweep:
            if not joined:
                return Sweep(self.batch, routine, self.tensors, scalars, skip)
            other = _routine(setting._replace(numbers=numbers & shared, joined=True))
            return Sweep(self.batch, other, self.tensors, scalars, skip, self._members_on_device)

        partials = [sweep(joins and p.dense and len(p.members) > 1).run(p) for p in parts]
        if work.reductions:
            self._total(work.reductions, parts, partials)

    def _members_on_device(self, part: Slice) -> Tensor:
        return self.launch.indices(part.members, self.batch.device)

    def _total(
        self, reductions: tuple[int, ...], parts: list[Slice], partials: list[dict[int, Tensor]]
    ) -> None:
        device = scalar_device(self.batch.device)
        groups = [
            (members, [made for _, made in same])
            for members, same in groupby(zip(parts, partials), key=lambda pair: pair[0].members)
        ]
        order = [member for members, _ in groups for member in members]
        positions = [len(order)] * len(self.batch.sizes)  # An empty member takes the start value.
        for position, member in enumerate(order):
            positions[member] = position
        ops = [self.program.nodes[n].op for n in reductions]
        columns = []
        for n, op in zip(reductions, ops):
            totals = [
                fold(op, torch.stack([each[n] for each in made], 1)) if made[1:] else made[0][n]
                for _, made in groups
            ]
            start = torch.full((1,), REDUCTIONS[op].start, dtype=torch.float64, device=device)
            columns.append(torch.cat([*totals, start]))
        table = torch.stack(columns, 1).index_select(0, self.launch.indices(positions, device))
        if self.operands.combine:
            self.operands.combine(table, ops)
        self.leaves.totals.update({n: table[:, i] for i, n in enumerate(reductions)})


def _is_as_stored(program: Program, n: int, name: str) -> bool:
    slot = program.slot(name)
    return slot.dtype == program.nodes[n].dtype and slot.block == 1


def _converts(program: Program, routine: Routine) -> bool:
    loads = routine.lowered.loads
    return not all(_is_as_stored(program, n, name) for n, name in loads.items())


def _is_one_trip(program: Program, routine: Routine) -> bool:
    """Whether it makes no temporary and meets no element twice, and so gains nothing by slices."""
    calls = routine.lowered.calls
    return (
        len(calls) == 1
        and not routine.copies
        and not _converts(program, routine)
        and routine.calls[0][0].in_place
    )


def _worth_joining(
    program: Program, routine: Routine, differing: frozenset[int], skips: bool, one_launch: bool
) -> bool:
    """Joining costs a copy of each slot, and saves the calls that are made tensor by tensor."""
    lowered = routine.lowered
    if lowered.accumulations:
        return False
    elements = {*lowered.loads, *(call.result for call in lowered.calls)}

    def takes_lists(call: Call) -> bool:
        if call.function is None:
            op = program.nodes[call.result].op
            return op in REDUCTIONS and REDUCTIONS[op].squares and not one_launch
        if call.function == "add" and len(call.operands) == 2 and call.number in differing:
            return False
        return not one_launch or elements.issuperset(call.operands)

    singly = sum(not takes_lists(call) for call in lowered.calls) + skips * len(lowered.stores)
    allowed = 0 if one_launch else len(lowered.loads) + len(lowered.stores)
    return singly > allowed or _converts(program, routine)


def _real(tensors: list[Tensor]) -> list[Tensor]:
    if not any(map(Tensor.is_complex, tensors)):
        return tensors
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
