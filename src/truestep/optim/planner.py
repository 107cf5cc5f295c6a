"""From a parameter group to the work of one step: jobs for the engine, or calls of the rule."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import torch

from truestep.engine import Job, Refused, Share, forced_backend
from truestep.errors import TruestepWarning
from truestep.optim.direct import arguments_of, as_real, checking_job, shaped_like
from truestep.optim.limits import check_numbers
from truestep.optim.pieces import is_elementwise
from truestep.optim.precision import MASTER, STREAM, first_stream
from truestep.optim.rule import Call, Rule, hyperparameters_of
from truestep.optim.traced import FLOATS, Hyperparameters, TracedRule, slot_of
from truestep.program import held_as
from truestep.program.ir import NARROW
from truestep.torch_internals.modes import unobserved

Group = Mapping[str, Any]
Entries = dict[str, Any]

_FLAGS = ("maximize", "master_weights", "stochastic_rounding")


class Row(NamedTuple):
    """A parameter whose rule is called directly."""

    call: Call
    group: Group
    param: torch.Tensor
    grad: torch.Tensor
    reason: str


@dataclass
class Work:
    """One step. Until it runs, the optimizer's state is as it was."""

    jobs: list[Job] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    checks: list[Job] = field(default_factory=list)  # of the rows
    new_state: list[tuple[torch.Tensor, Entries]] = field(default_factory=list)


class Setting(NamedTuple):
    """What follows from the form of a group's hyperparameters, whatever their numbers."""

    call: Call
    required: tuple[str, ...]
    traces: dict[tuple[str, ...], list[TracedRule]]


