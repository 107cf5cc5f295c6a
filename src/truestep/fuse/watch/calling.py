"""The hooks on calls. Python code is watched in turn, and native code gets what it may see."""

import functools
import inspect
import types
import weakref
from typing import Any

import numpy as np
import torch

from truestep.engine import PLAIN_TYPES
from truestep.fuse.errors import COLLECTIVE, RANDOM
from truestep.fuse.recorder import NO_KEYWORDS, Keywords
from truestep.fuse.watch import (
    arrays,
    attributes,
    effects,
    handlers,
    items,
    iteration,
    lending,
    methods,
    operators,
)
from truestep.fuse.watch.lending import call_purely
from truestep.fuse.watch.members import NATIVE_METHODS, python_method
from truestep.fuse.watch.natives import WITH_RESULT, Sort, sort_of
from truestep.fuse.watch.notes import BASES
from truestep.fuse.watch.reasons import (
    AFTER_OUTPUT,
    CLOCK_IN_LOOP,
    COMPILED,
    EFFECT,
    INNER_HOOKS,
    OURS,
)
from truestep.fuse.watch.rewriting import NOTHING, UnknownInstructionError, rewrite
from truestep.fuse.watch.run import HOOKS, Run, hook
from truestep.fuse.watch.tensors import torch_call
from truestep.torch_internals import recording, step_hooks

_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_MUTABLE_BUILTINS = (bytearray, memoryview)
_IMMUTABLE_TYPE = 1 << 8  # among a class's `__flags__`

# By the id of a code object, for as long as that lives.
_rewritten: dict[int, types.CodeType] = {}


@hook
def call(run: Run, is_unused: bool, keywords: tuple[str, ...], *operands: Any) -> Any:
    if operands[0] is NOTHING:
        function, args = operands[1], operands[2:]
    else:
        function = operands[0]
        args = operands[2:] if len(operands) > 1 and operands[1] is NOTHING else operands[1:]
    if not keywords:
        return invoke(run, function, args, NO_KEYWORDS, is_unused)
    split = len(args) - len(keywords)
    return invoke(run, function, args[:split], dict(zip(keywords, args[split:])), is_unused)


@hook
def call_with_keywords(run: Run, is_unused: bool, *operands: Any) -> Any:
    return call(run, is_unused, operands[-1], *operands[:-1])


@hook
def call_unpacked(run: Run, is_unused: bool, *operands: Any) -> Any:
    function, args, *rest = (each for each in operands if each is not NOTHING)
    if function is zip and (columns := operators.transposed(run, args)) is not None:
        return columns
    kwargs = dict(methods.contents(run, rest[0])) if rest else NO_KEYWORDS
    return invoke(run, function, tuple(iteration.unpack(run, args)), kwargs, is_unused)


@hook
def invoke(
    run: Run,
    function: Any,
    args: tuple[Any, ...],
    kwargs: Keywords = NO_KEYWORDS,
    is_unused: bool = False,
) -> Any:
    """Call something as the step would."""
    kind = type(function)
    if kind is types.BuiltinMethodType and type(function.__self__) in PLAIN_TYPES:
        return torch_call(run, function, args, kwargs, function.__self__)
    if kind is types.MethodType:
        return invoke(run, function.__func__, (function.__self__, *args), kwargs, is_unused)
    if handler := handlers.HANDLERS.get(id(function)):
        return handler(run, *args, **kwargs)
    if kind is types.FunctionType:
        return call_python(run, function, args, kwargs, is_unused)
    if issubclass(kind, _BOUND) or kind in NATIVE_METHODS:
        return _call_builtin(run, function, args, kwargs, is_unused)
    if kind is functools.partial:
        options = function.keywords | kwargs
        return invoke(run, function.func, (*function.args, *args), options, is_unused)
    if method := python_method(run, function, "__call__"):
        return invoke(run, method, (function, *args), kwargs, is_unused)
    if issubclass(kind, type):
        return instantiate(run, function, args, kwargs, is_unused)
    if handler := handlers.BY_TYPE.get(kind):
        return handler(run, function, *args, **kwargs)
    if not callable(function):
        return function(*args, **kwargs)  # raises
    if kind is np.ufunc and function.__name__.endswith("(vectorized)"):
        function = arrays.watched_ufunc(run, function)
    module = "numpy" if kind is np.ufunc else str(getattr(function, "__module__", kind.__module__))
    sort = sort_of(module, str(getattr(function, "__name__", kind.__name__)), False)
    return _call_natively(run, sort, function, args, kwargs, is_unused)


