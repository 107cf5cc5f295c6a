"""Running a step on some of its parameters, or on stand-ins, and undoing all that it did."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.engine import stepper_of
from truestep.fuse.buckets import Bucket, Bucketer, Member
from truestep.fuse.calls import RecordingMode
from truestep.fuse.changes import Changes
from truestep.fuse.errors import (
    NeedsRealParameters,
    Pause,
    Paused,
    Restart,
    StepRaised,
    Stop,
    Unfusable,
    Unrepeatable,
    line_of_error,
)
from truestep.fuse.numbers import Number, Patches
from truestep.fuse.output import intercept_output
from truestep.fuse.recorder import Recorder
from truestep.fuse.snapshot import Snapshot
from truestep.fuse.structure import GRAD_FIELD, PARAM_FIELD, Container, Leaf, identical
from truestep.fuse.symbols import (
    Choices,
    Memory,
    Owner,
    ShapeUse,
    Symbol,
    TensorInfo,
    number_info,
    tensor_info,
)
from truestep.fuse.traces import Trace, TraceReader
from truestep.program import HALF_DTYPES
from truestep.torch_internals.recording import OperatorGuard, is_stand_in, stand_in_factory
from truestep.torch_internals.step_hooks import has_step_hooks


class Run(NamedTuple):
    traces: list[Trace]  # for each member
    changes: Changes


class _Inputs(NamedTuple):
    """What the step sees of one member."""

    member: Member
    owner: Owner
    parameter: torch.Tensor  # or its stand-in
    fields: list[Any]  # the object for each
    states: list[Any]  # in each optimizer
    attributes: dict[str, Any]  # of the parameter


class Sandbox:
    """The optimizer as it is before one step."""

    def __init__(
        self, optimizer: Optimizer, step: Callable[[], Any], bucketer: Bucketer, patches: Patches
    ) -> None:
        if getattr(optimizer, "defaults", {}).get("differentiable"):
            raise Unfusable("it is differentiable, and autograd cannot follow a kernel")
        self._step = step
        self._bucketer = bucketer
        self._patches = patches
        self._share = getattr(stepper_of(optimizer), "share", None)
        self.snapshot = Snapshot(optimizer)
        self.fingerprint = self.snapshot.fingerprint()
        self.states = self.snapshot.states
        self.groups: list[list[torch.Tensor]] = [g["params"] for g in optimizer.param_groups]
        self.shape_use = ShapeUse.NONE  # the most that a run on stand-ins has looked at
        self._lists = list(self._parameter_lists())
        self._extras: list[dict[Any, Any]] = []  # for each state, its items that are no parameter's
        self._stand_ins: list[Any] = []  # of all runs so far, but those of the parameters

    def _parameter_lists(self) -> Iterator[tuple[list[Any], int]]:
        """Each list of parameters in any of the optimizers, and the group that it is or copies."""
        if not all(type(parameters) is list for parameters in self.groups):
            raise Unfusable("a group's params is not a list")
        yield from ((parameters, group) for group, parameters in enumerate(self.groups))
        seen = set(map(id, self.groups))
        for inner in self.snapshot.optimizers[1:]:
            for parameters in (group["params"] for group in inner.param_groups):
                if id(parameters) not in seen:
                    equal = [g for g, each in enumerate(self.groups) if identical(each, parameters)]
                    if not equal:
                        raise Unfusable("the optimizer that it wraps has other groups")
                    seen.add(id(parameters))
                    yield parameters, equal[0]

    def buckets(self) -> list[Bucket]:
        buckets = self._bucketer.sort(self.groups, self.states, self._share)
        if any(map(_is_autocast, buckets)):
            raise Unfusable("it runs under autocast, which changes what is done to 16-bit tensors")
        if not self._extras:
            self._extras = [self._extras_of(which, buckets) for which in range(len(self.states))]
            held = [item for bucket in buckets for item in vars(bucket.parameters[0]).values()]
            self.snapshot.watch([*self._extras, *held])
        return buckets

    def _extras_of(self, which: int, buckets: list[Bucket]) -> dict[Any, Any]:
        state = self.states[which]
        if len(state) == sum(len(b.places) for b in buckets if b.structure.states[which]):
            return {}
        own = {id(p) for parameters in self.groups for p in parameters}
        return {key: item for key, item in state.items() if id(key) not in own}

    def run(self, members: Sequence[Member], choices: Sequence[Choices], real: bool) -> Run:
        """With `real`, the step sees the parameters and their state, and otherwise stand-ins.

        It computes on neither. Raises `Unfusable`, `Restart` or `Paused`.
        """
        hooks_exist = any(map(has_step_hooks, self.snapshot.optimizers))
        recorder = RecordingMode(self._patches, hooks_exist, keeps_numbers=not real)
        inputs = [_inputs(recorder, *each, real) for each in zip(members, choices)]
        tensors = holders = None
        try:
            try:
                with self._installed(inputs):
                    result = self._call_step(recorder)
                    traces = [self._read(recorder, each) for each in inputs]
            finally:
                tensors = _undo_tensors(recorder)
                holders = self.snapshot.undo()
            changes = Changes(holders, tensors, result)
            parameters = {each.owner.parameter_id for each in inputs}
            _refuse_leaks(recorder, changes, parameters, real)
            if not real:
                self._stand_ins += [x for x in recorder.alive if id(x) not in parameters]
            return Run(traces, changes)
        except Pause:
            raise Paused(recorder.owner is None and not holders and not tensors) from None
        except Stop:
            assert recorder.failure is not None
            kind, reason, line = recorder.failure
            raise kind(reason, line) from None
        finally:
            recorder.close()
            if not real:
                self.shape_use = max(self.shape_use, recorder.shape_use)
                # However the run has ended, its buckets were too coarse.
                if self.shape_use > self._bucketer.shape_use:
                    self._bucketer.shape_use = self.shape_use
                    raise Restart

    @contextmanager
    def _installed(self, inputs: list[_Inputs]) -> Iterator[None]:
        """The optimizer with only these in its groups and state. All is changed in place."""
        ordered = sorted(inputs, key=lambda each: each.member.position)
        groups: list[list[torch.Tensor]] = [[] for _ in self.groups]
        for each in ordered:
            groups[each.member.bucket.group].append(each.parameter)
        old_lists = [(parameters, parameters[:]) for parameters, _ in self._lists]
        old_states = [dict(state) for state in self.states]
        try:
            for parameters, group in self._lists:
                parameters[:] = groups[group]
            for which, state in enumerate(self.states):
                state.clear()
                state.update(self._extras[which])
                for each in ordered:
                    if each.states[which] is not None:
                        state[each.parameter] = each.states[which]
            yield
            if not all(identical(parameters, groups[group]) for parameters, group in self._lists):
                raise Unfusable("it changes a group's list of parameters")
            for state, extras in zip(self.states, self._extras):
                extras.clear()
                extras.update(state)
        finally:
            for parameters, old in old_lists:
                parameters[:] = old
            for state, contents in zip(self.states, old_states):
                state.clear()
                state.update(contents)
            for each in inputs:
                if (attributes := vars(each.parameter)) or each.attributes:
                    attributes.clear()
                    attributes.update(each.attributes)

    def _call_step(self, recorder: Recorder) -> Any:
        def stop(operator: str) -> None:
            recorder.stop(f"native or compiled code calls {operator}")

        grad_enabled = torch.is_grad_enabled()
        try:
            with (
                torch.compiler.set_stance("fail_on_recompile"),
                self._patches.applied(),
                intercept_output(recorder.before_output),
                OperatorGuard(stop),
                recorder,
            ):
                result = self._step()
        except Exception as error:
            if recorder.probe is not None:
                recorder.probe.note_escaped(error)
            elif recorder.failure is None:
                raise _explained(error, recorder.has_guessed) from error
        except (Stop, Pause):
            if recorder.probe is None:
                raise
        finally:
            torch.set_grad_enabled(grad_enabled)
        if recorder.probe is not None:
            recorder.probe.error.__traceback__ = None
            raise Restart
        if recorder.failure is not None:
            raise Stop
        return result

    def _read(self, recorder: Recorder, inputs: _Inputs) -> Trace:
        now, before = vars(inputs.parameter), inputs.attributes
        if (now or before) and not identical([*now.values()], [*before.values()]):
            recorder.stop("it sets an attribute of a parameter")
        reader = TraceReader(
            recorder, self.snapshot, inputs.owner, inputs.member.bucket, inputs.fields
        )
        return reader.read([state.pop(inputs.parameter, None) for state in self.states])

    def refuse_escaped_stand_ins(self) -> None:
        """Look at what became of the stand-ins so far, in places that no snapshot reaches."""
        things = [x for x in self._stand_ins if type(x) is Number or is_stand_in(x)]
        self._stand_ins.clear()
        if any(vars(thing) for thing in things if type(thing) is not Number):
            raise Unfusable("it sets an attribute of a tensor")
        references = list(map(weakref.ref, things))
        del things
        # Young cycles first, because a collection of all generations is slow.
        for generation in range(3):
            if all(reference() is None for reference in references):
                return
            gc.collect(generation)
        if any(reference() is not None for reference in references):
            raise Unrepeatable(
                "it hands a parameter's data to something that a recording cannot undo, which "
                "now holds a few stand-ins without data"
            )

    def commit(self, changes: Changes) -> None:
        """Do for good what a run did outside of the parameters' state."""
        before = [list(extras) for extras in self._extras]
        changes.apply()
        for state, extras, keys in zip(self.states, self._extras, before):
            for key in keys:
                if key not in extras:
                    del state[key]
            state.update(extras)


