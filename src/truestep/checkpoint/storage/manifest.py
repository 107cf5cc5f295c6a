"""The manifest: one line of JSON that begins with its own version and checksum."""

import hashlib
import json
import re
from typing import Any

from truestep.checkpoint.storage.disk import damaged, reading
from truestep.checkpoint.storage.places import Place
from truestep.errors import DamagedCheckpointError, TruestepError

NAME = "manifest.json"
VERSION = 1
MAX_BYTES = 4 << 30
MAX_TENSORS = 16_000_000

_MAGIC = re.compile(rb'\{"format":"truestep","version":(\d{1,9}),')
_HEAD = re.compile(
    _MAGIC.pattern + rb'"sha256":"([0-9a-f]{64})",("created":(\d{1,20}),"count":(\d{1,20}),)'
)
_HEAD_BYTES = 2048  # room for indented UTF-16
_SPLIT = "Save the run as several checkpoints."


def check_count(count: int, subject: object) -> None:
    if count > MAX_TENSORS:
        raise TruestepError(
            f"{subject} has {count:,} tensors, and the limit is {MAX_TENSORS:,}. {_SPLIT}"
        )


def dump(body: dict[str, Any], created: int) -> bytes:
    check_count(len(body["tensors"]), "The checkpoint")
    signed = _compact({"created": created, "count": len(body["tensors"]), **body})[1:]
    digest = hashlib.sha256(signed).hexdigest()
    content = f'{{"format":"truestep","version":{VERSION},"sha256":"{digest}",'.encode() + signed
    _check_size(len(content), "The manifest")
    return content


def head(file: Place) -> bytes:
    """The start of the file, which tells one manifest from another. Empty if it is missing."""
    try:
        return head_of(file.read(_HEAD_BYTES))
    except DamagedCheckpointError:
        return b""


def head_of(content: bytes) -> bytes:
    """The start of a manifest as ASCII without white space, so that reformatting keeps it equal."""
    text = content[:_HEAD_BYTES].decode(json.detect_encoding(content), "replace")
    return "".join(text.split()).encode("ascii", "replace")[:256]


def is_ours(start: bytes) -> bool:
    """Whether a `head` is that of a manifest of any version."""
    return _MAGIC.match(start) is not None


def created(start: bytes) -> int | None:
    """When the checkpoint with this `head` was saved, in nanoseconds, if this version can tell."""
    found = _HEAD.match(start)
    return int(found[4]) if found and int(found[1]) == VERSION else None


def read(file: Place) -> dict[str, Any]:
    """The manifest's fields, once its version, its limits and its checksum have been checked."""
    content = file.read(_HEAD_BYTES)
    start = head_of(content)
    if (magic := _MAGIC.match(start)) and int(magic[1]) > VERSION:
        raise TruestepError(
            f"{file} has format version {int(magic[1])}, and this truestep reads up to "
            f"version {VERSION}. Upgrade truestep to open it."
        )
    found = _HEAD.match(start)
    if not found or found[1] != b"%d" % VERSION:
        cause = "it does not begin as a manifest does, so it was edited or its keys were sorted"
        raise damaged(file, cause if content else "it is empty")
    check_count(int(found[5]), file)
    if len(content) == _HEAD_BYTES:
        with reading(file):
            _check_size(file.size(), file)
        content = file.read()
    is_as_written = _matches_checksum(content)
    try:
        fields: dict[str, Any] = json.loads(content)
        # An editor or git may change white space, line ends and the encoding, but no value.
        if is_as_written or _matches_checksum(_compact(fields)):
            return fields
    except RecursionError:
        raise damaged(file, "it is nested too deeply") from None
    except ValueError as error:
        if is_as_written:
            raise damaged(file, f"it is not JSON ({error})") from None
    raise damaged(file, "its checksum does not match, so it was cut short, edited or corrupted")


def _compact(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()


def _matches_checksum(content: bytes) -> bool:
    if not (found := _HEAD.match(content)):
        return False
    return hashlib.sha256(memoryview(content)[found.start(3) :]).hexdigest().encode() == found[2]


def _check_size(size: int, subject: object) -> None:
    if size > MAX_BYTES:
        raise TruestepError(
            f"{subject} has {size:,} bytes, and the limit is {MAX_BYTES:,}. {_SPLIT}"
        )
