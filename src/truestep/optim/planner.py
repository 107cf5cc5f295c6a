"""From a parameter group to the draft of a step: jobs for the engine, or calls of the rule."""

from collections.abc import Container
from operator import attrgetter

import torch

from truestep.engine import Job, StateShare, forced_backend
from truestep.errors import TruestepError, warn
from truestep.optim import checks
from truestep.optim.direct import DirectCall
from truestep.optim.draft import Draft
from truestep.optim.limits import check_numbers
from truestep.optim.readings import Reading
from truestep.optim.rule import Rule, RuleCall, hyperparameters_of, real_shape, takes_shared
from truestep.optim.settings import Setting, Settings
from truestep.optim.sorting import Keys, Tensors, by_keys, by_kind, kind_of
from truestep.optim.state import (
    Entries,
    Group,
    InitialState,
    common_outline,
    counter_dtype,
    first_state,
    outline_for,
)
from truestep.optim.storing import Storing
from truestep.optim.traced import FLOATS, Hyperparameters, TracedRule
from truestep.parts import parts_for
from truestep.precision import Precision, Role, slot_of
from truestep.precision.keeper import Changes, apply
from truestep.precision.keys import codes_key, scales_key
from truestep.precision.options import OPTIONS, SMALLEST
from truestep.program import CELL, ELEMENTS, Slot
from truestep.torch_internals.distributed import is_dtensor
from truestep.torch_internals.modes import unobserved
from truestep.trace import ParameterShape

_is_sparse = attrgetter("is_sparse")


