"""Whole files to and from a URL, for code that knows only local paths."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import truediv
from pathlib import Path
from typing import Any

from truestep.checkpoint.storage.disk import cause_of, reading
from truestep.checkpoint.storage.places import Local, Place
from truestep.checkpoint.storage.source import Progress
from truestep.checkpoint.storage.threads import run_all
from truestep.errors import TruestepError

_PART = 16 << 20
_LEVELS_TO_TELL = 2  # of folders, in which the names tell a format
_MAX_LEVELS = 8


@contextmanager
def downloaded(
    place: Place, is_wanted: Callable[[Path], bool], progress: Progress | None = None
) -> Iterator[Path | None]:
    """A temporary copy of a file or a folder.

    `is_wanted` first sees the folder with empty files, so that a wrong URL downloads nothing.
    """
    with tempfile.TemporaryDirectory(prefix="truestep-", ignore_cleanup_errors=True) as root:
        copy = Path(root, place.name or "download")
        with reading(place):
            _skeleton(place, copy, _LEVELS_TO_TELL)
            is_taken = copy.is_file() or is_wanted(copy)
            files = _skeleton(place, copy, _MAX_LEVELS) if is_taken else []
            sizes = [file.size() for file, _ in files]
        parts = [
            (file, path, start, min(start + _PART, size))
            for (file, path), size in zip(files, sizes)
            for start in range(0, size, _PART)
        ]
        done: list[int] = []

        def fetch(part: tuple[Any, Path, int, int]) -> None:
            file, path, start, stop = part
            content = file.read_range(start, stop)
            try:
                with open(path, "r+b") as out:
                    out.seek(start)
                    done.append(out.write(content))
            except OSError as error:
                raise no_room(error) from error
            if progress:
                progress(sum(done), sum(sizes))

        run_all(fetch, parts, place.requests)
        yield copy if is_taken else None


def no_room(error: OSError) -> TruestepError:
    return TruestepError(
        f"Cannot keep the download in a temporary file: {cause_of(error)}. "
        "Set TMPDIR to a folder with room for what this process loads."
    )


def _skeleton(place: Place, path: Path, levels: int) -> list[tuple[Place, Path]]:
    if not place.is_folder():
        path.touch()
        return [(place, path)]
    path.mkdir(exist_ok=True)
    children = place.children() if levels else {}
    names = [name for name in children if Path(name).name == name]
    return [pair for name in names for pair in _skeleton(children[name], path / name, levels - 1)]


@contextmanager
def uploading(place: Place, progress: Progress | None = None) -> Iterator[Path]:
    """A local path to write a file or a folder of files to, which then goes to the place."""
    if isinstance(place, Local):
        yield place.path
        return
    with tempfile.TemporaryDirectory(prefix="truestep-") as root:
        yield (copy := Path(root, place.name or "upload"))
        paths = [path for path in (copy, *copy.rglob("*")) if path.is_file()]
        files = {path: reduce(truediv, path.relative_to(copy).parts, place) for path in paths}
        done, total = 0, sum(path.stat().st_size for path in files)
        for path, target in files.items():
            try:
                target.parent.make()
                with open(path, "rb") as file, target.create(path.stat().st_size) as write:
                    while part := file.read(_PART):
                        write(part)
                        done += len(part)
                        if progress:
                            progress(done, total)
            except OSError as error:
                raise TruestepError(f"Could not write {target}: {cause_of(error)}.") from error
