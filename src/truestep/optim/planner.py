"""From a parameter group to the work of one step: jobs for the engine, or calls of the rule."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from truestep.engine import Job, Refused, Share, forced_backend, name_in
from truestep.errors import warn
from truestep.optim.direct import arguments_of, checking_job
from truestep.optim.limits import check_numbers
from truestep.optim.precision import MASTER, STREAM, first_stream
from truestep.optim.rule import Rule, RuleCall, hyperparameters_of
from truestep.optim.state import Entries, Group, InitialState, counter, first_state, is_counter
from truestep.optim.traced import FLOATS, NEEDS_FLOATS, Hyperparameters, TracedRule, slot_of
from truestep.program import HALF_DTYPES
from truestep.torch_internals.modes import unobserved

Columns = dict[str, list[torch.Tensor]]
Keys = tuple[str, ...]

_FLAGS = ("maximize", "master_weights", "stochastic_rounding")
_is_sparse = attrgetter("is_sparse")


class DirectCall(NamedTuple):
    """A parameter on which the rule itself is called."""

    call: RuleCall
    group: Group
    param: torch.Tensor
    grad: torch.Tensor
    reason: str


class Work:
    """One step. Until it runs, the optimizer's state is as it was.

    With a `share` the state is pieces, and the work is jobs if at all possible. With `direct`, a
    reason, it is calls of the rule.
    """

    def __init__(self, optimizer: Optimizer, share: Share | None, direct: str = "") -> None:
        self.optimizer, self.share, self.direct = optimizer, share, direct
        self.jobs: list[Job] = []
        self.calls: list[DirectCall] = []
        self.checks: list[Job] = []  # of the tensors of those calls
        self.new_state: list[tuple[torch.Tensor, Entries]] = []

    def name(self, param: torch.Tensor) -> str:
        return name_in(self.optimizer, param)

    def states(self, params: list[torch.Tensor]) -> list[Entries]:
        """Each one's entries, without a tensor's own hash, which is a call into Python."""
        state = self.optimizer.state
        if len(state) == len(params) and all(map(is_, state, params)):
            return list(state.values())
        return list(map(self._states_by_id.get, map(id, params), repeat({})))

    @cached_property
    def _states_by_id(self) -> dict[int, Entries]:
        return dict(zip(map(id, self.optimizer.state), self.optimizer.state.values()))

    @cached_property
    def positions(self) -> dict[int, int]:
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        return {id(param): position for position, param in enumerate(params)}


class Setting(NamedTuple):
    """What follows from the structure of a group's hyperparameters, whatever their numbers."""

    call: RuleCall
    required: Keys  # those of `initial_state`
    traces: dict[Keys, list[TracedRule]]


