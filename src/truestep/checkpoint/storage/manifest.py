"""The manifest: one line of JSON that begins with its own version and checksum."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from truestep.checkpoint.storage.disk import damaged, open_regular
from truestep.errors import TruestepError

NAME = "manifest.json"
VERSION = 1
MAX_BYTES = 4 << 30
MAX_TENSORS = 16_000_000

_MAGIC = re.compile(rb'\{"format":"truestep","version":(\d{1,9}),')
_HEAD = re.compile(
    _MAGIC.pattern + rb'"sha256":"([0-9a-f]{64})",("created":(\d{1,20}),"count":(\d{1,20}),)'
)
_HEAD_BYTES = 256
_SPLIT = "Save the run as several checkpoints."


def check_count(count: int, subject: object) -> None:
    if count > MAX_TENSORS:
        raise TruestepError(
            f"{subject} has {count:,} tensors, and the limit is {MAX_TENSORS:,}. {_SPLIT}"
        )


def dump(body: dict[str, Any], created: int) -> bytes:
    check_count(len(body["tensors"]), "The checkpoint")
    fields = {"created": created, "count": len(body["tensors"]), **body}
    signed = json.dumps(fields, separators=(",", ":"), allow_nan=False)[1:].encode()
    digest = hashlib.sha256(signed).hexdigest()
    content = f'{{"format":"truestep","version":{VERSION},"sha256":"{digest}",'.encode() + signed
    _check_size(len(content), "The manifest")
    return content


def is_ours(path: Path) -> bool:
    """Whether the file begins as a manifest of any version does."""
    return _MAGIC.match(_head(path)) is not None


def created(path: Path) -> int | None:
    """When the checkpoint was saved, in nanoseconds, if this version can tell."""
    head = _HEAD.match(_head(path))
    return int(head[4]) if head and int(head[1]) == VERSION else None


def read(path: Path) -> dict[str, Any]:
    """The manifest's fields, once its version, its limits and its checksum have been checked."""
    with open_regular(path) as file:
        start = file.read(_HEAD_BYTES)
        if (magic := _MAGIC.match(start)) and int(magic[1]) > VERSION:
            raise TruestepError(
                f"{path} has format version {int(magic[1])}, and this truestep reads up to "
                f"version {VERSION}. Upgrade truestep to open it."
            )
        head = _HEAD.match(start)
        if not head or head[1] != b"%d" % VERSION:
            raise damaged(path, "it does not begin as a manifest does, or an editor has saved it")
        _check_size(os.fstat(file.fileno()).st_size, path)
        check_count(int(head[5]), path)
        file.seek(0)
        content = file.read()
    if hashlib.sha256(memoryview(content)[head.start(3) :]).hexdigest().encode() != head[2]:
        raise damaged(path, "its checksum does not match, so it was cut short, edited or corrupted")
    try:
        fields: dict[str, Any] = json.loads(content)
    except RecursionError:
        raise damaged(path, "it is nested too deeply") from None
    except ValueError as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    return fields


def _head(path: Path) -> bytes:
    try:
        with open_regular(path) as file:
            return file.read(_HEAD_BYTES)
    except (TruestepError, OSError):
        return b""


def _check_size(size: int, subject: object) -> None:
    if size > MAX_BYTES:
        raise TruestepError(
            f"{subject} has {size:,} bytes, and the limit is {MAX_BYTES:,}. {_SPLIT}"
        )
