"""Running a step once, on a chosen cast of parameters, and undoing all that it did."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.engine import stepper_of
from truestep.fuse.calls import dispatch
from truestep.fuse.changes import Changes
from truestep.fuse.cohorts import Cohort, Detail, Sorter
from truestep.fuse.endings import Ending, Reader
from truestep.fuse.forms import Entry, Leaf, Tree
from truestep.fuse.numbers import Number, Replacements
from truestep.fuse.recorder import Recorder
from truestep.fuse.speech import overheard
from truestep.fuse.stops import Again, Raised, Stop, Unfusable, Unlike, Unrepeatable, line_of_error
from truestep.fuse.surroundings import Surroundings
from truestep.fuse.symbols import DIMENSIONED, ZERO_DIM, Box, Ledger, Row, Symbol
from truestep.program.ir import NARROW
from truestep.torch_internals.recording import Backstop, has_step_hooks, hollow, is_hollow

MOST_NODES = 200_000

# A run changes and restores settings of the whole process.
_ONE_AT_A_TIME = threading.RLock()

Script = Sequence[bool]


class Actor(NamedTuple):
    """A member of a cohort that takes part in a run."""

    cohort: Cohort
    member: int


class Run(NamedTuple):
    endings: list[Ending]  # for each actor
    changes: Changes


class Pause(BaseException):
    """Raised from within a step by its caller, to end the run there."""


class Paused(Exception):
    def __init__(self, untouched: bool) -> None:
        self.untouched = untouched  # whether the step had yet to look at or change anything


class Knowledge:
    """What recordings have found out about one optimizer's step. It holds no tensor."""

    def __init__(self) -> None:
        self.sorter = Sorter()
        self.replacements = Replacements()
        self._ledgers: dict[tuple[tuple[Entry, ...], torch.dtype], Ledger] = {}

    def ledger(self, cohort: Cohort) -> Ledger:
        key = (cohort.form.entries, torch.get_default_dtype())
        ledger = self._ledgers.get(key)
        if ledger is None:
            ledger = self._ledgers[key] = Ledger(cohort.form)
        return ledger

    def is_overgrown(self) -> bool:
        return sum(len(ledger.nodes) + 100 for ledger in self._ledgers.values()) > MOST_NODES


