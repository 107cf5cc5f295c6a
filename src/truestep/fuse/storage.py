"""A fused optimizer's state in fewer bytes, behind the back of its step.

The step is recorded on a *view* of each parameter's state: a dict with the step's own keys, whose
tensors are described with the dtypes that the step gave them. With masters or stochastic rounding,
16-bit weights and gradients are described as float32. `precision.stored` then fits the program to
the tensors as they are, and the view's changes are copied to the real state afterwards.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.engine import name_in
from truestep.errors import TruestepError
from truestep.precision import Keeper, Precision, eager, encoded, is_bits, slot_of
from truestep.precision.entries import EncodedEntries
from truestep.precision.keeper import CODES, apply, converted
from truestep.precision.keys import codes_key, dtype_key, scales_key
from truestep.precision.noise import Places
from truestep.precision.options import OPTIONS, SMALLEST
from truestep.program import HALF_DTYPES

Entries = dict[Any, Any]


class Form(NamedTuple):
    """What the parameters of a bucket have in common, beyond what the step can see."""

    keeper: Keeper
    seen: torch.dtype  # the weights' dtype, as the step sees it
    sources: tuple[tuple[Any, Any], ...]  # each key of the view, and the real key of its tensor
    noted: tuple[tuple[Any, torch.dtype], ...]  # the keys whose dtype the step sees as another
    own: frozenset[str]  # the keeper's keys that are there
    is_large: bool

    def dtype_of(self, key: Any) -> torch.dtype:
        return dict(self.noted).get(key, self.seen)


class StoredGroup(NamedTuple):
    """What a bucket needs to know of how its group is stored."""

    form: Form
    places: Places
    reasons: dict[int, dict[Any, str]]


class Viewer(NamedTuple):
    """Gives the views of one step."""

    storage: "FusedStorage"
    keepers: list[Keeper]
    places: Places

    def views(
        self, group: int, parameters: list[Tensor], states: list[Any]
    ) -> tuple[list[Any], list[int]]:
        return self.storage.views(self.keepers[group], parameters, states)

    def stored(self, form: int) -> StoredGroup:
        return StoredGroup(self.storage.forms[form], self.places, self.storage.reasons)


class FusedStorage:
    """The options that `ts.fuse` was given, and the state under them."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self.reasons: dict[int, dict[Any, str]] = {}  # why entries are no narrower, for `explain`
        self.forms: list[Form] = []
        self._numbers: dict[tuple[Any, ...], int] = {}

    def choose(self, optimizer: Optimizer, options: Mapping[str, Any]) -> None:
        was_on = self.options or self.forms
        self.options |= options
        if not was_on:
            self.note_dtypes(optimizer)

    def keepers(self, optimizer: Optimizer) -> list[Keeper] | None:
        """One for each group; None if no option is on. A class's own option is not ours."""
        ours = set(OPTIONS).difference(getattr(optimizer, "defaults", ()))
        groups = getattr(optimizer, "param_groups", ())
        if not self.options and all(map(ours.isdisjoint, groups)):
            return None
        given = (self.options | {key: g[key] for key in ours.intersection(g)} for g in groups)
        keepers = [Keeper.of(Precision.of(options)) for options in given]
        return keepers if self.forms or not all(k.precision.is_plain for k in keepers) else None

    def viewer(self, optimizer: Optimizer) -> Viewer | None:
        keepers = self.keepers(optimizer)
        return Viewer(self, keepers, Places(optimizer.param_groups)) if keepers else None

    def views(
        self, keeper: Keeper, parameters: list[Tensor], states: list[Any]
    ) -> tuple[list[Any], list[int]]:
        """Each parameter's view, and the number of its form."""
        views, numbers = [], []
        for parameter, entries in zip(parameters, states):
            if type(entries) is EncodedEntries and entries.is_touched:
                entries.close()
            is_dict = type(entries) in (dict, EncodedEntries)
            keys = tuple(entries) if is_dict else ()
            kind = (keeper, parameter.dtype, parameter.numel() >= SMALLEST, keys)
            number = self._numbers.get(kind)
            if number is None or self.forms[number].noted:
                number = self._number(kind, entries if is_dict else {})
            sources = self.forms[number].sources
            if is_dict and (sources or not keys):
                entries = {key: entries[source] for key, source in sources}
            elif is_dict:  # It holds only what is ours.
                entries = None
            views.append(entries)
            numbers.append(number)
        return views, numbers

    def _number(self, kind: tuple[Any, ...], entries: Entries) -> int:
        keeper, dtype, is_large, keys = kind
        notes = tuple([value for value in entries.values() if type(value) is torch.dtype])
        if (number := self._numbers.get((*kind, notes))) is None:
            plain = keeper.plain_keys(keys)
            noted = {key: entries[dtype_key(key)] for key in plain if dtype_key(key) in keys}
            plain = tuple(key for key in plain if key not in map(dtype_key, noted))
            sources = tuple((key, key if key in keys else codes_key(key)) for key in plain)
            own = frozenset(keeper.own_keys.intersection(keys))
            number = self._numbers[(*kind, notes)] = self._numbers[kind] = len(self.forms)
            seen = seen_dtype(keeper, dtype)
            self.forms.append(Form(keeper, seen, sources, tuple(noted.items()), own, is_large))
        return number

    def note_dtypes(self, optimizer: Optimizer) -> None:
        """For state that the class has made by itself, in another dtype than the weights'."""
        for keeper, parameter, entries in self._each(optimizer):
            for key in keeper.plain_keys(entries):
                value = dict.get(entries, key)
                if _is_values(value) and value.dtype != parameter.dtype:
                    is_usual = value.dtype == seen_dtype(keeper, parameter.dtype)
                    apply(entries, {} if is_usual else {dtype_key(key): value.dtype})

    def _each(self, optimizer: Optimizer) -> Iterator[tuple[Keeper, Tensor, Entries]]:
        for number, keeper in enumerate(self.keepers(optimizer) or ()):
            for parameter in optimizer.param_groups[number]["params"]:
                entries = optimizer.state.get(parameter, {})
                if isinstance(entries, dict):
                    yield keeper, parameter, entries

    def masters(self, optimizer: Optimizer) -> list[tuple[Tensor, Tensor]]:
        """The 16-bit parameters that have all of a master or a remainder, each with that."""
        return [
            (parameter, entries[key])
            for keeper, parameter, entries in self._each(optimizer)
            for key in (keeper.master, keeper.remainder)
            if key and key in entries and parameter.dtype in HALF_DTYPES
            if entries[key].shape == parameter.shape
        ]

    # The original step.

    def refuse_original(self, optimizer: Optimizer, reason: str, is_sharded: bool) -> None:
        """Raise where the original step would lose what the options are there to keep."""
        for keeper, parameter, entries in self._each(optimizer):
            is_widened = seen_dtype(keeper, parameter.dtype) != parameter.dtype
            if (is_widened and parameter.requires_grad) or (is_sharded and encoded(entries)):
                option = "stochastic_rounding" if keeper.precision.rounds else "master_weights"
                raise TruestepError(
                    f"{name_in(optimizer, parameter)} cannot be stepped with "
                    f"{option if is_widened else 'sharded 8-bit state'}, because "
                    f"{type(optimizer).__name__}.step does not run fused: {reason}. No step was "
                    "taken; leave that option out."
                )

    @contextmanager
    def decoded(self, optimizer: Optimizer) -> Iterator[None]:
        """In here the state is as the original step knows it. It is stored again afterwards."""
        stored = [(keeper, p, _decode(keeper, p, own)) for keeper, p, own in self._each(optimizer)]
        try:
            yield
        finally:
            self.note_dtypes(optimizer)
            while stored:
                keeper, parameter, (forms, own) = stored.pop()
                if forms or own:
                    _encode(keeper, parameter, optimizer.state, forms, own)
            self.adopt(optimizer)

    # State dicts.

    def saved(self, optimizer: Optimizer, save: Callable[[], Any]) -> Any:
        """The class's own state dict, made of plain dicts, which `weights_only=True` can load."""
        if not self.keepers(optimizer):
            return save()
        state = optimizer.state
        held = {p: own for _, p, own in self._each(optimizer) if type(own) is EncodedEntries}
        for entries in held.values():
            entries.close()
        try:
            state.update({parameter: dict(entries) for parameter, entries in held.items()})
            return save()
        finally:
            state.update(held)

    def adopt(self, optimizer: Optimizer) -> None:
        """After a load or a copy, which leaves plain dicts."""
        for _, parameter, entries in self._each(optimizer):
            if type(entries) is dict and encoded(entries):
                optimizer.state[parameter] = EncodedEntries(entries, parameter.dtype)

    def load(
        self, optimizer: Optimizer, state_dict: Entries, load: Callable[[Entries], Any]
    ) -> Any:
        """The class's own load would cast codes and masters to the dtype of the weights."""
        if not isinstance(state_dict, Mapping):
            return load(state_dict)
        keepers, saved = self.keepers(optimizer), state_dict.get("state")
        saved_groups = state_dict.get("param_groups", ())
        if not isinstance(saved, dict) or len(saved_groups) != len(optimizer.param_groups):
            return load(state_dict)
        rest, kept = dict(saved), {}
        for number, (own, group) in enumerate(zip(optimizer.param_groups, saved_groups)):
            for parameter, label in zip(own["params"], group["params"]):
                if isinstance(entries := saved.get(label), dict):
                    keeper = keepers[number] if keepers else None
                    _check_saved(entries, keeper, parameter, optimizer)
                    kept[parameter] = taken = _uncast(entries, keeper) if keeper else {}
                    rest[label] = {k: v for k, v in entries.items() if k not in taken or not v.ndim}
        if not keepers:
            return load(state_dict)
        ours = set(OPTIONS).difference(optimizer.defaults)
        groups = [
            {key: value for key, value in group.items() if key not in ours}
            | {key: own[key] for key in ours.intersection(own)}
            for own, group in zip(optimizer.param_groups, saved_groups)
        ]
        result = load({**state_dict, "state": rest, "param_groups": groups})
        for parameter, taken in kept.items():
            for key, value in taken.items():
                entries = optimizer.state[parameter]
                device = getattr(entries.get(key), "device", parameter.device)
                entries[key] = value.detach().to(device, copy=True)
        self.adopt(optimizer)
        return result


