"""Python's functions on containers and iterators, which must keep track of the items' owners."""

import _collections
import bisect
import copy
import functools
import heapq
import itertools
import math
import operator
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from truestep.fuse import numbers
from truestep.fuse.errors import POSITION, NeedsValues
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import calling, either, items, iteration, lending, methods, operators
from truestep.fuse.watch.handlers import (
    HANDLERS,
    PLAIN_METHODS,
    serves,
    serves_each,
)
from truestep.fuse.watch.ledger import COUNTABLE, NUMBERS
from truestep.fuse.watch.loops import Owners, is_uniform, positions, summary
from truestep.fuse.watch.members import NATIVE, python_method
from truestep.fuse.watch.notes import BASES
from truestep.fuse.watch.reasons import (
    AS_A_WHOLE,
    COUNTS_GENERATOR,
    INTERLEAVED,
    OTHER_START,
    UNLIKE_LISTS,
    WHICH_EXTREME,
)
from truestep.fuse.watch.run import Run
from truestep.fuse.watch.totals import UNSET, Link, Pending, real
from truestep.torch_internals.recording import group_by_device_and_dtype


@serves(len)
def _len(run: Run, thing: Any) -> int:
    if method := python_method(run, thing, "__len__"):
        return run.invoke(method, (thing,))
    if isinstance(thing, (*BASES, tuple)):
        return items.length(run, thing)
    if type(thing) in iteration.WINDOWS:
        return len(iteration.through(run, thing))
    owners = items.stack_owners(run, thing)
    return run.loops.count(owners) if owners else len(thing)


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
        plain = iteration.without_turns(run, iterator, COUNTS_GENERATOR.naming("enumerate"))
        return run.made_iterator(enumerate(plain, start))
    places = positions(run.loops, iterator.owners)
    if start:
        run.loops.pay(OTHER_START)
    return iteration.Walk(run, zip(places, iterator.take()), iterator.owners)


@serves(zip)
def _zip(run: Run, *iterables: Any, **options: Any) -> Any:
    iterators = [iteration.iterate(run, each) for each in iterables]
    walks = [each for each in iterators if type(each) is iteration.Walk]
    if not walks:
        plain = [
            iteration.without_turns(run, each, COUNTS_GENERATOR.naming("zip")) for each in iterators
        ]
        return run.made_iterator(zip(*plain, **options))
    owners, columns = walks[0].owners, []
    for iterable, iterator in zip(iterables, iterators):
        if type(iterator) is iteration.Walk and iterator.owners == owners:
            columns.append(iterator.take())
        elif type(iterable) is itertools.repeat and operator.length_hint(iterable, -1) < 0:
            columns.append(iterable)
        elif type(iterable) in (list, tuple) and type(iterator) is not iteration.Walk:
            columns.append(values := list(iterator))
            if not is_uniform(values, owners):
                run.loops.pay(POSITION)
        else:
            run.loops.pay(UNLIKE_LISTS)
    if len(set(map(id, walks))) < len(walks):
        run.loops.pay(INTERLEAVED)
    return iteration.Walk(run, zip(*columns), owners)


@serves(reversed)
def _reversed(run: Run, thing: Any) -> Any:
    if method := python_method(run, thing, "__reversed__"):
        return run.invoke(method, (thing,))
    if python_method(run, thing, "__getitem__"):
        return run.made_iterator(reversed(iteration.collect_plain(run, thing)))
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
    return run.made_iterator(run.invoke(function, row) for row in rows)


@serves(filter)
def _filter(run: Run, function: Any, iterable: Any) -> Any:
    def holds(item: Any) -> bool:
        return operators.truth(run, run.invoke(function or bool, (item,)))

    return run.made_iterator(item for item in iteration.iterate(run, iterable) if holds(item))


@serves(itertools.starmap)
def _starmap(run: Run, function: Any, rows: Any) -> Any:
    unpacked = (tuple(iteration.unpack(run, row)) for row in iteration.iterate(run, rows))
    return run.made_iterator(run.invoke(function, row) for row in unpacked)


@serves(itertools.groupby)
def _groupby(run: Run, *args: Any, **options: Any) -> Any:
    groups = lending.call_purely(run, itertools.groupby, args, options)
    return run.made_iterator((key, run.made_iterator(group)) for key, group in groups)


@serves(itertools.tee)
def _tee(run: Run, *args: Any) -> tuple[Any, ...]:
    return tuple(map(run.made_iterator, lending.call_purely(run, itertools.tee, args, {})))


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


@serves_each(set, frozenset)
def _set(function: Any, run: Run, values: Any = ()) -> Any:
    values, owners = iteration.collect(run, values)
    members = _distinct(run, items.key(run, run.shadow.fresh(values)), owners)
    return lending.call_purely(run, function, (members,), {})


