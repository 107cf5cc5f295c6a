"""A folder of checkpoints: finding the latest, and keeping the last few.

Other processes may be saving and pruning in it all the while.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from truestep.checkpoint.background import finish_pending
from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.disk import reading
from truestep.checkpoint.storage.folder import holds_checkpoint
from truestep.checkpoint.storage.places import Local, Place, StrPath, place_of
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.removal import is_being_retired, remove_remains, retire
from truestep.checkpoint.storage.saves import saves_in
from truestep.checkpoint.storage.threads import run_all
from truestep.errors import DamagedCheckpointError, TruestepError, warn

_SCANS = 100


def latest(root: StrPath, *, storage_options: Mapping[str, Any] | None = None) -> Path | str | None:
    """The most recently saved complete checkpoint among `root` and its subfolders, or None.

    A save that never finished is skipped. So is a checkpoint with a damaged manifest or a missing
    or truncated file, with a warning. A checkpoint that may be whole, but cannot be read just now,
    is an error. The data's checksums are verified later, by `ts.load`.

    Args:
        root: A folder, or an fsspec URL. For a URL the answer is one too, as a string.
        storage_options: Arguments for the URL's file system, such as credentials.

    Example:
        >>> ts.latest("runs") is None
        True
        >>> ts.save("runs/step-10", {"step": 10})
        >>> ts.latest("runs").name
        'step-10'
    """
    place = place_of(root, storage_options)
    finish_pending()
    before = None
    for _ in range(_SCANS):
        with reading(place):
            folders = _survey([place, *place.children().values()])
            best, complaints = _choose(folders)
            # Another process may save or prune while we list the folder, so list it again to see.
            doubts = [
                (folder.place.name, folder.created, folder.saves)
                for folder in folders[1:]
                if folder.created is None and not (best and _are_in_series(folder.place, best))
            ]
            seen = doubts, complaints, None if best else sorted(place.children())
        if seen == before or (best and not doubts and not complaints):
            break
        before = seen
    for complaint in complaints:
        warn(complaint)
    return None if best is None else best.for_caller()


@dataclass
class _Folder:
    """What a quick look shows of a folder, without opening its checkpoint."""

    place: Place
    is_checkpoint: bool = False
    created: int | None = None
    has_manifest: bool = False
    saves: Collection[str] = ()  # the ids of unfinished saves, if it holds no checkpoint
    error: Exception | None = None


def _survey(places: list[Place]) -> list[_Folder]:
    def look(folder: _Folder) -> None:
        place, file = folder.place, folder.place / manifest.NAME
        try:
            if place.is_file():
                folder.created = 0  # A plain file cannot be a checkpoint.
                folder.has_manifest = place.is_dangling()  # Its disk may not be mounted.
                return
            folder.has_manifest = file.exists()
            folder.created = manifest.created(manifest.head(file)) if folder.has_manifest else None
            folder.is_checkpoint = folder.created is not None or holds_checkpoint(place)
            if not folder.is_checkpoint:
                folder.saves = sorted(saves_in(place))
        except (OSError, TruestepError) as error:
            folder.error = error

    folders = [_Folder(place) for place in places]
    run_all(look, folders, places[0].requests if places else 1)
    return folders


def _choose(folders: list[_Folder]) -> tuple[Place | None, list[str]]:
    """The newest complete checkpoint, and a warning for each skipped one that may be newer.

    The first folder is the root, and the others lie in it.
    """
    passed_over = [(f, "") for f in folders if f.error or (f.has_manifest and not f.is_checkpoint)]
    whole: dict[tuple[int, str], Place] = {}
    for folder in _newest_first([f for f in folders if f.is_checkpoint and not f.error]):
        if folder.created is not None and whole and max(whole)[0] > folder.created:
            break
        try:
            with Checkpoint(folder.place) as checkpoint:
                whole[checkpoint.created or 0, folder.place.name] = folder.place
        except DamagedCheckpointError as error:
            passed_over.append((folder, f"Passing over a checkpoint. {error}"))
    best = whole[max(whole)] if whole else None
    complaints = []
    for folder, complaint in passed_over:
        place = folder.place
        if folder.error and not (best and _is_older(place, best)):
            if folder.has_manifest or folder is folders[0] or not _is_forbidden(folder.error):
                with reading(place):
                    raise folder.error
            complaint = f"Passing over {place}, which may hold a later checkpoint: no permission."
        elif not complaint and not folder.error and best and _are_in_series(place, best):
            complaint = f"Passing over {place}: it has no {manifest.NAME} that truestep can read."
        complaints += [complaint] if complaint else []
    return best, complaints


def _is_forbidden(error: BaseException) -> bool:
    return isinstance(error.__cause__ or error, PermissionError)


def _is_older(folder: Place, other: Place) -> bool:
    """Whether nothing has been committed in a folder since the other's manifest was written."""
    times = []
    for place in (folder, folder / manifest.NAME):
        with suppress(OSError):
            times.append(place.modified())
    with suppress(OSError):
        # Whole seconds: the times of a file and of its folder need not have the same precision.
        return bool(times) and max(times) + 2 < (other / manifest.NAME).modified()
    return False