def call_python(run: Run, function: Any, args: Any, kwargs: Keywords, is_unused: bool) -> Any:
    if (inner := recording.without_no_grad(function)) is not None:
        with torch.no_grad():  # nearly every step has it, and it is slow to watch
            return invoke(run, inner, args, kwargs)
    code = function.__code__
    rewritten = _rewritten.get(id(code))
    if rewritten is None:
        if (inner := _unwrapped(run, function, args)) is not None:
            return invoke(run, inner, args, kwargs, is_unused)
        sort = sort_of(str(function.__globals__.get("__name__")), code.co_name, True)
        if sort is not Sort.WATCHED:
            return _call_natively(run, sort, function, args, kwargs, is_unused)
        rewritten = rewritten_code(run, code)
    cells = function.__closure__
    if cells and id(function) not in run.notes:
        run.outside_cells.update(id(cell) for cell in cells if id(cell) not in run.cells)
    watched = types.FunctionType(
        rewritten, function.__globals__, None, function.__defaults__, cells
    )
    watched.__kwdefaults__ = function.__kwdefaults__
    result = watched(*args, **kwargs)
    return run.made_iterator(result) if code.co_flags & inspect.CO_GENERATOR else result


def _unwrapped(run: Run, function: Any, args: Any) -> Any:
    """The function inside a wrapper of torch's or of ours, which has nothing to do in a step."""
    if function.__globals__.get("__name__") == "truestep.shard.gather_on_use":
        return function.__wrapped__
    if inner := step_hooks.without_hook_calls(function):
        if args[0] is not run.optimizer and step_hooks.has_step_hooks(args[0]):
            run.recorder.stop(INNER_HOOKS)
        return inner
    if recording.is_compiled(function):
        run.recorder.stop(COMPILED)
    return recording.kept_from_compiling(function)


def rewritten_code(run: Run, code: types.CodeType) -> types.CodeType:
    if id(code) in _rewritten:
        return _rewritten[id(code)]
    try:
        rewritten = _rewritten[id(code)] = rewrite(code, HOOKS)
    except UnknownInstructionError as error:
        run.recorder.stop(f"{code.co_name} has an instruction that cannot be watched, {error}")
    weakref.finalize(code, _rewritten.pop, id(code), None).atexit = False
    return rewritten


def _call_builtin(run: Run, function: Any, args: Any, kwargs: Keywords, is_unused: bool) -> Any:
    name, is_bound = function.__name__, isinstance(function, _BOUND)
    thing = function.__self__ if is_bound else args[0]
    rest, kind = args if is_bound else args[1:], type(thing)
    if thing is None or issubclass(kind, types.ModuleType):
        module = function.__module__ if is_bound else "builtins"
    elif name in handlers.PLAIN_METHODS:
        return handlers.PLAIN_METHODS[name](run, thing, *rest, **kwargs)
    elif kind in iteration.WINDOWS:
        return call_purely(
            run, getattr(iteration.through(run, thing), name), items.key(run, rest), kwargs
        )
    elif issubclass(kind, BASES):
        return methods.call_method(run, thing, name, rest, kwargs)
    elif issubclass(kind, torch.Tensor):
        if getattr(function, "__objclass__", None) is object:  # whose methods go by the address
            items.key(run, thing)
        return torch_call(run, function, args, kwargs, thing)
    elif issubclass(kind, np.ndarray):
        module, function, args = "numpy", getattr(np.ndarray, name), (thing, *rest)
    elif name in ("__next__", "send", "throw", "close") and hasattr(kind, "__iter__"):
        if not hasattr(kind, "write"):
            iteration.advancing(run, thing)
            return function(*args, **kwargs)
        module = "io"
    elif name in ("__reduce_ex__", "__reduce__", "__getstate__"):
        return attributes.with_changes(run, thing, function(*args))
    elif issubclass(kind, _MUTABLE_BUILTINS) or (
        name == "update" and not run.shadow.is_fresh(thing)
    ):
        module = "buffers"  # so that it counts as an effect; `update` is a hash's
    else:
        if name == "update":
            run.notes[id(thing)].write()
        if issubclass(kind, tuple) and name != "__getnewargs__":
            lending.lend(run, thing), items.key(run, rest)
        bases = (thing if issubclass(kind, type) and hasattr(type(thing), "mro") else kind).__mro__
        owner = next((base for base in bases if name in vars(base)), type)
        module = getattr(function, "__module__", None) or owner.__module__
        if name == "format":  # which can read the attributes of a class
            lending.refuse_changed(
                run, [x for x in (*args, *kwargs.values()) if isinstance(x, type)]
            )
        if name == "fromkeys":
            items.key(run, args[0])
    return _call_natively(run, sort_of(str(module), name, False), function, args, kwargs, is_unused)


