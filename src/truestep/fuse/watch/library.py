"""Python's own functions, where they must know the shadow, the turns, or numbers from the data."""

import _collections
import bisect
import builtins
import copy
import functools
import heapq
import itertools
import logging
import operator
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.fuse import numbers
from truestep.fuse.errors import BETWEEN_PARAMETERS, COUPLED, IDENTITY, POSITION
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import attributes, calling, effects, items, iteration, natives, operators
from truestep.fuse.watch.loops import Position, positions, summary
from truestep.fuse.watch.notes import BASES
from truestep.fuse.watch.run import Run
from truestep.torch_internals.recording import group_by_device_and_dtype

Handler = Callable[..., Any]

HANDLERS: dict[int, Handler] = {}  # by the id of a function; each takes the run first
BY_TYPE: dict[type, Handler] = {}  # by the type of a callable, which each takes second
PLAIN_METHODS: dict[str, Handler] = {}  # those of `object` and `type`, by name


def serves(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


def _each(*functions: Any) -> Callable[[Handler], Handler]:
    """The same for a handler that takes the function before the run."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update({id(each): functools.partial(handler, each) for each in functions})
        return handler

    return register


# Attributes, items and operators.


@serves(getattr)
def _getattr(run: Run, thing: Any, name: str, *default: Any) -> Any:
    try:
        return attributes.get_attribute(run, name, thing)
    except AttributeError:
        if not default:
            raise
    return default[0]


@serves(vars)
def _vars(run: Run, *thing: Any) -> Any:
    return attributes.get_attribute(run, "__dict__", thing[0]) if thing else _locals(run)


def _caller() -> types.FrameType:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("truestep.fuse.watch"):
        frame = frame.f_back
    return frame


@serves(locals)
def _locals(run: Run) -> dict[str, Any]:
    run.loops.pay(POSITION)
    found = {name: value for name, value in _caller().f_locals.items() if name[0] != "."}
    return run.shadow.fresh(found)


@serves(eval)
def _eval(run: Run, source: Any, namespace: Any = None, variables: Any = None) -> Any:
    if namespace is None:
        namespace, variables = _caller().f_globals, variables or _locals(run)
    code = _compiled(source) if isinstance(source, str) else source
    return eval(calling.rewritten_code(run, code), namespace, variables)


@functools.lru_cache(maxsize=256)
def _compiled(expression: str) -> types.CodeType:
    return compile(expression.strip(), "<string>", "eval")


_SPELLINGS: dict[Any, Handler] = {
    globals: lambda run: _caller().f_globals,
    hasattr: lambda run, thing, name: _getattr(run, thing, name, run) is not run,
    setattr: lambda run, thing, name, value: attributes.set_attribute(run, name, value, thing),
    delattr: lambda run, thing, name: attributes.delete_attribute(run, name, thing),
    bool: lambda run, value=False: operators.truth(run, value),
    str: lambda run, *args: str(operators.show(run, *args)) if len(args) == 1 else str(*args),
    repr: lambda run, value: repr(operators.show(run, value)),
    format: lambda run, value, spec="": format(operators.show(run, value), spec),
    iter: lambda run, thing, *end: iteration.iterate(run, thing) if not end else _no_sentinel(run),
    tuple: lambda run, values=(): items.as_tuple(run, values),
    list: lambda run, values=(): run.shadow.fresh(*iteration.collect(run, values)),
    print: lambda run, *args, **kwargs: effects.print_later(run, args, kwargs),
    open: lambda run, *args, **kwargs: effects.open_later(run, args, kwargs),
    operator.getitem: lambda run, thing, index: items.get_item(run, thing, index),
    operator.setitem: lambda run, thing, index, value: items.set_item(run, value, thing, index),
    operator.delitem: lambda run, thing, index: items.delete_item(run, thing, index),
    operator.contains: lambda run, thing, value: items.contains(run, False, value, thing),
    operator.is_: lambda run, left, right: operators.identical(run, False, left, right),
    operator.is_not: lambda run, left, right: operators.identical(run, True, left, right),
}
HANDLERS.update({id(function): handler for function, handler in _SPELLINGS.items()})


def _no_sentinel(run: Run) -> None:
    run.recorder.stop("it calls iter with a sentinel")


def _operator(name: str, run: Run, left: Any, right: Any) -> Any:
    return operators.binary(run, name, left, right)


for _name in ("add sub mul truediv floordiv mod pow or and iadd isub imul itruediv eq ne").split():  # noqa: SIM905
    HANDLERS[id(getattr(operator, f"__{_name}__"))] = functools.partial(_operator, _name)


def _getter(run: Run, getter: Any, thing: Any) -> Any:
    def get(name: Any) -> Any:
        if type(getter) is operator.itemgetter:
            return items.get_item(run, thing, name)
        return functools.reduce(lambda x, part: _getattr(run, x, part), name.split("."), thing)

    found = tuple(map(get, getter.__reduce__()[1]))
    return found if len(found) > 1 else found[0]


def _cached(run: Run, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a call tells whether a cache has the result, so its function cannot be watched."""
    is_plain = all(map(_is_constant, (*args, *kwargs.values())))
    places = natives.outside_names(function, set()) if is_plain else None
    if places is not None and not any(attributes.is_written(run, *each) for each in places):
        return function(*args, **kwargs)
    items.key(run, (*args, *kwargs.values()))
    code = getattr(function.__wrapped__, "__code__", None)
    names = natives.names_in(code) | set(code.co_freevars) if code else set()
    if run.effects.may_perform and not names.isdisjoint(attributes.written_names(run)):
        run.recorder.stop("it calls a cached function that reads what it has changed")
    return effects.outside_call(run, function, args, kwargs, False)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in PLAIN


def _call_method(run: Run, caller: Any, thing: Any) -> Any:
    make, args = caller.__reduce__()
    name, *args = (*getattr(make, "args", ()), *args)
    method = attributes.get_attribute(run, name, thing)
    return calling.invoke(run, method, tuple(args), getattr(make, "keywords", {}))


def _init(run: Run, thing: Any, *args: Any, **kwargs: Any) -> None:
    """Of the native base of a class in Python."""
    base: Any = next(
        kind for kind in type(thing).__mro__ if not _is_python(vars(kind).get("__init__"))
    )
    if not run.shadow.is_fresh(thing):
        effects.outside_call(run, base.__init__, (thing, *args), kwargs, False)
    elif base is not object:
        calling.call_purely(run, functools.partial(base.__init__, thing), args, kwargs)


def _is_python(member: Any) -> bool:
    return member is None or type(member) is types.FunctionType


BY_TYPE.update(dict.fromkeys([operator.itemgetter, operator.attrgetter], _getter))
BY_TYPE[type(functools.cache(int))] = _cached
BY_TYPE[operator.methodcaller] = _call_method
BY_TYPE[weakref.ref] = lambda run, reference: reference()
BY_TYPE[staticmethod] = lambda run, method, *a, **k: calling.invoke(run, method.__func__, a, k)
PLAIN_METHODS.update(
    __getattribute__=lambda run, *args: attributes.get_plainly(run, *args),
    __setattr__=lambda run, *args: attributes.set_plainly(run, *args),
    __delattr__=lambda run, *args: attributes.set_plainly(run, *args),
    __init__=_init,
    __call__=lambda run, thing, *args, **kwargs: (
        calling.instantiate if isinstance(thing, type) else calling.invoke
    )(run, thing, args, kwargs),
)


# Functions that look at nothing but their arguments' types or identities.


@_each(
    builtins.__build_class__,
    isinstance,
    issubclass,
    callable,
    super,
    slice,
    functools.partial,
    types.MethodType,
)
def _directly(function: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@serves(type)
def _type(run: Run, *args: Any, **kwargs: Any) -> Any:
    kind = type(*args, **kwargs)
    return args[0].__class__ if kind in (Number, Position) else kind


@_each(id, hash, weakref.ref, weakref.proxy)
def _identity(function: Any, run: Run, thing: Any, *rest: Any) -> Any:
    if function is hash and (method := attributes.python_method(run, thing, "__hash__")):
        return calling.invoke(run, method, (thing,))
    if function is hash or not isinstance(thing, (list, set, tuple)) or _has_owner(run, thing):
        items.key(run, thing)
    return function(run.shadow.real(thing), *rest)


def _has_owner(run: Run, thing: Any) -> bool:
    return hasattr(run.notes.get(id(thing)), "owner")


# Numbers.


@_each(float, int, abs, round, *numbers.MATH)
def _numeric(function: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    if PLAIN.issuperset(map(type, args)):
        return function(*args, **kwargs)
    special = "__float__" if function in numbers.MATH else f"__{function.__name__}__"
    if method := attributes.python_method(run, args[0], special):
        if function not in numbers.MATH:
            return calling.invoke(run, method, args, kwargs)
        args = (calling.invoke(run, method, args[:1]), *args[1:])
    if function in (float, int) and len(args) == 1:
        return numbers.convert(function, calling.lend(run, args[0]))
    return calling.call_purely(run, numbers.MATH.get(function, function), args, kwargs)


# Containers and iterators.


@serves(len)
def _len(run: Run, thing: Any) -> int:
    if method := attributes.python_method(run, thing, "__len__"):
        return calling.invoke(run, method, (thing,))
    if isinstance(thing, (*BASES, tuple)):
        return items.length(run, thing)
    note = run.notes.get(id(thing))
    return run.loops.count(note.owners) if note and note.owners else len(thing)


@serves(range)
def _range(run: Run, *args: Any) -> Any:
    """Any range as long as a list with owners can be taken for that list's positions."""
    loops, plain = run.loops, range(*args)
    owners = loops.counted.get(len(plain)) if (plain.start, plain.step) == (0, 1) else None
    if not owners or loops.turn:
        return plain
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
    return run.made_iterator(reversed(calling.lend(run, thing, deeply=False)))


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


def chained(run: Run, iterables: Any) -> Any:
    parts = iteration.iterate(run, iterables)
    return run.made_iterator(item for part in parts for item in iteration.iterate(run, part))


HANDLERS[id(itertools.chain)] = lambda run, *iterables: chained(run, iterables)
PLAIN_METHODS["from_iterable"] = lambda run, _, iterables: chained(run, iterables)


@_each(any, all)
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


@_each(set, frozenset, max, min, sum)
def _of_distinct_values(function: Any, run: Run, *args: Any, **options: Any) -> Any:
    """But for a sum, it does not matter how many parameters have each of some plain values."""
    if len(args) == 1 or function is sum:
        values, owners = iteration.collect(run, args[0])
        sources = {each.owner for each in map(run.recorder.symbol_of, values) if each}
        if len(sources) > 1 and function not in (set, frozenset) and "key" not in options:
            run.recorder.stop(BETWEEN_PARAMETERS)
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
    return function(*args, **options | {"key": calling.lend(run, options["key"])})


@serves(sorted)
def _sorted(run: Run, iterable: Any, **options: Any) -> Any:
    values = items.collect_plain(run, iterable)
    if options.get("key") is None:
        return calling.call_purely(run, sorted, (values,), options)
    return run.shadow.fresh(sorted(values, **options | {"key": calling.lend(run, options["key"])}))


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


@_each(*_HEAPS, bisect.insort_left, bisect.insort_right, vars(_collections)["_count_elements"])
def _changing_the_first(function: Any, run: Run, thing: Any, *args: Any, **kwargs: Any) -> Any:
    calling.lend(run, thing)
    view = run.shadow.note(thing).write()
    return calling.call_purely(run, functools.partial(function, view), items.key(run, args), kwargs)


@serves(copy.copy)
def _copy(run: Run, thing: Any) -> Any:
    if type(thing) in BASES:
        return items.call_method(run, thing, "copy", (), {})
    if type(thing) in attributes.NATIVE or isinstance(thing, torch.Tensor):
        return calling.call_purely(run, copy.copy, (thing,), {})
    if method := attributes.python_method(run, thing, "__copy__"):
        return calling.invoke(run, method, (thing,))
    made = run.shadow.fresh(copy.copy(thing))
    if note := attributes.attributes_of(run, thing):
        vars(made).clear()
        vars(made).update(note.read())
    return made


@serves(copy.deepcopy)
def _deepcopy(run: Run, thing: Any, *memo: Any) -> Any:
    if isinstance(thing, torch.Tensor) or type(thing) in PLAIN or type(thing) is Number:
        return copy.deepcopy(thing)
    return calling.call_python(run, copy.deepcopy, (thing, *memo), {}, False)


_LEVELS = ("debug", "info", "warning", "error", "critical")


@_each(*[getattr(logging.Logger, name) for name in _LEVELS])
def _log(function: Any, run: Run, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    if logger.isEnabledFor(getattr(logging, function.__name__.upper())):
        effects.log_later(run, function, (logger, *args), kwargs)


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
