"""From a parameter group to the work of one step: jobs for the engine, or calls of the rule."""

from collections.abc import Container, Sequence
from functools import cached_property
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.engine import Job, Refused, Share, forced_backend, name_in
from truestep.errors import TruestepError, warn
from truestep.optim.direct import checking_job
from truestep.optim.limits import check_numbers
from truestep.optim.precision import extra_key, first_stream
from truestep.optim.rule import Rule, RuleCall, hyperparameters_of
from truestep.optim.state import (
    Entries,
    Group,
    InitialState,
    Outline,
    common_outline,
    counter,
    first_state,
    outline_for,
)
from truestep.optim.traced import FLOATS, NEEDS_FLOATS, Hyperparameters, TracedRule, slot_of
from truestep.program import HALF_DTYPES
from truestep.torch_internals.modes import unobserved

Columns = dict[str, list[torch.Tensor]]
Keys = tuple[str, ...]

_FLAGS = ("maximize", "master_weights", "stochastic_rounding")
_kind = attrgetter("shape", "dtype")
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

    def __init__(
        self, optimizer: Optimizer, share: Share | None, strict: bool, direct: str = ""
    ) -> None:
        self.optimizer, self.share, self.strict, self.direct = optimizer, share, strict, direct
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
    is_elementwise: bool  # whether `initial_state` can be called on a piece of a parameter
    traces: dict[Keys, list[TracedRule]]


class _Settings:
    """A group's one setting, or one for each outline that `initial_state` gives its parameters."""

    def __init__(self, rule: Rule, flags: tuple[bool, ...], common: Outline | None) -> None:
        self._rule, self._flags = rule, flags
        self._by_outline: dict[Outline, Setting] = {}
        self.by_kind: dict[object, Setting] = {}  # by shape and dtype
        self.common = None if common is None else self.of(common, is_elementwise=True)

    def of(self, outline: Outline, is_elementwise: bool = False) -> Setting:
        maximize, masters, rounding = self._flags
        extra = extra_key(masters, rounding, outline.keys)
        counters = outline.counters | {extra} if extra and rounding else outline.counters
        call = RuleCall(self._rule, counters, maximize, masters, rounding, extra)
        return self._by_outline.setdefault(outline, Setting(call, outline.keys, is_elementwise, {}))


