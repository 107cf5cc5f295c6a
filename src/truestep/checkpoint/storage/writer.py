"""Writing a checkpoint: each rank encodes and writes its part, and one rank commits them all."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.checkpoint.storage import datafile, manifest
from truestep.checkpoint.storage.folder import Transaction, data_file_name, transaction
from truestep.checkpoint.storage.memory import DTYPE_NAMES, flat_copy, identity, memory_order
from truestep.checkpoint.storage.regions import (
    Piece,
    Region,
    cover_exactly,
    decode_region,
    encode_region,
)
from truestep.checkpoint.storage.source import Entry, Progress
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.storage.values import Encoder
from truestep.errors import TruestepError

# The safetensors library refuses a header of more than 100 MB.
_HEADER_BYTES = 32 << 20

Receipt = dict[str, Any]
"""What one rank has written, as JSON: its entries, its files, and where its tensors are."""


class Writer:
    """One rank's share of a save. Values are encoded at once, and tensors are only referred to.

    A tensor's key is the first path at which it is met. Ranks that add the same entries in the
    same order therefore agree on keys, and that is how their pieces find each other.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self._entries: dict[str, dict[str, Any]] = {}
        self._data: dict[str, Tensor | StoredTensor] = {}
        self._records: dict[str, dict[str, Any]] = {}
        self._regions: dict[str, dict[str, Any]] = {}
        self._keys: dict[object, str] = {}
        self._alive: list[Piece] = []
        self._own: set[str] = set()
        self._encoder = Encoder(self._store)

    def add(self, key: str, entry: Entry, per_rank: bool = False) -> None:
        """Add an entry. One that is `per_rank` must be added by every rank."""
        record: dict[str, Any] = {"kind": entry.kind, "type": entry.type}
        if entry.files:
            record["files"] = entry.files
        if per_rank:
            shared, self._keys = self._keys, {}  # Its tensors are no other rank's.
            record["ranks"] = [self._encoder.encode(entry.state, f"{key}@{self.rank}")]
            self._own.update(self._keys.values())
            self._keys = shared
        else:
            record["state"] = self._encoder.encode(entry.state, key)
        self._entries[key] = record

    def keep_own(self, per_rank: Collection[str]) -> None:
        """Leave to rank 0 all that it has too: everything but pieces and `per_rank` entries."""
        self._entries = {key: self._entries[key] for key in per_rank}
        self._data = {
            key: data
            for key, data in self._data.items()
            if key in self._own or (key in self._regions and data.numel())
        }

    def check(self) -> None:
        """Raise if anything that was added cannot be stored."""
        if self._encoder.refused:
            lines = "".join(f"\n  {line}" for line in self._encoder.refused)
            raise TruestepError(f"Nothing was saved, because these cannot be stored:{lines}")
        manifest.check_count(len(self._data), "The checkpoint")

    def detach(self) -> None:
        """Copy the tensors to host memory, so that training may go on before they are written."""
        self._data = {
            k: flat_copy(t) if isinstance(t, Tensor) else t for k, t in self._data.items()
        }
        self._alive.clear()

    def write(self, folder: Path, save_id: str, progress: Progress | None = None) -> Receipt:
        """Write this rank's data files durably. They mean nothing until they are committed."""
        self.check()
        files: list[dict[str, Any]] = []
        tensors = {}
        for keys in self._batches():
            name = data_file_name(save_id, self.rank, len(files))
            batch = {key: self._data[key] for key in keys}
            record, offsets = datafile.write(folder / name, batch, progress)
            for key in keys:
                piece = {"file": len(files), "offset": offsets[key], **self._regions.get(key, {})}
                tensors[key] = {**self._records[key], "pieces": [piece]}
            files.append({"name": name, **record})
        return {"entries": self._entries, "files": files, "tensors": tensors}

    def save(self, folder: Path, progress: Progress | None = None) -> None:
        """Write and commit a checkpoint that has no other part."""
        self.check()
        with transaction(folder) as current:
            commit(current, [self.write(folder, current.save_id, progress)])

    def _batches(self) -> Iterator[list[str]]:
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
            return self._keys[mark]
        key = stem = path.encode(errors="replace").decode()
        while key in self._data or key == "__metadata__":
            key = f"{stem}#{len(self._data)}" if key == stem else key + "#"
        self._keys[mark] = key
        if isinstance(value, Piece):
            if value.data.numel() != math.prod(value.region.sizes):
                raise ValueError(f"{path}: {value.data.numel()} elements for {value.region}")
            self._alive.append(value)
            self._regions[key] = encode_region(value.region)
            data, order = value.data, value.order
        else:
            data = value  # type: ignore[assignment]
            order = memory_order(value) if isinstance(value, Tensor) else value.order
        self._data[key] = data
        self._records[key] = {"dtype": DTYPE_NAMES[data.dtype], "shape": list(value.shape)}
        if order:
            self._records[key]["order"] = list(order)
        return key


