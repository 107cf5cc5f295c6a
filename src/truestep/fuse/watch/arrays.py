"""numpy's arrays in the shadow. A write to one from outside goes to a copy of all its memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from truestep.fuse.watch import lending
from truestep.fuse.watch.run import Run

Write = tuple[Any, tuple[Any, ...], dict[str, Any]]

UNCOPIABLE = "it writes to a numpy array in a way that cannot be held back"

_WRITING = {"fill", "put", "sort", "partition", "itemset", "setfield", "resize", "__setitem__"}
_WRITING_FUNCTIONS = {"copyto", "put", "place", "putmask", "fill_diagonal", "put_along_axis", "at"}


class ArrayDraft:
    """The copy is made only when the array is read after a write, so a long history is free."""

    def __init__(self, root: np.ndarray) -> None:
        self.root = root
        self.writes: list[Write] = []  # on the real array and its views
        self.copy: np.ndarray | None = None
        self.done = 0  # how many of the writes the copy has had


def _root(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _moved(array: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The view of `new` that `array` is of `old`."""
    offset = array.ctypes.data - old.ctypes.data
    return np.ndarray(array.shape, array.dtype, new.ravel("K"), offset, array.strides)


def current(run: Run, array: np.ndarray) -> np.ndarray:
    root = _root(array)
    if note := run.notes.get(id(root)):
        note.read()
    if (draft := run.arrays.get(id(root))) is None:
        return array
    if draft.copy is None:
        draft.copy = root.copy("K")
    while draft.done < len(draft.writes):
        function, args, kwargs = draft.writes[draft.done]
        draft.done += 1
        function(*_onto(draft, args), **dict(zip(kwargs, _onto(draft, tuple(kwargs.values())))))
    return _moved(array, root, draft.copy)


def _onto(draft: ArrayDraft, thing: Any) -> Any:
    if type(thing) is tuple:
        return tuple([_onto(draft, each) for each in thing])
    is_own = isinstance(thing, np.ndarray) and _root(thing) is draft.root
    return _moved(thing, draft.root, draft.copy) if is_own else thing  # type: ignore[arg-type]


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
    """The arrays that one of numpy's functions or unbound methods writes to."""
    name, out = function.__name__, kwargs.get("out")
    is_method = getattr(function, "__objclass__", None) is np.ndarray
    found = list(out) if type(out) is tuple else [out]
    if isinstance(function, np.ufunc):
        found += args[function.nin :]
    elif name in (_WRITING if is_method else _WRITING_FUNCTIONS) or kwargs.get("copy") is False:
        found += args[: name in _WRITING | _WRITING_FUNCTIONS or name == "nan_to_num"]
    return [each for each in found if isinstance(each, np.ndarray)]


def call(
    run: Run,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    written: Sequence[np.ndarray] = (),
) -> Any:
    if written and not all(run.shadow.is_fresh(_root(each)) for each in written):
        return _write(run, function, tuple(args), kwargs, written)
    for array in written:
        run.notes[id(_root(array))].write()
    options = {name: lending.lend(run, value) for name, value in kwargs.items()}
    result = lending.noted(run, function(*[lending.lend_to_read(run, x) for x in args], **options))
    if isinstance(result, np.ndarray):
        for draft in run.arrays.values():
            if _root(result) is draft.copy:
                return _moved(result, draft.copy, draft.root)
    return result


def _write(
    run: Run,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: Sequence[np.ndarray],
) -> Any:
    root = _root(written[0])
    is_dense = root.flags.c_contiguous or root.flags.f_contiguous
    is_plain = type(written[0]) is np.ndarray and not root.dtype.hasobject
    if len(written) > 1 or not (root.flags.owndata and is_dense and is_plain):
        run.recorder.stop(UNCOPIABLE)

    def kept(thing: Any) -> Any:
        if isinstance(thing, np.ndarray):
            return thing if _root(thing) is root else current(run, thing).copy()
        return tuple(map(kept, thing)) if type(thing) is tuple else lending.frozen(run, thing)

    write = (function, kept(args), dict(zip(kwargs, kept(tuple(kwargs.values())))))
    draft = run.arrays.setdefault(id(root), ArrayDraft(root))
    draft.writes.append(write)
    run.loops.changed(run.loops.turn)
    run.loops.note_computing()
    if root.size <= 4096 or function.__name__ != "setitem":
        current(run, root)  # so that an error is raised where the step has caused it
    elif np.shape(args[2]) not in ((), np.shape(args[0][args[1]])):
        current(run, root)
    return None if function.__name__ in _WRITING | _WRITING_FUNCTIONS else written[0]


def rows(run: Run, array: np.ndarray) -> Iterator[Any]:
    for index in range(len(array)):
        yield call(run, np.ndarray.__getitem__, (array, index), {})