def _distinct(run: Run, values: list[Any], owners: Owners | None) -> list[Any]:
    """The items, where it does not matter how many parameters have each of some plain values."""
    if owners:
        if not PLAIN.issuperset(map(type, values)):
            run.loops.pay(AS_A_WHOLE)
        run.loops.log += map(summary, values)
    return run.shadow.fresh(values)


@serves_each(max, min)
def _extreme(function: Any, run: Run, *args: Any, **options: Any) -> Any:
    if PLAIN.issuperset(map(type, (*args, *options.values()))):
        return function(*args, **options)
    recorder, ledger, key = run.recorder, run.ledger, options.get("key")
    if len(args) == 1:
        things, owners = iteration.collect(run, args[0])
        if key is None and _are_numbers(run, things) and ledger.is_over_parameters(things, owners):
            link = None
            for item in ledger.items_of(things, owners):
                link = Link(function.__name__, link or UNSET, item, None, 0)
            assert link is not None
            is_number = COUNTABLE.issuperset(map(type, things))
            if not is_number and not COUNTABLE.isdisjoint(map(type, things)):
                recorder.stop(WHICH_EXTREME, NeedsValues)
            return ledger.number(link) if is_number else recorder.extreme(link, things)
        if owners and key is not None:
            run.loops.pay(AS_A_WHOLE)
        args = (_distinct(run, things, owners),)
    elif not options and _are_numbers(run, args) and not recorder.is_measuring:
        return functools.reduce(functools.partial(_extreme_of_two, function, run), args)
    if key is None:
        return lending.call_purely(run, function, args, options)
    return function(*args, **options | {"key": lending.lend(run, key)})


def _are_numbers(run: Run, things: Any) -> bool:
    return all(type(each) is Pending or run.recorder.is_single(each) for each in things)


def _extreme_of_two(function: Any, run: Run, left: Any, right: Any) -> Any:
    ledger, name, pair = run.ledger, function.__name__, (left, right)
    if (place := ledger.find_total(name, left, right)) is not None:
        link = ledger.add(f"swapped {name}" if place else name, pair[place], pair[1 - place])
        is_number = COUNTABLE.issuperset(map(type, pair))
        return ledger.number(link) if is_number else run.recorder.extreme(link, pair)
    left, right = real(left), real(right)
    if Number in (type(left), type(right)) and left.__class__ is right.__class__ is float:
        return numbers.extreme(name, left, right)
    return either.extreme(run, function, left, right)


@serves(sum)
def _sum(run: Run, iterable: Any, /, start: Any = 0) -> Any:
    ledger, (things, owners) = run.ledger, iteration.collect(run, iterable)
    if owners and NUMBERS.issuperset(map(type, things)):
        things, owners = ledger.expanded(ledger.items_of(things, owners)), None
    elif _are_numbers(run, (start, *things)) and ledger.is_over_parameters(things, owners):
        return run.recorder.sum_of(
            real(start), [*map(real, things)], ledger.items_of(things, owners)
        )
    return lending.call_purely(run, sum, (run.shadow.fresh(things, owners), start), {})


@serves(math.fsum)
def _fsum(run: Run, iterable: Any) -> Any:
    return lending.call_purely(
        run, math.fsum, (run.shadow.fresh(*iteration.collect(run, iterable)),), {}
    )


@serves(sorted)
def _sorted(run: Run, iterable: Any, **options: Any) -> Any:
    if options.get("key") is None:
        values = run.shadow.fresh(*iteration.collect(run, iterable))
        return lending.call_purely(run, sorted, (values,), options)
    values = iteration.collect_plain(run, iterable)
    return run.shadow.fresh(sorted(values, **options | {"key": lending.lend(run, options["key"])}))


@serves(dict)
def _dict(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    made = run.shadow.fresh({})
    methods.call_method(run, made, "update", args, kwargs)
    return made


@serves(defaultdict)
def _defaultdict(run: Run, factory: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return run.shadow.fresh(defaultdict(factory, _dict(run, *args, **kwargs)))


@serves(tuple.__new__)
def _named_tuple(run: Run, kind: type, values: Any = ()) -> Any:
    return tuple.__new__(kind, iteration.collect_plain(run, values))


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
    return lending.call_purely(run, functools.partial(function, view), items.key(run, args), kwargs)


@serves(copy.copy)
def _copy(run: Run, thing: Any) -> Any:
    if type(thing) in BASES:
        return methods.call_method(run, thing, "copy", (), {})
    if type(thing) in NATIVE or isinstance(thing, torch.Tensor):
        return lending.call_purely(run, copy.copy, (thing,), {})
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
        run.loops.pay(UNLIKE_LISTS)
    places: Any = positions(run.loops, owners) if owners else range(len(columns[0][0]))
    groups = fresh({})
    for key, (parts, rows) in group_by_device_and_dtype([c for c, _ in columns], True).items():
        some = owners and [owners[row] for row in rows]
        own = [fresh(part, some[:] if part and some else None) for part in parts]
        indices = fresh([places[row] for row in rows], some) if with_indices else fresh([])
        groups[key] = fresh(own), indices
    return groups