class Planner:
    """Keeps one optimizer's traced rules."""

    def __init__(self, rule: Rule, initial_state: InitialState, takes_sparse: bool) -> None:
        self._rule = rule
        self._initial_state = initial_state
        self._takes_sparse = takes_sparse
        self._names = tuple(
            dict.fromkeys(hyperparameters_of(rule) + hyperparameters_of(initial_state))
        )
        self._settings: dict[object, Setting] = {}
        self._warned: set[str] = set()

    def setting(self, group: Group, hyperparameters: Hyperparameters | None = None) -> Setting:
        hyperparameters = hyperparameters or Hyperparameters(group, self._names)
        flags = tuple(map(bool, map(group.get, _FLAGS)))
        key = (hyperparameters.structure, flags, *map(bool, hyperparameters.numbers.values()))
        setting = self._settings.get(key)
        if setting is None:
            with unobserved():
                device = next((t.device for (t,) in hyperparameters.tensors.values()), "cpu")
                arguments = arguments_of(self._initial_state, group)
                probe = self._initial_state(torch.zeros(2, device=device), **arguments)
            counters = {key for key, value in probe.items() if is_counter(value)} | {STREAM}
            call = RuleCall(self._rule, frozenset(counters), *flags)
            setting = self._settings[key] = Setting(call, tuple(probe), {})
        return setting

    def plan(
        self, work: Work, group: Group, params: list[torch.Tensor], grads: list[torch.Tensor]
    ) -> None:
        """Add a group's parameters that have gradients to `work`."""
        hyperparameters = Hyperparameters(group, self._names)
        check_numbers(hyperparameters.numbers)
        setting = self.setting(group, hyperparameters)
        states = self._states(work, group, params, setting)
        backend, reason = _backend(group)
        sparse = self._takes_sparse and any(map(_is_sparse, grads))
        if sparse and work.share:
            sparse, grads = False, [grad.to_dense() for grad in grads]
        for keys, columns in _by_keys(params, grads, states, setting.required, sparse):
            columns |= hyperparameters.tensors
            if keys not in setting.traces:
                _require_state(work, setting, keys, columns["param"][0])
            why_direct = work.direct or (reason if backend == "loop" and not work.share else "")
            if sparse and columns["grad"][0].is_sparse:
                why_direct = "its gradient is sparse"
            if not why_direct:
                traced = self._traced(setting, hyperparameters, keys)
                if not traced.obstacle:
                    _fit_to_trace(work, setting.call, traced, columns)
                    work.jobs.append(Job(traced, columns, hyperparameters.numbers, backend, reason))
                    continue
                why_direct = self._untraceable(traced.obstacle)
            self._plan_calls(work, setting, group, keys, columns, why_direct)

    def _states(
        self, work: Work, group: Group, params: list[torch.Tensor], setting: Setting
    ) -> list[Entries]:
        """Each parameter's entries, with those that this step would add."""
        states = work.states(params)
        call, share = setting.call, work.share
        extra = MASTER if call.master_weights else STREAM if call.stochastic_rounding else None
        if not extra and (not setting.required or all(states)):
            return states
        for row, (param, entries) in enumerate(zip(params, states)):
            new = {} if entries else first_state(self._initial_state, param, group, share)
            if extra and extra not in entries and param.dtype in HALF_DTYPES:
                if extra == MASTER:
                    new[MASTER] = (share.piece(param) if share else param).detach().float()
                else:
                    stream = first_stream(group.get("rounding_seed", 0), work.positions[id(param)])
                    new[STREAM] = counter(stream, param, group, torch.int64)
            if new:
                states[row] = entries | new
                work.new_state.append((param, new))
        return states

    def _traced(self, setting: Setting, hyperparameters: Hyperparameters, keys: Keys) -> TracedRule:
        for traced in setting.traces.get(keys, ()):
            if traced.holds(hyperparameters.numbers):
                return traced
        traced = TracedRule(setting.call, hyperparameters, hyperparameters_of(self._rule), keys)
        setting.traces.setdefault(keys, []).append(traced)
        return traced

    def _untraceable(self, obstacle: str) -> str:
        """The reason to give for a rule that cannot be traced. It warns the first time."""
        if obstacle not in self._warned:
            self._warned.add(obstacle)
            warn(f"{self._rule.__qualname__} runs as a plain loop, because {obstacle}.")
        return f"the rule cannot be traced: {obstacle}"

    def _plan_calls(
        self, work: Work, setting: Setting, group: Group, keys: Keys, columns: Columns, reason: str
    ) -> None:
        pairs = list(zip(columns["param"], columns["grad"]))
        for param, grad in pairs:
            if group.get("differentiable") and param.is_leaf and param.requires_grad:
                raise RuntimeError(
                    f"{work.name(param)} is a leaf that requires grad, and a differentiable step "
                    "changes it in place; give the optimizer its clone()."
                )
            # The engine, which checks all else, takes no sparse tensor.
            if grad.is_sparse and (grad.shape, grad.device) != (param.shape, param.device):
                raise Refused(
                    f"The gradient of {work.name(param)} has shape {tuple(grad.shape)} on "
                    f"{grad.device}, but the parameter has {tuple(param.shape)} on {param.device}; "
                    "compute it again."
                )
        if self._takes_sparse and columns["grad"][0].is_sparse:
            del columns["grad"]
        unused = self.unused_keys(group, keys)
        for key in set(keys).difference(setting.required):
            if key in unused or not isinstance(columns[slot_of(key)][0], torch.Tensor):
                del columns[slot_of(key)]
        work.calls += [DirectCall(setting.call, group, *pair, reason) for pair in pairs]
        work.checks.append(checking_job(setting.call, columns))

    def unused_keys(self, group: Group, keys: Keys) -> set[str]:
        """Those state keys that the rule is known not to touch: users keep their own there."""
        hyperparameters = Hyperparameters(group, self._names)
        setting = self.setting(group, hyperparameters)
        others = set(keys).difference(setting.required, (MASTER, STREAM))
        if not others or not set(keys).issuperset(setting.required):
            return set()
        traced = self._traced(setting, hyperparameters, keys)
        return set() if traced.obstacle else others.intersection(traced.unused)


