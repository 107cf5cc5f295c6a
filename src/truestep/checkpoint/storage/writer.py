"""Writing a checkpoint: each rank encodes and writes its part, and one rank commits them all."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.checkpoint.storage import datafile, manifest
from truestep.checkpoint.storage.folder import Transaction, transaction
from truestep.checkpoint.storage.memory import DTYPE_NAMES, flat_copy, identity
from truestep.checkpoint.storage.pieces import Piece
from truestep.checkpoint.storage.places import Place, place_of
from truestep.checkpoint.storage.regions import Region, cover_exactly, decode_region, encode_region
from truestep.checkpoint.storage.saves import data_file_name
from truestep.checkpoint.storage.source import Entry, Progress
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.storage.values import Encoder, unstorable
from truestep.errors import TruestepError
from truestep.strides import memory_order

# The safetensors library refuses a header of more than 100 MB.
_HEADER_BYTES = 32 << 20
_SAME_ON_ALL = "All ranks must save the same objects, sharded in the same way."

Fragment = dict[str, Any]
"""One rank's part of the manifest: its "entries", its "files", and its "tensors"."""


class Writer:
    """One rank's share of a save. Values are encoded at once, and tensors are only referred to.

    A tensor's key is the first path at which it is met. Ranks that add the same entries in the
    same order therefore agree on keys, and that is how their pieces find each other. Rank 0 writes
    all that it is given, and the others only their pieces and their `per_rank` entries.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self._entries: dict[str, dict[str, Any]] = {}
        self._states: dict[str, Any] = {}  # of the entries that all ranks have, written or not
        self._whole: dict[str, Tensor] = {}  # the tensors among them that are no pieces
        self._data: dict[str, Tensor | StoredTensor] = {}  # what this rank writes
        self._records: dict[str, dict[str, Any]] = {}
        self._regions: dict[str, dict[str, Any]] = {}
        # A tensor is kept beside its key, so that no other gets its address or its id.
        self._keys: dict[object, tuple[str, object]] = {}
        self._is_per_rank = False
        self._encoder = Encoder(self._store)

    def add(self, key: str, entry: Entry, per_rank: bool = False) -> None:
        """Add an entry. All ranks must add the same keys.

        A process that writes for all ranks adds a `per_rank` key once for each, in their order.
        """
        record: dict[str, Any] = {"kind": entry.kind, "type": entry.type}
        if entry.files:
            record["files"] = entry.files
        if entry.about:
            record["about"] = entry.about
        self._is_per_rank = per_rank
        if per_rank:
            shared, self._keys = self._keys, {}  # Its tensors are no other rank's.
            earlier = self._entries.get(key, {}).get("ranks", [])
            path = f"{key}@{self.rank + len(earlier)}"
            record["ranks"] = [*earlier, self._encoder.encode(entry.state, path)]
            self._keys = shared
        else:
            record["state"] = self._states[key] = self._encoder.encode(entry.state, key)
        if per_rank or self.rank == 0:
            self._entries[key] = record

    def encoded(self, key: str) -> Any:
        """The state of an entry that is not `per_rank`, as the manifest would hold it."""
        return self._states[key]

    def whole_tensor(self, key: str) -> Tensor | None:
        """The tensor that an encoded state refers to, unless this rank has only a piece of it."""
        return self._whole.get(key)

    def check(self) -> None:
        """Raise if anything that was added cannot be stored."""
        if self._encoder.refused:
            raise unstorable(self._encoder.refused)
        manifest.check_count(len(self._data), "The checkpoint")

    def detach(self) -> None:
        """Copy the tensors to host memory, so that training may go on before they are written."""
        self._data = {
            k: flat_copy(t) if isinstance(t, Tensor) else t for k, t in self._data.items()
        }
        self._keys.clear()
        self._whole.clear()

    def write(
        self, folder: Path | Place, save_id: str, progress: Progress | None = None
    ) -> Fragment:
        """Write this rank's data files durably. They mean nothing until they are committed."""
        self.check()
        files: list[dict[str, Any]] = []
        tensors = {}
        for keys in self._batches():
            name = data_file_name(save_id, self.rank, len(files))
            batch = {key: self._data[key] for key in keys}
            record, offsets = datafile.write(place_of(folder) / name, batch, progress)
            for key in keys:
                piece = {"file": len(files), "offset": offsets[key], **self._regions.get(key, {})}
                tensors[key] = {**self._records[key], "pieces": [piece]}
            files.append({"name": name, **record})
        return {"entries": self._entries, "files": files, "tensors": tensors}

    def save(
        self,
        folder: Path | Place,
        progress: Progress | None = None,
        after: int = 0,
        check: Callable[[Transaction], None] = lambda _: None,
    ) -> None:
        """Write and commit a checkpoint that has no other part, dated `after` a time.

        `check` runs before and after the data is written, and may stop the save by raising.
        """
        self.check()
        with transaction(folder, after) as current:
            check(current)
            fragment = self.write(current.folder, current.save_id, progress)
            check(current)
            commit(current, [fragment])

    def _batches(self) -> Iterator[list[str]]:
        """The keys for each data file, by an upper bound on the size of its header."""
        batch: list[str] = []
        size = 0
        for key in self._data:
            batch.append(key)
            size += 100 + len(key) * (2 if key.isascii() else 12)
            if size > _HEADER_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _store(self, value: Tensor | Piece | StoredTensor, path: str) -> str:
        mark = identity(value) if isinstance(value, Tensor) else id(value)
        if mark in self._keys:
            return self._keys[mark][0]
        key = path.encode(errors="replace").decode()
        while key in self._records or key == "__metadata__":
            key += "#"
        self._keys[mark] = key, value
        data = value.data if isinstance(value, Piece) else value
        self._records[key] = {"dtype": DTYPE_NAMES[data.dtype], "shape": list(value.shape)}
        if order := memory_order(value) if isinstance(value, Tensor) else value.order:
            self._records[key]["order"] = list(order)
        if isinstance(value, Tensor):
            self._whole[key] = value
        if isinstance(value, Piece):
            if data.numel() != math.prod(value.region.sizes):
                raise ValueError(f"{path}: {data.numel()} elements for {value.region}")
            self._regions[key] = encode_region(value.region)
        if self.rank == 0 or self._is_per_rank or (key in self._regions and data.numel()):
            self._data[key] = data
        return key