class Planner:
    """Keeps one optimizer's traced rules. The `reserved` names are the rule's, and no options.

    `shared_keys` are those keys of a group that the rule reads, and may assign, through `shared`.
    """

    def __init__(
        self,
        rule: Rule,
        initial_state: InitialState,
        takes_sparse: bool,
        reserved: Container[str],
        shared_keys: Keys = (),
    ) -> None:
        self.takes_shared = takes_shared(rule)  # If so, a step needs all gradients at once.
        self._shared_keys = shared_keys
        self._rule = rule
        self._initial_state = initial_state
        self._takes_sparse = takes_sparse
        self.names = tuple(
            dict.fromkeys(
                hyperparameters_of(rule) + hyperparameters_of(initial_state) + shared_keys
            )
        )
        self._reserved = reserved
        self.storing = Storing(initial_state)
        self._settings: dict[object, Settings] = {}
        self._warned: set[str] = set()

    def setting(self, group: Group, param: torch.Tensor) -> Setting:
        settings = self._settings_of(group, Hyperparameters(group, self.names))
        return settings.common or self._setting_for(settings, group, param)

    def declared(self, group: Group, param: torch.Tensor) -> dict[str, Slot]:
        """The slot of each key of `initial_state`. One whose shape no program can have is left out.

        A key in `setting.call.own_shapes` may have one element and not be a counter.
        """
        setting = self.setting(group, param)
        call, shape = setting.call, ParameterShape(real_shape(param))
        dtype, slots = call.state_dtype(param.dtype), {}
        for key in setting.required:
            if key in call.counters:
                slots[key] = Slot(slot_of(key), counter_dtype(), CELL)
            elif key not in call.own_shapes:
                slots[key] = Slot(slot_of(key), dtype, ELEMENTS)
            elif (dims := call.own_shapes[key].dims) is not None and not param.is_complex():
                slots[key] = shape.slot(slot_of(key), dtype, dims)
        return slots

    def _settings_of(self, group: Group, hyperparameters: Hyperparameters) -> Settings:
        options = {k: group.get(k) for k in ("maximize", *OPTIONS) if k not in self._reserved}
        flags = bool(options.get("maximize")), Precision.of(options)
        key = (hyperparameters.structure, flags, *map(bool, hyperparameters.numbers.values()))
        settings = self._settings.get(key)
        if settings is None:
            common = common_outline(self._initial_state, group)
            settings = self._settings[key] = Settings(self._rule, flags, common)
        return settings

    def _setting_for(self, settings: Settings, group: Group, param: torch.Tensor) -> Setting:
        setting = settings.by_kind.get(kind_of(param))
        if setting is None:
            with unobserved():
                outline = outline_for(self._initial_state, param, group)
            setting = settings.by_kind[kind_of(param)] = settings.of(outline)
        return setting

    def read(self, group: Group) -> Reading:
        hyperparameters = Hyperparameters(group, self.names)
        check_numbers(hyperparameters.numbers)
        return Reading(group, hyperparameters, self._settings_of(group, hyperparameters))

    def plan(
        self,
        draft: Draft,
        group: Group,
        reading: Reading,
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
    ) -> None:
        """Add a group's parameters that have gradients to `draft`."""
        hyperparameters, settings = reading.hyperparameters, reading.settings
        states = draft.states(params)
        if settings.common:
            self._plan_alike(draft, group, hyperparameters, settings.common, params, grads, states)
            return
        for part in by_kind(params, grads, states):
            setting = self._setting_for(settings, group, part[0][0])
            self._plan_alike(draft, group, hyperparameters, setting, *part)

    def _plan_alike(
        self,
        draft: Draft,
        group: Group,
        hyperparameters: Hyperparameters,
        setting: Setting,
        params: list[torch.Tensor],
        grads: list[torch.Tensor],
        states: list[Entries],
    ) -> None:
        states = self._states(draft, group, hyperparameters, params, states, setting)
        backend, reason = _backend(group)
        sparse = self._takes_sparse and any(map(_is_sparse, grads))
        if sparse and draft.share:
            sparse, grads = False, [grad.to_dense() for grad in grads]
        for keys, tensors in by_keys(params, grads, states, setting.required, sparse):
            first = tensors["param"][0]
            if keys not in setting.traces:
                checks.require_state(draft, setting, keys, first)
            why_direct = draft.direct or (reason if backend == "loop" and not draft.share else "")
            if why_direct and not group.get("differentiable") and any(map(is_dtensor, params)):
                # Only a program knows how rows and matrices lie across the ranks.
                traced = self._traced(setting, hyperparameters, keys, first)
                why_direct = draft.direct if traced.looks_at_shape else why_direct
            if sparse and tensors["grad"][0].is_sparse:
                why_direct = "its gradient is sparse"
            if why_direct:
                tensors |= hyperparameters.tensors
                self._plan_calls(draft, setting, group, keys, tensors, why_direct)
                continue
            for traced, part in self._by_trace(setting, hyperparameters, keys, tensors):
                first, obstacle = part["param"][0], traced.obstacle
                if traced.looks_at_shape and first.is_complex():
                    obstacle = obstacle or "it looks at the shape of a complex parameter"
                if obstacle:
                    why = self._untraceable(draft, obstacle, first)
                    part |= hyperparameters.tensors
                    self._plan_calls(draft, setting, group, keys, part, why)
                else:
                    for own in self._fitted(draft, setting.call, traced, hyperparameters, part):
                        own |= hyperparameters.tensors
                        job = Job(traced, own, hyperparameters.numbers, backend, reason)
                        draft.jobs.append(job)

    def _by_trace(
        self, setting: Setting, hyperparameters: Hyperparameters, keys: Keys, tensors: Tensors
    ) -> list[tuple[TracedRule, Tensors]]:
        # A trace that looks at no shape will do for all parameters.
        for traced in setting.traces.get(keys, ()):
            if traced.looks_at_shape:
                break
            if traced.holds(hyperparameters.numbers):
                return [(traced, tensors)]
        traced = self._traced(setting, hyperparameters, keys, tensors["param"][0])
        # Where `initial_state` is not elementwise, the parameters are of one shape already.
        if not traced.looks_at_shape or not setting.is_elementwise:
            return [(traced, tensors)]
        parts = [dict(zip(tensors, lists)) for lists in by_kind(*tensors.values())]
        return [(self._traced(setting, hyperparameters, keys, p["param"][0]), p) for p in parts]

    def _states(
        self,
        draft: Draft,
        group: Group,
        hyperparameters: Hyperparameters,
        params: list[torch.Tensor],
        states: list[Entries],
        setting: Setting,
    ) -> list[Entries]:
        """Each parameter's entries, as this step would make, convert or complete them."""
        call, share, storing = setting.call, draft.share, self.storing
        if call.keeper.precision.is_plain and not storing.is_used:
            if setting.required and not all(states):
                for member, param in enumerate(params):
                    if not states[member]:
                        states[member] = self._first_state(setting, group, param, share)
                        draft.new_state.append((param, dict(states[member])))
            return states
        numbers, in_form = hyperparameters.numbers, []
        demand = storing.demand(call, setting.all_traces(), numbers)
        for member in storing.doubtful(demand, params, states):
            param, entries = params[member], states[member]
            new = {} if entries else self._first_state(setting, group, param, share)
            new |= self.conversions(setting, group, param, entries | new, hyperparameters)
            piece = share.piece(param) if share else param
            new |= storing.additions(call, group, param, piece, entries, draft.places)
            if new:
                states[member] = apply(dict(entries), new)
                draft.new_state.append((param, new))
            else:
                in_form.append(member)
        if in_form:  # The conversions may have traced the rule anew.
            demand = storing.demand(call, setting.all_traces(), numbers)
        for member in in_form:
            storing.note_in_form(demand, params[member], states[member])
        return states

    def initial(self, group: Group, param: torch.Tensor) -> Entries:
        """For a class that makes its state in the constructor."""
        setting = self.setting(group, param)
        entries = self._first_state(setting, group, param, None)
        is_plain = setting.call.keeper.precision.is_plain
        return apply(entries, {} if is_plain else self.conversions(setting, group, param, entries))

    def conversions(
        self,
        setting: Setting,
        group: Group,
        param: torch.Tensor,
        entries: Entries,
        hyperparameters: Hyperparameters | None = None,
    ) -> Changes:
        """What stores a parameter's entries as its group asks. A step refuses incomplete ones."""
        entries = {key: value for key, value in entries.items() if value is not None}
        plain = setting.call.keeper.plain_keys(entries)
        if param.dtype not in FLOATS or not set(plain).issuperset(setting.required):
            return {}
        hyperparameters = hyperparameters or Hyperparameters(group, self.names)
        traced = self._traced(setting, hyperparameters, plain, param)
        return self.storing.conversions(
            setting.call, setting.required, traced, hyperparameters.numbers, group, param, entries
        )

    def _fitted(
        self,
        draft: Draft,
        call: RuleCall,
        traced: TracedRule,
        hyperparameters: Hyperparameters,
        tensors: Tensors,
    ) -> list[Tensors]:
        """Drop the tensors that the program does not use, and add the state that it creates."""
        for key in traced.unused:
            for part in (key, codes_key(key), scales_key(key)):
                tensors.pop(slot_of(part), None)
        if not traced.created:
            return [tensors]
        parts: dict[tuple[str, ...], Tensors] = {}
        roles = {} if call.keeper.precision.is_plain else traced.roles(hyperparameters.numbers)
        for member, param in enumerate(tensors["param"]):
            piece = draft.share.piece(param) if draft.share else param
            made: Changes = {}
            for key in traced.created:
                role = roles.get(slot_of(key), Role.UNCHANGED)
                made |= self.storing.created(call, role, key, param, piece)
            draft.new_state.append((param, made))
            own = {name: each[member] for name, each in tensors.items()}
            for name, tensor in (own | {slot_of(key): t for key, t in made.items()}).items():
                parts.setdefault(tuple(made), {}).setdefault(name, []).append(tensor)
        return list(parts.values())

    def _first_state(
        self, setting: Setting, group: Group, param: torch.Tensor, share: StateShare | None
    ) -> Entries:
        """With `share`, that of this rank's piece."""
        precision, own_shapes = setting.call.keeper.precision, setting.call.own_shapes
        if not setting.required:
            return {}
        if is_dtensor(param) and not setting.is_elementwise:
            gathered = param.full_tensor()  # type: ignore[attr-defined]
            whole = first_state(self._initial_state, gathered, group, precision, own_shapes)
            parts, slots = parts_for(param), self.declared(group, param)
            return {k: parts.cut(slots[k], t) if k in slots else t for k, t in whole.items()}
        if share is None or setting.is_elementwise:
            like = param if share is None else share.piece(param)
            is_large = like.numel() >= SMALLEST and type(like.detach()) is torch.Tensor
            may_expand = precision.is_narrow and is_large and not like.is_complex()
            return first_state(self._initial_state, like, group, precision, own_shapes, may_expand)
        whole = first_state(self._initial_state, param, group, precision, own_shapes)
        return {key: share.own_part(param, key, tensor) for key, tensor in whole.items()}

    def _traced(
        self, setting: Setting, hyperparameters: Hyperparameters, keys: Keys, param: torch.Tensor
    ) -> TracedRule:
        numbers, fitting = (
            hyperparameters.numbers,
            setting.fitting.setdefault((keys, kind_of(param)), []),
        )
        for traced in fitting:
            if traced.holds(numbers):
                return traced
        sizes, known = real_shape(param), setting.traces.get(keys, [])
        found = next((each for each in known if each.fits(sizes) and each.holds(numbers)), None)
        if found is None:
            names = hyperparameters_of(self._rule)
            found = TracedRule(setting.call, hyperparameters, names, keys, sizes, self._shared_keys)
            setting.traces[keys] = [*known, found]
        fitting.append(found)
        return found

    def _untraceable(self, draft: Draft, obstacle: str, param: torch.Tensor) -> str:
        """The reason to give for a rule that cannot be traced. It warns the first time."""
        if draft.strict:
            raise TruestepError(
                f"{self._rule.__qualname__} cannot be fused, for {draft.name(param)}: {obstacle}. "
                "No step was taken; leave out strict=True to run it as a plain loop."
            )
        if obstacle not in self._warned:
            self._warned.add(obstacle)
            warn(f"{self._rule.__qualname__} runs as a plain loop, because {obstacle}.")
        return f"the rule cannot be traced: {obstacle}"

    def _plan_calls(
        self,
        draft: Draft,
        setting: Setting,
        group: Group,
        keys: Keys,
        tensors: Tensors,
        reason: str,
    ) -> None:
        """The rule is called directly on these parameters, for that `reason`."""
        params = tensors["param"]
        for param, grad in zip(params, tensors["grad"]):
            checks.require_callable(draft, group, param, grad)
            draft.calls.append(DirectCall(setting.call, group, param, grad, reason))
        if self._takes_sparse and tensors["grad"][0].is_sparse:
            del tensors["grad"]
        unused = [self.unused_keys(setting, group, keys, part[0]) for (part,) in by_kind(params)]
        draft.checks.append(
            checks.job_for(draft, setting, keys, tensors, set.intersection(*unused))
        )

    def unused_keys(
        self, setting: Setting, group: Group, keys: Keys, param: torch.Tensor
    ) -> set[str]:
        """Those state keys that the rule is known not to touch: users keep their own there."""
        plain = set(setting.call.keeper.plain_keys(keys))
        others = plain.difference(setting.required)
        if not others or not plain.issuperset(setting.required):
            return set()
        traced = self._traced(setting, Hyperparameters(group, self.names), keys, param)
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
