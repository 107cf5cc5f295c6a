"""A parameter's state as it is stored, and bringing it into the form that the options ask for."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.precision import eager
from truestep.precision.analysis import Role
from truestep.precision.keys import (
    MASTER,
    REMAINDER,
    STREAM,
    codes_key,
    encoded,
    own_key,
    scales_key,
    slot_of,
)
from truestep.precision.options import SMALLEST, Precision
from truestep.precision.transform import Held, Storage
from truestep.program import HALF_DTYPES, compute_dtype
from truestep.strides import is_expanded

Entries = Mapping[Any, Any]
Changes = dict[Any, Any]  # entries to set; None for one to remove

CODES = (torch.int8, torch.uint8)

TOO_SMALL = f"the parameter has under {SMALLEST:,} elements"
COMPLEX = "the parameter is complex"


class Keeper(NamedTuple):
    """The options, and the keys of what they add to the state: "" where they add none."""

    precision: Precision
    master: str = ""
    remainder: str = ""
    stream: str = ""

    @staticmethod
    def of(precision: Precision, taken: Container[object] = ()) -> "Keeper":
        """`taken` are the optimizer's own keys."""
        is_random = precision.rounds or precision.is_narrow
        keys = {MASTER: precision.masters, REMAINDER: precision.masters, STREAM: is_random}
        return Keeper(precision, *(own_key(key, taken) if on else "" for key, on in keys.items()))

    @property
    def own_keys(self) -> set[str]:
        return set(self[1:]) - {""}

    def plain_keys(self, keys: Iterable[Any]) -> tuple[Any, ...]:
        """The keys that the optimizer itself knows: one for codes and scales, and none of ours."""
        keys, own = list(keys), self.own_keys
        names = {part: key for key, pair in encoded(keys).items() for part in pair}
        return tuple(dict.fromkeys(names.get(key, key) for key in keys if key not in own))

    def accepted(self, found: torch.dtype, plain: torch.dtype) -> torch.dtype:
        """`found` if the options may have made it of `plain`, and else `plain`."""
        precision = self.precision
        is_wider = found == torch.float32 and plain in HALF_DTYPES and not precision.is_plain
        is_narrower = found == precision.state_dtype and found.is_floating_point
        return found if is_wider or (is_narrower and not plain.is_complex) else plain

    def storage(
        self, plain: Mapping[Any, torch.dtype], found: Mapping[str, torch.dtype]
    ) -> Storage:
        """From each key's dtype in the program, and the dtype of each slot's tensor."""
        held = []
        for key, dtype in plain.items():
            slot, codes = slot_of(key), slot_of(codes_key(key))
            if codes in found:
                kind = torch.uint8 if found[codes] == torch.uint8 else torch.int8
                held.append(Held(slot, kind, codes, slot_of(scales_key(key))))
            elif (kind := self.accepted(found.get(slot, dtype), dtype)) != dtype or (
                kind == self.precision.state_dtype
            ):
                held.append(Held(slot, kind))
        weights = found["param"]
        uses = (weights in HALF_DTYPES, weights == torch.bfloat16, True)
        master, remainder, stream = (
            slot_of(key) if key and is_used and slot_of(key) in found else ""
            for key, is_used in zip((self.master, self.remainder, self.stream), uses)
        )
        rounds = self.precision.rounds and weights in HALF_DTYPES
        dithers = self.precision.state_dtype is not None
        return Storage(tuple(held), master, "" if master else remainder, stream, rounds, dithers)

    # Which form is asked for.

    def target(self, role: Role, plain: torch.dtype, param: Tensor) -> tuple[torch.dtype, str]:
        """The dtype for state that would else have the dtype `plain`, and why it is no narrower."""
        asked = self.precision.state_dtype
        is_delicate = role is Role.FACTORED or (role is Role.CANCELS and asked is not None)
        if is_delicate and not self.precision.is_plain and plain in HALF_DTYPES:
            plain = torch.float32
        if asked is None or asked == plain == torch.float32:
            return plain, ""
        if not role.may_narrow or param.is_complex():
            return plain, COMPLEX if param.is_complex() else role.value
        if asked != torch.int8:
            return asked, ""
        if param.numel() < SMALLEST:
            return compute_dtype(plain), TOO_SMALL
        return torch.int8 if role is Role.SIGNED else torch.uint8, ""

    def conversions(
        self,
        entries: Entries,
        plain: Mapping[Any, tuple[Role, torch.dtype]],
        param: Tensor,
        reasons: dict[Any, str],
    ) -> Changes:
        """What brings these keys into their forms, given each one's role and plain dtype.

        A tensor that an earlier step has left alone stays so, for that step may have seen more:
        only the first one shows that a tensor begins as a copy of the weights.
        """
        asked, pairs = self.precision.state_dtype, encoded(entries)
        dtypes = {key: entries[key].dtype for key in plain if key in entries}
        is_decided = bool(pairs) if asked == torch.int8 else asked in dtypes.values()
        is_decided &= self.stream in entries
        changes: Changes = {}
        for key, (role, dtype) in plain.items():
            now = dtypes.get(key) or entries[pairs[key][0]].dtype
            target, reason = self.target(role, dtype, param)
            # An untraced rule may make negative values, for which unsigned codes have no room.
            may_stay = role is Role.UNCHANGED or (role is Role.UNTRACED and now != torch.uint8)
            if role.may_narrow and is_decided and key not in pairs and not reason:
                if now != target:
                    target, reason = now, reasons.get(key) or Role.WEIGHTS.value
            elif may_stay and (now in CODES if asked == torch.int8 else now == asked):
                target, reason = now, ""
            if target == torch.uint8 and role is not Role.ROOTED and now != torch.uint8:
                is_signed = now == torch.int8 or eager.has_negatives(entries[key])
                target = torch.int8 if is_signed else target
            reasons[key] = reason
            changes |= converted(entries, key, target, param)
        return changes

    def needs_stream(self, param: Tensor) -> bool:
        precision = self.precision
        if precision.rounds and param.dtype in HALF_DTYPES:
            return True
        is_large = precision.state_dtype != torch.int8 or param.numel() >= SMALLEST
        return precision.is_narrow and is_large and not param.is_complex()

    def masters(self, entries: Entries, weights: Tensor) -> Changes:
        """What gives 16-bit `weights`, or a piece of them, the kind of master that is asked for."""
        if not self.master or weights.dtype not in HALF_DTYPES:
            return {}
        splits = self.precision.splits and weights.dtype == torch.bfloat16
        wanted, other = (self.remainder, self.master) if splits else (self.master, self.remainder)
        if getattr(entries.get(self.master), "dtype", None) in HALF_DTYPES:
            # It was cast while the option was off, and holds no more than the weights do.
            rest = {key: entries[key] for key in entries.keys() & {self.remainder}}
            return {self.master: None} | self.masters(rest, weights)
        if wanted in entries:
            return {other: None} if other in entries else {}
        weights = weights.detach()
        if other not in entries:
            return {
                wanted: torch.zeros_like(weights, dtype=torch.int16) if splits else weights.float()
            }
        convert = eager.remainder_of if splits else eager.master_of
        return {wanted: convert(weights, entries[other]), other: None}


