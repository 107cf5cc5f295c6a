"""Keeping a rule's state in the form that `state_dtype` and the other storage options ask for."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from truestep.optim.direct import arguments_of
from truestep.optim.rule import RuleCall
from truestep.optim.state import Entries, Group, InitialState, counter
from truestep.optim.traced import TracedRule
from truestep.precision import Role, slot_of
from truestep.precision.keeper import Changes, allocated
from truestep.precision.noise import Places
from truestep.torch_internals.modes import unobserved

_dtype = attrgetter("dtype")


class Storing:
    """Serves one planner. It looks at a parameter's state again only when that has changed."""

    def __init__(self, initial_state: InitialState) -> None:
        self._initial_state = initial_state
        self._in_form: dict[int, tuple[int, int, torch.dtype]] = {}
        self._demands: dict[object, int] = {}
        self._copies: dict[tuple[int, int], set[str]] = {}
        self.reasons: dict[int, dict[str, str]] = {}  # why entries are no narrower, for `explain`

    @property
    def is_used(self) -> bool:
        return bool(self.reasons)

    def forget(self) -> None:
        self._in_form.clear()

    def demand(
        self, call: RuleCall, traces: Iterable[TracedRule], numbers: Mapping[str, float]
    ) -> int:
        """A number that stays the same for as long as state has to keep the same form."""
        # Each trace counts for itself: one may cease to hold while another has the same roles.
        roles: set[tuple[int, str, Role]] = set()
        for traced in traces if call.keeper.precision.is_narrow else ():
            if traced.holds(numbers):
                roles.update([(id(traced), *each) for each in traced.roles(numbers).items()])
        return self._demands.setdefault((id(call), frozenset(roles)), len(self._demands))

    def doubtful(self, demand: int, params: list[Tensor], states: list[Entries]) -> list[int]:
        """The places of the parameters whose state is not known to be in form."""
        known = list(map(self._in_form.get, map(id, params)))
        found = list(zip(repeat(demand), map(len, states), map(_dtype, params)))
        return [] if known == found else [r for r, mark in enumerate(found) if mark != known[r]]

    def note_in_form(self, demand: int, param: Tensor, entries: Entries) -> None:
        self._in_form[id(param)] = demand, len(entries), param.dtype

    def conversions(
        self,
        call: RuleCall,
        required: tuple[str, ...],
        traced: TracedRule,
        numbers: Mapping[str, float],
        group: Group,
        param: Tensor,
        entries: Entries,
    ) -> Changes:
        """What brings the rule's own entries into form."""
        dtype, copies = call.state_dtype(param.dtype), self._copies_of_weights(call, group, param)
        plain, roles = {}, traced.roles(numbers)
        for key in call.keeper.plain_keys(entries):
            role = roles.get(slot_of(key), Role.UNTRACED if traced.obstacle else Role.UNCHANGED)
            value = entries.get(key, param)
            is_used = key in required or slot_of(key) in roles or key not in entries
            is_values = (
                isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse
            )
            if is_used and is_values and key not in call.counters:
                plain[key] = Role.WEIGHTS if key in copies else role, dtype
        reasons = self.reasons.setdefault(id(param), {})
        return call.keeper.conversions(entries, plain, param, reasons)

    def additions(
        self,
        call: RuleCall,
        group: Group,
        param: Tensor,
        piece: Tensor,
        entries: Entries,
        places: Places,
    ) -> Changes:
        """The master or the stream that the options need, where it is missing."""
        keeper = call.keeper
        changes = keeper.masters(entries, piece)
        if keeper.stream not in entries and keeper.needs_stream(param):
            first = places.first_stream(keeper.precision.seed, param)
            changes[keeper.stream] = counter(first, param, group, torch.int64)
        return changes

    def created(
        self, call: RuleCall, role: Role, key: str, param: Tensor, piece: Tensor
    ) -> Changes:
        """The tensors for an entry that the rule adds at this step."""
        dtype = call.state_dtype(param.dtype)
        if not call.keeper.precision.is_plain:
            dtype, reason = call.keeper.target(role, dtype, param)
            self.reasons.setdefault(id(param), {})[key] = reason
        return allocated(key, piece, dtype)

    def _copies_of_weights(self, call: RuleCall, group: Group, param: Tensor) -> set[str]:
        """The keys that `initial_state` makes from the weights, which the step cannot show."""
        if not call.keeper.precision.state_dtype:
            return set()
        kind = id(call), param.ndim
        if kind not in self._copies:
            start = partial(self._initial_state, **arguments_of(self._initial_state, group))
            probe = partial(torch.full, (2,) * max(param.ndim, 1), device=param.device)
            try:
                with unobserved():
                    self._copies[kind] = _differing(start(probe(1.0)), start(probe(2.0)))
            except Exception:  # It needs other sizes. The step's program still shows most copies.
                self._copies[kind] = set()
        return self._copies[kind]


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    tensors = (key for key, value in first.items() if isinstance(value, Tensor))
    return {key for key in tensors if not torch.equal(first[key], second[key])}
