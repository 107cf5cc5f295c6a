"""The files that each save puts in a folder, and whether that save can still commit.

No lock tells this, for none reaches across the clients of every file system. A save's id says
which process made it, in a way that only processes of the same machine can read. Others go by age.
"""

import hashlib
import os
import re
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from truestep.checkpoint.storage.places import Local, Place

DATA_FILE = re.compile(r"truestep-([0-9a-f]{16})-[0-9]{5,9}-[0-9]{3,9}\.safetensors")
_MARKER = re.compile(r"truestep-([0-9a-f]{16})\.(draft|copy|deleting)")

ABANDONED = 3600.0
"""Seconds without a write after which a save counts as killed."""

_ended: set[str] = set()  # the ids of this process's saves that have returned or raised


def data_file_name(save_id: str, rank: int, number: int) -> str:
    return f"truestep-{save_id}-{rank:05}-{number:03}.safetensors"


@dataclass
class Save:
    """What a folder's listing shows of one save."""

    id: str
    data: list[Place] = field(default_factory=list)
    draft: Place | None = None
    """There from the start of the save until its commit."""
    copy: Place | None = None
    """A copy of the manifest, there while that is uploaded to a store without a rename."""
    deleting: Place | None = None
    """What becomes of a killed save's draft; or the only file of a process that prunes here."""

    def files(self) -> list[Place]:
        return [file for file in (self.draft, self.copy, *self.data, self.deleting) if file]

    def is_over(self, now: Callable[[], float]) -> bool:
        """Whether it is past committing. `now` gives the time by the store's clock."""
        # A request that a dead process has sent may still reach the store.
        if has_ended(self.id) and isinstance(self.copy, Local | None):
            return True
        with suppress(OSError):
            return all(now() - file.modified() > ABANDONED for file in self.files())
        return False

    def take_draft(self) -> bool:
        """Remove the draft manifest. If this returns True, the save has not and cannot commit."""
        with suppress(OSError):
            if isinstance(draft := self.draft, Local):
                marker = draft.parent / f"truestep-{self.id}.deleting"
                if draft.rename(marker):  # That leaves a record, in case we crash.
                    self.deleting = marker
                    return True
            return draft is not None and draft.unlink() and self.copy is None
        return False

    def delete(self) -> None:
        for file in self.files():
            with suppress(OSError):  # What cannot be removed now is removed by a later save.
                file.unlink()


def saves_in(folder: Place) -> dict[str, Save]:
    return saves_among(folder.children())


def saves_among(children: dict[str, Place]) -> dict[str, Save]:
    saves: dict[str, Save] = {}
    for name, file in children.items():
        if match := DATA_FILE.fullmatch(name):
            saves.setdefault(match[1], Save(match[1])).data.append(file)
        elif match := _MARKER.fullmatch(name):
            setattr(saves.setdefault(match[1], Save(match[1])), match[2], file)
    return saves


@contextmanager
def new_id() -> Iterator[str]:
    """The id of a save that ends with the context: the process, a random number, and a seal."""
    while (save_id := _sealed(f"{os.getpid() % 16**6:06x}{secrets.token_hex(2)}")) in _ended:
        _ended.discard(save_id)  # So that the numbers never run out. Its files then go by age.
    try:
        yield save_id
    finally:
        _ended.add(save_id)


def has_ended(save_id: str) -> bool:
    """Whether this machine made the save, and knows that nothing is working on it any more."""
    if save_id in _ended:
        return True
    if os.name != "posix" or _sealed(save_id[:10]) != save_id:
        return False
    try:
        os.kill(int(save_id[:6], 16), 0)  # This sends no signal.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _sealed(start: str) -> str:
    """Append a hash of this boot and container, within which process ids can be compared."""
    machine = [socket.gethostname()]
    with suppress(OSError):
        machine.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        machine.append(os.readlink("/proc/self/ns/pid"))
    return start + hashlib.blake2b(repr((machine, start)).encode(), digest_size=3).hexdigest()