def instantiate(run: Run, kind: Any, args: Any, kwargs: Keywords, is_unused: bool = False) -> Any:
    is_python = (
        type(kind.__init__) is types.FunctionType or type(kind.__new__) is types.FunctionType
    )
    is_python = is_python or not (kind.__flags__ & _IMMUTABLE_TYPE or "__new__" in vars(kind))
    sort = sort_of(str(kind.__module__), kind.__name__, is_python)
    if sort is not Sort.WATCHED:
        sort = Sort.PURE if issubclass(kind, BaseException) else sort
        return _call_natively(run, sort, kind, args, kwargs, is_unused)
    if kind.__new__ is object.__new__:
        thing = run.shadow.fresh(object.__new__(kind))
    else:
        thing = invoke(run, kind.__new__, (kind, *args), kwargs)
    if isinstance(thing, kind) and kind.__init__ is not object.__init__:
        invoke(run, kind.__init__, (thing, *args), kwargs)
    return thing


def _call_natively(
    run: Run, sort: Sort, function: Any, args: Any, kwargs: Keywords, is_unused: bool
) -> Any:
    if sort is Sort.DIRECT:
        return function(*args, **kwargs)
    if sort is Sort.TORCH:
        return torch_call(run, function, args, kwargs)
    if sort is Sort.PURE or (sort is Sort.QUERY and not (run.deferred or run.effects.performs)):
        return call_purely(run, function, args, kwargs)
    if sort is Sort.NUMPY:
        return arrays.call(run, function, args, kwargs, arrays.written_by(function, args, kwargs))
    if sort is Sort.CLOCK:
        return _read_clock(run, function, args, kwargs)
    if sort is Sort.RANDOM:
        return _draw(run, function, args, kwargs)
    if sort is Sort.COLLECTIVE:
        run.recorder.stop(f"{COLLECTIVE}, with {function.__name__}")
    if sort is Sort.STEPPER:
        run.recorder.stop(OURS)
    can_wait = sort is Sort.OUTPUT and (is_unused or function.__name__ not in WITH_RESULT)
    reason = AFTER_OUTPUT if sort is Sort.QUERY else EFFECT
    return effects.outside_call(run, function, args, kwargs, can_wait, reason)


def _draw(run: Run, function: Any, args: Any, kwargs: Keywords) -> Any:
    """Draw random numbers, but only from a generator that the step itself has made from a seed."""
    source = getattr(function, "__self__", args[0] if args else None)
    if run.shadow.is_fresh(source) and hasattr(source, function.__name__):
        run.notes[id(source)].write()
        if function.__name__ == "shuffle" or "out" in kwargs:
            run.recorder.stop(RANDOM)
        return call_purely(run, function, args, kwargs)
    is_maker = isinstance(function, type) or function.__name__ == "default_rng"
    if not is_maker or (*args, *kwargs.values(), None)[0] is None:
        run.recorder.stop(RANDOM)
    return run.shadow.fresh(call_purely(run, function, args, kwargs))


def _read_clock(run: Run, function: Any, args: Any, kwargs: Keywords) -> Any:
    """All runs of a step get the same times."""
    if run.loops.turn:
        run.loops.pay(CLOCK_IN_LOOP)
    times = run.effects.times
    run.timed += 1
    if run.timed > len(times):
        times.append(None)
    if times[run.timed - 1] is None or times[run.timed - 1][0] != function:
        times[run.timed - 1] = function, call_purely(run, function, args, kwargs)
    return times[run.timed - 1][1]
