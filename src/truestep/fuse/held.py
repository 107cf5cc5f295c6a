"""Memory that a step gives up, and that other code still holds.

Where a step puts a new tensor in the place of an old one, or assigns `.data`, the kernel writes the
new values into the old memory. That is wrong if other code holds the old tensor or a view of it, as
a loaded state dict or DistributedDataParallel's buckets do. The kernel then works on a copy.
Afterwards the old memory gets what the step wrote to it, and is put back where the step left it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.engine.survey import sharing_storage, survey
from truestep.fuse.buckets import Bucket
from truestep.fuse.errors import Unfusable
from truestep.fuse.merging import Update
from truestep.fuse.stored_members import StoredMembers
from truestep.fuse.structure import GRAD_FIELD, PARAM_FIELD
from truestep.strides import is_expanded
from truestep.torch_internals.recording import held_elsewhere


class _Held(NamedTuple):
    field: int
    member: int
    old: Tensor  # in the old memory


class _Use(NamedTuple):
    name: str
    parameter: Tensor
    is_held: bool
    is_written: bool


class HeldMemory:
    """Serves one assignment. Making it changes nothing."""

    def __init__(self, bucket: Bucket, update: Update, stored: StoredMembers | None) -> None:
        self._bucket, self._update = bucket, update
        self._grad_field = GRAD_FIELD if bucket.structure.has_grad else None
        self._held: list[_Held] = []
        for field in sorted(update.replaced | update.rebound):
            if stored and stored.is_encoded(field):
                continue
            items = bucket.tensors[field]
            members = sharing_storage(items)
            if field in update.replaced:
                in_view = bool(stored) and bucket.structure.fields[field].path[:-1] == (0,)
                members |= held_elsewhere(items, field == self._grad_field, known=in_view)
            for member in sorted(members):
                old = items[member] if field in update.replaced else items[member].detach()
                self._held.append(_Held(field, member, old))

    def __bool__(self) -> bool:
        return bool(self._held)

    def fields_to_keep(self, is_sharded: bool) -> frozenset[int]:
        """Those for which the kernel must also compute what the step writes to the old memory."""
        structure = self._bucket.structure
        fields = {held.field for held in self._held}
        if is_sharded:
            # All ranks must run one program, whatever each holds. Nobody holds a piece of state.
            fields = {
                index
                for index, field in enumerate(structure.fields)
                if index < structure.first_state_field or field.spec.shape is not None
            }
        for field in sorted(fields & self._update.untraced):
            member = next((held.member for held in self._held if held.field == field), 0)
            raise Unfusable(
                f"it replaces {structure.fields[field].name}, which other code may hold, after a "
                "change to it that cannot be followed",
                parameter=self._bucket.parameters[member],
            )
        return self._update.written_and_given_up & fields

    def set_aside(self) -> set[int]:
        """Give the bucket copies. Returns the fields in which the state does not hold them yet."""
        for field, member, old in self._held:
            items = self._bucket.tensors[field]
            if field in self._update.replaced:
                items[member] = old.detach().clone()
            else:
                items[member].data = old.clone()
        return {held.field for held in self._held} & self._update.replaced

    def cancel(self) -> None:
        """The kernel will not run after all."""
        for field, member, old in self._held:
            if field not in self._update.replaced:
                self._bucket.tensors[field][member].data = old

    @torch.no_grad()
    def restore(self, update: Update, tensors: list[list[Tensor]], paths: list[int]) -> set[int]:
        """After the kernel, given each member's path. Returns the slots that it has changed."""
        homes, moves = [dict(final.homes) for final in update.finals], []
        for field, member, old in self._held:
            if is_expanded(old):  # No step can write to it.
                continue
            if field in update.old_slots:
                old.copy_(tensors[update.old_slots[field]][member])
            if (slot := homes[paths[member]].get(field)) is not None:
                new = tensors[slot][member]
                if (new.dtype, new.shape) == (old.dtype, old.shape):  # not if narrowed or sharded
                    moves.append((slot, member, old.copy_(new)))
        for slot, member, old in moves:
            if slot == PARAM_FIELD or slot in update.rebound - update.replaced:
                tensors[slot][member].data = old
            else:
                tensors[slot][member] = old
        for slot, member, _ in (*self._held, *moves):
            if slot == self._grad_field:
                self._bucket.parameters[member].grad = tensors[slot][member]
        self._held = []
        return {slot for slot, _, _ in moves}

    def uses(self) -> Iterator[tuple[int, _Use]]:
        """Each tensor of the bucket, after its address."""
        bucket, held = self._bucket, {(each.field, each.member) for each in self._held}
        for index, (field, items) in enumerate(zip(bucket.structure.fields, bucket.tensors)):
            addresses = [] if field.is_float else survey([items]).pointers.tolist()
            for member, address in enumerate(addresses):
                flags = (index, member) in held, index in self._update.written
                yield address, _Use(field.name, bucket.parameters[member], *flags)


def refuse_written_aliases(memories: Sequence[HeldMemory]) -> None:
    """The holder may be the optimizer itself, as after `state["last"] = p.grad`.

    A copy would not see a write through the other name, and hides it from the engine's own check.
    """
    by_address: dict[int, list[_Use]] = {}
    for memory in memories if any(memories) else ():
        for address, use in memory.uses():
            by_address.setdefault(address, []).append(use)
    by_address.pop(0, None)  # those without memory
    for first, *others in by_address.values():
        uses = (first, *others)
        if others and any(use.is_held for use in uses) and any(use.is_written for use in uses):
            raise Unfusable(
                f"it writes to memory that is both {first.name} and {others[0].name}",
                parameter=first.parameter,
            )