class Planner:
    """Keeps one optimizer's traced rules."""

    def __init__(self, rule: Rule, initial_state: Callable[..., Entries]) -> None:
        self._rule = rule
        self._initial_state = initial_state
        self._names = tuple(
            dict.fromkeys(hyperparameters_of(rule) + hyperparameters_of(initial_state))
        )
        self._settings: dict[object, Setting] = {}
        self._told: set[str] = set()

    def setting(self, group: Group, hyperparameters: Hyperparameters | None = None) -> Setting:
        hyperparameters = hyperparameters or Hyperparameters(group, self._names)
        flags = [bool(group.get(flag)) for flag in _FLAGS]
        key = (hyperparameters.form, *map(bool, hyperparameters.numbers.values()), *flags)
        if key not in self._settings:
            with unobserved():
                device = next((t.device for (t,) in hyperparameters.tensors.values()), "cpu")
                probe = self._begin(torch.zeros(2, device=device), group)
            counters = {key for key, value in probe.items() if _is_counter(value)} | {STREAM}
            call = Call(self._rule, frozenset(counters), *flags)
            self._settings[key] = Setting(call, tuple(probe), {})
        return self._settings[key]

    def _begin(self, like: torch.Tensor, group: Group) -> Entries:
        return self._initial_state(like, **arguments_of(self._initial_state, group))

    def first_state(self, param: torch.Tensor, group: Group) -> Entries:
        like = as_real(param.detach())
        if like.dtype not in FLOATS:
            return {}
        if group.get("master_weights"):
            like = like.to(held_as(like.dtype))
        # State may start from a hyperparameter that is being learned.
        with torch.set_grad_enabled(bool(group.get("differentiable"))):
            return {
                key: counter(v, param, group) if _is_counter(v) else shaped_like(v, param)
                for key, v in self._begin(like, group).items()
            }

    def _first_piece(self, param: torch.Tensor, group: Group, share: Share) -> Entries:
        if is_elementwise(lambda probe: self._begin(probe, group)):
            return self.first_state(share.piece(param), group)
        return {key: share.own_part(param, t) for key, t in self.first_state(param, group).items()}

    def plan(
        self,
        work: Work,
        group: Group,
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
        state: Mapping[torch.Tensor, Entries],
        context: "Context",
    ) -> None:
        hyperparameters = Hyperparameters(group, self._names)
        check_numbers(hyperparameters.numbers)
        setting = self.setting(group, hyperparameters)
        states = self._states(work, group, params, state, setting, context)
        backend, reason = _form(group)
        sparse = context.takes_sparse and any(map(attrgetter("is_sparse"), grads))
        share = context.share
        if sparse and share:
            sparse, grads = False, [grad.to_dense() for grad in grads]
        for keys, columns in _by_keys(params, grads, states, setting.required, sparse):
            if lacking := [key for key in setting.required if key not in keys]:
                if columns["param"][0].is_floating_point() or columns["param"][0].is_complex():
                    raise Refused(
                        f"The state of {context.name(columns['param'][0])} lacks {lacking}; "
                        "load the whole state, or clear it to start afresh."
                    )
                keys, backend = (), "loop"  # whose check names the dtype
            columns |= hyperparameters.tensors
            why = context.direct or (reason if backend == "loop" and not share else "")
            if sparse and columns["grad"][0].is_sparse:
                why = "its gradient is sparse"
                _check_sparse(columns["param"], columns["grad"], context.name)
            traced = None if why or lacking else self._traced(setting, hyperparameters, keys)
            if traced is None or traced.obstacle:
                why = why or self._without_program(traced.obstacle if traced else "")
                for key in self.notes(group, keys):
                    del columns[slot_of(key)]
                _plan_rows(work, setting, group, keys, columns, why)
                continue
            for key in set(keys).difference(traced.used):
                del columns[slot_of(key)]
            for key in traced.created:
                like = map(share.piece, columns["param"]) if share else columns["param"]
                made = [_empty_state(param, setting.call) for param in like]
                columns[slot_of(key)] = made
                work.new_state += [(p, {key: t}) for p, t in zip(columns["param"], made)]
            work.jobs.append(Job(traced, columns, hyperparameters.numbers, backend, reason))

    def _states(
        self,
        work: Work,
        group: Group,
        params: list[torch.Tensor],
        state: Mapping[torch.Tensor, Entries],
        setting: Setting,
        context: "Context",
    ) -> list[Entries]:
        """Each parameter's entries, with those that this step would add."""
        states: list[Entries] = list(map(state.get, params, repeat({})))
        call = setting.call
        extra = MASTER if call.master_weights else STREAM if call.stochastic_rounding else None
        if (all(states) or not setting.required) and not extra:
            return states
        share = context.share
        for row, (param, entries) in enumerate(zip(params, states)):
            new = {}
            if not entries:
                new = (
                    self._first_piece(param, group, share)
                    if share
                    else self.first_state(param, group)
                )
            if extra and extra not in entries and param.dtype in NARROW:
                if extra == MASTER:
                    new[MASTER] = (share.piece(param) if share else param).detach().float()
                else:
                    stream = first_stream(group.get("rounding_seed", 0), context.position(param))
                    new[STREAM] = counter(stream, param, group, torch.int64)
            if new:
                states[row] = entries | new
                work.new_state.append((param, new))
        return states

    def _traced(
        self, setting: Setting, hyperparameters: Hyperparameters, keys: tuple[str, ...]
    ) -> TracedRule:
        known = setting.traces.setdefault(keys, [])
        for traced in known:
            if traced.holds(hyperparameters.numbers):
                return traced
        traced = TracedRule(setting.call, hyperparameters, hyperparameters_of(self._rule), keys)
        known.append(traced)
        return traced

    def _without_program(self, obstacle: str) -> str:
        """The reason to give for a rule that cannot be traced. It warns the first time."""
        if obstacle and obstacle not in self._told:
            self._told.add(obstacle)
            message = f"{self._rule.__qualname__} runs as a plain loop, for {obstacle}."
            warnings.warn(message, TruestepWarning, stacklevel=2)
        return f"the rule cannot be traced: {obstacle}"

    def notes(self, group: Group, keys: tuple[str, ...]) -> set[str]:
        """Those state keys that the rule is known not to touch: users keep their own there."""
        hyperparameters = Hyperparameters(group, self._names)
        setting = self.setting(group, hyperparameters)
        others = set(keys).difference(setting.required, (MASTER, STREAM))
        if not others or not set(keys).issuperset(setting.required):
            return set()
        traced = self._traced(setting, hyperparameters, keys)
        return set() if traced.obstacle else others.difference(traced.used)


