"""The optimizer that gives a rule all of its forms."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar, Literal, TypedDict

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from truestep.engine import Engine, Outcome, Share, Step, Stepper, name_in
from truestep.engine.capture import WARM_UP, is_capturing, refuse_capture
from truestep.engine.stepper import Stepped, stepped_groups
from truestep.optim import limits, loading
from truestep.optim.direct import step_directly
from truestep.optim.planner import Context, Entries, Planner, Work, counters_on_device
from truestep.optim.rule import hyperparameters_of
from truestep.torch_internals.dynamo import not_compiled


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes; see `RuleOptimizer`."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool
    master_weights: bool
    stochastic_rounding: bool
    rounding_seed: int


class RuleOptimizer(Optimizer):
    """An optimizer written once, as `initial_state` and `rule`.

    Both are static methods, whose keyword-only arguments are filled from the parameter group.
    `initial_state(param)` gives the state before the first step: tensors like `param`, and numbers
    for counters. `rule(param, grad, state)` assigns to `state` and returns the new parameter. It
    is a pure function that changes no tensor in place.

    Args:
        clip_grad_norm: scale the gradients, inside the step, to at most this global norm.
        skip_nonfinite: leave everything as it is when that norm is inf or NaN.
        maximize: climb the gradient.
        foreach, fused: force a form. Both False is the plain loop; the default is the fastest.
        capturable: keep counters on the parameters' device, and never read them on the host.
        differentiable: let autograd record the step.
        master_weights: keep float32 weights and state for 16-bit parameters.
        stochastic_rounding, rounding_seed: round 16-bit weights and state without bias.

    Attributes:
        grad_norm: with either of the first two options, the last step's norm before clipping.
        skipped: with `skip_nonfinite`, a bool tensor that says whether that step was skipped.
    """

    grad_norm: torch.Tensor | None = None
    skipped: torch.Tensor | None = None

    rule: ClassVar[Callable[..., torch.Tensor]]
    _limits: ClassVar[Mapping[str, limits.Limit]] = limits.LEARNING_RATE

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
        **options: Any,
    ) -> None:
        for key in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {key!r}")
        defaults = defaults | options
        self._check(defaults, reading=True)
        self._truestep = Stepper(clip_grad_norm, skip_nonfinite)
        self._set_up()
        super().__init__(params, defaults)

    def _set_up(self) -> None:
        self._planner = Planner(type(self).rule, type(self).initial_state)
        self._checker = Engine()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_truestep": self._truestep}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_planner" not in self.__dict__:
            self._set_up()

    def _check(self, group: Mapping[str, Any], reading: bool) -> None:
        """Raise what torch raises for a group's options."""
        limits.check_values(group, self._limits, reading)
        limits.check_forms(group)
        if reading:
            asked = hyperparameters_of(type(self).rule)
            if lacking := [name for name in asked if name not in group]:
                raise TypeError(f"The rule asks for {lacking}, which the defaults do not have.")

    def _sparse(self, group: Mapping[str, Any]) -> Literal["rows", "dense"] | None:
        """How to take a sparse gradient: "rows" where a gradient of 0 changes nothing."""
        return None

    def _state_dtype(self, group: Any, key: Any, param_dtype: torch.dtype) -> torch.dtype | None:
        """For `ts.move`: the dtype of `state[key]` beside such a parameter; None for a counter."""
        call = self._planner.setting(group).call
        if key in call.counters:
            return None
        return call.state_dtype(param_dtype) if param_dtype.is_floating_point else param_dtype

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            for key in param_group.keys() & {"clip_grad_norm", "skip_nonfinite"}:
                raise ValueError(f"{key} works on all groups together; give it to the optimizer.")
            self._check(self.defaults | param_group, reading=True)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        lr = group.get("lr")
        device = _capture_device(group)
        if device and isinstance(lr, torch.Tensor) and lr.device.type == "cpu" != device.type:
            # The caller's own tensor moves, so that its `fill_` still reaches the step.
            torch.utils.swap_tensors(lr, lr.to(device))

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
            with torch.enable_grad():
                loss = closure()
        differentiable = any(group.get("differentiable") for group in self.param_groups)
        if differentiable and grad_norm is None and self._truestep.needs_norm:
            grad_norm = self._differentiable_norm()
        share = self._truestep.share
        with torch.no_grad(), nullcontext() if share is None else share.inside():
            step = Step(self, self._truestep, grad_norm)
            work = self._plan(step.groups)
            if share is not None:
                if work.rows:
                    self._step_whole(step, share, work.rows[0].reason)
                    return loss
                work = self._plan(step.groups) if share.use_pieces() else work
            if work.new_state and is_capturing():
                owner = name_in(self, work.new_state[0][0])
                refuse_capture(f"every replay would create the state of {owner} anew. {WARM_UP}")
            if work.checks:
                self._checker.prepare(work.checks, partial(name_in, self))
            if step.undecided and not self._can_skip_on_device(work) and step.is_skipped():
                return loss
            step.prepare(work.jobs)
            outcomes = [Outcome(r.param, r.param.numel(), "loop", r.reason) for r in work.rows]
            step.run(before=partial(self._run_on_host, work, step), outcomes=outcomes)
        return loss

    def _step_whole(self, step: Step, share: Share, reason: str) -> None:
        """A sharded step of a rule that is no program, and so may need all of a tensor."""
        if step.is_skipped():
            return

        def directly() -> list[Outcome]:
            work = self._plan(stepped_groups(self), direct=reason)
            self._run_on_host(work, step)
            return [Outcome(row.param, row.param.numel(), "loop", reason) for row in work.rows]

        outcomes = share.run_whole(directly, reason)
        step.prepare([])
        step.run(outcomes=outcomes)

    def _plan(self, stepped: list[Stepped], direct: str = "") -> Work:
        share = None if direct else self._truestep.share
        work = Work()
        name = partial(name_in, self)
        position = partial(self._position, {})
        for group, (params, grads) in zip(self.param_groups, stepped):
            self._check(group, reading=False)
            if params:
                context = Context(name, position, bool(self._sparse(group)), share, direct)
                self._planner.plan(work, group, params, grads, self.state, context)
        for row in work.rows:
            if row.group.get("differentiable") and row.param.is_leaf and row.param.requires_grad:
                raise RuntimeError(
                    f"{name(row.param)} is a leaf that requires grad, and a differentiable step "
                    "changes it in place; give the optimizer its clone()."
                )
        return work

    def _position(self, known: dict[int, int], param: torch.Tensor) -> int:
        if not known:
            params = (each for group in self.param_groups for each in group["params"])
            known.update((id(each), position) for position, each in enumerate(params))
        return known[id(param)]

    def _can_skip_on_device(self, work: Work) -> bool:
        on_device = all(map(counters_on_device, self.param_groups))
        return on_device and not work.new_state and not work.rows

    def _run_on_host(self, work: Work, step: Step) -> None:
        # New state waits until the rule has run, for a user's rule may raise.
        new: dict[torch.Tensor, Entries] = {}
        for param, entries in work.new_state:
            new.setdefault(param, {}).update(entries)
        for call, group, param, grad, _ in work.rows:
            state = self.state.get(param, {}) | new.pop(param, {})
            with torch.set_grad_enabled(bool(group.get("differentiable"))):
                rows_only = self._sparse(group) == "rows"
                step_directly(call, param, grad, state, group, step.coefficient(), rows_only)
            if state:
                self.state[param].update(state)
        for param, entries in new.items():
            self.state[param].update(entries)

    def _differentiable_norm(self) -> torch.Tensor | None:
        grads = [grad for _, own in stepped_groups(self) for grad in own]
        if not any(grad.requires_grad for grad in grads):
            return None
        with torch.enable_grad():
            wide = [g.to_dense().to(torch.promote_types(g.dtype, torch.float64)) for g in grads]
            norms = [torch.linalg.vector_norm(grad).to(grads[0].device) for grad in wide]
            narrow = all(grad.dtype not in (torch.float64, torch.complex128) for grad in grads)
            norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
            return norm.float() if narrow else norm

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but all is checked first, tensors are copied, and the form stays."""
        own_groups = self.param_groups
        state: dict[Any, Any] = {}

        def take(_: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            saved_groups = loaded["param_groups"]
            if [len(g["params"]) for g in saved_groups] != [len(g["params"]) for g in own_groups]:
                return loaded  # for torch to refuse
            groups = [self._loaded_group(*pair) for pair in zip(own_groups, saved_groups)]
            numbers = {number for group in groups for number in group["params"]}
            state.update({k: v for k, v in loaded["state"].items() if k not in numbers})
            problems, in_pieces = [], self._truestep.share is not None
            for own, group in zip(own_groups, groups):
                self._check(group, reading=False)
                params = dict(zip(group["params"], own["params"]))
                name = partial(name_in, self)
                fitted, found = loading.fitted_state(
                    self._planner, group, params, loaded["state"], self.state, name, in_pieces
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

    # Like torch's, it takes state that is keyed by the parameters themselves unseen and uncopied.
    load_state_dict._takes_live_state = True  # type: ignore[attr-defined]

    def _loaded_group(self, own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        return loading.merged_group(own, saved)


def _capture_device(group: Mapping[str, Any]) -> torch.device | None:
    return group["params"][0].device if group.get("capturable") and group["params"] else None


def _detached(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in group.items()}