def _backend(group: Group) -> tuple[str | None, str]:
    """The back end that the group's options ask for, and the reason to give."""
    if group.get("differentiable"):
        return "loop", "differentiable=True"
    if forced := forced_backend():
        return ("loop", "TRUESTEP_BACKEND is loop") if forced == "loop" else (None, "")
    foreach = group.get("foreach")
    if foreach:
        return "foreach", "foreach=True"
    if group.get("fused") is not False:
        return None, ""
    return ("foreach", "fused=False") if foreach is None else ("loop", "foreach=False, fused=False")


def _by_keys(
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    states: Sequence[Entries],
    required: Keys,
    sparse: bool,
) -> list[tuple[Keys, Columns]]:
    """The columns of each set of parameters that have the same state keys. None is no entry."""
    if not sparse and len(set(map(len, states))) == 1:
        keys, columns = tuple(states[0]), {"param": params, "grad": grads}
        try:
            for key in keys:
                column = columns[slot_of(key)] = list(map(itemgetter(key), states))
                if key not in required and any(map(is_, column, repeat(None))):
                    break
            else:
                return [(keys, columns)]
        except KeyError:
            pass
    found: dict[tuple[bool, Keys], Columns] = {}
    for param, grad, entries in zip(params, grads, states):
        keys = tuple([key for key, value in entries.items() if value is not None])
        columns = found.setdefault((sparse and grad.is_sparse, keys), {"param": [], "grad": []})
        columns["param"].append(param)
        columns["grad"].append(grad)
        for key in keys:
            columns.setdefault(slot_of(key), []).append(entries[key])
    return [(keys, columns) for (_, keys), columns in found.items()]


def _require_state(work: Work, setting: Setting, keys: Keys, param: torch.Tensor) -> None:
    if (param.dtype.to_real() if param.is_complex() else param.dtype) not in FLOATS:
        raise Refused(f"the data of {work.name(param)} is {param.dtype}; {NEEDS_FLOATS}.")
    if lacking := [key for key in setting.required if key not in keys]:
        raise Refused(
            f"The state of {work.name(param)} lacks {lacking}; load the whole state, or clear it "
            "to start afresh."
        )


def _fit_to_trace(work: Work, call: RuleCall, traced: TracedRule, columns: Columns) -> None:
    """Drop the columns that the program does not use, and add the state that it creates."""
    for key in traced.unused:
        del columns[slot_of(key)]
    for key in traced.created:
        made = columns[slot_of(key)] = []
        for param in columns["param"]:
            like = work.share.piece(param) if work.share else param
            made.append(torch.empty_like(like, dtype=call.state_dtype(param.dtype)))
            work.new_state.append((param, {key: made[-1]}))