def _inputs(recorder: Recorder, member: Member, choices: Choices, real: bool) -> _Inputs:
    bucket, row = member
    parameter, structure = bucket.parameters[row], bucket.structure
    owner = Owner(bucket.graph, tuple(parameter.shape), choices)
    fields: list[Any] = []
    for index, info in enumerate(_field_infos(bucket, owner.shape)):
        memory, item = Memory(owner.graph.loads[index], index), bucket.columns[index][row]
        owner.memories.append(memory)
        symbol = Symbol(owner, memory, info)
        if info.is_number:
            fields.append(recorder.number(symbol, type(item)))
            continue
        if not real or id(item) in recorder.known or (index == GRAD_FIELD and structure.has_grad):
            original, make = item, info.new_stand_in
            if index == PARAM_FIELD:
                kind: Any = type(item)
                make = stand_in_factory(info.dtype, info.device, bool(info.shape), kind)
            item = make()
            if (real or index == PARAM_FIELD) and vars(original):
                vars(item).update(vars(original))
        fields.append(recorder.bind(item, symbol))
    owner.parameter_id = id(fields[PARAM_FIELD])
    owner.grad = fields[GRAD_FIELD] if structure.has_grad else None
    states = [tree and _build(tree, fields, bucket.values) for tree in structure.states]
    return _Inputs(member, owner, fields[PARAM_FIELD], fields, states, dict(vars(parameter)))


