"""What is saved once for all ranks must be the same on all, or one rank's would stand for the rest.

Ranks that save together compare fingerprints. Ranks that each save alone, as they do when nothing
is sharded, cannot wait for each other: `if rank == 0: ts.save(...)` looks just the same. So each
leaves its fingerprints in the job's key-value store, and checks those of the saves that it meets.
"""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep import names
from truestep.checkpoint.collective import is_distributed
from truestep.checkpoint.storage.datafile import crc32
from truestep.checkpoint.storage.folder import Transaction
from truestep.checkpoint.storage.memory import chunks, stream
from truestep.checkpoint.storage.places import Place, polling
from truestep.checkpoint.storage.source import Entry
from truestep.checkpoint.storage.writer import Writer
from truestep.errors import TruestepError, warn
from truestep.ranks import Rendezvous, digest
from truestep.torch_internals.distributed import store_of

_PREFIX = "truestep/saves/"
_SAME_OCCASION = 300.0  # seconds after which another rank's save counts as an earlier one
_GRACE = 2.0  # seconds for that rank to begin a newer save, which is then the one to compare with

Fingerprints = dict[str, list[int]]
"""For each entry, two checksums: of its state without the buffers, and of the buffers."""
_STATE, _BUFFERS = 0, 1


def require_alike(
    rendezvous: Rendezvous | None,
    folder: Place,
    writer: Writer,
    entries: Mapping[str, Entry],
    objects: Mapping[str, Any],
) -> Callable[[Transaction], None]:
    """Raise if the ranks that save together differ in something that is saved only once.

    Returns a check to run at the commit, against ranks that save to the same folder on their own.
    """
    if has_peers():
        marks = _fingerprints(writer, entries, objects)
        if rendezvous:
            _compare(rendezvous, entries, marks)
        if not writer.rank and has_peers(rendezvous.size if rendezvous else 1):
            return _Peers(folder, marks).check
    return lambda _: None


def _fingerprints(
    writer: Writer, entries: Mapping[str, Entry], objects: Mapping[str, Any]
) -> Fingerprints:
    """Taken from the entries as they are encoded, so they cover just what would be written."""
    mark = cache(lambda key: _mark(writer.whole_tensor(key)))

    def walk(node: Any, buffers: dict[str, list[Any]]) -> Any:
        match node:
            case list():
                return [walk(item, buffers) for item in node]
            case {"tensor": str(key)} if len(node) == 1:
                return mark(key) or key
            case {"set": list(items)} | {"frozenset": list(items)} if len(node) == 1:
                return sorted(map(repr, items))  # Their order differs from process to process.
            case {"device": str(device)} if len(node) == 1:
                return device.partition(":")[0]
            case dict():
                found = {name: walk(item, buffers) for name, item in node.items()}
                for name in found.keys() & buffers.keys():
                    buffers[name].append(found.pop(name))
                return sorted(found.items())
        return node

    result = {}
    for key, entry in entries.items():
        model = objects[key]._checkpoint_model() if entry.kind == "average" else objects[key]
        is_model = isinstance(model, nn.Module)
        buffers: dict[str, list[Any]] = {
            name: [] for name in (names.named_tensors(model, parameters=False) if is_model else ())
        }
        rest = walk(writer.encoded(key), buffers)
        result[key] = [digest(rest), 0 if is_model and _broadcasts(model) else digest(buffers)]
    return result


def _broadcasts(model: nn.Module) -> bool:
    """Whether DDP overwrites all ranks' buffers with rank 0's, so that saving those is enough."""
    kind = nn.parallel.DistributedDataParallel
    return any(isinstance(m, kind) and m.broadcast_buffers for m in model.modules())


def _mark(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    if tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1:
        # Only these sums leave the GPU.
        sums = [_weighted_sum(chunk) for chunk in chunks(tensor.detach())]
        return tensor.dtype, tuple(tensor.shape), torch.stack(sums).tolist()
    return tensor.dtype, tuple(tensor.shape), [crc32(view) for view in stream(tensor)]


def _weighted_sum(chunk: Tensor) -> Tensor:
    """The sum of the bits, each element weighted by its position so that their order counts."""
    bits = chunk.reshape(-1).contiguous().view(torch.int16)
    return (bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()


def _unlike(ranks: list[Fingerprints], part: int) -> list[str]:
    shared = [key for key in ranks[0] if all(key in marks for marks in ranks)]
    return [key for key in shared if len({marks[key][part] for marks in ranks}) > 1]


def _listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys))


def _about_buffers(keys: list[str], whose: str) -> str:
    return (
        f"The ranks differ in the buffers of {_listed(keys)}, and only {whose} are saved. "
        f"To save each rank's own, pass per_rank={keys} on all ranks."
    )


