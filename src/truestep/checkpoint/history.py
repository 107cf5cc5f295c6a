"""A folder of checkpoints: finding the latest, and keeping the last few."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from truestep.checkpoint import background
from truestep.checkpoint.storage import folder as folders
from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.errors import DamagedCheckpointError, TruestepWarning


def latest(root: str | os.PathLike[str]) -> Path | None:
    """The most recently saved complete checkpoint among `root` and its subfolders, or None.

    A save that never finished is passed over. So is a checkpoint with a damaged manifest or a
    missing or truncated file, with a warning. The data's checksums are left to `ts.load`.
    """
    background.finish()
    root = Path(root)
    if not root.exists():
        return None
    found = [path for path in [root, *root.iterdir()] if folders.holds_checkpoint(path)]
    for path in _newest_first(found):
        try:
            Checkpoint(path).close()
        except DamagedCheckpointError as error:
            warnings.warn(f"Passing over a checkpoint. {error}", TruestepWarning, stacklevel=2)
        else:
            return path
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
            room -= _is_complete(path)
            continue
        try:
            folders.remove(path)
        except OSError as error:
            warnings.warn(f"Could not delete {path}: {error}", TruestepWarning, stacklevel=4)


def _series(path: Path) -> list[str]:
    """The name around its last number. Earlier ones tell runs apart, as in "seed1-step-10"."""
    return re.split(r"[0-9]+(?=[^0-9]*$)", path.name, maxsplit=1)


def _is_complete(path: Path) -> bool:
    try:
        Checkpoint(path).close()
    except DamagedCheckpointError:
        return False
    return True


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    """One whose time cannot be read comes first, so that opening it tells the user why."""
    times = {path: manifest.created(path / manifest.NAME) for path in paths}
    return sorted(times, key=lambda p: (times[p] is None, times[p] or 0, p.name), reverse=True)
