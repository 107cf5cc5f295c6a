"""Deleting a checkpoint, or what a killed save has left, while other processes may be saving."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.folder import Commits, holds_checkpoint
from truestep.checkpoint.storage.places import Place, place_of
from truestep.checkpoint.storage.saves import Save, new_id, saves_among, saves_in


def remove(folder: Path | Place) -> None:
    """Delete a checkpoint's own files, the manifest first, and the folder if that empties it."""
    place = place_of(folder)
    if holds_checkpoint(place):
        _remove(place, saves_in(place).values())
        place.remove_if_empty()


def retire(folder: Place, created: int, now: Callable[[], float]) -> None:
    """As `remove`, if it is still the checkpoint of that time and nobody is saving over it.

    A save may yet commit between our look and our deletion. It then finds the marker, and so
    prunes nothing itself: see `is_being_retired`.
    """
    with new_id() as own, suppress(FileNotFoundError):  # Another process has been quicker.
        marker, commits = folder / f"truestep-{own}.deleting", Commits(folder)
        marker.upload(b"")
        try:
            commits.look()
            saves = [s for s in saves_in(folder).values() if not s.deleting or s.is_over(now)]
            is_idle = all(commits.has_finished(save) or save.is_over(now) for save in saves)
            if is_idle and manifest.created(manifest.head(folder / manifest.NAME)) == created:
                _remove(folder, saves)
        finally:
            marker.unlink()
    folder.remove_if_empty()


def is_being_retired(folder: Place) -> bool:
    return any(save.deleting for save in saves_in(folder).values())


def remove_remains(folder: Place, now: Callable[[], float]) -> None:
    """Delete what killed saves and killed deletions have left in a folder without a manifest."""
    over = [save for save in saves_in(folder).values() if save.is_over(now)]
    for save in over:
        save.take_draft()
    # Only now does the lack of a manifest prove that none of them has committed.
    if over and manifest.NAME not in (children := folder.children()):
        for save in saves_among(children).values():
            if any(save.id == dead.id and bool(save.copy) == bool(dead.copy) for dead in over):
                save.delete()
        folder.remove_if_empty()


def _remove(folder: Place, saves: Collection[Save]) -> None:
    (folder / manifest.NAME).unlink()
    for save in saves:
        save.delete()
