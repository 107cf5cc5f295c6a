"""`ts.save`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

from truestep.checkpoint import background as backgrounds
from truestep.checkpoint.background import PendingSave
from truestep.checkpoint.capture import capture
from truestep.checkpoint.history import check_series, prune
from truestep.checkpoint.naming import Names, Naming
from truestep.checkpoint.run import flatten
from truestep.checkpoint.storage.folder import check_destination
from truestep.checkpoint.storage.writer import Part

StrPath = str | os.PathLike[str]


@overload
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    keep: int | None = None,
    background: Literal[False] = False,
) -> None: ...
@overload
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    keep: int | None = None,
    background: Literal[True],
) -> PendingSave: ...
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    keep: int | None = None,
    background: bool = False,
) -> PendingSave | None:
    """Save a run to the folder `path`, atomically and durably, without pickling anything.

    Args:
        path: The folder. A checkpoint in it is replaced, and other files stay.
        run: Models, optimizers, averages, random generators, anything else with `state_dict()`,
            and plain values, under keys of your choice.
        names: Names for the optimizers' parameters that no model in `run` has: a module, or a
            dict from names to tensors or modules.
        keep: Afterwards, delete all but the last `keep` checkpoints of this series: those beside
            `path` whose names differ from it only in their last number.
        background: Return once the tensors have been copied, and write them on a thread.

    Returns:
        With `background`, a handle with `wait()` and `done()`. Otherwise None.
    """
    folder = Path(path).absolute()
    things = flatten(run)
    check_series(folder, keep)
    backgrounds.finish()
    check_destination(folder)

    naming = Naming(things, names)
    part = Part()
    for key, thing in things.items():
        part.add(key, capture(key, thing, naming))
    part.check()

    def write() -> None:
        part.save(folder)
        if keep is not None:
            prune(folder, keep)

    if not background:
        write()
        return None
    part.detach()
    return backgrounds.start(folder, write)