def commit(current: Transaction, fragments: Sequence[Fragment]) -> None:
    """Join what the ranks have written into the first fragment, and make that the manifest."""
    body = fragments[0]
    for fragment in fragments[1:]:
        _join(body, fragment)
    problems = []
    for key, record in body["tensors"].items():
        pieces: dict[Region | None, Any] = {}
        for piece in record["pieces"]:  # Groups of ranks that each shard a replica repeat pieces.
            pieces.setdefault(decode_region(piece), piece)
        record["pieces"] = list(pieces.values())
        regions = [region for region in pieces if region is not None]
        if regions and (None in pieces or not cover_exactly(regions, tuple(record["shape"]))):
            problems.append(f"\n  {key}: its pieces do not make up the shape {record['shape']}")
    if problems:
        raise TruestepError(f"Nothing was saved:{''.join(problems)}\n{_SAME_ON_ALL}")
    current.commit(body)


def _join(body: Fragment, fragment: Fragment) -> None:
    for key, record in fragment["tensors"].items():
        (piece,) = record["pieces"]
        piece["file"] += len(body["files"])
        known = body["tensors"].setdefault(key, record)
        one, other = ((r["dtype"], r["shape"]) for r in (known, record))
        if one != other:
            raise TruestepError(
                f"Nothing was saved: {key} is {one} on one rank, {other} on another. {_SAME_ON_ALL}"
            )
        if known is not record:
            known["pieces"].append(piece)
    body["files"] += fragment["files"]
    for key, record in fragment["entries"].items():
        body["entries"][key]["ranks"] += record["ranks"]


def save_values(folder: Path | Place, values: Mapping[str, Any]) -> None:
    """Save plain values from this process alone. A module or the like among them is refused."""
    writer = Writer()
    for key, value in values.items():
        writer.add(key, Entry("value", value))
    writer.save(folder)