def _compare(rendezvous: Rendezvous, entries: Mapping[str, Entry], own: Fingerprints) -> None:
    """Raise if the ranks' weights or state differ. For other values, warn and save rank 0's."""
    unlike, buffers = rendezvous.exchange(
        own, lambda ranks: [_unlike(ranks, _STATE), _unlike(ranks, _BUFFERS)]
    )
    if trained := [key for key in unlike if entries[key].kind not in ("value", "object")]:
        raise TruestepError(
            f"Nothing was saved, because the ranks differ in {_listed(trained)}, and one rank's "
            f"would stand for all. To save each rank's own, pass per_rank={unlike}."
        )
    if unlike and rendezvous.rank == 0:
        message = f"The ranks differ in {_listed(unlike)}, and only rank 0's is saved."
        warn(f"{message} To save each rank's own, pass per_rank={unlike}.")
    if buffers and rendezvous.rank == 0:
        warn(_about_buffers(buffers, "rank 0's"))


class _Post(NamedTuple):
    rank: int
    number: int  # of this rank's saves to the folder
    time: float
    marks: Fingerprints


_last_posts: "WeakKeyDictionary[Any, dict[str, _Post]]" = WeakKeyDictionary()
_started = time.time()  # After a restart by torchrun, the store still has the earlier posts.
_inherited: "WeakSet[Any]" = WeakSet()  # A forked child must not use its parent's connection.


def has_peers(together: int = 1) -> bool:
    """Whether the job has more ranks than the number that make this save together."""
    return (
        is_distributed() and dist.get_world_size() > together and dist.group.WORLD not in _inherited
    )


class _Peers:
    """Compares a save with those that other ranks make on their own, through the job's store.

    If the store cannot be reached, the save goes ahead.
    """

    def __init__(self, folder: Place, marks: Fingerprints) -> None:
        group: Any = dist.group.WORLD
        posts = _last_posts.setdefault(group, {})
        self._previous = posts.get(str(folder))
        number = self._previous.number + 1 if self._previous else 1
        self._own = posts[str(folder)] = _Post(dist.get_rank(), number, time.time(), marks)
        self._folder, self._store = folder, store_of(group)
        self._has_warned = False

    def check(self, current: Transaction) -> None:
        """Raise if another rank is saving other state to this folder, or has just done so."""
        with suppress(RuntimeError):  # first, so that of two ranks at least one sees the other
            self._store.set(_PREFIX + current.save_id, json.dumps(self._own))
        for _ in polling(_GRACE):
            committed, under_way = current.neighbours()
            rivals = self._rivals(under_way | {committed} if committed else under_way)
            unlike = {
                id: keys for id, post in rivals.items() if (keys := self._differ(post, _STATE))
            }
            if unlike.keys() != {committed}:
                break
        for id, keys in unlike.items():
            if id == committed and self._own.time - rivals[id].time > _SAME_OCCASION:
                self._warn(f"This replaces what rank {rivals[id].rank} saved to {self._folder}.")
                continue
            message = self._refusal(rivals[id].rank, keys)
            with suppress(RuntimeError):  # The other rank stops too, if it has not yet committed.
                self._store.set(f"{_PREFIX}{id}/refused", message)
            raise TruestepError(message)
        if refusal := self._get(f"{current.save_id}/refused"):
            raise TruestepError(refusal)
        buffers = sorted({key for post in rivals.values() for key in self._differ(post, _BUFFERS)})
        if buffers:
            self._warn(_about_buffers(buffers, "one rank's"))

    def _rivals(self, ids: set[str]) -> dict[str, _Post]:
        """The last save of each other rank, unless it matches an earlier save of this rank."""
        posts = {id: _Post(*json.loads(text)) for id in ids if (text := self._get(id))}
        last = {posts[id].rank: id for id in sorted(posts, key=lambda id: posts[id].number)}
        return {
            id: posts[id]
            for rank, id in last.items()
            if rank != self._own.rank
            and posts[id].time > _started
            and posts[id].number >= self._own.number
            and not (self._previous and self._is_like(self._previous, posts[id]))
        }

    @staticmethod
    def _is_like(one: _Post, other: _Post) -> bool:
        return one.marks.keys() == other.marks.keys() and not _unlike(
            [one.marks, other.marks], _STATE
        )

    def _differ(self, other: _Post, part: int) -> list[str]:
        on_one_side = sorted(self._own.marks.keys() ^ other.marks.keys()) if part == _STATE else []
        return _unlike([self._own.marks, other.marks], part) + on_one_side

    def _refusal(self, rank: int, keys: list[str]) -> str:
        first, second = sorted([rank, self._own.rank])
        return (
            f"Ranks {first} and {second} both save to {self._folder}, but they differ in "
            f"{_listed(keys)}, and one rank's would stand for all. To save each rank's own, pass "
            f"per_rank={keys} on all ranks. If rank 0's is enough, save on rank 0 only."
        )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _get(self, key: str) -> str:
        with suppress(RuntimeError):
            if self._store.check([_PREFIX + key]):
                return self._store.get(_PREFIX + key).decode()
        return ""


def _note_fork() -> None:
    global _started
    _started = time.time()
    if is_distributed():
        _inherited.add(dist.group.WORLD)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
