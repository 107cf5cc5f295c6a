"""The optimizer that gives a rule all of its forms."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from truestep import signals
from truestep.engine import (
    WARM_UP,
    Engine,
    Outcome,
    Refused,
    Share,
    Step,
    Stepped,
    Stepper,
    is_capturing,
    keep_watching,
    name_in,
    own_step,
    refuse_capture,
    stepped_groups,
)
from truestep.optim import limits, loading
from truestep.optim.direct import SharedStep, differentiable_norm, step_directly
from truestep.optim.draft import Draft
from truestep.optim.options import GroupOptions
from truestep.optim.planner import Planner
from truestep.optim.readings import Reading, can_keep
from truestep.optim.rule import hyperparameters_of
from truestep.optim.signatures import check_signatures
from truestep.optim.state import Entries
from truestep.precision.keeper import apply
from truestep.program import Slot
from truestep.torch_internals.dynamo import import_compiler, not_compiled
from truestep.torch_internals.optimizers import FORM_OPTIONS


class RuleOptimizer(Optimizer):
    """The base class of every optimizer in `ts.optim`, and of your own.

    Write the update of one parameter in plain torch, and it runs on generated kernels with all of
    the options below. Define two static methods, whose keyword-only arguments are filled from the
    parameter group:

    - `initial_state(param)` returns the state before the first step: tensors, and plain numbers
      for counters.
    - `rule(param, grad, state)` assigns the new state to `state`, and returns the new parameter.
      It must depend on nothing but its arguments, and change no tensor in place.

    Both may look at the parameter's shape, and state may have the shape of a row or a column. A
    rule with a fourth argument, `shared`, can sum over all parameters: `shared.sum(name, values)`.

    Args:
        params: The parameters, or a list of parameter groups. With `named_parameters()`, errors
            and reports call each tensor by its name.
        defaults: The rule's hyperparameters, which a group may override.
        clip_grad_norm: Scale the gradients to at most this global 2-norm, inside the step.
        skip_nonfinite: Skip a step whose gradient norm is inf or NaN.
        maximize: Climb the gradient, in place of descending it.
        state_dtype: Keep the state as "int8" codes, or in "bfloat16" or "float32".
        master_weights: Keep float32 weights and state for 16-bit parameters. With "split", only
            the bits that bfloat16 weights lack are kept.
        stochastic_rounding: Round 16-bit weights and state up or down at random, so that small
            updates are not lost.
        rounding_seed: The seed of that rounding.
        foreach: If True, use torch's foreach operations in place of generated kernels.
        fused: If False, do the same. With both False, call the rule on one tensor at a time.
        capturable: Keep the step counters on the parameters' device, for CUDA graphs.
        differentiable: Let autograd record the step.

    Attributes:
        grad_norm: With `clip_grad_norm` or `skip_nonfinite`, the last step's norm before clipping.
        skipped: With `skip_nonfinite`, a bool tensor that says whether that step was skipped.

    Example:
        >>> class Signum(ts.optim.RuleOptimizer):
        ...     def __init__(self, params, lr=0.1, beta=0.9, **options):
        ...         super().__init__(params, {"lr": lr, "beta": beta}, **options)
        ...
        ...     @staticmethod
        ...     def initial_state(param):
        ...         return {"momentum": torch.zeros_like(param)}
        ...
        ...     @staticmethod
        ...     def rule(param, grad, state, *, lr, beta):
        ...         state["momentum"] = beta * state["momentum"] + (1 - beta) * grad
        ...         return param - lr * state["momentum"].sign()
        >>> weight = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> optimizer = Signum([weight], clip_grad_norm=1.0)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """

    grad_norm: torch.Tensor | None = None
    skipped: torch.Tensor | None = None

    rule: ClassVar[Callable[..., torch.Tensor]]
    _limits: ClassVar[Mapping[str, limits.Limit]] = limits.LEARNING_RATE
    _takes_sparse: ClassVar[bool] = False
    _takes_complex: ClassVar[bool] = True
    _shared_keys: ClassVar[tuple[str, ...]] = ()  # what the rule finds in `shared[key]`
    _reserved: frozenset[str] = frozenset()

    @staticmethod
    def _stateless(param: torch.Tensor) -> Entries:
        return {}

    initial_state: ClassVar[Callable[..., Entries]] = _stateless

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        clip_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        **options: Unpack[GroupOptions],
    ) -> None:
        for key in options.keys() - GroupOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {key!r}")
        check_signatures(type(self), defaults)
        import_compiler()
        self._reserved = self._names_taken(defaults, options)
        defaults = {**defaults, **options}
        self._check_new(defaults)
        self._truestep = Stepper(clip_grad_norm, skip_nonfinite)
        self._set_up()
        super().__init__(params, defaults)
        keep_watching(self)

    def _names_taken(self, defaults: dict[str, Any], options: GroupOptions) -> frozenset[str]:
        """The names of options that this rule has for hyperparameters of its own."""
        asked = hyperparameters_of(type(self).rule) + hyperparameters_of(type(self).initial_state)
        taken = defaults.keys() & asked & GroupOptions.__annotations__.keys()
        for name in taken & options.keys():
            raise TypeError(f"{name} is a hyperparameter of this rule, so it is not an option too.")
        for name in taken.intersection(FORM_OPTIONS):
            if not isinstance(defaults[name], bool | None):
                raise TypeError(
                    f"torch reads {name!r} in a parameter group as a flag, so it cannot hold "
                    f"{defaults[name]!r}. Give this hyperparameter another name."
                )
        return frozenset(taken.difference(FORM_OPTIONS))

    def _options_of(self, group: Mapping[str, Any]) -> Mapping[str, Any]:
        reserved = self._reserved
        return {k: v for k, v in group.items() if k not in reserved} if reserved else group

    def _set_up(self) -> None:
        kind = type(self)
        self._planner = Planner(
            kind.rule, kind.initial_state, self._takes_sparse, self._reserved, self._shared_keys
        )
        self._checker = Engine()
        self._readings: dict[int, Reading] = {}  # by the number of the group

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_truestep": self._truestep, "_reserved": self._reserved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_planner" not in self.__dict__:
            self._set_up()
        keep_watching(self)

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        keep_watching(self)  # An assignment to the class's `step` ends the watch, unseen.
        super().zero_grad(set_to_none)

    def _check_new(self, group: Mapping[str, Any]) -> None:
        """Raise what torch raises for the options of a new group."""
        limits.check(self._options_of(group), self._limits, is_new=True)
        for function in (type(self).rule, type(self).initial_state):
            if lacking := [name for name in hyperparameters_of(function) if name not in group]:
                raise TypeError(f"The rule asks for {lacking}, which the defaults do not have.")

    def _check_again(self, number: int, group: Mapping[str, Any]) -> None:
        try:
            limits.check(self._options_of(group), self._limits, is_new=False)
        except ValueError as error:
            raise ValueError(f"{error} (in param_groups[{number}])") from None

    def _rule_group(self, group: dict[str, Any], loaded: loading.Groups = ()) -> dict[str, Any]:
        """The group as the rule sees it, beside our groups or those that are being `loaded`."""
        return group

    def _planner_of(self, group: Mapping[str, Any]) -> Planner:
        """A class may give some groups another rule."""
        return self._planner

    def _declared(self, group: Any, param: torch.Tensor) -> dict[str, Slot]:
        """The slot of each key in a parameter's state, which says how it can be cut."""
        return self._planner_of(group).declared(self._rule_group(group), param)

    def _ignores_zero_gradients(self, group: Mapping[str, Any]) -> bool:
        """Whether a gradient of 0 changes nothing, so a sparse one need touch only its rows."""
        return False

    def _state_dtype(
        self, group: Any, param: torch.Tensor, key: Any, param_dtype: torch.dtype
    ) -> torch.dtype | None:
        """For `ts.move`: the dtype of `state[key]` beside such a parameter; None if it stays."""
        call = self._planner_of(group).setting(self._rule_group(group), param).call
        if key in call.counters or key == call.keeper.stream or call.keeper.precision.state_dtype:
            return None
        return call.state_dtype(param_dtype)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            for key in (
                param_group.keys() & {"clip_grad_norm", "skip_nonfinite"} - self.defaults.keys()
            ):
                raise ValueError(f"{key} works on all groups together; give it to the optimizer.")
            self._check_new(self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for param in () if self._takes_complex else group["params"]:
            if param.is_complex():
                name = name_in(self, param)
                self.param_groups.pop()
                raise RuntimeError(
                    f"{type(self).__name__} does not support complex parameters, such as {name}."
                )
        lr = group.get("lr")
        device = _capture_device(group)
        if device and isinstance(lr, torch.Tensor) and lr.device.type == "cpu" != device.type:
            # The caller's own tensor moves, so that its `fill_` still reaches the step.
            torch.utils.swap_tensors(lr, lr.to(device))

    @own_step
    @not_compiled
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_norm: torch.Tensor | float | None = None,
    ) -> Any:
        """Take one step. `grad_norm` stands in for the norm of this optimizer's own gradients."""
        loss = None
        if closure is not None:
            with signals.released(), torch.enable_grad():
                loss = closure()
        stepper, share = self._truestep, self._truestep.share
        if grad_norm is None and stepper.needs_norm:  # noqa: SIM102
            if any(group.get("differentiable") for group in self.param_groups):
                grad_norm = differentiable_norm([g for _, own in stepped_groups(self) for g in own])
        with signals.held(), torch.set_grad_enabled(False):
            if share is None:
                step = Step(self, stepper, grad_norm)
                self._take(step, self._plan(step.groups))
            else:
                with share.inside():
                    self._step_sharded(Step(self, stepper, grad_norm), share)
        return loss

    def _plan(self, stepped: list[Stepped], share: Share | None = None, direct: str = "") -> Draft:
        draft = Draft(self, share.state if share else None, self._truestep.strict, direct)
        for number, (group, (params, grads)) in enumerate(zip(self.param_groups, stepped)):
            reading, planner = self._readings.get(number), self._planner_of(group)
            if reading is None or not reading.follow(group, self._limits):
                self._readings.pop(number, None)
                self._check_again(number, group)
                if not params:
                    continue
                own, group = group, self._rule_group(group)
                reading = planner.read(group)
                if group is own and can_keep(group, planner.names):
                    self._readings[number] = reading
            if params:
                planner.plan(draft, group, reading, params, grads)
        if draft.calls and draft.jobs and self._planner.takes_shared:
            reason = (
                f"it shares sums with {draft.name(draft.calls[0].param)}, which runs in the loop"
            )
            return self._plan(stepped, share, reason)
        return draft

    def _take(self, step: Step, draft: Draft) -> None:
        """A whole step, on all parameters at once."""
        self._check(draft)
        if step.undecided and not self._can_skip_on_device(draft) and step.is_skipped():
            return
        step.prepare(draft.jobs)
        with step.writing(may_refuse=bool(draft.calls)):
            self._run(step, draft)

    def _check(self, draft: Draft) -> None:
        """Check the part of the work that has no job."""
        if draft.new_state and is_capturing():
            owner = draft.name(draft.new_state[0][0])
            refuse_capture(f"every replay would create the state of {owner} anew. {WARM_UP}")
        if draft.checks:
            draft.check(self._checker)

    def _run(self, step: Step, draft: Draft) -> None:
        """Update the parameters of `draft`, whose jobs the step has prepared."""
        if draft.calls or draft.new_state:
            self._run_on_host(draft, step)
            step.report(draft.outcomes())
        step.run()

    def _step_sharded(self, step: Step, share: Share) -> None:
        draft = self._plan(step.groups, share)
        if not draft.calls:
            try:
                if share.use_pieces((job.first_program(), job.parameters) for job in draft.jobs):
                    draft = self._plan(step.groups, share)
                self._take(step, draft)
            except Refused:  # cheaper than looking for whole tensors in the state at every step
                if not share.state.cut_whole_entries():
                    raise
                self._take(step, self._plan(step.groups, share))
        elif not step.is_skipped():
            # The rule is no program, and so may need all of a tensor.
            reason = draft.calls[0].reason

            def directly() -> list[Outcome]:
                whole = self._plan(stepped_groups(self), direct=reason)
                self._run_on_host(whole, step)
                return whole.outcomes()

            step.report(share.run_whole(directly, reason))
            step.prepare([])
            with step.writing():
                step.run()

    def _can_skip_on_device(self, draft: Draft) -> bool:
        capturable = all(group.get("capturable") for group in self.param_groups)
        return capturable and not draft.new_state and not draft.calls

    def _run_on_host(self, draft: Draft, step: Step) -> None:
        # New state waits until the rule has run, because a user's rule may raise.
        new: dict[torch.Tensor, Entries] = {}
        for param, entries in draft.new_state_in_order():
            new.setdefault(param, {}).update(entries)
        scale = None
        if draft.calls:
            with torch.enable_grad():
                scale = step.coefficient()
        states = [
            apply(dict(self.state.get(c.param, {})), new.get(c.param, {})) for c in draft.calls
        ]
        common = None
        if draft.calls and self._planner.takes_shared:
            common = SharedStep(draft.calls, states, scale, self._shared_keys)
        states.reverse()  # Each is let go once it is stepped, and its old tensors with it.
        for call, group, param, grad, _ in draft.calls:
            state = states.pop()
            rows_only = grad.is_sparse and self._ignores_zero_gradients(group)
            with torch.set_grad_enabled(bool(group.get("differentiable"))):
                shared = common.view(group) if common else None
                step_directly(call, param, grad, state, group, scale, rows_only, shared)
            if state:
                apply(self.state[param], new.pop(param, {})).update(state)
        if common:
            common.store()
        for param, entries in new.items():
            apply(self.state[param], entries)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but all is checked first, tensors are copied, and the form stays."""
        own_groups = self.param_groups
        state: dict[Any, Any] = {}

        def take(_: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            saved_groups = loaded["param_groups"]
            if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in own_groups]:
                return loaded  # for torch to refuse
            loading.refuse_other_order(own_groups, saved_groups)
            groups = [self._loaded_group(*pair) for pair in zip(own_groups, saved_groups)]
            numbers = {number for group in groups for number in group["params"]}
            state.update({k: v for k, v in loaded["state"].items() if k not in numbers})
            problems, in_pieces = [], self._truestep.share is not None
            for number, (own, group) in enumerate(zip(own_groups, groups)):
                self._check_again(number, group)
                params = dict(zip(group["params"], own["params"]))
                name = partial(name_in, self)
                saved = self._loaded_state(group, params, loaded["state"])
                fitted, found = loading.fitted_state(
                    self._planner_of(group),
                    self._rule_group(group, groups),
                    params,
                    saved,
                    self.state,
                    name,
                    in_pieces,
                )
                state.update(fitted)
                problems += found
            loading.refuse(problems)
            # torch would cast the state to each parameter's dtype, so it sees none.
            return {"state": {}, "param_groups": [_detached(group) for group in groups]}

        def put(_: Optimizer) -> None:
            self.state.update(state)
            filled: dict[int, float] = {}
            for own, group in zip(own_groups, self.param_groups):
                device = _capture_device(own)
                for key in [key for key in own if key in group and key != "params"]:
                    group[key] = loading.keep_tensors(own[key], group[key], device, filled)

        # As the last hook before the load and the first after it, these work with users' hooks.
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_group(self, own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        return loading.merged_group(own, saved)

    def _loaded_state(
        self,
        group: Mapping[str, Any],
        params: Mapping[Any, torch.Tensor],
        saved: Mapping[Any, Entries],
    ) -> Mapping[Any, Entries]:
        """The saved entries, by the keys of `params`, where the original keeps them otherwise."""
        return saved


def _capture_device(group: Mapping[str, Any]) -> torch.device | None:
    return group["params"][0].device if group.get("capturable") and group["params"] else None


def _detached(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in group.items()}
