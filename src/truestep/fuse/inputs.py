"""What one run of a step sees in the place of the parameters, their gradients and their state."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from truestep.fuse.buckets import Bucket, Member
from truestep.fuse.shapes import is_in_order
from truestep.fuse.structure import GRAD_FIELD, PARAM_FIELD, Container, KeyPath, Leaf
from truestep.fuse.symbols import (
    Choices,
    Memory,
    Owner,
    Symbol,
    TensorInfo,
    number_info,
    tensor_info,
)
from truestep.fuse.watch import Run
from truestep.fuse.watch.notes import Closed, Owned, States
from truestep.torch_internals.recording import stand_in_factory

Open = Callable[[KeyPath], Any]  # see `Closed`


class Inputs(NamedTuple):
    """What the step sees of one member."""

    member: Member
    owner: Owner
    fields: list[Any]  # the object for each
    states: list[Any]  # in each optimizer


def inputs_of(run: Run, member: Member, choices: Choices, open: Open) -> Inputs:
    """A sample gets stand-ins. A full recording gets the real parameters and their state."""
    recorder, real, (bucket, offset) = run.recorder, not run.loops.is_sample, member
    structure = bucket.structure
    owner = Owner(bucket.graph, tuple(bucket.parameters[offset].shape), choices)
    owner.member, owner.group = member, bucket.group
    owner.places = bucket.places[offset : offset + 1] if real else bucket.places
    fields: list[Any] = []
    for index, info in enumerate(_field_infos(bucket, owner.shape)):
        memory, item = Memory(owner.graph.loads[index], index), bucket.tensors[index][offset]
        owner.memories.append(memory)
        symbol = Symbol(owner, memory, info)
        if info.is_number:
            fields.append(item if recorder.is_measuring else recorder.number(symbol, type(item)))
            continue
        is_grad = index == GRAD_FIELD and structure.has_grad
        if not real or is_grad or id(item) in recorder.known:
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
    inputs = Inputs(member, owner, fields, [])
    inputs.states.extend([tree and _build(run, tree, inputs, open) for tree in structure.states])
    return inputs


def _build(run: Run, tree: Container, inputs: Inputs, open: Open) -> Any:
    bucket, offset = inputs.member
    real = tree.origin and bucket.containers[tree.origin][offset]
    if tree.origin and tree.is_closed:
        return run.shadow.add(Closed(run.loops, real, inputs.owner, tree.origin, open))
    built = tree.make(
        [
            (inputs.fields if child.tag == "field" else bucket.values)[child.place]
            if isinstance(child, Leaf)
            else _build(run, child, inputs, open)
            for child in tree.children
        ]
    )
    if tree.origin is not None:
        run.shadow.add(Owned(run.loops, built, inputs.owner, tree.origin, real))
        if not run.loops.is_sample:
            run.notes[id(real)] = run.notes[id(built)]
    return built


def _field_infos(bucket: Bucket, shape: tuple[int, ...]) -> list[TensorInfo]:
    key = (shape, bucket.requires_grad)
    infos: list[TensorInfo] | None = bucket.graph.infos.get(key)
    if infos is None:
        infos = bucket.graph.infos[key] = []
        for index, field in enumerate(bucket.structure.fields):
            spec, sizes = field.spec, field.spec.sizes(shape)
            requires_grad = index <= GRAD_FIELD and bucket.requires_grad[index]
            info = tensor_info(spec.dtype, spec.device, sizes, spec.contiguous, requires_grad)
            if spec.dims is not None and not is_in_order(spec.dims, shape):
                info = info.replace(dims=spec.dims, guesses=frozenset([(field.path, sizes)]))
            infos.append(number_info(spec.dtype) if field.is_float else info.replace(order=index))
    return infos


def pair_twins(inputs: list[Inputs]) -> None:
    """In a sample, the first and the last of a bucket follow each other."""
    for first, last in pairwise(inputs):
        if first.member.bucket is last.member.bucket:
            first.owner.twin = last.owner
            last.owner.twin = last.owner.first = first.owner
            last.owner.stands_for = len(last.member.bucket.places) - 1


def state_table(run: Run, inputs: list[Inputs], which: int, state: Any, extras: Any) -> States:
    """The note on one optimizer's `state`, whose items that are no parameter's are `extras`."""
    note = States(run.loops, state, extras)
    for each in inputs:
        if each.states[which] is not None:
            note.view[each.fields[PARAM_FIELD]] = each.states[which]
    if extras or not run.loops.is_sample:
        shown = {
            id(x.member.bucket.parameters[x.member.offset]): x.fields[PARAM_FIELD] for x in inputs
        }
        keys = [shown.get(id(key), key) for key in list(state)]
        note.view = {key: note.view[key] for key in keys if key in note.view}
    run.shadow.add(note)
    run.shadow.drafts.append(note)
    return note
