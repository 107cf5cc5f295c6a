"""Single files of other tools: torch's, read with `weights_only=True`, safetensors, and JSON."""

import argparse
import datetime
import json
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.storage.disk import damaged, open_regular
from truestep.checkpoint.storage.memory import CHUNK
from truestep.checkpoint.storage.source import Progress
from truestep.errors import NoCheckpointError, TruestepError

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"


class ImportedFile(Imported):
    def __init__(self, path: Path) -> None:
        format, content = read(path)
        if isinstance(content, dict) and "pytorch-lightning_version" in content:
            format = "Lightning"
        super().__init__(str(path), format, content)
        self._path = path

    def verify(self, everything: bool = False, progress: Progress | None = None) -> None:
        check_zip(self._path, progress)


def read(path: Path) -> tuple[str, Any]:
    """The name of a file's format, told by its first bytes, and what it holds."""
    with open_regular(path) as file:
        start = file.read(64)
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 1 << 32:
        return "safetensors", _read_safetensors(path)
    if start.startswith((_ZIP, _PICKLE)):
        return "torch.save", read_torch(path, path, mmap=start.startswith(_ZIP))
    if start.startswith(b"version https://git-lfs"):
        raise NoCheckpointError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    cause = "it is neither a torch file nor a safetensors file" if start else "it is empty"
    raise NoCheckpointError(
        f"{path} is not a checkpoint: {cause}. Pass a checkpoint's folder, or a torch or "
        "safetensors file."
    )


def read_torch(file: Path | IO[bytes], path: Path, mmap: bool = False) -> Any:
    already = torch.serialization.get_safe_globals()
    # Leaving the context disallows what it allowed, which must not undo the caller's own choices.
    extra = [item for item in _harmless() if item not in already]
    try:
        with torch.serialization.safe_globals(extra), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:
        detail = str(error).partition("WeightsUnpickler error:")[2] or str(error)
        reason = detail.strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and (refused or mmap):
            if not refused:  # Only its checksums tell a damaged zip file from an unusual pickle.
                check_zip(path)
            cause = (
                f"holds a pickled {refused[1]}, and opening that could run code"
                if refused
                else f"is pickled in a way that weights_only=True cannot read ({reason})"
            )
            raise TruestepError(
                f"{path} {cause}. If you trust the file, pass ts.load the dict from "
                "torch.load(path, weights_only=False)."
            ) from None
        raise damaged(path, f"torch cannot read it ({reason})") from error


def check_zip(path: Path, progress: Progress | None = None) -> None:
    """A torch file has a checksum for every record, which torch.load does not look at."""
    with open_regular(path) as file:
        if file.read(len(_ZIP)) == _ZIP:
            check_records(file, path, progress)


def check_records(file: IO[bytes], path: Path, progress: Progress | None = None) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            records = [record for record in archive.infolist() if record.CRC]  # 0: switched off
            done, total = 0, sum(record.file_size for record in records)
            for record in records:
                with archive.open(record) as stream:
                    while count := len(stream.read(CHUNK)):
                        done += count
                        if progress:
                            progress(done, total)
    except Exception as error:
        raise damaged(path, str(error) or type(error).__name__) from error


def read_json(path: Path) -> Any:
    with open_regular(path) as file:
        content = file.read()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON in UTF-8 ({error})") from None


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except Exception as error:
        raise damaged(path, f"safetensors cannot read it ({error})") from error


def _harmless() -> list[Any]:
    """What scripts commonly keep beside their tensors, and what is built without running code."""
    rebuilders = {
        "scalar": np.float32(0).__reduce__()[0],
        "_reconstruct": np.empty(0).__reduce__()[0],
    }
    return [
        argparse.Namespace,
        types.SimpleNamespace,
        defaultdict,
        dict,
        list,
        int,
        float,
        range,
        bytes,
        frozenset,
        datetime.date,
        datetime.datetime,
        datetime.timedelta,
        datetime.timezone,
        type(torch.__version__),
        type(pathlib.Path()),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
        *(
            (function, f"numpy.{package}.multiarray.{name}")
            for name, function in rebuilders.items()
            for package in ("core", "_core")
        ),
    ]
