"""Which local variables may carry a value out of one turn of a loop."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from bytecode import Instr, Label, TryBegin, TryEnd


def carried_variables(items: Sequence[Any], ignored: Container[int]) -> set[str]:
    """Those that a loop assigns, and that can be read after its head before they are assigned."""
    after = _successors(items)
    before: list[list[int]] = [[] for _ in items]
    for place, following in enumerate(after):
        for other in following:
            before[other].append(place)
    reads: dict[str, set[int]] = {}
    writes: dict[str, set[int]] = {}
    heads = []
    for place, item in enumerate(items):
        name = item.name if isinstance(item, Instr) and place not in ignored else ""
        if name == "FOR_ITER":
            heads.append(place)
        elif name in ("LOAD_FAST", "LOAD_FAST_CHECK", "STORE_FAST") and type(item.arg) is str:
            (writes if name == "STORE_FAST" else reads).setdefault(item.arg, set()).add(place)
    bodies = {head: _reached([head + 1], after, {head, after[head][-1]}) for head in heads}
    for place, following in enumerate(after):  # a `while` loop can take turns from an iterator
        for head in following:
            if head < place and head + 1 not in heads:
                bodies[head] = _reached([head], after, ()) & _reached([head], before, ())
    carried = set()
    for variable, stores in writes.items():
        if loops := [head for head, body in bodies.items() if not body.isdisjoint(stores)]:
            live = _reached(reads.get(variable, ()), before, stores)
            if not live.isdisjoint(loops):
                carried.add(variable)
    return carried


def _successors(items: Sequence[Any]) -> list[list[int]]:
    """For each place, where the code may go on. A jump's target comes last."""
    labels = {item: place for place, item in enumerate(items) if isinstance(item, Label)}
    after: list[list[int]] = []
    handlers: list[int] = []
    for place, item in enumerate(items):
        if isinstance(item, (TryBegin, TryEnd)):
            handlers = [labels[item.target]] if isinstance(item, TryBegin) else []  # type: ignore[index]
        is_final = place + 1 == len(items) or (isinstance(item, Instr) and item.is_final())
        after.append(handlers + ([] if is_final else [place + 1]))
        if isinstance(item, Instr) and item.has_jump():
            after[-1].append(labels[item.arg])  # type: ignore[index]
    return after


def _reached(starts: Iterable[int], edges: list[list[int]], walls: Container[int]) -> set[int]:
    found, pending = set(), list(starts)
    while pending:
        place = pending.pop()
        if place not in found and place not in walls:
            found.add(place)
            pending += edges[place]
    return found
