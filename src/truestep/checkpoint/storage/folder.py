"""A checkpoint's folder: which files are ours, and how a new save replaces an old one at once."""

import os
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truestep.checkpoint.storage import manifest
from truestep.checkpoint.storage.disk import locked, sync
from truestep.errors import TruestepError

DATA_FILE = re.compile(r"truestep-([0-9a-f]{16})-[0-9]{5,9}-[0-9]{3,9}\.safetensors")
_DRAFT = re.compile(r"truestep-([0-9a-f]{16})\.draft")


def data_file_name(save_id: str, rank: int, number: int) -> str:
    return f"truestep-{save_id}-{rank:05}-{number:03}.safetensors"


def own_files(folder: Path) -> dict[str, str]:
    """The names of the data files and drafts in a folder, each with the id of its save."""
    with os.scandir(folder) as listing:
        names = [item.name for item in listing if not item.is_dir(follow_symlinks=False)]
    matches = (DATA_FILE.fullmatch(name) or _DRAFT.fullmatch(name) for name in names)
    return {match[0]: match[1] for match in matches if match}


def holds_checkpoint(folder: Path) -> bool:
    """Whether a checkpoint was ever committed here. It may be damaged now."""
    path = folder / manifest.NAME
    return os.path.lexists(path) and (manifest.is_ours(path) or bool(own_files(folder)))


def check_destination(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise TruestepError(
            f"{folder} is a file, and a checkpoint is a folder. Move the file, or save elsewhere."
        )
    if os.path.lexists(folder / manifest.NAME) and not holds_checkpoint(folder):
        raise TruestepError(
            f"{folder / manifest.NAME} belongs to something else, and a save would replace it. "
            "Move the file, or save elsewhere."
        )


class Transaction:
    """One save to a folder, on the process that commits it.

    Data files get names that no other save has, so nothing of the old checkpoint is touched until
    the manifest has been replaced. Whatever is left uncommitted is removed on the way out.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.save_id = secrets.token_hex(8)
        self._committed = False

    def commit(self, content: bytes, files: Collection[str]) -> None:
        """Make `content` the manifest. The `files` that it names must be on disk already."""
        if missing := sorted(set(files) - own_files(self.folder).keys()):
            raise TruestepError(
                f"Cannot complete {self.folder}: it lacks {', '.join(missing)}. "
                "All ranks must write to one shared folder, and only one job may save to it."
            )
        draft = self.folder / f"truestep-{self.save_id}.draft"
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        sync(self.folder)
        try:
            os.replace(draft, self.folder / manifest.NAME)
        finally:  # A KeyboardInterrupt just after the rename must not undo the save.
            self._committed = not draft.exists()
        sync(self.folder)
        _unlink(self.folder, [name for name in own_files(self.folder) if name not in files])

    def abandon(self) -> None:
        if not self._committed:
            with suppress(OSError):
                saves = own_files(self.folder)
                _unlink(self.folder, [name for name in saves if saves[name] == self.save_id])


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """Create and lock the folder for a save. If the save fails, the disk is left as it was."""
    check_destination(folder)
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in created:
            sync(path.parent)
        with locked(folder):
            _remove_unfinished(folder)
            current = Transaction(folder)
            try:
                yield current
            finally:
                current.abandon()
    except BaseException as error:
        for path in created:
            with suppress(OSError):
                path.rmdir()
        if isinstance(error, OSError):
            raise TruestepError(
                f"Could not save {folder}: {error.strerror or error}. "
                "If it held a checkpoint, it still holds a whole one."
            ) from error
        raise


def remove(folder: Path) -> None:
    """Delete a checkpoint's own files, the manifest first, and the folder if that empties it."""
    if not holds_checkpoint(folder):
        return
    with suppress(FileNotFoundError), locked(folder):
        (folder / manifest.NAME).unlink(missing_ok=True)
        _unlink(folder, own_files(folder))
    with suppress(OSError):
        folder.rmdir()


def _remove_unfinished(folder: Path) -> None:
    """Free the space of killed saves first, or a job that keeps being killed fills the disk."""
    saves = own_files(folder)
    if not os.path.lexists(folder / manifest.NAME):
        _unlink(folder, saves)
    elif len(set(saves.values())) > 1:
        with suppress(TruestepError, KeyError, TypeError):
            live = {record["name"] for record in manifest.read(folder / manifest.NAME)["files"]}
            _unlink(folder, saves.keys() - live)


def _unlink(folder: Path, names: Collection[str]) -> None:
    for name in names:
        with suppress(OSError):  # What cannot be removed now is removed by the next save.
            (folder / name).unlink()
