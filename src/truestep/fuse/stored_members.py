"""An assignment's program and tensors, fitted to how its parameters' state is stored."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.errors import TruestepError
from truestep.fuse.buckets import REAL, Bucket, State
from truestep.fuse.merging import Update
from truestep.fuse.storage import Entries
from truestep.fuse.structure import GRAD_FIELD, TensorSpec, leaves
from truestep.precision import Role, Roles, Storage, eager, stored
from truestep.precision.analysis import roundings_into
from truestep.precision.entries import EncodedEntries
from truestep.precision.keeper import CODES, Changes, apply, converted
from truestep.precision.keys import codes_key, dtype_key, scales_key
from truestep.precision.transform import Held
from truestep.program import HALF_DTYPES, Program


class _Entry(NamedTuple):
    """A slot of floating-point tensors that lie directly in the optimizer's own state."""

    key: Any
    slot: int
    dtype: torch.dtype  # as the step sees it
    role: Role


class _Reading(NamedTuple):
    """What follows from an update, whatever its parameters."""

    roles: Roles
    found: dict[str, Role]  # what those gave for this reading's arguments
    old: list[_Entry]
    new: dict[int, _Entry]  # by the slot
    dtypes: dict[Any, torch.dtype]  # of each key after the step
    programs: dict[tuple[Program, Storage], Program]


# An update gets a further reading when a hyperparameter changes the role of some state.
_readings: "weakref.WeakKeyDictionary[Update, list[_Reading]]" = weakref.WeakKeyDictionary()


class StoredMembers:
    """The slots of an assignment hold values or codes. This keeps the tensors beside them."""

    def __init__(self, bucket: Bucket, update: Update, arguments: Mapping[str, float]) -> None:
        assert bucket.stored is not None
        self._bucket, self._update, self._group = bucket, update, bucket.stored
        self._arguments = arguments
        self._form = form = bucket.stored.form
        self._reading = reading = _reading_of(bucket, update, arguments)
        for key in form.keeper.own_keys.intersection(reading.dtypes):
            raise TruestepError(
                f"This optimizer has a state {key!r} of its own, where ts.fuse would keep its "
                "masters or its rounding counter. Leave that option of ts.fuse out."
            )
        scales = (scales_key(key) for key, source in form.sources if source != key)
        real = bucket.containers[REAL]
        self._beside = {key: list(map(itemgetter(key), real)) for key in (*scales, *form.own)}

    def is_encoded(self, slot: int) -> bool:
        tensor = self._bucket.tensors[slot][0]
        return any(e.slot == slot for e in self._reading.old) and tensor.dtype in CODES

    # Bringing the tensors into form, beside the state.

    def convert(self, by_slot: list[list[Any]], piece: Callable[[Tensor], Tensor]) -> set[int]:
        """Returns the slots that it has replaced. The first member shows if any need that."""
        if not (first := self._changes(0, by_slot, piece)):
            return set()
        count = len(self._bucket.places)
        changes = [first, *(self._changes(member, by_slot, piece) for member in range(1, count))]
        members = [
            apply(self._entries(member, by_slot), each) for member, each in enumerate(changes)
        ]
        replaced = set()
        for key, slot, _, _ in self._reading.old:
            source = codes_key(key) if codes_key(key) in members[0] else key
            # One program serves all members, so if one has a negative value, all take signed codes.
            if len({member[source].dtype for member in members}) > 1:
                for member, parameter in zip(members, self._bucket.parameters):
                    apply(member, converted(member, key, torch.int8, parameter))
            by_slot[slot] = [member.pop(source) for member in members]
            replaced.add(slot)
        self._beside = {key: [member[key] for member in members] for key in members[0]}
        return replaced

    def _entries(self, member: int, by_slot: list[list[Any]]) -> Entries:
        entries = {key: slot[member] for key, slot in self._beside.items()}
        for key, slot, _, _ in self._reading.old:
            value = by_slot[slot][member]
            entries[codes_key(key) if value.dtype in CODES else key] = value
            if value.dtype not in CODES:
                entries.pop(scales_key(key), None)
        return entries

    def _changes(
        self, member: int, by_slot: list[list[Any]], piece: Callable[[Tensor], Tensor]
    ) -> Changes:
        keeper, parameter = self._form.keeper, self._bucket.parameters[member]
        entries, program = self._entries(member, by_slot), self._update.program
        plain = {entry.key: (entry.role, self._plain(entry)) for entry in self._reading.old}
        changes = keeper.conversions(entries, plain, parameter, self._reasons(parameter))
        if "param" in program.written and keeper.master:
            changes |= keeper.masters(entries, piece(parameter))
        if program.stores and keeper.stream not in entries and keeper.needs_stream(parameter):
            first = self._group.places.first_stream(keeper.precision.seed, parameter)
            changes[keeper.stream] = torch.tensor(first, device="cpu")
        return changes

    def _reasons(self, parameter: Tensor) -> dict[Any, str]:
        return self._group.reasons.setdefault(id(parameter), {})

    def _plain(self, entry: _Entry) -> torch.dtype:
        """The dtype of an entry that `state_dtype` leaves alone.

        A copy of randomly rounded weights has their dtype, as a method that mixes the two needs.
        """
        precision, weights = self._form.keeper.precision, self._bucket.parameters[0].dtype
        is_like_weights = not precision.state_dtype or entry.role is Role.WEIGHTS
        is_rounded = precision.rounds and entry.dtype == self._form.seen and is_like_weights
        return weights if is_rounded else entry.dtype

    def allocate(
        self, slot: int, spec: TensorSpec, make: Callable[[TensorSpec], list[Tensor]]
    ) -> list[Tensor]:
        """A slot of new tensors, each in the form in which it is stored."""
        if (entry := self._reading.new.get(slot)) is None:
            return make(spec)
        parameters = self._bucket.parameters
        dtype, reason = self._form.keeper.target(entry.role, self._plain(entry), parameters[0])
        for parameter in parameters:
            self._reasons(parameter)[entry.key] = reason
        made = make(spec._replace(dtype=dtype, contiguous=spec.contiguous or dtype in CODES))
        if dtype in CODES:
            self._beside[scales_key(entry.key)] = list(map(eager.zero_scales, made, parameters))
        return made

    # The job.

    def fit(
        self, program: Program, by_slot: list[list[Any]], tensors: dict[str, list[Tensor]]
    ) -> Program:
        """The program for the tensors as they are stored, under whose names it puts them."""
        bucket, keeper = self._bucket, self._form.keeper
        names, weights = self._update.names, bucket.parameters[0].dtype
        held = [Held("param", weights)] if weights != self._form.seen else []
        if held and "grad" in tensors:
            held.append(Held("grad", by_slot[GRAD_FIELD][0].dtype))
        state = []
        for key, slot, seen, role in (*self._reading.old, *self._reading.new.values()):
            if (name := names[slot]) not in tensors:
                continue
            dtype = tensors[name][0].dtype
            if dtype in CODES:
                state.append(Held(name, dtype, codes_key(name), scales_key(name)))
                tensors[codes_key(name)] = tensors.pop(name)
                tensors[scales_key(name)] = self._beside[scales_key(key)]
            elif dtype != seen or (role.may_narrow and dtype == keeper.precision.state_dtype):
                state.append(Held(name, dtype))
        is_half = weights in HALF_DTYPES
        uses = (is_half, weights == torch.bfloat16, True)
        own = [key if key in self._beside and on else "" for key, on in zip(keeper[1:], uses)]
        master, remainder, stream = (key and f"state.{key}" for key in own)
        rounds, dithers = keeper.precision.rounds and is_half, bool(keeper.precision.state_dtype)
        storage = Storage((*held, *state), master, remainder, stream, rounds, dithers)

        programs = self._reading.programs
        if (fitted := programs.get((program, storage))) is None:
            # The step's own rounding to 16 bits would lose what the stored form is there to keep.
            unrounded = roundings_into(program, [each.slot for each in state], self._arguments)
            fitted = programs[program, storage] = stored(program, storage, unrounded)
        for key in own:
            if f"state.{key}" in fitted.slot_index:
                tensors[f"state.{key}"] = self._beside[key]
        return fitted

    # The state afterwards.

    def commit(self, state: State) -> None:
        """The step's changes are in the views, or in dicts that it has put in the state."""
        bucket, form, beside = self._bucket, self._form, self._beside
        views = bucket.containers.get((0,)) or [None] * len(bucket.places)
        notes = {key: dtype for key, dtype in self._reading.dtypes.items() if dtype != form.seen}
        coded = {key for key in self._reading.dtypes if scales_key(key) in beside}
        own = [key for key in form.keeper[1:] if key in beside]
        members = zip(bucket.parameters, bucket.containers[REAL], views)
        for member, (parameter, real, view) in enumerate(members):
            now = state.get(parameter)
            view = view if now is real else now
            new: Entries = {}
            for key, value in view.items() if view else ():
                if key in coded and getattr(value, "dtype", None) in CODES:
                    new[codes_key(key)], new[scales_key(key)] = (
                        value,
                        beside[scales_key(key)][member],
                    )
                else:
                    new[key] = value
                if key in notes:
                    new[dtype_key(key)] = notes[key]
            for key in own:
                new[key] = beside[key][member]
            real.clear()
            dict.update(real, new)
            if coded and type(real) is not EncodedEntries:
                state[parameter] = EncodedEntries(new, parameter.dtype)
            elif now is not real and (new or view is not None):
                state[parameter] = real


