"""`ts.save`."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any, Literal, overload

from truestep import signals
from truestep.checkpoint import collective, moment, replicas
from truestep.checkpoint.background import PendingSave, finish_pending, start_in_background
from truestep.checkpoint.capture import capture
from truestep.checkpoint.history import check_series, prune, time_to_follow
from truestep.checkpoint.naming import Names, Naming
from truestep.checkpoint.run import flatten
from truestep.checkpoint.storage.folder import check_destination
from truestep.checkpoint.storage.places import StrPath, place_of
from truestep.checkpoint.storage.writer import Writer
from truestep.torch_internals.profiler import named_range


@overload
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    trainable_only: bool = False,
    keep: int | None = None,
    per_rank: Collection[str] = (),
    background: Literal[False] = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None: ...
@overload
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    trainable_only: bool = False,
    keep: int | None = None,
    per_rank: Collection[str] = (),
    background: Literal[True],
    storage_options: Mapping[str, Any] | None = None,
) -> PendingSave: ...
def save(
    path: StrPath,
    run: Mapping[str, Any],
    *,
    names: Names | None = None,
    trainable_only: bool = False,
    keep: int | None = None,
    per_rank: Collection[str] = (),
    background: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> PendingSave | None:
    """Save a run to the folder `path`, atomically and durably, without pickling anything.

    If anything in it is sharded or `per_rank`, all ranks must call this, and each writes its part.

    Args:
        path: The folder, or an fsspec URL. A checkpoint in it is replaced, and other files stay.
        run: Models, optimizers, averages, random generators, anything else with `state_dict()`,
            and plain values, under keys of your choice.
        names: Names for the optimizers' parameters that no model in `run` has: a module, or a
            dict from names to tensors or modules.
        trainable_only: Leave out the parameters that need no gradient. Each gets a fingerprint,
            so that `load` refuses a model in which it has other values.
        keep: Afterwards, delete all but the last `keep` checkpoints of this series: those beside
            `path` whose names differ from it only in their last number.
        per_rank: The keys of entries that differ from rank to rank, such as a data loader or a
            random generator. Each rank saves its own, and gets it back from `load`.
        background: Return once the tensors have been copied, and write them on a thread.
        storage_options: Arguments for the URL's file system, such as credentials.

    Returns:
        With `background`, a handle with `wait()` and `done()`. Otherwise None.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> run = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        >>> for step in (10, 20, 30):
        ...     ts.save(f"runs/step-{step}", run | {"step": step}, keep=2)
        >>> ts.load(ts.latest("runs"), run)["step"]
        30
    """
    folder = place_of(path, storage_options).absolute()
    objects = flatten(run)
    own = _per_rank_keys(objects, per_rank)
    place = moment.place_of_signal()
    # A handler that saves waits for this save, so the later of the two is the one that stays.
    with signals.held():
        moment.require_whole(objects)  # before the ranks meet, for one of them may be dead
        rendezvous = collective.rendezvous_for("ts.save", objects, own)
        writer = Writer(rendezvous.rank if rendezvous else 0)
        with rendezvous.reporting_errors() if rendezvous else nullcontext():
            check_series(folder, keep)
            finish_pending()
            if not writer.rank:  # Another rank's client would remember that there is no folder.
                check_destination(folder)
            naming = Naming(objects, names)
            entries = {k: capture(k, obj, naming, trainable_only) for k, obj in objects.items()}
            for key, entry in entries.items():
                writer.add(key, entry, per_rank=key in own)
            writer.check()
            common = {key: entry for key, entry in entries.items() if key not in own}
            if rendezvous:
                facts = {"the folder": folder.name, "per_rank": own, "background": background}
                collective.require_same_entries(rendezvous, common, facts)
                moment.require_same_step(rendezvous, {key: objects[key] for key in common}, place)
            check = replicas.require_alike(rendezvous, folder, writer, common, objects)
            if background:
                writer.detach()

        def write() -> None:
            with named_range("truestep::save"), rendezvous or nullcontext():
                after = 0 if writer.rank else time_to_follow(folder)
                if rendezvous:
                    collective.write_together(rendezvous, writer, folder, after, check)
                else:
                    writer.save(folder, after=after, check=check)
                if keep is not None and not writer.rank:
                    prune(folder, keep)

        if background:
            return start_in_background(folder, write)
        write()
    return None


def _per_rank_keys(objects: Mapping[str, Any], per_rank: Collection[str]) -> list[str]:
    """The key of a container stands for all that `flatten` has found in it."""
    if isinstance(per_rank, str):
        raise TypeError(f"per_rank takes a list of keys, such as [{per_rank!r}]")
    within = {key: [k for k in objects if f"{k}/".startswith(f"{key}/")] for key in per_rank}
    if unknown := [key for key, found in within.items() if not found]:
        raise ValueError(f"per_rank names {unknown}, but the entries to save are {list(objects)}")
    return sorted({key for found in within.values() for key in found})
