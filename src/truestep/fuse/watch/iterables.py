"""Python's functions on containers and iterators, which must keep track of the items' owners."""

import _collections
import bisect
import copy
import functools
import heapq
import itertools
import operator
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from truestep.fuse.errors import BETWEEN_PARAMETERS, COUPLED, IDENTITY, POSITION
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import attributes, calling, items, iteration, lending, operators
from truestep.fuse.watch.handlers import (
    HANDLERS,
    PLAIN_METHODS,
    serves,
    serves_each,
)
from truestep.fuse.watch.loops import Owners, positions, summary
from truestep.fuse.watch.notes import BASES
from truestep.fuse.watch.run import Run
from truestep.torch_internals.recording import group_by_device_and_dtype


@serves(len)
def _len(run: Run, thing: Any) -> int:
    if method := attributes.python_method(run, thing, "__len__"):
        return calling.invoke(run, method, (thing,))
    if isinstance(thing, (*BASES, tuple)):
        return items.length(run, thing)
    if type(thing) in lending.WINDOWS:
        return len(lending.through(run, thing))
    note = run.notes.get(id(thing))
    return run.loops.count(note.owners) if note and note.owners else len(thing)


@serves(range)
def _range(run: Run, *args: Any) -> Any:
    """Any range as long as a list with owners can be taken for that list's positions."""
    loops, plain = run.loops, range(*args)
    owners = loops.counted.get(len(plain)) if (plain.start, plain.step) == (0, 1) else None
    if not owners or loops.turn or not run.surroundings.takes_ranges:
        return plain
    run.surroundings.has_taken_a_range = True
    return run.shadow.fresh(tuple(positions(loops, owners)), owners)


@serves(enumerate)
def _enumerate(run: Run, iterable: Any, start: int = 0) -> Any:
    iterator = iteration.iterate(run, iterable)
    if type(iterator) is not iteration.Walk:
        return run.made_iterator(enumerate(iteration.without_turns(run, iterator), start))
    places = positions(run.loops, iterator.owners)
    if start:
        run.loops.pay(POSITION)
    return iteration.Walk(run, zip(places, iterator.take()), iterator.owners)


@serves(zip)
def _zip(run: Run, *iterables: Any, **options: Any) -> Any:
    iterators = [iteration.iterate(run, each) for each in iterables]
    walks = [each for each in iterators if type(each) is iteration.Walk]
    if not walks:
        plain = [iteration.without_turns(run, each) for each in iterators]
        return run.made_iterator(zip(*plain, **options))
    owners, columns = walks[0].owners, []
    for iterable, iterator in zip(iterables, iterators):
        if type(iterator) is iteration.Walk and iterator.owners == owners:
            columns.append(iterator.take())
        elif type(iterable) is itertools.repeat and operator.length_hint(iterable, -1) < 0:
            columns.append(iterable)
        elif type(iterable) in (list, tuple) and type(iterator) is not iteration.Walk:
            columns.append(values := list(iterator))
            if not items.is_uniform(run, values, owners):
                run.loops.pay(POSITION)
        else:
            run.loops.pay(POSITION)
    if len(set(map(id, walks))) < len(walks):
        run.loops.pay(POSITION)
    return iteration.Walk(run, zip(*columns), owners)


@serves(reversed)
def _reversed(run: Run, thing: Any) -> Any:
    if method := attributes.python_method(run, thing, "__reversed__"):
        return calling.invoke(run, method, (thing,))
    if attributes.python_method(run, thing, "__getitem__"):
        return run.made_iterator(reversed(items.collect_plain(run, thing)))
    if isinstance(thing, (list, tuple)):
        note = run.shadow.note(thing)
        if owners := iteration.owners_of(run, note):
            return iteration.Walk(run, reversed(note.view), owners[::-1])
    return run.made_iterator(reversed(lending.lend(run, thing, deeply=False)))


@serves(next)
def _next(run: Run, iterator: Any, *default: Any) -> Any:
    turn, item = run.loops.turn, next(iteration.advancing(run, iterator), *default)
    if not turn:
        run.loops.leave()
    return item


@serves(map)
def _map(run: Run, function: Any, *iterables: Any, **options: Any) -> Iterator[Any]:
    if len(iterables) == 1:
        rows: Any = ((item,) for item in iteration.iterate(run, iterables[0]))
    else:
        rows = _zip(run, *iterables, **options)
    return run.made_iterator(calling.invoke(run, function, row) for row in rows)


@serves(filter)
def _filter(run: Run, function: Any, iterable: Any) -> Any:
    def holds(item: Any) -> bool:
        return operators.truth(run, calling.invoke(run, function or bool, (item,)))

    return run.made_iterator(item for item in iteration.iterate(run, iterable) if holds(item))


@serves(itertools.starmap)
def _starmap(run: Run, function: Any, rows: Any) -> Any:
    unpacked = (tuple(iteration.unpack(run, row)) for row in iteration.iterate(run, rows))
    return run.made_iterator(calling.invoke(run, function, row) for row in unpacked)


@serves(itertools.groupby)
def _groupby(run: Run, *args: Any, **options: Any) -> Any:
    groups = calling.call_purely(run, itertools.groupby, args, options)
    return run.made_iterator((key, run.made_iterator(group)) for key, group in groups)


@serves(itertools.tee)
def _tee(run: Run, *args: Any) -> tuple[Any, ...]:
    return tuple(map(run.made_iterator, calling.call_purely(run, itertools.tee, args, {})))


def chained(run: Run, iterables: Any) -> Any:
    parts = iteration.iterate(run, iterables)
    return run.made_iterator(item for part in parts for item in iteration.iterate(run, part))


