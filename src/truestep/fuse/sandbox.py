"""Running a step on a sample of its parameters, or on all, so that it changes nothing."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.engine import PLAIN_TYPES, stepper_of
from truestep.fuse.buckets import Bucket, Bucketer, Member
from truestep.fuse.closures import StepCall
from truestep.fuse.errors import (
    FROM_OUTSIDE,
    LEAVES_EARLY,
    Pause,
    Paused,
    Place,
    Question,
    RaisedOnGuess,
    Restart,
    Site,
    StepRaised,
    Stop,
    Unfusable,
    line_of_error,
)
from truestep.fuse.inputs import Inputs, inputs_of, pair_twins, state_table
from truestep.fuse.queries import NO_TERMS, Queries
from truestep.fuse.structure import (
    PARAM_FIELD,
    Field,
    KeyPath,
    identical,
)
from truestep.fuse.symbols import (
    Choices,
)
from truestep.fuse.traces import Trace, TraceReader
from truestep.fuse.watch import Run
from truestep.fuse.watch.changes import Changes, changes_of, edits_of
from truestep.fuse.watch.deferred import Effects
from truestep.fuse.watch.early import EarlyReads
from truestep.fuse.watch.ledger import Measure
from truestep.fuse.watch.mode import WatchedMode
from truestep.fuse.watch.notes import Note, Parameters
from truestep.fuse.watch.reasons import (
    AUTOCAST,
    MAKES_OPTIMIZER,
    OTHER_GROUPS,
    REPLACES_STATE,
    STATE_FROM_OUTSIDE,
)
from truestep.program import HALF_DTYPES
from truestep.torch_internals.recording import (
    OperatorGuard,
    call_under,
    storages_of,
)
from truestep.trace import ShapeUse


class Observed(NamedTuple):
    traces: list[Trace]  # for each member
    changes: Changes
    log: list[Any]  # see `Loops.log`
    shared: set[Any]  # see `Loops.shared`
    private: set[Any]
    inserted: list[list[Any]]  # for each state its new keys in order; a parameter as a `Member`
    is_question: bool = False  # then the traces only lead to the terms of totals


class Sandbox:
    """The optimizer as it is before one step. `make_call` gives that step anew for each run."""

    def __init__(
        self,
        optimizer: Optimizer,
        make_call: Callable[[], StepCall],
        bucketer: Bucketer,
        inner: list["weakref.ref[Optimizer]"],
        effects: Effects,
        queries: Queries,
        sites: set[Site],
    ) -> None:
        if getattr(optimizer, "defaults", {}).get("differentiable"):
            raise Unfusable("it is differentiable, and autograd cannot follow a kernel")
        state, groups = getattr(optimizer, "state", None), getattr(optimizer, "param_groups", None)
        if not isinstance(state, dict) or not isinstance(groups, list):
            raise Unfusable("its state or param_groups is not of the usual kind")
        self.groups: list[list[torch.Tensor]] = [group["params"] for group in groups]
        if not all(type(parameters) is list for parameters in self.groups):
            raise Unfusable("a group's params is not a list")
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.shape_use = ShapeUse.NONE  # the most that a run on a sample has looked at
        self.branch_place: Place = None  # of a branch on the data
        self.change_place: Place = None  # of a turn's change to something shared
        self.takes_ranges = True  # for positions, where they are as long as a list with owners
        self.has_taken_a_range = False
        self.notes_early_reads = False
        self.queries, self.sites = queries, sites
        self.measure: Measure = queries.measure
        self.is_measuring = False  # see `WatchedMode`
        self.is_strict = False
        self.assumed: dict[Site, bool] = {}
        self.suspect: tuple[Site, bool] | None = None  # the branch that has set the last run apart
        self.states: list[dict[Any, Any]] = [state]
        self._inner = inner  # the other optimizers whose state earlier runs have used
        for other in filter(None, (reference() for reference in inner)):
            if not any(other.state is known for known in self.states):
                self.states.append(other.state)
        self._optimizer, self._make_call = optimizer, make_call
        self._bucketer, self.effects = bucketer, effects
        self.branching = bucketer.branching
        bucketer.guesses.begin_step()
        self._buckets: list[Bucket] = []
        self._extras: list[Any] = []  # for each state, its items that are no parameter's
        self._storages: dict[bool, set[int]] = {}
        self._has_other_groups = False  # whether an optimizer that it holds divides them otherwise
        self._run: Any = None
        self._inputs: list[Inputs] = []

    def buckets(self) -> list[Bucket]:
        stepper: Any = stepper_of(self._optimizer)
        share = stepper.share.state if stepper.share else None
        self._bucketer.viewer = stepper.storage.viewer(self._optimizer)
        buckets = self._buckets = self._bucketer.sort(self.groups, self.states, share)
        if any(map(_is_autocast, buckets)):
            raise Unfusable(AUTOCAST)
        self._extras = list(map(self._extras_of, range(len(self.states))))
        self._storages.clear()
        return buckets

    def _extras_of(self, which: int) -> dict[Any, Any]:
        state = self.states[which]
        if len(state) == sum(len(b.places) for b in self._buckets if b.structure.states[which]):
            return {}
        own = set(map(id, chain.from_iterable(self.groups)))
        return {key: item for key, item in list(state.items()) if id(key) not in own}

    def run(self, members: Sequence[Member], choices: Sequence[Choices], real: bool) -> Observed:
        """With `real`, the step sees all parameters and their state, and otherwise stand-ins.

        It computes on neither. Raises `Unfusable`, `Restart` or `Paused`.
        """
        recorder = WatchedMode(self._is_some_parameters, self._bucketer.guesses)
        recorder.assumed, recorder.is_measuring = self.assumed, self.is_measuring
        recorder.is_strict = self.is_strict
        self.suspect = None
        run = self._run = Run(recorder, self, self.effects, not real)
        if self.notes_early_reads:
            run.early, recorder.early = [], []
        try:
            inputs = [inputs_of(run, *each, self._open) for each in zip(members, choices)]
            self._inputs = sorted(inputs, key=lambda each: each.member.position)
            if not real:
                pair_twins(inputs)
            tables = [
                state_table(run, self._inputs, which, state, self._extras[which])
                for which, state in enumerate(self.states)
            ]
            result, seen = self._call_step(run), set[int]()
            recorder.finish()
            traces = [
                TraceReader(run, seen, owner, member.bucket, fields).read(
                    [table.view.get(fields[PARAM_FIELD]) for table in tables]
                )
                for member, owner, fields, _ in inputs
            ]
            by_id = {each.owner.parameter_id: each.member for each in inputs}
            inserted = [[by_id.get(id(key), key) for key in t.inserted] for t in tables]
            changes, loops = changes_of(run, result, seen), run.loops
            self.suspect = recorder.chosen_branch
            return Observed(traces, changes, loops.log, loops.shared, loops.private, inserted)
        except Pause as pause:
            raise Paused(
                recorder.owner is None and not any(edits_of(run)),
                EarlyReads(run),
                line_of_error(pause),
            ) from None
        except Stop:
            assert recorder.failure is not None
            kind, reason, line = recorder.failure
            if recorder.error is not None:
                raise recorder.error from None
            if kind is Question:
                self.suspect, asked = recorder.chosen_branch, self.queries.unanswered
                traces = [asked.get(each.owner, NO_TERMS) for each in inputs]
                return Observed(traces, Changes([], [], None), [], set(), set(), [], True)
            if reason == FROM_OUTSIDE and self._has_other_groups:
                reason = OTHER_GROUPS
            raise kind(reason, line) from None
        finally:
            self.suspect = self.suspect or recorder.last_branch
            self.queries.unanswered = {}
            self.branch_place = recorder.branch_place or self.branch_place
            self.change_place = run.loops.change_place or self.change_place
            for each in self._inputs:
                each.owner.twin = None  # a reference cycle
            self._run, self._inputs = None, []
            recorder.close()
            run.close()
            if not real:
                self.shape_use = max(self.shape_use, recorder.shape_use)
                # However the run has ended, its buckets were too coarse.
                if self.shape_use > self._bucketer.shape_use:
                    self._bucketer.shape_use = self.shape_use
                    raise Restart

    def _call_step(self, run: Run) -> Any:
        recorder, call = run.recorder, self._make_call()
        run.optimizer = call.optimizer if call.has_called_hooks else None
        guard = OperatorGuard(lambda name: recorder.stop(f"native or compiled code calls {name}"))
        try:
            step = partial(run.call, call.original, (call.optimizer, *call.args), call.kwargs)
            result = call_under(recorder, guard, step)
        except Exception as error:
            if recorder.probe is not None:
                recorder.probe.note_escaped(error)
            elif recorder.failure is None or recorder.failure[1] == LEAVES_EARLY:
                raise _explained(error, recorder.has_guessed) from error
        except (Stop, Pause):
            if recorder.probe is None:
                raise
        if recorder.probe is not None:
            recorder.probe.error.__traceback__ = None
            raise Restart
        if recorder.failure is not None:
            raise Stop
        return result

    def _open(self, path: KeyPath) -> None:
        self._bucketer.opened.add(path)
        self._run.recorder.stop("it looks into a container of the state", Restart)

    # The `Surroundings` of a run.

    def recognise(self, container: Any) -> Note | None:
        run = self._run
        if id(container) in self._bucketer.container_ids:
            run.loops.pay(STATE_FROM_OUTSIDE)
        if type(container) not in (list, tuple):
            return None
        is_group = [container is parameters for parameters in self.groups]
        if not (any(is_group) or run.loops.is_sample):
            return None
        groups = [is_group.index(True)] if any(is_group) else self._groups_in(container)
        if not groups:
            return None
        inputs = [each for each in self._inputs if each.member.bucket.group in groups]
        view = type(container)([each.fields[PARAM_FIELD] for each in inputs])
        owners = [each.owner for each in inputs] if run.loops.is_sample else None
        return Parameters(run.loops, run.recorder, container, view, owners)  # type: ignore[arg-type]

    def _groups_in(self, items: Sequence[Any]) -> list[int]:
        """Those of which a list is a copy: one, or all."""
        if (
            not items
            or not isinstance(items[0], torch.Tensor)
            or id(items[0]) in self._run.recorder.known
        ):
            return []
        equal = [g for g, parameters in enumerate(self.groups) if identical(parameters, items)]
        is_all = not equal and identical(list(chain.from_iterable(self.groups)), items)
        return list(range(len(self.groups))) if is_all else equal

    def meet(self, optimizer: Optimizer, state: Any) -> None:
        if isinstance(state, dict) and not any(state is known for known in self.states):
            if self._run.shadow.is_fresh(optimizer):
                self._run.recorder.stop(MAKES_OPTIMIZER)
            if optimizer.state is not state:
                self._run.recorder.blamed = self._run.shadow.stored_at.get(id(state))
                self._run.recorder.stop(REPLACES_STATE)
            self.states.append(state)
            self._inner[:] = [*(each for each in self._inner if each()), weakref.ref(optimizer)]
            self._run.recorder.stop("it uses another optimizer's state", Restart)

    def meet_groups(self, groups: Any) -> None:
        if groups is not self._optimizer.param_groups and type(groups) is list:
            lists = [group.get("params") for group in groups if type(group) is dict]
            self._has_other_groups |= any(
                type(x) is list and x and not self._groups_in(x) for x in lists
            )

    def is_in_order(self, state: Any) -> bool:
        keys = list(map(id, state))
        known = set(keys)
        own = [key for key in map(id, chain.from_iterable(self.groups)) if key in known]
        return own == keys or own == list(filter(set(own).__contains__, keys))

    def has_attributes(self) -> bool:
        lists = (items for bucket in self._buckets for items in bucket.tensors[1:])
        return any(any(map(vars, c)) for c in lists if isinstance(c[0], torch.Tensor))

    def _is_some_parameters(self, tensor: torch.Tensor) -> bool:
        """Whether it is in the memory of a parameter, of its gradient or of its state."""
        is_alone = tensor.untyped_storage().nbytes() <= tensor.element_size()
        if is_alone not in self._storages:
            lists = [
                items
                for bucket in self._buckets
                for items, field in zip(bucket.tensors, bucket.structure.fields)
                if type(items[0]) in PLAIN_TYPES and (not is_alone or _may_be_one(bucket, field))
            ]
            self._storages[is_alone] = storages_of(chain.from_iterable(lists))
        return not storages_of([tensor]).isdisjoint(self._storages[is_alone])


def _may_be_one(bucket: Bucket, field: Field) -> bool:
    """Whether some of a field's tensors may fit in the memory of a single number."""
    spec = field.spec
    is_dense_and_whole = spec.contiguous and spec.dims is None and spec.shape is None
    return not is_dense_and_whole or bucket.parameters[0].numel() <= 1


def _is_autocast(bucket: Bucket) -> bool:
    dtype, device = bucket.structure.fields[PARAM_FIELD].spec[:2]
    known = dtype in HALF_DTYPES and torch.amp.is_autocast_available(device.type)
    return known and torch.is_autocast_enabled(device.type)


def _explained(error: Exception, has_guessed: bool) -> Unfusable:
    line, text = line_of_error(error), str(error).split("\n")[0]
    if "Cannot access data pointer" in text:
        return Unfusable("it passes a tensor to native code", line)
    name = type(error).__name__
    if has_guessed:
        return RaisedOnGuess(f"it needs the real data, for on a guess it raises {name}", line)
    return StepRaised(f"it raised {name} while it was recorded: {text}", line)
