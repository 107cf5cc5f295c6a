"""Opening a checkpoint of any format, by its content."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.checkpoint.foreign import distributed, files, trainer
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.disk import damaged
from truestep.checkpoint.storage.folder import holds_checkpoint, own_files
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.source import Source
from truestep.errors import NoCheckpointError


def open_source(source: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    if isinstance(source, Mapping):
        return Imported("the dict", "a dict", dict(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"expected a path or a loaded dict, but got {type(source).__name__}; "
            "ts.latest gives None when there is no checkpoint yet"
        )
    path = Path(source)
    if not path.exists():
        raise NoCheckpointError(
            f"There is no checkpoint at {path}: the path does not exist. To resume only if there "
            "is one, ask ts.latest."
        )
    if path.name == manifest.NAME and holds_checkpoint(path.parent):
        path = path.parent
    if not path.is_dir():
        return files.ImportedFile(path)
    if holds_checkpoint(path):
        return Checkpoint(path)
    if (path / distributed.METADATA).exists():
        return distributed.open_folder(path)
    if trainer.is_folder(path):
        return trainer.TrainerFolder(path)
    if (path / manifest.NAME).exists():  # A checkpoint without tensors has no other file.
        raise damaged(path / manifest.NAME, "it has been edited, or is not truestep's")
    if own_files(path):
        raise NoCheckpointError(
            f"There is no checkpoint at {path}: {manifest.NAME} is missing, so the save never "
            "finished or the copy is incomplete. ts.latest finds the last complete one."
        )
    inside = any(holds_checkpoint(child) for child in path.iterdir())
    hint = "It holds checkpoints, though: ts.latest finds the last one." if inside else ""
    raise NoCheckpointError(
        f"There is no checkpoint at {path}: it has no {manifest.NAME}. {hint or 'Check the path.'}"
    )
