"""Memory that a step gives up, and that other code still holds.

Where a step puts a new tensor in the place of an old one, or assigns `.data`, the kernel writes the
new values into the old memory. That is wrong if other code holds the old tensor or a view of it, as
a loaded state dict or DistributedDataParallel's buckets do. The kernel then works on a copy.
Afterwards the old memory gets what the step wrote to it, and is put back where the step left it.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from truestep.engine.survey import sharing_storage
from truestep.fuse.aliases import meeting_ranges, share_elements
from truestep.fuse.buckets import Bucket
from truestep.fuse.errors import Unfusable
from truestep.fuse.merging import LOST_GRAD, FinalState, Update
from truestep.fuse.stored_members import StoredMembers
from truestep.fuse.structure import GRAD_FIELD, PARAM_FIELD, Field
from truestep.fuse.symbols import Reshape, data_bit, write_bit
from truestep.program import ELEMENTS
from truestep.strides import fewest_dimensions, is_expanded
from truestep.torch_internals.recording import held_elsewhere

# Memory that has kept its strides, where the original step would have made a tensor with its own.
_reused: WeakSet[torch.UntypedStorage] = WeakSet()


class _Held(NamedTuple):
    field: int
    member: int
    old: Tensor  # in the old memory


_Name = tuple["HeldMemory", int, int]  # with a field and a member


class HeldMemory:
    """Serves one assignment. Making it changes nothing."""

    def __init__(self, bucket: Bucket, update: Update, stored: StoredMembers | None) -> None:
        self._bucket, self._update = bucket, update
        self._grad_field = GRAD_FIELD if bucket.structure.has_grad else None
        self._held: list[_Held] = []
        self._outdated: set[tuple[int, int]] = set()  # each field and member; see `check_change`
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
        self._places = {held[:2] for held in self._held}

    def __bool__(self) -> bool:
        return bool(self._held)

    def fields_to_keep(self, is_sharded: bool) -> frozenset[int]:
        """Those for which the kernel must also compute what the step writes to the old memory."""
        bucket, structure = self._bucket, self._bucket.structure
        fields = {held.field for held in self._held}
        if is_sharded:
            # All ranks must run one program, whatever each holds. Nobody holds a piece of state.
            fields = {
                index
                for index, field in enumerate(structure.fields)
                if index < structure.first_state_field or field.spec.shape is not None
            }
        for field, reshape in self._update.copying:
            members = [held.member for held in self._held if held.field == field]
            for member in range(len(bucket.places)) if is_sharded and field in fields else members:
                tensor = bucket.tensors[field][member]
                has_true_strides = is_sharded or tensor.untyped_storage() not in _reused
                if not (has_true_strides and _copies(reshape, structure.fields[field], tensor)):
                    raise Unfusable(
                        f"it writes through a reshape of {structure.fields[field].name}, and then "
                        "replaces that tensor, which other code may hold",
                        parameter=bucket.parameters[member],
                    )
        if self._grad_field in fields:
            fields.add(LOST_GRAD)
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
        held = [(each, update.finals[paths[each.member]]) for each in self._held]
        moves = []
        for each, final in held:
            moves += _fill_old_memory(each, final, update, tensors, each[:2] in self._outdated)
        for (field, member, old), final in held:
            if field not in update.replaced and field not in final.rebound:
                tensors[field][member].data = old
        for slot, member, old in moves:
            if slot == PARAM_FIELD or slot in update.rebound - update.replaced:
                tensors[slot][member].data = old
            else:
                tensors[slot][member] = old
        for each, final in held:
            if each.field in update.replaced and each.field in final.rebound:
                moves += _assign_data(each, final, update, tensors)
        for slot, member, _ in (*self._held, *moves):
            if slot == self._grad_field:
                self._bucket.parameters[member].grad = tensors[slot][member]
        self._held = []
        return {slot for slot, _, _ in moves}

    def may_hide_aliases(self) -> bool:
        """Whether the engine's own check could miss a tensor that is used after a write."""
        update = self._update
        fields = zip(update.names, update.used_after)
        return bool(self._held) or any(
            used_after and name not in update.program.slot_index for name, used_after in fields
        )

    def tensors(self) -> dict[int, list[Tensor]]:
        """The members' tensors, for each field that has tensors."""
        fields = enumerate(self._bucket.structure.fields)
        return {i: self._bucket.tensors[i] for i, field in fields if not field.is_float}

    def check_change(self, field: int, member: int, aliases: list[_Name]) -> None:
        """Raise if the step's change to a tensor matters to others that have the same memory.

        If it does not, the kernel's copies of those others are outdated, and are not written back.
        """
        update, bucket = self._update, self._bucket
        is_written, is_rebound = field in update.written, field in update.rebound
        for memory, other, other_member in aliases if is_written or is_rebound else ():
            pair = bucket.tensors[field][member], memory._bucket.tensors[other][other_member]
            is_same = pair[0] is pair[1]
            changes = write_bit(field) * is_written | data_bit(field) * (is_rebound and is_same)
            is_own = memory is self and other_member == member
            if not changes or (is_own and other == field) or not share_elements(*pair):
                continue
            is_late = is_own and (
                changes & update.used_after[other]
                or other in update.written
                or (is_same and is_rebound and _needs_old_data(update, other))
            )
            # Between parameters the order is not known, and stored state may be converted.
            is_held = (field, member) in self._places or (other, other_member) in memory._places
            if is_late or (is_held and (bucket.stored or not is_own)):
                raise Unfusable(
                    f"it writes to memory that is both {update.names[field]} and "
                    f"{memory._update.names[other]}",
                    parameter=bucket.parameters[member],
                )
            memory._outdated.add((other, other_member))