class Context(NamedTuple):
    """What only the optimizer knows."""

    name: Callable[[torch.Tensor], str]
    position: Callable[[torch.Tensor], int]
    takes_sparse: bool
    share: Share | None = (
        None  # under which the state is pieces, and there are only jobs if possible
    )
    direct: str = ""  # why the rule must be called directly


def counters_on_device(group: Group) -> bool:
    return bool(group.get("capturable") or group.get("fused"))


def counter(
    value: Any, param: torch.Tensor, group: Group, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A new 0-d tensor where the group keeps its counters, by default in torch's dtype for them."""
    device = param.device if counters_on_device(group) else torch.device("cpu")
    dtype = dtype or torch.promote_types(torch.get_default_dtype(), torch.float32)
    if isinstance(value, torch.Tensor):
        return value.reshape(()).to(device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)


def _is_counter(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.ndim == 0


def _empty_state(param: torch.Tensor, call: Call) -> torch.Tensor:
    dtype = param.dtype if param.is_complex() else call.state_dtype(param.dtype)
    return torch.empty_like(param, dtype=dtype)


def _form(group: Group) -> tuple[str | None, str]:
    """The back end that the group's options ask for, and the reason to give."""
    foreach, fused = group.get("foreach"), group.get("fused")
    if group.get("differentiable"):
        return "loop", "differentiable=True"
    if forced := forced_backend():
        return ("loop", "TRUESTEP_BACKEND is loop") if forced == "loop" else (None, "")
    if foreach:
        return "foreach", "foreach=True"
    if fused is False:
        return (
            ("foreach", "fused=False")
            if foreach is None
            else ("loop", "foreach=False, fused=False")
        )
    return None, ""


def _by_keys(
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    states: Sequence[Entries],
    required: tuple[str, ...],
    sparse: bool,
) -> Iterator[tuple[tuple[str, ...], dict[str, list[torch.Tensor]]]]:
    """The columns of each set of parameters that have the same state keys. None is no entry."""

    def columns(keys: tuple[str, ...], rows: Sequence[Entries]) -> dict[str, list[torch.Tensor]]:
        return {slot_of(key): list(map(itemgetter(key), rows)) for key in keys}

    keys = tuple(states[0])
    if not sparse and len(set(map(len, states))) == 1:
        try:
            found = columns(keys, states)
        except KeyError:
            pass
        else:
            optional = (found[slot_of(key)] for key in keys if key not in required)
            if not any(any(map(is_, column, repeat(None))) for column in optional):
                yield keys, {"param": params, "grad": grads} | found
                return
    alike: dict[tuple[bool, tuple[str, ...]], list[int]] = {}
    for row, entries in enumerate(states):
        keys = tuple([key for key, value in entries.items() if value is not None])
        alike.setdefault((sparse and grads[row].is_sparse, keys), []).append(row)
    for (_, keys), rows in alike.items():
        own = {"param": [params[row] for row in rows], "grad": [grads[row] for row in rows]}
        yield keys, own | columns(keys, [states[row] for row in rows])


def _check_sparse(
    params: list[torch.Tensor], grads: list[torch.Tensor], name: Callable[[torch.Tensor], str]
) -> None:
    """The engine, which checks all else, takes no sparse tensor."""
    for param, grad in zip(params, grads):
        if (grad.shape, grad.device) != (param.shape, param.device):
            raise Refused(
                f"The gradient of {name(param)} has shape {tuple(grad.shape)} on {grad.device}, "
                f"but the parameter has {tuple(param.shape)} on {param.device}; compute it again."
            )


def _plan_rows(
    work: Work,
    setting: Setting,
    group: Group,
    keys: tuple[str, ...],
    columns: dict[str, list[torch.Tensor]],
    reason: str,
) -> None:
    call = setting.call
    work.rows += [Row(call, group, p, g, reason) for p, g in zip(columns["param"], columns["grad"])]
    for key in set(keys).difference(setting.required):
        if slot_of(key) in columns and not isinstance(columns[slot_of(key)][0], torch.Tensor):
            del columns[slot_of(key)]
    if reason == "its gradient is sparse":
        del columns["grad"]
    work.checks.append(checking_job(call, columns))