class Stage:
    """The optimizer as it is before one step."""

    def __init__(self, optimizer: Optimizer, knowledge: Knowledge, step: Callable[[], Any]) -> None:
        if getattr(optimizer, "defaults", {}).get("differentiable"):
            raise Unfusable("it is differentiable, and autograd cannot follow a kernel")
        self.step = step
        self._share = getattr(stepper_of(optimizer), "share", None)
        self.knowledge = knowledge
        self.surroundings = Surroundings(optimizer)
        self.fingerprint = self.surroundings.fingerprint()
        self.states = self.surroundings.states
        self.groups: list[list[torch.Tensor]] = [g["params"] for g in optimizer.param_groups]
        self.detail = Detail.NONE  # the most that a run on stand-ins has looked at
        self._spent: list[tuple[list[Any], list[int]]] = []  # stand-ins; the ids of the parameters'
        self._lists = list(self._parameter_lists())
        self.extras: list[
            dict[Any, Any]
        ] = []  # for each state, its entries that are no parameter's

    def _parameter_lists(self) -> Iterator[tuple[list[Any], int]]:
        """Each list of parameters in any of the optimizers, and the group that it is or copies."""
        found = {id(parameters): group for group, parameters in enumerate(self.groups)}
        if not all(type(parameters) is list for parameters in self.groups):
            raise Unfusable("a group's params is not a list")
        yield from ((parameters, group) for group, parameters in enumerate(self.groups))
        for inner in self.surroundings.optimizers[1:]:
            for parameters in (group["params"] for group in inner.param_groups):
                if id(parameters) not in found:
                    twins = [g for g, each in enumerate(self.groups) if identical(each, parameters)]
                    if not twins:
                        raise Unfusable("the optimizer that it wraps has other groups")
                    found[id(parameters)] = twins[0]
                    yield parameters, twins[0]

    def sort(self) -> list[Cohort]:
        cohorts = self.knowledge.sorter.sort(self.groups, self.states, self._share)
        if any(map(_is_autocast, cohorts)):
            raise Unfusable("it runs under autocast, which changes what is done to 16-bit tensors")
        if not self.extras:
            for which, state in enumerate(self.states):
                count = sum(len(c.places) for c in cohorts if c.form.states[which] is not None)
                extras = {}
                if count != len(state):
                    own = {id(p) for parameters in self.groups for p in parameters}
                    extras = {key: item for key, item in state.items() if id(key) not in own}
                self.extras.append(extras)
            attributes = (vars(cohort.parameters[0]) for cohort in cohorts)
            held = [item for each in attributes for item in each.values()]
            self.surroundings.watch([*self.extras, *held])
        return cohorts

    def run(self, actors: Sequence[Actor], scripts: Sequence[Script], real: bool) -> Run:
        """With `real`, the actors are the parameters themselves; otherwise they get stand-ins."""
        # What a run makes stays alive until its end, so collecting garbage would only cost time.
        with _ONE_AT_A_TIME:
            collects = gc.isenabled()
            gc.disable()
            try:
                return self._run(actors, scripts, real)
            finally:
                if collects:
                    gc.enable()

    def _run(self, actors: Sequence[Actor], scripts: Sequence[Script], real: bool) -> Run:
        recorder = Recorder(dispatch, self.knowledge.replacements)
        recorder.hooks_exist = any(map(has_step_hooks, self.surroundings.optimizers))
        parts = [self._cast(recorder, *each, real) for each in zip(actors, scripts)]
        tensors = holders = None
        try:
            try:
                with self._staged(parts):
                    result = self._perform(recorder)
                    endings = [self._read(recorder, part) for part in parts]
            finally:
                tensors = _undo_tensors(recorder)
                holders = self.surroundings.undo()
            changes = Changes(holders, tensors, result)
            _refuse_leaks(recorder, changes, parts, real)
            if not real:
                self._spent.append((recorder.alive[:], [part.row.identity for part in parts]))
            return Run(endings, changes)
        except Pause:
            raise Paused(recorder.row is None and not holders and not tensors) from None
        except Stop:
            assert recorder.failure is not None
            kind, arguments = recorder.failure
            raise kind(*arguments) from None
        finally:
            for part in parts:
                for doubts in part.row.doubts:
                    doubts.clear()
            recorder.close()
            if not real:
                self.detail = max(self.detail, recorder.detail)
                if self.detail > self.knowledge.sorter.detail:
                    self.knowledge.sorter.detail = self.detail
                    raise Again

    def _cast(self, recorder: Recorder, actor: Actor, script: Script, real: bool) -> "_Part":
        cohort, member = actor
        parameter, form = cohort.parameters[member], cohort.form
        shape, numel = parameter.shape, parameter.numel()
        row = Row(self.knowledge.ledger(cohort), shape, numel, script)
        given: list[Any] = []
        for index, (entry, load) in enumerate(zip(form.entries, row.ledger.loads)):
            dtype, device, own_shape, contiguous = entry.build
            box = Box(load, contiguous, index)
            row.boxes.append(box)
            if entry.is_float:
                given.append(recorder.number(row, box.node, dtype, index))
                given[-1].kind = type(cohort.columns[index][member])
                continue
            spread = numel != 1 if own_shape is None else entry.kind is None
            own_shape = shape if own_shape is None else own_shape
            rank = DIMENSIONED if own_shape else ZERO_DIM
            symbol = Symbol(row, box, dtype, device, own_shape, rank, spread)
            tensor = cohort.columns[index][member]
            if index == 0:
                symbol.tracked = parameter.requires_grad
            elif index == 1 and form.has_grad:
                symbol.tracked = row.grad_was_tracked = cohort.grad_requires_grad
            if not real or id(tensor) in recorder.known or (index == 1 and form.has_grad):
                kind = torch.Tensor if index else type(parameter)
                own, tensor = tensor, hollow(dtype, device, bool(own_shape), kind)
                if real and vars(own):
                    vars(tensor).update(vars(own))
            given.append(recorder.bind(tensor, symbol))
        attributes = dict(vars(parameter))
        vars(given[0]).update(attributes)
        row.identity, row.grad = id(given[0]), given[1] if form.has_grad else None
        states = [tree and _grow(tree, given, cohort.values) for tree in form.states]
        return _Part(actor, row, given, states, attributes)

    @contextmanager
    def _staged(self, parts: list["_Part"]) -> Iterator[None]:
        """The optimizer with the cast in its groups and state. All is changed in place."""
        casts: list[list[Any]] = [[] for _ in self.groups]
        for part in sorted(parts, key=lambda part: part.actor.cohort.places[part.actor.member]):
            casts[part.actor.cohort.group].append(part)
        ordered = [part for cast in casts for part in cast]
        lists = [(parameters, parameters[:]) for parameters, _ in self._lists]
        states = [dict(state) for state in self.states]
        try:
            for parameters, group in self._lists:
                parameters[:] = [part.given[0] for part in casts[group]]
            for which, state in enumerate(self.states):
                state.clear()
                state.update(self.extras[which])
                for part in ordered:
                    if part.states[which] is not None:
                        state[part.given[0]] = part.states[which]
            yield
            for parameters, group in self._lists:
                if not identical(parameters, [part.given[0] for part in casts[group]]):
                    raise Unfusable("it changes a group's list of parameters")
            for state, extras in zip(self.states, self.extras):
                extras.clear()
                extras.update(state)
        finally:
            for parameters, old in lists:
                parameters[:] = old
            for state, contents in zip(self.states, states):
                state.clear()
                state.update(contents)
            for part in parts:
                if vars(part.given[0]) or part.attributes:
                    vars(part.given[0]).clear()
                    vars(part.given[0]).update(part.attributes)

    def _perform(self, recorder: Recorder) -> Any:
        def stop(operator: str) -> None:
            recorder.stop(f"native or compiled code calls {operator}")

        grad_enabled = torch.is_grad_enabled()
        try:
            with (
                torch.compiler.set_stance("fail_on_recompile"),
                self.knowledge.replacements.applied(),
                overheard(recorder.hear),
                Backstop(stop),
                recorder,
            ):
                result = self.step()
        except Exception as error:
            if recorder.probe is not None:
                recorder.probe.hear(error)
            elif recorder.failure is None:
                raise _explained(error, recorder.speculates) from error
        except (Stop, Pause):
            if recorder.probe is None:
                raise
        finally:
            torch.set_grad_enabled(grad_enabled)
        if recorder.probe is not None:
            recorder.probe.error.__traceback__ = None
            raise Again
        if recorder.failure is not None:
            raise Stop
        return result

    def _read(self, recorder: Recorder, part: "_Part") -> Ending:
        parameter = part.given[0]
        now, before = vars(parameter), part.attributes
        if (now or before) and not identical([*now.values()], [*before.values()]):
            recorder.stop("it sets an attribute of a parameter")
        states = [state.pop(parameter, None) for state in self.states]
        reader = Reader(recorder, self.surroundings, part.row, part.actor.cohort.form, part.given)
        return reader.read(states)

    def refuse_strays(self) -> None:
        """Look at what became of the stand-ins of the runs so far, where no undoing reaches."""
        things = [
            thing
            for alive, parameters in self._spent
            for thing in alive
            if id(thing) not in parameters and (type(thing) is Number or is_hollow(thing))
        ]
        self._spent.clear()
        if any(vars(thing) for thing in things if type(thing) is not Number):
            raise Unfusable("it sets an attribute of a tensor")
        strays = list(map(weakref.ref, things))
        del things
        if any(stray() is not None for stray in strays):
            gc.collect()
            if any(stray() is not None for stray in strays):
                raise Unrepeatable(
                    "it hands a parameter's data to something that a recording cannot undo, which "
                    "now holds a few stand-ins without data"
                )

    def fingerprint_now(self) -> int | None:
        try:
            return Surroundings(self.surroundings.optimizers[0]).fingerprint()
        except Unfusable:
            return None

    def commit(self, changes: Changes) -> None:
        """Do for good what a run did to its surroundings."""
        before = [list(extras) for extras in self.extras]
        changes.apply()
        for state, extras, keys in zip(self.states, self.extras, before):
            for key in keys:
                if key not in extras:
                    del state[key]
            state.update(extras)