def seen_dtype(keeper: Keeper, dtype: torch.dtype) -> torch.dtype:
    is_widened = dtype in HALF_DTYPES and (keeper.precision.masters or keeper.precision.rounds)
    return torch.float32 if is_widened else dtype


def _is_values(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 0


def _uncast(entries: Entries, keeper: Keeper) -> Entries:
    tensors = ((key, value) for key, value in entries.items() if isinstance(value, Tensor))
    own = keeper.own_keys
    return {
        key: value
        for key, value in tensors
        if is_bits(key) or key in own or (value.is_floating_point() and key != "step")
    }


def _check_saved(
    entries: Entries, keeper: Keeper | None, parameter: Tensor, optimizer: Optimizer
) -> None:
    for key, (codes, scales) in encoded(entries).items():
        problem = eager.misfit(entries.get(codes), entries.get(scales), parameter)
        if keeper is None:
            problem = (
                "it is in 8 bits; pass state_dtype='int8' to ts.fuse, or use ts.load(cast=True)"
            )
        if problem:
            raise TruestepError(
                f"The saved {key!r} of {name_in(optimizer, parameter)} cannot be loaded: "
                f"{problem}. Nothing was loaded."
            )


def _decode(
    keeper: Keeper, parameter: Tensor, entries: Entries
) -> tuple[dict[Any, torch.dtype], Entries]:
    """Returns the dtype in which each entry was stored, and our own entries."""
    if type(entries) is EncodedEntries:
        entries.close()
    before, forms = dict(entries), {}
    for key in keeper.plain_keys(before):
        value: Any = before.get(codes_key(key), before.get(key))
        if codes_key(key) in before or _is_values(value):
            seen = before.get(dtype_key(key), parameter.dtype)
            if value.dtype != seen or seen == keeper.precision.state_dtype:
                forms[key] = value.dtype
            apply(entries, converted(before, key, seen, parameter) | {dtype_key(key): None})
    return forms, {key: entries.pop(key) for key in keeper.own_keys.intersection(before)}


def _encode(
    keeper: Keeper, parameter: Tensor, state: Entries, forms: dict[Any, torch.dtype], own: Entries
) -> None:
    entries = state[parameter]
    values, found = {}, {"param": parameter.dtype}
    for key, dtype in forms.items():
        if _is_values(value := dict.get(entries, key)) and value.shape == parameter.shape:
            values[key] = value
            is_signed = dtype == torch.uint8 and eager.has_negatives(value)
            stored = codes_key(key) if dtype in CODES else key
            found[slot_of(stored)] = torch.int8 if is_signed else dtype
    tensors = {slot_of(key): value for key, value in own.items()}
    plain = {key: value.dtype for key, value in values.items()}
    storage = keeper.storage(plain, found | {name: t.dtype for name, t in tensors.items()})
    given = {slot_of(key): (value.detach(), value.dtype) for key, value in values.items()}
    made = eager.write(storage, tensors, given, parameter.detach()) if given else {}
    dict.update(entries, own)
    for key in [*own, *values]:
        parts = (key, codes_key(key), scales_key(key)) if key in values else (key,)
        apply(entries, {part: made.get(slot_of(part), own.get(part)) for part in parts})
