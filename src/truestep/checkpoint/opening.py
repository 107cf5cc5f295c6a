"""Opening a checkpoint of any format, by its content."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.foreign.readers import is_foreign_folder, open_loaded, open_path
from truestep.checkpoint.storage import manifest, transfers
from truestep.checkpoint.storage.disk import damaged, reading
from truestep.checkpoint.storage.folder import holds_checkpoint
from truestep.checkpoint.storage.places import Local, Place, StrPath, place_of
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.saves import saves_in
from truestep.checkpoint.storage.source import Progress, Source
from truestep.errors import NoCheckpointError, TruestepError


@contextmanager
def open_source(
    source: StrPath | Place | Mapping[str, Any] | nn.Module,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Iterator[Source]:
    """`progress` is told of the download, if another tool's checkpoint needs one."""
    with ExitStack() as stack:
        if isinstance(source, Mapping | nn.Module):
            opened: Source = open_loaded(source)
        elif isinstance(source, str | os.PathLike | Place):
            opened = _open(place_of(source, storage_options), stack, progress)
        else:
            raise TypeError(
                f"expected a path or a loaded dict, but got {type(source).__name__}; "
                "ts.latest gives None when there is no checkpoint yet"
            )
        yield stack.enter_context(opened)


def _open(place: Place, stack: ExitStack, progress: Progress | None) -> Source:
    if place.name == manifest.NAME and holds_checkpoint(place.parent):
        return Checkpoint(place.parent)
    if holds_checkpoint(place):  # first, because a web server may have files and no folders
        return Checkpoint(place)
    with reading(place):
        if not place.exists() or place.is_dangling():
            raise NoCheckpointError(
                f"There is no checkpoint at {place}: the path does not exist. To resume only if "
                "there is one, ask ts.latest."
            )
    if isinstance(place, Local):
        opened = _open_foreign(place.path)
    else:
        opened = _download_foreign(place, stack, progress)
    if opened is None:
        with reading(place):
            raise _why_none(place)
    return opened


def _open_foreign(path: Path) -> Imported | None:
    return open_path(path) if not path.is_dir() or is_foreign_folder(path) else None


def _download_foreign(place: Place, stack: ExitStack, progress: Progress | None) -> Imported | None:
    """Other tools' files are mapped into memory, so they are read from a temporary copy."""
    copy = stack.enter_context(transfers.downloaded(place, is_foreign_folder, progress))
    if copy is None:
        return None
    try:
        opened = _open_foreign(copy)
    except TruestepError as error:
        raise type(error)(str(error).replace(str(copy), str(place))) from error.__cause__
    if opened is not None:
        opened.rename(str(place))
    return opened


def _why_none(folder: Place) -> TruestepError:
    if (folder / manifest.NAME).exists():  # A checkpoint without tensors has no other file.
        return damaged(folder / manifest.NAME, "it has been edited, or is not truestep's")
    if saves_in(folder):
        return NoCheckpointError(
            f"There is no checkpoint at {folder}: {manifest.NAME} is missing, so the save never "
            "finished or the copy is incomplete. ts.latest finds the last complete one."
        )
    hint = "Check the path."
    with suppress(TruestepError):
        if inside := next(filter(holds_checkpoint, folder.children().values()), None):
            hint = f"It holds checkpoints, though, such as {inside}. ts.latest finds the last one."
    return NoCheckpointError(
        f"There is no checkpoint at {folder}: it has no {manifest.NAME}. {hint}"
    )