def note_reused(update: Update, tensors: list[list[Tensor]]) -> None:
    """Only where a later step may need the strides, to tell a copy from a view."""
    for field in {field for field, _ in update.copying}:
        _reused.update(map(Tensor.untyped_storage, tensors[field]))


def _fill_old_memory(
    held: _Held, final: FinalState, update: Update, tensors: list[list[Tensor]], is_outdated: bool
) -> list[_Held]:
    """If the step goes on using that memory, it returns a tensor in it, and the slot for that."""
    field, member, old = held
    if is_expanded(old):  # No step can write to it.
        return []
    if field in update.old_slots:
        old.copy_(tensors[update.old_slots[field]][member])
    slot = dict(final.homes).get(field)
    if slot is None or not _fits(tensors[slot][member], old):
        return []
    if not is_outdated:
        old.copy_(tensors[slot][member])
    stays = slot == field and not (field == GRAD_FIELD and final.loses_grad)
    is_itself = (stays or field in final.moved) and field not in final.rebound
    return [_Held(slot, member, old if is_itself else old.detach())]


def _assign_data(
    held: _Held, final: FinalState, update: Update, tensors: list[list[Tensor]]
) -> list[_Held]:
    """Give a tensor that was set aside the `.data` that the step gives it. Returns where it is."""
    field, member, old = held
    slot, is_there = field, True
    if field == GRAD_FIELD and final.loses_grad:
        slot = dict(final.homes).get(LOST_GRAD, update.old_slots[LOST_GRAD])
        if not _fits(tensors[slot][member], old):
            slot = update.old_slots[LOST_GRAD]
        is_there = field in final.moved
    old.data = tensors[slot][member]
    if is_there:
        tensors[slot][member] = old
    return [_Held(slot, member, old)] * is_there


def _needs_old_data(update: Update, field: int) -> bool:
    """Whether some path takes a field's memory from its tensor, or gives the tensor other data."""
    return field in update.rebound or any(
        dict(final.homes).get(field, field) != field and field not in final.moved
        for final in update.finals
    )


def _fits(new: Tensor, old: Tensor) -> bool:
    """It does not if it is narrowed or sharded."""
    return (new.dtype, new.shape) == (old.dtype, old.shape)


def _copies(reshape: Reshape, field: Field, tensor: Tensor) -> bool:
    """Whether it is certain that the call copies this tensor."""
    if field.axes is not ELEMENTS or reshape.ndim > tensor.ndim:
        return False
    dims: Any = reshape.dims  # without `Every`, which only an excerpt has
    order = range(tensor.ndim) if dims is None else list(chain(*dims))
    layout = [tensor.shape[dim] for dim in order], [tensor.stride(dim) for dim in order]
    return fewest_dimensions(*layout) > reshape.ndim


def refuse_written_aliases(memories: Sequence[HeldMemory]) -> None:
    """The holder may be the optimizer itself, as after `state["last"] = p.grad`.

    A recording takes the two for separate tensors. That is right if the step is done with one
    before it changes the other.
    """
    if not any(memory.may_hide_aliases() for memory in memories):
        return
    lists = {(memory, i): items for memory in memories for i, items in memory.tensors().items()}
    fields = list(lists)
    for group in meeting_ranges(list(lists.values())):
        names = [(*fields[which], member) for which, member in group]
        for memory, field, member in names:
            memory.check_change(field, member, names)