def commit(current: Transaction, receipts: Sequence[Receipt]) -> None:
    """Join what the ranks have written, in the order of ranks, and make it the checkpoint.

    Dicts in an entry that several ranks added are united; for any other value, and for a tensor
    or a piece that several ranks hold, the lowest rank's is kept. The receipts are used up.
    """
    body = receipts[0]
    for receipt in receipts[1:]:
        _join(body, receipt)
    problems = [
        f"{key}: only {len(record['ranks'])} of {len(receipts)} ranks saved their own"
        for key, record in body["entries"].items()
        if "ranks" in record and len(record["ranks"]) != len(receipts)
    ]
    for key, record in body["tensors"].items():
        pieces: dict[Region | None, Any] = {}
        for piece in record["pieces"]:
            pieces.setdefault(decode_region(piece), piece)
        record["pieces"] = list(pieces.values())
        if None not in pieces and not cover_exactly(
            list(filter(None, pieces)), tuple(record["shape"])
        ):
            problems.append(f"{key}: its pieces do not make up the shape {record['shape']}")
    if problems:
        raise TruestepError("\n  ".join(["Nothing was saved:", *problems]))
    names = [record["name"] for record in body["files"]]
    current.commit(manifest.dump(body, time.time_ns()), names)


def _join(body: Receipt, receipt: Receipt) -> None:
    for key, record in receipt["tensors"].items():
        (piece,) = record["pieces"]
        piece["file"] += len(body["files"])
        known = body["tensors"].setdefault(key, record)
        mine, theirs = (
            (r["dtype"], r["shape"], "in pieces" if decode_region(r["pieces"][0]) else "whole")
            for r in (known, record)
        )
        if mine != theirs:
            raise TruestepError(
                f"Nothing was saved: {key} is {mine} on one rank, {theirs} on another."
            )
        if known is not record:
            known["pieces"].append(piece)
    body["files"] += receipt["files"]
    for key, record in receipt["entries"].items():
        known = body["entries"].setdefault(key, record)
        if known.keys() != record.keys() or known["kind"] != record["kind"]:
            raise TruestepError(f"Nothing was saved: the ranks disagree on what {key!r} is.")
        if known is record:
            continue
        if "ranks" in known:
            known["ranks"] += record["ranks"]
        else:
            _unite(known["state"], record["state"])


def _unite(node: Any, other: Any) -> None:
    if type(node) is type(other) is list:
        for pair in zip(node, other):
            _unite(*pair)
    elif (items := _items(node)) is not None:
        for key, item in (_items(other) or {}).items():
            if items.setdefault(key, item) is not item:
                _unite(items[key], item)


def _items(node: Any) -> dict[str, Any] | None:
    """The items of an encoded dict, if its keys are strings."""
    items = node.get("dict") if type(node) is dict else None
    return items if type(items) is dict else None


def save_values(folder: Path, values: Mapping[str, Any]) -> None:
    """Save plain values from this process alone. A module or the like among them is refused."""
    writer = Writer()
    for key, value in values.items():
        writer.add(key, Entry("value", value))
    writer.save(folder.absolute())
