"""A checkpoint's folder: how a new save replaces an old one atomically.

Nothing here takes a lock, or relies on seeing another client's writes promptly. One rule keeps the
folder whole: a save commits at most once, so the files of a save that was past committing *before*
our commit are needed by no manifest *after* it. A view that lags only leaves files for later.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from truestep.checkpoint.storage import manifest, places
from truestep.checkpoint.storage.disk import cause_of, reading
from truestep.checkpoint.storage.places import Local, Place, Write, place_of, polling
from truestep.checkpoint.storage.saves import (
    DATA_FILE,
    Save,
    has_ended,
    new_id,
    saves_in,
)
from truestep.errors import DamagedCheckpointError, TruestepError

_COMMIT_SECONDS = 2.0  # how long to wait for another save that is in the midst of its commit
_SLOW_UPLOAD = 10.0  # seconds after which an upload may have timed out and been sent again
_ATTEMPTS = 5


def holds_checkpoint(folder: Path | Place) -> bool:
    """Whether a checkpoint was ever committed here. It may be damaged now."""
    place = place_of(folder)
    file = place / manifest.NAME
    with reading(place):
        if not file.exists():
            return False
        start = manifest.head(file)
        if manifest.is_ours(start) or saves_in(place):
            return True
        # A crash can leave a manifest empty, and a save may have written it a moment ago.
        return not file.is_folder() and (not start or manifest.is_ours(manifest.head(file)))


def check_destination(folder: Place) -> None:
    with saving_to(folder):
        if folder.is_file():
            raise TruestepError(
                f"{folder} is a file, and a checkpoint is a folder. Move the file, or save "
                "elsewhere."
            )
        file = folder / manifest.NAME
        # The second look is for a manifest that another process has pruned since the first.
        if file.exists() and not holds_checkpoint(folder) and file.exists():
            raise TruestepError(
                f"{file} belongs to something else, and a save would replace it. "
                "Move the file, or save elsewhere."
            )


@contextmanager
def saving_to(folder: Place, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TruestepError(
            f"Could not save {folder}: {cause_of(error)}. {advice}"
            "If it held a checkpoint, it still holds a whole one."
        ) from error


class Commits:
    """Which saves have committed to a folder, according to the manifests that we have read.

    That stays true even if those manifests were out of date.
    """

    def __init__(self, folder: Place) -> None:
        self._file = folder / manifest.NAME
        self._head = b""
        self.current: str | None = None
        """The id of the save in the last of them, if that could be read."""
        self.made: set[str] = set()
        self.replaced: set[str] = set()
        self.created = 0

    def look(self) -> bool:
        """Read the manifest, and say whether it has changed."""
        if (start := manifest.head(self._file)) == self._head:
            return False
        self._head, self.current = start, None
        with suppress(DamagedCheckpointError, LookupError, TypeError):
            if manifest.created(start) is not None:
                self.note(manifest.read(self._file), start)
        return True

    def note(self, fields: dict[str, Any], start: bytes) -> None:
        names = (DATA_FILE.fullmatch(record["name"]) for record in fields["files"])
        self._head = start
        self.current = fields.get("save") or next((name[1] for name in names if name), "")
        self.made.add(self.current)
        self.replaced.update(fields.get("replaces", ()))
        self.created = max(self.created, manifest.created(start) or 0)

    def has_finished(self, save: Save) -> bool:
        """Whether a save has committed and has nothing more to write.

        As long as its copy of the manifest exists, the upload may still be sent again.
        """
        return (save.id in self.made or save.id in self.replaced) and not (save.draft or save.copy)


class Transaction:
    """One save to a folder, on the process that commits it.

    Data files get names that no other save has, so nothing of the old checkpoint is touched until
    the manifest has been replaced. Whatever is left uncommitted is removed on the way out.
    """

    _fill_draft: Write

    def __init__(self, folder: Place, save_id: str, after: int) -> None:
        self.folder, self.save_id = folder, save_id
        self._after = after
        self._draft = folder / f"truestep-{save_id}.draft"
        self._manifest = folder / manifest.NAME
        self._now = cache(self._draft.modified)
        self._commits = Commits(folder)
        self._may_be_committed = False

    def begin(self, cleanup: ExitStack) -> None:
        if isinstance(self.folder, Local):  # A full disk has no room even for the draft.
            self._sweep(lambda: 0.0)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                for new in reversed(self.folder.make()):
                    cleanup.callback(self._remove_if_unused, new)
                cleanup.callback(self._abandon)
                self._fill_draft = cleanup.enter_context(self._draft.reserve())
                break
            except FileNotFoundError:  # Another process has pruned the empty folder.
                if not attempts_left:
                    raise
        self._sweep(self._now)

    def _sweep(self, now: Callable[[], float]) -> None:
        """Free the space of killed saves first, or a job that keeps being killed fills the disk."""
        for save in self._others():
            if save.id == self._commits.current:
                continue
            is_replaced = save.id in self._commits.replaced and not save.copy
            if is_replaced or (save.is_over(now) and (save.deleting or save.take_draft())):
                save.delete()

    def neighbours(self) -> tuple[str | None, set[str]]:
        """The id of the save that the folder holds now, and those of all the others in it."""
        ids = {save.id for save in self._others()}
        return self._commits.current, ids - {self._commits.current}

    def await_files(self, names: Collection[str]) -> None:
        """Wait until this client sees the files that other ranks say they have written."""
        for _ in polling(places.PATIENCE):
            if not (missing := self._missing(names)):
                return
        raise TruestepError(
            f"Cannot complete {self.folder}: it lacks {', '.join(missing)}. "
            "All ranks must write to one shared folder."
        )

    def commit(self, body: dict[str, Any]) -> None:
        """Make `body` the manifest. The files that it names must be durable already."""
        over = self._end_others()
        fields = {**body, "save": self.save_id, "replaces": sorted(over)}
        # `ts.latest` goes by this time, which must not run backwards with a machine's clock.
        created = max(time.time_ns(), self._after + 1, self._commits.created + 1)
        content = manifest.dump(fields, created)
        names = [record["name"] for record in body["files"]]

        def last_look() -> None:
            if self._missing([self._draft.name, *names]):
                raise self._taken_for_dead()
            if self._commits.look():
                over.update(s.id for s in self._others() if self._commits.has_finished(s))

        is_settled = self._rename(content, last_look) or self._upload(content, last_look)
        self.folder.sync()
        with suppress(OSError, TruestepError):  # The save has succeeded, whatever happens here.
            self._commits.note(fields, manifest.head_of(content))
            self._clear(over, is_settled)

    def _others(self) -> list[Save]:
        self._commits.look()  # first, so that the listing is no older than the manifest
        return [save for save in saves_in(self.folder).values() if save.id != self.save_id]

    def _missing(self, names: Collection[str]) -> list[str]:
        unlisted = set(names) - self.folder.children().keys()
        return sorted(name for name in unlisted if not (self.folder / name).exists())

    def _end_others(self) -> set[str]:
        """The ids of other saves that can no longer commit.

        A save that seems dead has its draft removed, in case it is only slow.
        """
        others = self._others()
        over = [s for s in others if self._commits.has_finished(s) or s.is_over(self._now)]
        if stopped := [save for save in over if save.draft and not save.copy]:
            for save in stopped:
                save.take_draft()
            awake = {save.id for save in self._others() if save.draft or save.copy}
            over = [save for save in over if save not in stopped or save.id not in awake]
        return {save.id for save in over}

    def _rename(self, content: bytes, last_look: Callable[[], None]) -> bool:
        if not self.folder.can_rename:
            return False
        self._fill_draft(content)
        self.folder.sync()
        last_look()
        self._may_be_committed = True  # A KeyboardInterrupt after the rename must not undo it.
        try:
            self._may_be_committed = self._draft.rename(self._manifest)
        except BaseException as error:
            with suppress(OSError):
                self._may_be_committed = not self._draft.unlink()
            # A network file system can report the failure of a rename that it has carried out.
            if not (isinstance(error, OSError) and self._shows(content)):
                raise
        return self._may_be_committed

    def _upload(self, content: bytes, last_look: Callable[[], None]) -> bool:
        """Commit without a rename. False if a request for it may still be on its way.

        A mount publishes an empty file if the process dies between opening and writing it.
        Readers then take the copy.
        """
        copy = self.folder / f"truestep-{self.save_id}.copy"
        copy.upload(content)
        last_look()
        with suppress(PermissionError):  # Deleting may be forbidden where writing is not.
            if not self._draft.unlink() and isinstance(self.folder, Local):
                raise self._taken_for_dead()
        self._may_be_committed, start = True, time.monotonic()
        try:
            self._manifest.upload(content)
        except OSError as error:
            if self._shows(content):
                return False
            self._may_be_committed = not isinstance(error, PermissionError)
            raise
        if isinstance(self.folder, Local):
            self._mend(content)
        elif time.monotonic() - start > _SLOW_UPLOAD:
            return False
        with suppress(OSError):
            copy.unlink()
        return True

    def _taken_for_dead(self) -> TruestepError:
        return TruestepError(
            f"Cannot complete {self.folder}: something has deleted this save's files. "
            "A save that writes nothing for an hour is taken for a killed one."
        )

    def _mend(self, content: bytes) -> None:
        """Write the manifest again if a simultaneous save has garbled it.

        That can happen on a file system that has neither a rename nor atomic uploads.
        """
        for _ in range(_ATTEMPTS):
            with suppress(DamagedCheckpointError):
                manifest.read(self._manifest)
                return
            self._manifest.upload(content)

    def _shows(self, content: bytes) -> bool:
        with suppress(TruestepError):
            return self._manifest.read() == content
        return False

    def _clear(self, over: set[str], is_settled: bool) -> None:
        saves = saves_in(self.folder)
        for save_id in over & saves.keys():
            saves[save_id].delete()
        # A save that commits at the same moment has not seen ours, and so leaves our files to us.
        for _ in polling(_COMMIT_SECONDS):
            if not any(s.id != self.save_id and self._is_committing(s) for s in saves.values()):
                break
            saves = saves_in(self.folder)
        earlier = self._commits.made | self._commits.replaced | over
        self._commits.look()
        if is_settled and self._commits.current not in (None, *earlier) and self.save_id in saves:
            saves[self.save_id].delete()

    def _is_committing(self, save: Save) -> bool:
        marker = save.copy or save.draft
        with suppress(OSError):
            if marker and marker.size() and not has_ended(save.id):
                return self._manifest.modified() - marker.modified() < _SLOW_UPLOAD
        return False

    def _abandon(self) -> None:
        if not self._may_be_committed:
            with suppress(OSError):
                saves_in(self.folder).get(self.save_id, Save(self.save_id)).delete()

    def _remove_if_unused(self, new: Place) -> None:
        if not self._may_be_committed:
            new.remove_if_empty()


@contextmanager
def transaction(folder: Path | Place, after: int = 0) -> Iterator[Transaction]:
    """Begin a save that is dated `after` a time. If it fails, the folder is left as it was."""
    place = place_of(folder).absolute()
    check_destination(place)
    with saving_to(place), new_id() as save_id, ExitStack() as cleanup:
        current = Transaction(place, save_id, after)
        current.begin(cleanup)
        yield current