HANDLERS[id(itertools.chain)] = lambda run, *iterables: chained(run, iterables)
PLAIN_METHODS["from_iterable"] = lambda run, _, iterables: chained(run, iterables)


@serves_each(any, all)
def _any_or_all(function: Any, run: Run, iterable: Any) -> bool:
    loops, turn = run.loops, run.loops.turn
    for item in iteration.iterate(run, iterable):
        outcome = operators.truth(run, item)
        if loops.turn != turn:
            loops.log.append(outcome)
        if outcome == (function is any):
            if not turn:
                loops.leave()
            return outcome
    return function is all


@serves_each(set, frozenset, max, min, sum)
def _of_distinct_values(function: Any, run: Run, *args: Any, **options: Any) -> Any:
    """But for a sum, it does not matter how many parameters have each of some plain values."""
    if len(args) == 1 or function is sum:
        values, owners = iteration.collect(run, args[0])
        sources = {each.owner for each in map(run.recorder.symbol_of, values) if each}
        if len(sources) > 1 and function not in (set, frozenset) and "key" not in options:
            run.recorder.stop(BETWEEN_PARAMETERS)
        if owners and function is sum and (weighted := _weighted(run, values, owners)):
            run.loops.log += values
            values, owners = weighted, None
        is_plain = PLAIN.issuperset(map(type, values))
        if owners and ("key" in options or function is sum or not is_plain):
            is_coupled = function is sum and run.recorder.has_branched
            run.loops.pay(COUPLED if is_coupled else POSITION if is_plain else IDENTITY)
        if owners:
            run.loops.log += map(summary, values)
        args = (run.shadow.fresh(values), *args[1:])
    if function in (set, frozenset):
        items.key(run, args)
    if options.get("key") is None:
        return calling.call_purely(run, function, args, options)
    return function(*args, **options | {"key": lending.lend(run, options["key"])})


def _weighted(run: Run, values: list[Any], owners: Owners) -> list[int] | None:
    """Integers with the sum that all parameters would give, if each bucket's two agree."""
    run.loops.require_whole_buckets(owners)
    if not all(type(value) in (int, bool) for value in values):
        return None
    totals: Counter[Any] = Counter()
    for value, owner in zip(values, owners):
        totals[owner] += value
    if any(owner and owner.twin and totals[owner.twin] != totals[owner] for owner in owners):
        return None
    return [total * (owner.stands_for if owner else 1) for owner, total in totals.items()]


@serves(sorted)
def _sorted(run: Run, iterable: Any, **options: Any) -> Any:
    values = items.collect_plain(run, iterable)
    if options.get("key") is None:
        return calling.call_purely(run, sorted, (values,), options)
    return run.shadow.fresh(sorted(values, **options | {"key": lending.lend(run, options["key"])}))


@serves(dict)
def _dict(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    made = run.shadow.fresh({})
    items.call_method(run, made, "update", args, kwargs)
    return made


@serves(defaultdict)
def _defaultdict(run: Run, factory: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return run.shadow.fresh(defaultdict(factory, _dict(run, *args, **kwargs)))


@serves(tuple.__new__)
def _named_tuple(run: Run, kind: type, values: Any = ()) -> Any:
    return tuple.__new__(kind, items.collect_plain(run, values))


@serves(types.SimpleNamespace)
def _namespace(run: Run, /, **kwargs: Any) -> Any:
    return run.shadow.fresh(types.SimpleNamespace(**kwargs))


_HEAPS = (heapq.heappush, heapq.heappop, heapq.heapify, heapq.heapreplace, heapq.heappushpop)


@serves_each(
    *_HEAPS, bisect.insort_left, bisect.insort_right, vars(_collections)["_count_elements"]
)
def _changing_the_first(function: Any, run: Run, thing: Any, *args: Any, **kwargs: Any) -> Any:
    lending.lend(run, thing)
    view = run.shadow.note(thing).write()
    return calling.call_purely(run, functools.partial(function, view), items.key(run, args), kwargs)


@serves(copy.copy)
def _copy(run: Run, thing: Any) -> Any:
    if type(thing) in BASES:
        return items.call_method(run, thing, "copy", (), {})
    if type(thing) in attributes.NATIVE or isinstance(thing, torch.Tensor):
        return calling.call_purely(run, copy.copy, (thing,), {})
    return calling.call_python(run, copy.copy, (thing,), {}, False)


@serves(copy.deepcopy)
def _deepcopy(run: Run, thing: Any, *memo: Any) -> Any:
    if isinstance(thing, torch.Tensor) or type(thing) in PLAIN or type(thing) is Number:
        return copy.deepcopy(thing)
    return calling.call_python(run, copy.deepcopy, (thing, *memo), {}, False)


@serves(group_by_device_and_dtype)
def _grouped(run: Run, lists: Any, with_indices: bool = False) -> Any:
    """torch's own sorts the stand-ins, and each of its lists then gets its owners."""
    columns = [iteration.collect(run, each) for each in iteration.unpack(run, lists)]
    owners, fresh = columns[0][1], run.shadow.fresh
    if any(values and others != owners for values, others in columns):
        run.loops.pay(POSITION)
    places: Any = positions(run.loops, owners) if owners else range(len(columns[0][0]))
    groups = fresh({})
    for key, (parts, rows) in group_by_device_and_dtype([c for c, _ in columns], True).items():
        some = owners and [owners[row] for row in rows]
        own = [fresh(part, some[:] if part and some else None) for part in parts]
        indices = fresh([places[row] for row in rows], some) if with_indices else fresh([])
        groups[key] = fresh(own), indices
    return groups