def converted(entries: Entries, key: Any, target: torch.dtype, param: Tensor) -> Changes:
    """What stores one entry as `target`. A plain tensor wins over codes under the same key."""
    codes, scales = codes_key(key), scales_key(key)
    value = entries.get(key)
    if value is None and entries[codes].dtype == target:
        return {}
    if value is None:
        value = eager.decode(entries[codes], entries.get(scales))
    if target in CODES:
        made = dict(zip((codes, scales), eager.encode_beside(param, value, target.is_signed)))
        return made | ({key: None} if key in entries else {})
    changes: Changes = dict.fromkeys(entries.keys() & {codes, scales})
    if changes or value.dtype != target or is_expanded(value):
        is_alike = value.shape == param.shape and type(value) is Tensor and not value.is_meta
        like = param.detach() if is_alike and type(param.detach()) is Tensor else value
        changes[key] = torch.empty_like(like, dtype=target, device=value.device).copy_(value)
    return changes


def allocated(key: Any, like: Tensor, dtype: torch.dtype) -> Changes:
    """The tensors of a new entry, for a program to fill."""
    if dtype in CODES:
        return dict(zip((codes_key(key), scales_key(key)), eager.zeros(like, dtype)))
    return {key: torch.empty_like(like, dtype=dtype)}


def apply(entries: dict[Any, Any], changes: Changes) -> dict[Any, Any]:
    for key, value in changes.items():
        if value is None:
            dict.pop(entries, key, None)
        else:
            dict.__setitem__(entries, key, value)
    return entries
