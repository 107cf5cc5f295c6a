"""numpy's arrays in the shadow. A write to one from outside goes to a copy of all its memory."""

import gc
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.fuse.watch import lending
from truestep.fuse.watch.array_drafts import ArrayDraft, moved, root_of
from truestep.fuse.watch.handlers import serves
from truestep.fuse.watch.reasons import UNCOPIABLE
from truestep.fuse.watch.run import Run

_VECTORIZE_OPTIONS = ("otypes", "excluded", "cache", "signature")
_WRITING = {"fill", "put", "sort", "partition", "itemset", "setfield", "resize", "__setitem__"}
_WRITING_FUNCTIONS = {"copyto", "put", "place", "putmask", "fill_diagonal", "put_along_axis", "at"}


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
    """The arrays that one of numpy's functions or unbound methods writes to."""
    name, out = function.__name__, kwargs.get("out")
    is_method = getattr(function, "__objclass__", None) is np.ndarray
    found = list(out) if type(out) is tuple else [out]
    is_writer = name in (_WRITING if is_method else _WRITING_FUNCTIONS)
    if isinstance(function, np.ufunc):
        found += args[function.nin :]
    elif is_writer or (name == "nan_to_num" and kwargs.get("copy") is False):
        found += args[:1] or [kwargs.get(key) for key in ("dst", "a", "arr", "x")]
    elif np.ndarray in map(type, args[1:]) and (place := _place_of_out(function)) is not None:
        found += args[place : place + 1]
    return [each for each in found if isinstance(each, np.ndarray)]


def _place_of_out(function: Any) -> int | None:
    """Among the arguments, for a call such as `np.clip(a, 0, 1, a)`."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return None
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names.index("out") if "out" in names else None


def call(
    run: Run,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    written: Sequence[np.ndarray] = (),
) -> Any:
    if written and not all(run.shadow.is_fresh(root_of(each)) for each in written):
        return _write(run, function, tuple(args), kwargs, written)
    for array in written:
        run.notes[id(root_of(array))].write()
    result = lending.call_purely(run, function, args, kwargs)
    if isinstance(result, np.ndarray):
        for draft in run.arrays.values():
            if root_of(result) is draft.copy:
                return moved(result, draft.copy, draft.root)
    return result


def _write(
    run: Run,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: Sequence[np.ndarray],
) -> Any:
    root = root_of(written[0])
    is_dense = root.flags.c_contiguous or root.flags.f_contiguous
    is_plain = type(written[0]) is np.ndarray and not root.dtype.hasobject
    if len(written) > 1 or not (root.flags.owndata and is_dense and is_plain):
        run.recorder.stop(UNCOPIABLE)

    def kept(thing: Any) -> Any:
        if isinstance(thing, np.ndarray):
            return thing if root_of(thing) is root else lending.current_array(run, thing).copy()
        return tuple(map(kept, thing)) if type(thing) is tuple else lending.frozen(run, thing)

    write = (function, kept(args), dict(zip(kwargs, kept(tuple(kwargs.values())))))
    draft = run.arrays.setdefault(id(root), ArrayDraft(root))
    draft.writes.append(write)
    run.loops.changed(run.loops.turn)
    run.loops.note_computing()
    if root.size <= 4096 or function.__name__ != "setitem":
        lending.current_array(run, root)  # so that an error is raised where the step has caused it
    elif np.shape(args[2]) not in ((), np.shape(args[0][args[1]])):
        lending.current_array(run, root)
    return None if function.__name__ in _WRITING | _WRITING_FUNCTIONS else written[0]


@serves(np.vectorize.__call__)
def _call_vectorized(run: Run, vectorized: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a copy whose Python function is watched. The original may have cached a ufunc."""
    options = {name: getattr(vectorized, name) for name in _VECTORIZE_OPTIONS}
    inner = lending.Lent(run, vectorized.pyfunc)
    watched = np.vectorize(lambda *a, **k: inner(*a, **k), **options)
    return call(run, watched, args, kwargs)


def watched_ufunc(run: Run, ufunc: np.ufunc) -> np.ufunc:
    """The same for what `np.frompyfunc` has made."""
    inner = lending.Lent(run, next(filter(callable, gc.get_referents(ufunc))))
    return np.frompyfunc(inner, ufunc.nin, ufunc.nout)
