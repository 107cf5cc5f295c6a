"""A folder of checkpoints: finding the latest, and keeping the last few."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from truestep.checkpoint.background import finish_pending
from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.folder import holds_checkpoint, remove
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.errors import DamagedCheckpointError, warn


def latest(root: str | os.PathLike[str]) -> Path | None:
    """The most recently saved complete checkpoint among `root` and its subfolders, or None.

    A save that never finished is passed over. So is a checkpoint with a damaged manifest or a
    missing or truncated file, with a warning. The data's checksums are left to `ts.load`.
    """
    finish_pending()
    root = Path(root)
    if not root.exists():
        return None
    found = [path for path in [root, *root.iterdir()] if holds_checkpoint(path)]
    for path in _newest_first(found):
        if (damage := _damage(path)) is None:
            return path
        warn(f"Passing over a checkpoint. {damage}")
    return None


def check_series(folder: Path, keep: int | None) -> None:
    if keep is None:
        return
    if not isinstance(keep, int) or isinstance(keep, bool) or keep < 1:
        raise ValueError(f"keep must be an integer of at least 1, but got {keep!r}")
    if keep > 1 and _series(folder) == [folder.name]:
        raise ValueError(
            f"keep={keep} needs a folder for each save, but {folder.name!r} has no number in it; "
            'save to a path such as f"step-{step}"'
        )


def prune(saved: Path, keep: int) -> None:
    """Delete the oldest checkpoints in the series of the one just saved. Only whole ones count."""
    others = [
        path
        for path in saved.parent.iterdir()
        if _series(path) == _series(saved) and path != saved and not path.is_symlink()
    ]
    room = keep - 1
    for path in _newest_first(p for p in others if manifest.created(p / manifest.NAME) is not None):
        if room:
            room -= _damage(path) is None
            continue
        try:
            remove(path)
        except OSError as error:
            message = f"keep={keep} could not delete {path}: {error}. Delete it by hand."
            warn(message)


def _series(path: Path) -> list[str]:
    """The name around its last number. Earlier ones tell runs apart, as in "seed1-step-10"."""
    return re.split(r"[0-9]+(?=[^0-9]*$)", path.name, maxsplit=1)


def _damage(path: Path) -> DamagedCheckpointError | None:
    """What is wrong with a checkpoint, as far as its manifest and the sizes of its files tell."""
    try:
        Checkpoint(path).close()
    except DamagedCheckpointError as error:
        return error
    return None


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    """One whose time cannot be read comes first, so that opening it tells the user why."""
    times = {path: manifest.created(path / manifest.NAME) for path in paths}
    return sorted(times, key=lambda p: (times[p] is None, times[p] or 0, p.name), reverse=True)
