"""Which calls work in place: on a temporary that is finished with, or on the slot they update."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from truestep.backends.foreach.calls import COMMUTATIVE, Call, Calls


class Routine(NamedTuple):
    """A pass, ready to run on a slice."""

    lowered: Calls
    calls: tuple[tuple[Call, tuple[int, ...]], ...]  # each with the values that it is last to need
    copies: tuple[tuple[str, int], ...]  # the stores that no call has made in place
    saved: frozenset[int]  # values of `copies` that lie in a slot which another of them changes


def arrange(
    lowered: Calls, borrowed: Collection[int], writable: Collection[str], in_place: bool
) -> Routine:
    """Order the calls so that a slot is overwritten only after every use of its old value.

    The `borrowed` loads are the slots' own memory, and the others are copies. Calls may overwrite
    the slots in `writable` and, if `in_place`, their temporaries.
    """
    makers = {call.result: call for call in lowered.calls}
    homes = {n: lowered.loads[n] for n in borrowed}  # the slot in which each value lies
    owned = {*makers, *lowered.loads} - homes.keys()
    # For each call between a slot's old and new value: that slot, and the operand that lies in it.
    updates: dict[int, tuple[str, int]] = {}

    def trace_back(n: int, name: str) -> bool:
        if n not in makers or n in updates:
            return homes.get(n) == name
        if (n, name) not in tried:
            tried.add((n, name))
            for operand in _overwritable(makers[n]):
                if trace_back(operand, name):
                    updates[n] = name, operand
                    return True
        return False

    tried: set[tuple[int, str]] = set()
    for name, n in lowered.stores:
        if name in writable:
            trace_back(n, name)

    users = Counter(n for call in lowered.calls for n in set(call.operands))
    users.update(n for _, n in lowered.stores)
    waiting = dict(makers)
    ordered = []
    while waiting:
        ready = (call for call in waiting.values() if waiting.keys().isdisjoint(call.operands))
        unhindered = (
            c for c in ready if c.result not in updates or users[updates[c.result][1]] < 2
        )
        call = waiting.pop((next(unhindered, None) or next(iter(waiting.values()))).result)
        users.subtract(set(call.operands))
        dead = tuple(n for n in set(call.operands) if not users[n])
        spare = [n for n in _overwritable(call) if n in dead and n in owned and in_place]
        name, operand = updates.get(call.result, ("", -1))
        if operand in dead and operand in homes:
            homes[call.result], spare = name, [operand]
            owned.remove(call.result)
        if spare:
            swapped = spare[0] != call.operands[0]
            call = call._replace(operands=call.operands[:: -1 if swapped else 1], in_place=True)
        ordered.append((call, dead))

    copies = tuple((name, n) for name, n in lowered.stores if homes.get(n) != name)
    saved = frozenset(n for _, n in copies if homes.get(n) in dict(copies))
    return Routine(lowered, tuple(ordered), copies, saved)


def _overwritable(call: Call) -> Iterator[int]:
    if call.function:
        yield call.operands[0]
        if call.function in COMMUTATIVE and call.number is None:
            yield call.operands[1]
