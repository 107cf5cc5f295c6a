"""Calls of torch's functions, whose lists of tensors may have owners."""

from collections.abc import Sequence
from typing import Any

import torch

from truestep.fuse.errors import POSITION
from truestep.fuse.recorder import EVERY_OWNER, Keywords
from truestep.fuse.watch import either, iteration, lending
from truestep.fuse.watch.loops import is_uniform
from truestep.fuse.watch.notes import Note
from truestep.fuse.watch.reasons import AS_A_WHOLE, UNLIKE_LISTS
from truestep.fuse.watch.run import Run
from truestep.fuse.watch.totals import real


def torch_call(
    run: Run, function: Any, args: Sequence[Any], kwargs: Keywords, subject: Any = None
) -> Any:
    """The recorder sees it. Lists with owners must all have the same, and so has the result."""
    recorder, operands = run.recorder, (*args, *kwargs.values()) if kwargs else args
    if lending.INERT.issuperset(map(type, operands)) and not recorder.stacks:
        result = function(*args, **kwargs)
        return run.shadow.fresh(result) if type(result) is list else result
    if either.Either in map(type, operands):
        return either.call(function, args, kwargs)
    notes = [_note_of(run, each) for each in (*operands, subject)]
    found = [owners for note in notes if note and (owners := iteration.owners_of(run, note))]
    if not found:
        options = {name: lending.lend(run, value) for name, value in kwargs.items()}
        return lending.noted(run, function(*[lending.lend(run, each) for each in args], **options))
    owners, loops = found[0], run.loops
    if loops.turn or any(other != owners for other in found):
        loops.pay(AS_A_WHOLE if loops.turn else UNLIKE_LISTS)
    loops.require_whole_buckets(owners)
    lent = list(map(real, operands))
    for place, note in enumerate(notes[:-1]):
        plain = note is not None and not note.owners and note.read()
        if plain and not is_uniform(plain, owners):
            loops.pay(POSITION)
        if note is not None and not isinstance(note.view, torch.Tensor):
            lent[place] = type(note.view)(map(real, note.view[: len(owners)]))
    recorder.focus, recorder.listed = EVERY_OWNER, owners
    try:
        result = function(*lent[: len(args)], **dict(zip(kwargs, lent[len(args) :])))
    finally:
        recorder.focus = recorder.listed = None
    for given, passed in zip((*operands, subject), (*lent, subject)):
        if result is passed:
            return given
    is_list = type(result) in (list, tuple) and len(result) == len(owners)
    if is_list or id(result) in recorder.stacks:
        return run.shadow.fresh(result, owners[:])
    if id(result) in recorder.made:  # a total
        recorder.made[id(result)] = None
    elif type(result) not in (torch.dtype, torch.device) and function.__name__ != "dim":
        loops.pay(AS_A_WHOLE)
    return result


def _note_of(run: Run, operand: Any) -> Note | None:
    return (
        run.shadow.note(operand) if type(operand) in (list, tuple) else run.notes.get(id(operand))
    )
