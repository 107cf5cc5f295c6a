"""Another tool's checkpoint, in which every file and key is an entry or is listed as unread."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.checkpoint.foreign import files, pickles
from truestep.checkpoint.foreign.roles import kind_of_value
from truestep.checkpoint.instances import CLASS, is_record
from truestep.checkpoint.storage.memory import identity, why_unsupported
from truestep.checkpoint.storage.nested import KeyPath, map_with_path, path_text
from truestep.checkpoint.storage.source import Entry, EntryKind, Found, Progress, Source
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.errors import DamagedCheckpointError, TruestepError

UNKNOWN = "it is not a file of this format's state"


class Imported(Source):
    """A reader adds the entries. One that fails is an error only for whoever asks for it."""

    def __init__(self, name: str, format: str = "") -> None:
        self.name, self.format = name, format
        self.unread: dict[str, str] = {}
        self.whole: dict[Any, Any] | None = None
        """The one dict that a file holds, which may be the state of a single object."""
        self.bare_key: str | None = None
        """The key that `whole` was given, if it is plainly such a state."""
        self.errors: dict[str, TruestepError] = {}
        """By key, why an entry could not be read."""
        self.paths: dict[Path, set[str]] = {}
        """The files that are accounted for, each with the keys of the entries that need it."""
        self._entries: dict[str, Entry] = {}
        self._asked: set[str] = set()
        self._stored: dict[object, StoredTensor] = {}
        self._parts: list[Source] = []
        self._open = ExitStack()

    def add(self, key: str, value: Any, *paths: Path, **fields: Any) -> None:
        """Add what was read from `paths` as an entry, with further `fields` of `Entry`."""
        with self.reading(key, *paths):
            state = self.with_stored_tensors(value, key)
            if is_record(state):
                where = paths[0] if paths else self.name
                raise TruestepError(f"{key!r} in {where} {files.pickled(state[CLASS])}")
            self._entries[key] = Entry(kind_of_value(key, state), state, **fields)

    def include(self, part: Source) -> None:
        """Add the entries of a checkpoint in truestep's format, which lies inside this one."""
        self._parts.append(self._open.enter_context(part))
        self._entries.update(part.every_entry())

    @contextmanager
    def reading(self, key: str, *paths: Path) -> Iterator[None]:
        """Record an error in the block against the entry `key` alone, whose files are `paths`."""
        for path in paths:
            self.paths.setdefault(path, set()).add(key)
        try:
            yield
        except TruestepError as error:
            self.errors[key], self.unread[key] = error, str(error)

    def leave(self, name: str, reason: str, path: Path | None = None) -> None:
        """List a file or a key that is in no entry."""
        self.unread[name] = reason
        if path is not None:
            self.paths.setdefault(path, set())

    def skip_other_files(self) -> None:
        """Have `verify` pass over the files that no entry needs."""
        self.paths = {path: keys for path, keys in self.paths.items() if keys}

    def rename(self, name: str) -> None:
        """Have messages speak of the place that these files were copied from."""
        for key, error in self.errors.items():
            self.errors[key] = type(error)(str(error).replace(self.name, name))
        self.unread = {key: text.replace(self.name, name) for key, text in self.unread.items()}
        self.name = name

    def with_stored_tensors(self, value: Any, key: str) -> Any:
        def wrap(path: KeyPath, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                return tensor
            if reason := why_unsupported(tensor):
                raise TruestepError(f"{path_text(path)} in {self.name} is {reason}.")
            return self._stored.setdefault(identity(tensor), InMemory(tensor))

        try:
            return map_with_path(pickles.as_plain(value), wrap, (key,))
        except RecursionError:
            raise TruestepError(
                f"{key} in {self.name} is nested too deeply, or contains itself. If you trust it, "
                "read it with torch.load(path, weights_only=False)."
            ) from None

    def kinds(self) -> dict[str, EntryKind]:
        return {key: entry.kind for key, entry in self._entries.items()}

    def entry(self, key: str, rank: int = 0) -> Entry:
        return self._entries[key]

    def find(self, path: str, rank: int = 0) -> Found | None:
        for key in (path, path.partition("/")[0]):
            if isinstance(error := self.errors.get(key), DamagedCheckpointError):
                raise error
        if found := super().find(path, rank):
            self._asked.add(found.key)
        return found

    def verify(self, everything: bool = False, progress: Progress | None = None) -> None:
        """Check files for damage: by default, those of plain values and requested entries."""
        needed = self._asked | {key for key, kind in self.kinds().items() if kind == "value"}
        paths = [path for path, keys in self.paths.items() if everything or keys & needed]
        sizes = {path: path.stat().st_size for path in paths if path.is_file()}
        errors = [str(e) for e in self.errors.values() if isinstance(e, DamagedCheckpointError)]
        errors = errors if everything else []
        for path, report in _shares(sizes, progress):
            try:
                if not any(str(path) in error for error in errors):
                    files.check(path, report)
            except DamagedCheckpointError as error:
                errors.append(str(error))
        if errors:
            raise DamagedCheckpointError("\n".join(dict.fromkeys(errors)))
        for part in self._parts:
            part.verify(everything, progress)

    def close(self) -> None:
        self._open.close()


def _shares(
    sizes: dict[Path, int], progress: Progress | None
) -> Iterator[tuple[Path, Callable[[int], None]]]:
    """Each file, with a function that is told how many of its bytes are done."""
    before, total = 0, sum(sizes.values())

    def report(done: int) -> None:
        if progress:
            progress(min(before + done, total), total)

    for path, size in sizes.items():
        yield path, report
        report(size)
        before += size