def _field_infos(bucket: Bucket, shape: tuple[int, ...]) -> list[TensorInfo]:
    key = (shape, bucket.requires_grad)
    infos: list[TensorInfo] | None = bucket.graph.infos.get(key)
    if infos is None:
        infos = bucket.graph.infos[key] = []
        for index, field in enumerate(bucket.structure.fields):
            dtype, device, own_shape, contiguous = field.spec
            requires_grad = index <= GRAD_FIELD and bucket.requires_grad[index]
            own_shape = shape if own_shape is None else own_shape
            info = tensor_info(dtype, device, own_shape, contiguous, requires_grad)
            infos.append(number_info(dtype) if field.is_float else info)
    return infos


def _build(tree: Container, fields: list[Any], values: list[Any]) -> Any:
    return tree.make(
        [
            (fields if child.tag == "field" else values)[child.place]
            if isinstance(child, Leaf)
            else _build(child, fields, values)
            for child in tree.children
        ]
    )


def _is_autocast(bucket: Bucket) -> bool:
    dtype, device, _, _ = bucket.structure.fields[PARAM_FIELD].spec
    known = dtype in HALF_DTYPES and torch.amp.is_autocast_available(device.type)
    return known and torch.is_autocast_enabled(device.type)


def _explained(error: Exception, has_guessed: bool) -> Unfusable:
    line, text = line_of_error(error), str(error).split("\n")[0]
    if "torch.compile" in text and "stance" in text:
        return Unfusable("it calls a compiled function", line)
    if "Cannot access data pointer" in text:
        return Unfusable("it passes a tensor to native code", line)
    kind = NeedsRealParameters if has_guessed else StepRaised
    return kind(f"it raised {type(error).__name__} while it was recorded: {text}", line)


def _undo_tensors(recorder: Recorder) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Put back the real tensors that the step wrote to. Returns each with what it held."""
    changed = [(tensor, tensor.detach().clone()) for tensor, _ in recorder.changed.values()]
    for tensor, old in reversed(recorder.changed.values()):
        tensor.detach().copy_(old)
    return changed


def _refuse_leaks(recorder: Recorder, changes: Changes, parameters: set[int], real: bool) -> None:
    for thing in changes.things():
        if id(thing) in parameters:
            if not real:
                raise NeedsRealParameters("it keeps its parameters outside of its groups")
        elif id(thing) in recorder.known or id(thing) in recorder.stacks or type(thing) is Number:
            raise Unfusable("it keeps a parameter's data outside of that parameter's state")