class _Part(NamedTuple):
    actor: Actor
    row: Row
    given: list[Any]  # the object for each entry
    states: list[Any]
    attributes: dict[str, Any]  # of the parameter


def identical(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def _is_autocast(cohort: Cohort) -> bool:
    dtype, device, _, _ = cohort.form.entries[0].build
    known = dtype in NARROW and torch.amp.is_autocast_available(device.type)
    return known and torch.is_autocast_enabled(device.type)


def _grow(tree: Tree, entries: list[Any], values: list[Any]) -> Any:
    if type(tree) is Leaf:
        return (entries if tree.tag == "entry" else values)[tree.place]
    assert not isinstance(tree, Leaf)
    return tree.make([_grow(child, entries, values) for child in tree.children])


def _explained(error: Exception, speculates: bool) -> Unfusable:
    line, text = line_of_error(error), str(error).split("\n")[0]
    if "torch.compile" in text and "stance" in text:
        return Unfusable("it calls a compiled function", line)
    if "Cannot access data pointer" in text:
        return Unfusable("it passes a tensor to native code", line)
    kind = Unlike if speculates else Raised
    return kind(f"it raised {type(error).__name__} while it was recorded: {text}", line)


def _undo_tensors(recorder: Recorder) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Put back the real tensors that the step wrote to. Returns each with what it held."""
    changed = [(tensor, tensor.detach().clone()) for tensor, _ in recorder.changed.values()]
    for tensor, old in reversed(recorder.changed.values()):
        tensor.detach().copy_(old)
    return changed


def _refuse_leaks(recorder: Recorder, changes: Changes, parts: list[_Part], real: bool) -> None:
    if not changes.holders and changes.result is None:
        return
    parameters = {id(part.given[0]) for part in parts}
    for thing in changes.things():
        if id(thing) in parameters:
            if not real:
                raise Unlike("it keeps its parameters outside of its groups")
        elif id(thing) in recorder.known or id(thing) in recorder.stacks or type(thing) is Number:
            raise Unfusable("it keeps a parameter's data outside of that parameter's state")
