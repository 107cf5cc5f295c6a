"""`ts.save`."""

import os
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, overload

from truestep.checkpoint import collective
from truestep.checkpoint.background import PendingSave, finish_pending, start_in_background
from truestep.checkpoint.capture import capture
from truestep.checkpoint.history import check_series, prune
from truestep.checkpoint.naming import Names, Naming
from truestep.checkpoint.run import flatten
from truestep.checkpoint.storage.folder import check_destination
from truestep.checkpoint.storage.writer import Writer
from truestep.torch_internals.profiler import named_range

StrPath = str | os.PathLike[str]


@overload
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    keep: int | None = None,
    per_rank: Collection[str] = (),
    background: Literal[False] = False,
) -> None: ...
@overload
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    keep: int | None = None,
    per_rank: Collection[str] = (),
    background: Literal[True],
) -> PendingSave: ...
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    keep: int | None = None,
    per_rank: Collection[str] = (),
    background: bool = False,
) -> PendingSave | None:
    """Save a run to the folder `path`, atomically and durably, without pickling anything.

    If anything in it is sharded or `per_rank`, all ranks must call this, and each writes its part.

    Args:
        path: The folder. A checkpoint in it is replaced, and other files stay.
        run: Models, optimizers, averages, random generators, anything else with `state_dict()`,
            and plain values, under keys of your choice.
        names: Names for the optimizers' parameters that no model in `run` has: a module, or a
            dict from names to tensors or modules.
        keep: Afterwards, delete all but the last `keep` checkpoints of this series: those beside
            `path` whose names differ from it only in their last number.
        per_rank: The keys of entries that differ from rank to rank, such as a data loader or a
            random generator. Each rank saves its own, and gets it back from `load`.
        background: Return once the tensors have been copied, and write them on a thread.

    Returns:
        With `background`, a handle with `wait()` and `done()`. Otherwise None.
    """
    folder = Path(path).absolute()
    objects = flatten(run)
    own = _per_rank_keys(objects, per_rank)
    rendezvous = collective.rendezvous_for("ts.save", objects, own)
    writer = Writer(rendezvous.rank if rendezvous else 0)
    with rendezvous.reporting_errors() if rendezvous else nullcontext():
        check_series(folder, keep)
        finish_pending()
        check_destination(folder)
        naming = Naming(objects, names)
        entries = {key: capture(key, obj, naming) for key, obj in objects.items()}
        for key, entry in entries.items():
            writer.add(key, entry, per_rank=key in own)
        writer.check()
        if rendezvous:
            common = {key: entry for key, entry in entries.items() if key not in own}
            facts = {"the folder": folder.name, "per_rank": own, "background": background}
            collective.require_same_entries(rendezvous, common, facts)
        if background:
            writer.detach()

    def write() -> None:
        with named_range("truestep::save"), rendezvous or nullcontext():
            if rendezvous:
                collective.write_together(rendezvous, writer, folder)
            else:
                writer.save(folder)
            if keep is not None and not writer.rank:
                prune(folder, keep)

    if not background:
        write()
        return None
    return start_in_background(folder, write)


def _per_rank_keys(objects: Mapping[str, Any], per_rank: Collection[str]) -> list[str]:
    """The key of a container stands for all that `flatten` has found in it."""
    if isinstance(per_rank, str):
        raise TypeError(f"per_rank takes a list of keys, such as [{per_rank!r}]")
    within = {key: [k for k in objects if f"{k}/".startswith(f"{key}/")] for key in per_rank}
    if unknown := [key for key, found in within.items() if not found]:
        raise ValueError(f"per_rank names {unknown}, but the entries to save are {list(objects)}")
    return sorted({key for found in within.values() for key in found})