def check_series(folder: Place, keep: int | None) -> None:
    if keep is None:
        return
    if not isinstance(keep, int) or isinstance(keep, bool) or keep < 1:
        raise ValueError(f"keep must be an integer of at least 1, but got {keep!r}")
    if keep > 1 and len(_split(folder)) == 1:
        raise ValueError(
            f"keep={keep} needs a folder for each save, but {folder.name!r} has no number in it; "
            'save to a path such as f"step-{step}"'
        )


def time_to_follow(folder: Place) -> int:
    """The time of the series' last save, which a machine with a faster clock may have made."""
    if len(_split(folder)) == 1:
        return 0
    with suppress(OSError):
        others = sorted(_others_in_series(folder), key=_number)
        likely = others[-2:] + [place for place in others if _number(place) < _number(folder)][-1:]
        return max((each.created or 0 for each in _survey(list({*likely}))), default=0)
    return 0


def prune(saved: Place, keep: int) -> None:
    """Delete the oldest checkpoints in the series of the one just saved. Only whole ones count.

    None that is later than `saved` is deleted, so two savers never delete each other's last.
    """
    try:
        if is_being_retired(saved):
            return
        others = [p for p in _others_in_series(saved) if not _link_target(p)]
        own, *folders = _survey([saved, *others])
        doomed = list(_beyond(keep, own, folders))
        spared = _link_targets(saved.parent) if doomed else []
    except (OSError, TruestepError) as error:
        warn(f"keep={keep} could not look for older checkpoints beside {saved}: {error}")
        return
    now = cache((saved / manifest.NAME).modified)
    for folder in [*reversed(doomed), *(f for f in folders if f.saves and not f.has_manifest)]:
        place = folder.place
        try:
            if folder.created is None:
                remove_remains(place, now)
            elif not any(t.is_relative_to(os.path.realpath(str(place))) for t in spared):
                retire(place, folder.created, now)
        except (OSError, TruestepError) as error:
            warn(f"keep={keep} could not delete {place}: {error}. Delete it by hand.")


def _beyond(keep: int, own: _Folder, others: list[_Folder]) -> Iterator[_Folder]:
    """The checkpoints that are older than `own`, and than the last `keep` whole ones."""
    if own.created is None:  # Another saver has pruned it already.
        return
    is_past_own = False
    for folder in _newest_first([own, *(f for f in others if f.is_checkpoint and f.created)]):
        if keep <= 0 and is_past_own:
            yield folder
        elif keep > 0 and (folder is own or _is_whole(folder.place)):
            keep -= 1
        is_past_own |= folder is own


def _is_whole(folder: Place) -> bool:
    """Whether a checkpoint is complete, judged by its manifest and the sizes of its files."""
    with suppress(TruestepError), Checkpoint(folder):
        return True
    return False


def _link_targets(runs: Place) -> list[Path]:
    """Links such as "runs/best", and "best" beside "runs", lead to checkpoints that must stay."""
    if not isinstance(runs, Local):
        return []
    places = list(runs.children().values())
    with suppress(OSError):
        places += runs.parent.children().values()
    return [target for place in places if (target := _link_target(place))]


def _link_target(place: Place) -> Path | None:
    return place.link_target() if isinstance(place, Local) else None


def _others_in_series(folder: Place) -> list[Place]:
    beside = folder.parent.children()
    return [p for name, p in beside.items() if name != folder.name and _are_in_series(p, folder)]


def _split(place: Place) -> list[str]:
    """Split a folder's name into what precedes its last number, that number, and the rest.

    Earlier numbers tell runs apart, as in "seed1-step-10".
    """
    return re.split(r"([0-9]+)(?=[^0-9]*$)", place.name, maxsplit=1)


def _number(place: Place) -> int:
    return int(_split(place)[1])


def _are_in_series(one: Place, other: Place) -> bool:
    return _split(one)[::2] == _split(other)[::2]


def _newest_first(folders: list[_Folder]) -> list[_Folder]:
    """Sort by time. A folder whose time cannot be read comes first, so opening it reports why."""
    return sorted(
        folders, key=lambda f: (f.created is None, f.created or 0, f.place.name), reverse=True
    )
