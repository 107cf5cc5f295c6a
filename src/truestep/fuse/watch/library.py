"""Python's own functions, where they must know the shadow or numbers from the data."""

import builtins
import functools
import operator
import sys
import types
import weakref
from typing import Any

import torch

from truestep.fuse import numbers
from truestep.fuse.numbers import Number
from truestep.fuse.structure import PLAIN
from truestep.fuse.watch import (
    attributes,
    calling,
    effects,
    items,
    iteration,
    lending,
    natives,
    operators,
)
from truestep.fuse.watch.either import Either
from truestep.fuse.watch.handlers import (
    BY_TYPE,
    HANDLERS,
    PLAIN_METHODS,
    Handler,
    serves,
    serves_each,
)
from truestep.fuse.watch.loops import Position
from truestep.fuse.watch.members import is_hook, python_method
from truestep.fuse.watch.reasons import ADDS_GROUP, CACHED_CHANGED, LOCALS, SENTINEL
from truestep.fuse.watch.run import Run
from truestep.fuse.watch.totals import Pending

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
    while is_hook(frame):
        frame = frame.f_back
    return frame


@serves(locals)
def _locals(run: Run) -> dict[str, Any]:
    run.loops.pay(LOCALS)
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
    operator.getitem: lambda run, thing, index: items.get_item(run, thing, index),
    operator.setitem: lambda run, thing, index, value: items.set_item(run, value, thing, index),
    operator.delitem: lambda run, thing, index: items.delete_item(run, thing, index),
    operator.contains: lambda run, thing, value: items.contains(run, False, value, thing),
    operator.is_: lambda run, left, right: operators.identical(run, False, left, right),
    operator.is_not: lambda run, left, right: operators.identical(run, True, left, right),
}
HANDLERS.update({id(function): handler for function, handler in _SPELLINGS.items()})


def _no_sentinel(run: Run) -> None:
    run.recorder.stop(SENTINEL)


@serves_each(*operators.BINARY.values())
def _operator(function: Any, run: Run, left: Any, right: Any) -> Any:
    return operators.binary(run, function.__name__.rstrip("_"), left, right)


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
        run.recorder.stop(CACHED_CHANGED)
    return effects.outside_call(run, function, args, kwargs, False)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in PLAIN


def _call_method(run: Run, caller: Any, thing: Any) -> Any:
    make, args = caller.__reduce__()
    given = getattr(make, "args", ()) + args
    method = attributes.get_attribute(run, given[0], thing)
    return run.invoke(method, given[1:], getattr(make, "keywords", {}))


def _init(run: Run, thing: Any, *args: Any, **kwargs: Any) -> None:
    """The `__init__` of a Python class's native base."""
    base: Any = next(
        kind for kind in type(thing).__mro__ if not _is_python(vars(kind).get("__init__"))
    )
    if not run.shadow.is_fresh(thing):
        effects.outside_call(run, base.__init__, (thing, *args), kwargs, False)
    elif base is not object:
        lending.call_purely(run, functools.partial(base.__init__, thing), args, kwargs)


def _is_python(member: Any) -> bool:
    return member is None or type(member) is types.FunctionType


BY_TYPE.update(dict.fromkeys([operator.itemgetter, operator.attrgetter], _getter))
BY_TYPE[type(functools.cache(int))] = _cached
BY_TYPE[operator.methodcaller] = _call_method
BY_TYPE[type(functools.cmp_to_key(max))] = lambda run, wrap, thing: wrap(thing)
BY_TYPE[weakref.ref] = lambda run, reference: reference()
BY_TYPE[staticmethod] = lambda run, method, *a, **k: run.invoke(method.__func__, a, k)
PLAIN_METHODS.update(
    __getattribute__=lambda run, *args: attributes.get_plainly(run, *args),
    __setattr__=lambda run, *args: attributes.set_plainly(run, *args),
    __delattr__=lambda run, *args: attributes.set_plainly(run, *args),
    __init__=_init,
    __get__=lambda run, member, thing, kind=None: attributes.bound(run, member, thing, kind, ""),
    __call__=lambda run, thing, *args, **kwargs: (
        calling.instantiate if isinstance(thing, type) else calling.invoke
    )(run, thing, args, kwargs),
)


# Functions that look at nothing but their arguments' types or identities.


@serves_each(
    builtins.__build_class__,
    isinstance,
    issubclass,
    callable,
    super,
    slice,
    types.MethodType,
)
def _directly(function: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@serves(functools.partial)
def _partial(run: Run, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.shadow.fresh(functools.partial(function, *args, **kwargs))


@serves(type)
def _type(run: Run, *args: Any, **kwargs: Any) -> Any:
    kind = type(*args, **kwargs)
    return args[0].__class__ if kind in (Number, Position, Pending, Either) else kind


@serves_each(id, hash, weakref.ref, weakref.proxy, torch.Tensor.__hash__)
def _identity(function: Any, run: Run, thing: Any, *rest: Any) -> Any:
    if function is hash and (method := python_method(run, thing, "__hash__")):
        return run.invoke(method, (thing,))
    if function is hash or not isinstance(thing, (list, set, tuple)) or _has_owner(run, thing):
        items.key(run, thing)
    return function(run.shadow.real(thing), *rest)


def _has_owner(run: Run, thing: Any) -> bool:
    return hasattr(run.notes.get(id(thing)), "owner")


@serves(torch.optim.Optimizer.add_param_group)
def _add_param_group(run: Run, *args: Any, **kwargs: Any) -> None:
    run.recorder.stop(ADDS_GROUP)


# Numbers.


@serves_each(float, int, abs, round, *numbers.MATH)
def _numeric(function: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    if PLAIN.issuperset(map(type, args)):
        return function(*args, **kwargs)
    special = "__float__" if function in numbers.MATH else f"__{function.__name__}__"
    if method := python_method(run, args[0], special):
        if function not in numbers.MATH:
            return run.invoke(method, args, kwargs)
        args = (run.invoke(method, args[:1]), *args[1:])
    if function in (float, int) and len(args) == 1:
        return numbers.convert(function, lending.lend(run, args[0]))
    return lending.call_purely(run, numbers.MATH.get(function, function), args, kwargs)