class Planner:
    """Keeps one optimizer's traced rules. The `reserved` names are the rule's, and no options."""

    def __init__(
        self, rule: Rule, initial_state: InitialState, takes_sparse: bool, reserved: Container[str]
    ) -> None:
        self._rule = rule
        self._initial_state = initial_state
        self._takes_sparse = takes_sparse
        self._names = tuple(
            dict.fromkeys(hyperparameters_of(rule) + hyperparameters_of(initial_state))
        )
        self._flags: list[Any] = [None if name in reserved else name for name in _FLAGS]
        self._reads_seed = "rounding_seed" not in reserved
        self._settings: dict[object, _Settings] = {}
        self._warned: set[str] = set()

    def setting(self, group: Group, param: torch.Tensor) -> Setting:
        settings = self._settings_of(group, Hyperparameters(group, self._names))
        return settings.common or self._setting_for(settings, group, param)

    def _settings_of(self, group: Group, hyperparameters: Hyperparameters) -> _Settings:
        flags = tuple(map(bool, map(group.get, self._flags)))
        key = (hyperparameters.structure, flags, *map(bool, hyperparameters.numbers.values()))
        settings = self._settings.get(key)
        if settings is None:
            common = common_outline(self._initial_state, group)
            settings = self._settings[key] = _Settings(self._rule, flags, common)
        return settings

    def _setting_for(self, settings: _Settings, group: Group, param: torch.Tensor) -> Setting:
        setting = settings.by_kind.get(_kind(param))
        if setting is None:
            with unobserved():
                outline = outline_for(self._initial_state, param, group)
            setting = settings.by_kind[_kind(param)] = settings.of(outline)
        return setting

    def plan(
        self, work: Work, group: Group, params: list[torch.Tensor], grads: list[torch.Tensor]
    ) -> None:
        """Add a group's parameters that have gradients to `work`."""
        hyperparameters = Hyperparameters(group, self._names)
        check_numbers(hyperparameters.numbers)
        settings = self._settings_of(group, hyperparameters)
        if settings.common:
            self._plan_alike(work, group, hyperparameters, settings.common, params, grads)
            return
        alike: dict[int, tuple[Setting, list[torch.Tensor], list[torch.Tensor]]] = {}
        for param, grad in zip(params, grads):
            setting = self._setting_for(settings, group, param)
            _, own_params, own_grads = alike.setdefault(id(setting), (setting, [], []))
            own_params.append(param)
            own_grads.append(grad)
        for part in alike.values():
            self._plan_alike(work, group, hyperparameters, *part)

    def _plan_alike(
        self,
        work: Work,
        group: Group,
        hyperparameters: Hyperparameters,
        setting: Setting,
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
    ) -> None:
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
                why_direct = self._untraceable(work, traced.obstacle, columns["param"][0])
            self._plan_calls(work, setting, group, keys, columns, why_direct)

    def _states(
        self, work: Work, group: Group, params: list[torch.Tensor], setting: Setting
    ) -> list[Entries]:
        """Each parameter's entries, with those that this step would add."""
        states = work.states(params)
        call, share = setting.call, work.share
        extra = call.extra
        if not extra and (not setting.required or all(states)):
            return states
        for row, (param, entries) in enumerate(zip(params, states)):
            new = {} if entries else self._first_state(setting, group, param, share)
            if extra and extra not in entries and param.dtype in HALF_DTYPES:
                if call.master_weights:
                    new[extra] = (share.piece(param) if share else param).detach().float()
                else:
                    seed = group.get("rounding_seed", 0) if self._reads_seed else 0
                    stream = first_stream(seed, work.positions[id(param)])
                    new[extra] = counter(stream, param, group, torch.int64)
            if new:
                states[row] = entries | new
                work.new_state.append((param, new))
        return states

    def _first_state(
        self, setting: Setting, group: Group, param: torch.Tensor, share: Share | None
    ) -> Entries:
        """With `share`, that of this rank's piece."""
        masters = setting.call.master_weights
        if not setting.required:
            return {}
        if share is None or setting.is_elementwise:
            like = param if share is None else share.piece(param)
            return first_state(self._initial_state, like, group, masters)
        whole = first_state(self._initial_state, param, group, masters)
        return {key: share.own_part(param, tensor) for key, tensor in whole.items()}

    def _traced(self, setting: Setting, hyperparameters: Hyperparameters, keys: Keys) -> TracedRule:
        for traced in setting.traces.get(keys, ()):
            if traced.holds(hyperparameters.numbers):
                return traced
        traced = TracedRule(setting.call, hyperparameters, hyperparameters_of(self._rule), keys)
        setting.traces.setdefault(keys, []).append(traced)
        return traced

    def _untraceable(self, work: Work, obstacle: str, param: torch.Tensor) -> str:
        """The reason to give for a rule that cannot be traced. It warns the first time."""
        if work.strict:
            raise TruestepError(
                f"{self._rule.__qualname__} cannot be fused, for {work.name(param)}: {obstacle}. "
                "No step was taken; leave out strict=True to run it as a plain loop."
            )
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
        unused = self.unused_keys(setting, group, keys)
        for key in set(keys).difference(setting.required):
            if key in unused or not isinstance(columns[slot_of(key)][0], torch.Tensor):
                del columns[slot_of(key)]
        work.calls += [DirectCall(setting.call, group, *pair, reason) for pair in pairs]
        work.checks.append(checking_job(setting.call, columns))

    def unused_keys(self, setting: Setting, group: Group, keys: Keys) -> set[str]:
        """Those state keys that the rule is known not to touch: users keep their own there."""
        others = set(keys).difference(setting.required, [setting.call.extra])
        if not others or not set(keys).issuperset(setting.required):
            return set()
        traced = self._traced(setting, Hyperparameters(group, self._names), keys)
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
