"""What a parameter's programs declare about its state, and how it can therefore be cut."""

import math
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from truestep.fuse.structure import slot_name
from truestep.precision import slot_of
from truestep.program import Program, Slot
from truestep.program.calls import has_calls
from truestep.ranks import Cut, outermost_first
from truestep.shard.entries import Path


class Declared(NamedTuple):
    """By default the update is elementwise, and its state has the parameter's shape."""

    slots: frozenset[Slot] = frozenset()  # those with a shape of their own, such as a row's
    reads_dims: bool = False  # whether it tells rows from columns
    samples: bool = False  # whether it takes every k-th element
    has_calls: bool = False  # whether it needs whole matrices

    @classmethod
    def of_slots(cls, slots: list[Slot]) -> "Declared":
        return cls(frozenset(slot for slot in slots if slot.has_own_shape))

    def updated(self, program: Program) -> "Declared":
        """With what a further program declares. Slots that it does not use stay declared."""
        kept = [slot for slot in self.slots if slot.name not in program.slot_index]
        return Declared(
            self.of_slots([*kept, *program.slots]).slots,
            self.reads_dims or bool(program.dimension_counts),
            self.samples or any(axes.step > 1 for axes in program.axes),
            self.has_calls or has_calls(program),
        )

    def slot_at(self, path: Path) -> Slot | None:
        names = (slot_name(path), slot_of(path[1])) if self.slots and len(path) > 1 else ()
        # `fuse` adds primes to the name of a tensor that takes another's place.
        return next((slot for slot in self.slots if slot.name.rstrip("'") in names), None)

    def whole(self, parameter: Tensor) -> tuple[Cut, int]:
        """The parameter before it is cut, and the number of elements that must stay together."""
        shape, slots = parameter.shape, self.slots
        is_flattened = self.samples or any(map(_is_flattened, slots))
        has_rows = any(slot.axes.is_partial or slot.dims for slot in slots)
        multiple = math.lcm(*(slot.axes.step * slot.block for slot in slots))
        is_flattened |= multiple > 1 and not parameter.is_contiguous()
        if not (is_flattened or has_rows or self.reads_dims or self.has_calls):
            return Cut.whole(parameter, 0), multiple
        order = outermost_first(parameter)
        if is_flattened:  # A piece of the state must be one run of the flattened parameter.
            first = next(dim for dim, size in enumerate(shape) if size > 1)
            order = (first, *(dim for dim in order if dim != first))
        return Cut.in_rows(shape, order), multiple


@lru_cache(maxsize=1024)
def says_anything(program: Program) -> bool:
    return Declared().updated(program) != Declared()


def _is_flattened(slot: Slot) -> bool:
    return slot.axes.step > 1 or any(len(merged) > 1 for merged in slot.dims or ())


@lru_cache(maxsize=4096)
def cut_of_slot(slot: Slot, cut: Cut) -> Cut | None:
    """How a slot's tensor is cut when its parameter is cut so. None if all ranks need all of it."""

    def shape_before(bound: int) -> tuple[int, ...]:
        if cut.order is None:
            return slot.shape((bound,))
        return slot.shape([bound if d == cut.order[0] else n for d, n in enumerate(cut.shape)])

    if 0 not in shape_before(0):
        return None
    along, shape = shape_before(0).index(0), slot.shape(cut.shape)
    order = (along, *(dim for dim in range(len(shape)) if dim != along))
    bounds = tuple(shape_before(bound)[along] for bound in cut.bounds)
    return Cut(shape, order, cut.first, bounds, keeps_dims=True)
