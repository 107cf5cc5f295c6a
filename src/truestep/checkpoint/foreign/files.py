"""Single files of other tools: torch's, safetensors, and JSON."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from truestep.checkpoint.foreign import pickles
from truestep.checkpoint.storage.disk import LFS_POINTER, damaged, open_regular
from truestep.checkpoint.storage.memory import CHUNK
from truestep.errors import NoCheckpointError, TruestepError

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_IF_TRUSTED = "If you trust the file, pass ts.load what torch.load(path, weights_only=False) gives."


def read(path: Path) -> tuple[str, Any]:
    """The name of a file's format, told by its first bytes, and what it holds."""
    start = _start(path)
    if _is_safetensors(start):
        return "safetensors", _read_safetensors(path)
    if start.startswith((_ZIP, _PICKLE)):
        return "torch.save", _read_torch(path, path, mmap=start.startswith(_ZIP))
    if start.startswith(LFS_POINTER):
        raise NoCheckpointError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    cause = "it is neither a torch file nor a safetensors file" if start else "it is empty"
    raise NoCheckpointError(
        f"{path} is not a checkpoint: {cause}. Pass a checkpoint's folder, or a torch or "
        "safetensors file."
    )


def read_part(path: Path) -> Any:
    """Read one file of a checkpoint's folder. In there, an unknown format counts as damage."""
    try:
        return read(path)[1]
    except NoCheckpointError:
        if _start(path).startswith(LFS_POINTER):
            raise damaged(path, "it is a Git LFS pointer, so run `git lfs pull`") from None
        raise damaged(path, "it is neither a torch file nor a safetensors file") from None


def read_item(content: IO[bytes], path: Path) -> Any:
    """What a torch file holds that lies inside the file `path`."""
    check_records(content, path)
    content.seek(0)
    return _read_torch(content, path)


def _read_torch(file: Path | IO[bytes], path: Path, mmap: bool = False) -> Any:
    try:
        return pickles.load(file, mmap)
    except MemoryError:
        raise
    except Exception as error:
        detail = str(error).partition("WeightsUnpickler error:")[2] or str(error)
        reason = detail.strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise TruestepError(f"{path} {pickled(refused[1])}") from None
        if isinstance(error, pickle.UnpicklingError) and (mmap or not isinstance(file, Path)):
            if mmap:  # Only its checksums tell a damaged zip file from an unusual pickle.
                check(path)
            raise TruestepError(
                f"{path} is pickled in a way that weights_only=True cannot read ({reason}). "
                + _IF_TRUSTED
            ) from None
        raise damaged(path, f"torch cannot read it ({reason})") from error


def pickled(name: str) -> str:
    """The end of the message about an object of a class that is not known."""
    return f"holds a pickled {name}, and opening that could run code. {_IF_TRUSTED}"


def read_json(path: Path) -> Any:
    with open_regular(path) as file:
        return parse_json(file.read(), path)


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None


def read_text(path: Path) -> str:
    """The text of a JSON file, or of another that is encoded as one may be."""
    with open_regular(path) as file:
        content = file.read()
    return content.decode(json.detect_encoding(content), errors="replace")


def members(path: Path) -> list[str]:
    """The names in a zip archive; none if the file is no archive, or a broken one."""
    if not _start(path).startswith(_ZIP):
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except Exception:
        return []


def check(path: Path, report: Callable[[int], None] | None = None) -> None:
    """Raise if a file shows damage, as far as its format lets it."""
    start = _start(path)
    if path.name.startswith("._"):  # macOS keeps a file's attributes so, on others' file systems.
        return
    if start.startswith(_ZIP) and path.suffix != ".distcp":  # That is many archives in a row.
        with open_regular(path) as file:
            check_records(file, path, report)
    elif path.suffix == ".safetensors":
        read_part(path)
    elif path.suffix == ".json":
        with suppress(ValueError, RecursionError):  # A log may have a value on each line.
            if len(list(map(json.loads, read_text(path).splitlines()))) > 1:
                return
        read_json(path)


def check_records(file: IO[bytes], path: Path, report: Callable[[int], None] | None = None) -> None:
    """A torch file has a checksum for every record, which torch.load does not look at."""
    try:
        with zipfile.ZipFile(file) as archive:
            done = 0
            for record in (each for each in archive.infolist() if each.CRC):  # 0: switched off
                with archive.open(record) as stream:
                    while count := len(stream.read(CHUNK)):
                        done += count
                        if report:
                            report(done)
    except Exception as error:
        raise damaged(path, str(error) or type(error).__name__) from error


def _start(path: Path) -> bytes:
    with open_regular(path) as file:
        return file.read(64)


def _is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 1 << 32


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except Exception as error:
        raise damaged(path, f"safetensors cannot read it ({error})") from error
