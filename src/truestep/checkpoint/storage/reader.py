"""Reading a checkpoint: any entry, and any region of any tensor, whichever ranks wrote it."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.storage import manifest, places
from truestep.checkpoint.storage.blocks import DataFile, LocalFile, RemoteFile, Spool
from truestep.checkpoint.storage.datafile import BLOCK
from truestep.checkpoint.storage.disk import reading, well_formed
from truestep.checkpoint.storage.memory import (
    CHUNK,
    DTYPES,
    bytes_of,
    is_addressable,
    is_flat,
    writing_to,
)
from truestep.checkpoint.storage.places import Local, Place, place_of, polling
from truestep.checkpoint.storage.regions import (
    Box,
    Region,
    Shape,
    Span,
    boxes,
    checked_sizes,
    cover_exactly,
    decode_region,
    fits,
    views,
)
from truestep.checkpoint.storage.saves import DATA_FILE, saves_in
from truestep.checkpoint.storage.source import (
    KINDS,
    Entry,
    EntryKind,
    Progress,
    Source,
    check_layout,
)
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.storage.threads import run_all
from truestep.checkpoint.storage.values import MAX_DIMENSIONS, decode
from truestep.errors import DamagedCheckpointError

_BLOCKS_PER_JOB = 16
_FILES_HELD_OPEN = 64


class Checkpoint(Source):
    """A folder in truestep's format. Opening it checks the manifest and the size of each file."""

    def __init__(self, folder: Path | Place) -> None:
        self._folder = place_of(folder)
        self.name = str(self._folder)
        self._manifest = self._folder / manifest.NAME
        self._tensors: dict[str, OnDisk] = {}
        self.files: list[DataFile] = []
        self._spool = Spool()
        pauses, failed_at = (True for _ in polling(places.PATIENCE)), None
        while True:
            self._head = manifest.head(self._manifest)
            try:
                self._open_newest()
                return
            except DamagedCheckpointError:
                # A save that has just replaced the checkpoint takes the old files away. So damage
                # counts only if the same manifest shows it twice, and no newer one is on its way.
                is_lasting = failed_at == self._head and not self.has_changed()
                if is_lasting and not (self._is_view_late() and next(pauses, False)):
                    raise
                failed_at = self._head

    def has_changed(self) -> bool:
        return manifest.head(self._manifest) != self._head

    def _is_view_late(self) -> bool:
        """Whether another client has just committed, and this one still shows the old manifest."""
        with suppress(OSError):
            named = {file.place.name for file in self.files}
            for save in saves_in(self._folder).values() if isinstance(self._folder, Local) else ():
                if not save.draft and named.isdisjoint(file.name for file in save.data):
                    written = max(file.modified() for file in save.files())
                    if written > max(self._manifest.modified(), time.time() - places.PATIENCE):
                        return True
        return False

    def _open_newest(self) -> None:
        self.files = []
        try:
            fields = manifest.read(self._manifest)
        except DamagedCheckpointError:
            # On a mount without a rename, a save may have been killed as it wrote the manifest.
            with reading(self._folder):
                copies = [save.copy for save in saves_in(self._folder).values() if save.copy]
            for copy in sorted(copies, key=lambda c: -(manifest.created(manifest.head(c)) or 0)):
                with suppress(DamagedCheckpointError):
                    self._open(manifest.read(copy))
                    return
            raise
        self._open(fields)

    def _open(self, fields: dict[str, Any]) -> None:
        self.files = []
        with well_formed(self._manifest):
            self.format = f"truestep, version {fields['version']}"
            self.created = fields["created"]
            self._entries, self._records = fields["entries"], fields["tensors"]
            if len(self._records.keys()) != fields["count"]:
                raise ValueError("its count of tensors is wrong")
            for key, record in self._entries.items():
                states = record.get("ranks", [None])
                if record["kind"] not in KINDS or type(states) is not list or not states:
                    raise ValueError(f"{key!r} is not a kind of entry")
            self._kinds = {key: record["kind"] for key, record in self._entries.items()}
            for record in fields["files"]:
                if not DATA_FILE.fullmatch(record["name"]):
                    raise ValueError(f"{record['name']!r} is not the name of a data file")
                arguments = self._folder / record["name"], record["size"], record["crc32"]
                is_local = isinstance(self._folder, Local)
                self.files.append(
                    LocalFile(*arguments) if is_local else RemoteFile(*arguments, self._spool)
                )

        def open_file(file: DataFile) -> None:
            file.open()  # An open file outlives its name, should a save replace the checkpoint.
            if len(self.files) > _FILES_HELD_OPEN:
                file.close()

        try:
            run_all(open_file, self.files, self._folder.requests)
        except BaseException:
            self.close()
            raise

    def kinds(self) -> dict[str, EntryKind]:
        return self._kinds

    def ranks(self, key: str) -> int | None:
        record = self._entries[key]
        return len(record["ranks"]) if "ranks" in record else None

    def entry(self, key: str, rank: int = 0) -> Entry:
        record = self._entries[key]
        with well_formed(self._manifest):
            state = decode(
                record["ranks"][rank] if "ranks" in record else record["state"], self.tensor
            )
            files, about = record.get("files"), record.get("about")
            entry = Entry(record["kind"], state, record["type"], files, about)
            check_layout(entry)
        return entry

    def tensor(self, key: str) -> "OnDisk":
        if key not in self._tensors:
            self._tensors[key] = OnDisk(key, self._records[key], self.files)
        return self._tensors[key]

    def verify(self, everything: bool = False, progress: Progress | None = None) -> None:
        jobs = []
        for file in self.files:
            blocks = sorted(file.unverified(0, file.size) if everything else file.expected)
            file.expected = set()
            for start in range(0, len(blocks), _BLOCKS_PER_JOB):
                jobs.append((file, blocks[start : start + _BLOCKS_PER_JOB]))
        total = sum(len(blocks) for _, blocks in jobs) * BLOCK
        done: list[None] = []
        errors: dict[str, DamagedCheckpointError] = {}

        def check(job: tuple[DataFile, list[int]]) -> None:
            file, blocks = job
            try:
                file.verify(blocks, will_read=not everything)
            except DamagedCheckpointError as error:
                errors.setdefault(file.place.name, error)
            done.append(None)
            if progress:
                progress(total * len(done) // len(jobs), total)

        run_all(check, jobs, None if isinstance(self._folder, Local) else self._folder.requests)
        if errors:
            raise DamagedCheckpointError("\n".join(str(errors[path]) for path in sorted(errors)))

    def close(self) -> None:
        for file in self.files:
            file.close()
        self._spool.close()


class OnDisk(StoredTensor):
    """A tensor whose pieces lie in data files."""

    __slots__ = ("pieces",)

    def __init__(self, key: str, record: dict[str, Any], files: list[DataFile]) -> None:
        shape, dtype = checked_sizes(record["shape"]), DTYPES[record["dtype"]]
        order = checked_sizes(record["order"]) if "order" in record else None
        if len(shape) > MAX_DIMENSIONS or math.prod(n or 1 for n in shape) >= 1 << 60:
            raise ValueError(f"{key} has an impossible shape")
        if order is not None and sorted(order) != list(range(len(shape))):
            raise ValueError(f"{key} has an impossible order of dimensions")
        if "qint" in record["dtype"] or "quint" in record["dtype"]:
            raise ValueError(f"{key} is quantized")
        super().__init__(shape, dtype, order)
        self.pieces: list[tuple[DataFile, int, Region | None]] = []  # The int is a byte offset.
        for piece in record["pieces"]:
            index, offset = checked_sizes((piece["file"], piece["offset"]))
            region = decode_region(piece)
            size = math.prod(shape if region is None else region.sizes) * dtype.itemsize
            if offset + size > files[index].size:
                raise ValueError(f"{key} lies outside its file")
            self.pieces.append((files[index], offset, region))
        if not self._is_whole():
            regions = [region or Span(0, self.numel()) for _, _, region in self.pieces]
            if not cover_exactly(regions, shape):
                raise ValueError(f"the pieces of {key} do not make up its shape")

    def expect(self, region: Region | None = None) -> None:
        if region is None and self._is_whole():
            file, offset, _ = self.pieces[0]
            file.expect(offset, self.nbytes)
            return
        for wanted, _ in boxes(self._checked(region), self.shape):
            for file, offset, held, common in self._overlaps(wanted):
                first = _position(common.offsets, held)
                last = _position(tuple(start + size - 1 for start, size in zip(*common)), held)
                width = self.dtype.itemsize
                file.expect(offset + first * width, (last - first + 1) * width)

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        if out.shape != (self.shape if region is None else region.sizes):
            raise ValueError(f"cannot read {region or self} into the shape {tuple(out.shape)}")
        if region is None and self._is_whole() and out.dtype == self.dtype and is_flat(out):
            file, offset, _ = self.pieces[0]
            file.read_into(bytes_of(out), offset)
        elif not is_addressable(out):
            out.detach().copy_(self.read(region=region))
        else:
            with writing_to(out):
                for wanted, target in views(out, self._checked(region), self.shape):
                    for file, offset, held, common in self._overlaps(wanted):
                        index = common.within(held)
                        self._copy(target[common.within(wanted)], file, offset, held.sizes, index)
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)

    def _is_whole(self) -> bool:
        return len(self.pieces) == 1 and self.pieces[0][2] is None

    def _checked(self, region: Region | None) -> Region | None:
        if region is not None and not fits(region, self.shape):
            raise ValueError(f"{region} is not within the shape {self.shape}")
        return region

    def _overlaps(self, wanted: Box) -> Iterator[tuple[DataFile, int, Box, Box]]:
        """Each saved box that meets `wanted`: its file, its offset, the box, and the overlap."""
        for file, offset, region in self.pieces:
            for held, before in boxes(region, self.shape):
                if (common := held.overlap(wanted)) is not None:
                    yield file, offset + before * self.dtype.itemsize, held, common

    def _copy(
        self, out: Tensor, file: DataFile, offset: int, sizes: Shape, index: tuple[slice, ...]
    ) -> None:
        """Fill `out` with `block[index]`, where the block of `sizes` lies at `offset`."""
        if not sizes:
            out, sizes, index = out[None], (1,), (slice(0, 1),)
        row = math.prod(sizes[1:]) * self.dtype.itemsize
        offset += index[0].start * row
        if out.shape[1:] == sizes[1:] and out.dtype == self.dtype and is_flat(out):
            file.read_into(bytes_of(out), offset)
        elif len(sizes) > 1 and (row > CHUNK or len(out) == 1):
            for number, part in enumerate(out):
                self._copy(part, file, offset + number * row, sizes[1:], index[1:])
        else:
            for part in out.split(CHUNK // row):
                rows = torch.empty((len(part), *sizes[1:]), dtype=self.dtype, device="cpu")
                file.read_into(bytes_of(rows), offset)
                part.copy_(rows[(slice(None), *index[1:])])
                offset += rows.nbytes


def _position(index: Shape, box: Box) -> int:
    """The number of the box's elements that come before this index."""
    position = 0
    for at, start, size in zip(index, *box):
        position = position * size + at - start
    return position