def _reading_of(bucket: Bucket, update: Update, arguments: Mapping[str, float]) -> _Reading:
    known = _readings.setdefault(update, [])
    for reading in known:
        if reading.found == reading.roles.at(arguments):
            return reading
    known.append(_read(bucket, update, arguments))
    return known[-1]


def _read(bucket: Bucket, update: Update, arguments: Mapping[str, float]) -> _Reading:
    structure, names = bucket.structure, update.names
    specs = [*(field.spec for field in structure.fields), *update.allocated]
    before = {(field.path, "slot", number) for number, field in enumerate(structure.fields)}
    after = {(path, *leaf) for final in update.finals for path, leaf in leaves(final.states)}
    after = {place for place in after if place[1] in ("slot", "alias")}
    homes = Counter(number for _, _, number in before | after)
    holders = Counter(path for path, _, _ in before | after)

    def values(places: set[Any]) -> list[tuple[Any, int]]:
        own = [(path[1], n) for path, _, n in sorted(places, key=repr) if path[:-1] == (0,)]
        has_elements = bucket.parameters[0].ndim > 0
        return [(key, n) for key, n in own if has_elements and specs[n].holds_values]

    roles = Roles(update.program, [names[n] for _, n in values(before | after)], arguments)
    found = roles.at(arguments)

    def entry(key: Any, number: int) -> _Entry:
        stays = homes[number] == holders[0, key] == 1 and ((0, key), "alias", number) not in after
        role = found.get(names[number], Role.UNCHANGED)
        role = role if stays and isinstance(key, str) else Role.MOVED
        return _Entry(key, number, specs[number].dtype, role)

    new = {n: entry(key, n) for key, n in values(after) if n >= len(structure.fields)}
    dtypes = {key: specs[number].dtype for key, number in values(after)}
    return _Reading(roles, found, [entry(*place) for place in values(before)], new, dtypes, {})
