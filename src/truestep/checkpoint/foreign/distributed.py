"""A folder written by torch.distributed.checkpoint, from any number of ranks."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from truestep.checkpoint.foreign import dicts, files
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.foreign.pickles import as_plain
from truestep.checkpoint.instances import CLASS, is_record
from truestep.checkpoint.storage.disk import damaged, open_regular, well_formed
from truestep.checkpoint.storage.memory import DTYPES
from truestep.checkpoint.storage.regions import Box, cover_exactly
from truestep.errors import DamagedCheckpointError, TruestepError
from truestep.ranks import block

METADATA = ".metadata"

_RECORDS = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": set(DTYPES),
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _Record:
    """Takes the place of every allowed class, so that unpickling runs nothing but this."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path) -> None:
        with open_regular(path) as file:
            super().__init__(io.BytesIO(file.read()))
        self.path = path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if name not in _RECORDS.get(module, ()):
            raise TruestepError(
                f"{self.path} asks for {module}.{name}, which is no part of the format of "
                "torch.distributed.checkpoint, and opening it could run code. "
                "If you trust it, load it with torch, and pass ts.load the dict."
            )
        return type(name, (_Record,), {})


def recognises(folder: Path) -> bool:
    return (folder / METADATA).exists()


def read(source: Imported, folder: Path) -> None:
    source.format = "torch.distributed.checkpoint"
    source.paths[folder / METADATA] = set()
    with well_formed(folder / METADATA):
        content = _read(source, folder, _Unpickler(folder / METADATA).load())
    dicts.read(source, content)


def _read(source: Imported, folder: Path, metadata: Any) -> dict[Any, Any]:
    places = {
        (index.fqn, getattr(index, "offset", None)): place
        for index, place in metadata.storage_data.items()
    }
    source.paths |= {_path(folder, place): set() for place in places.values()}
    paths = getattr(metadata, "planner_data", None) or {}
    root: dict[Any, Any] = {}
    for name, item in metadata.state_dict_metadata.items():
        if hasattr(item, "chunks"):
            chunks = [Box(chunk.offsets, chunk.sizes) for chunk in item.chunks]
            if not cover_exactly(chunks, item.size):
                raise ValueError(f"the chunks of {name} do not make up its shape")
            parts = [(box, _item(folder, places[name, box.offsets])) for box in chunks]
            value = _assemble(parts, item.size)
        else:
            try:
                value = _item(folder, places[name, None])
            except DamagedCheckpointError:
                raise
            except TruestepError as error:
                # With a record in its place, the entry around it is refused if it is asked for.
                source.leave(name, str(error))
                value = {CLASS: "object that could not be read"}
        *parents, last = paths.get(name, (name,))
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return {key: _with_lists(value) for key, value in root.items()}


def _path(folder: Path, place: Any) -> Path:
    if Path(place.relative_path).name != place.relative_path:
        raise ValueError(f"{place.relative_path!r} is not a file in the folder")
    return Path(folder, place.relative_path)


def _item(folder: Path, place: Any) -> Any:
    path = _path(folder, place)
    if getattr(place, "transform_descriptors", None):
        raise TruestepError(f"{path} is compressed or encrypted. Save it again without extensions.")
    with open_regular(path) as file:
        if place.offset + place.length > path.stat().st_size:
            raise damaged(path, "it is shorter than its metadata says")
        file.seek(place.offset)
        content = io.BytesIO(io.BufferedReader(file).read(place.length))  # type: ignore[type-var]
    return files.read_item(content, path)


def _assemble(parts: list[tuple[Box, Any]], shape: tuple[int, ...]) -> Any:
    parts = [(box, as_plain(tensor, deep=False)) for box, tensor in parts]
    if len(parts) > 1 and any(is_record(part) for _, part in parts):
        return {CLASS: "tensor subclass in several chunks"}
    if not is_record(parts[0][1]) and any(tensor.shape != box.sizes for box, tensor in parts):
        raise ValueError("a chunk has another shape than its metadata says")
    if len(parts) == 1:
        return parts[0][1]
    whole = torch.empty(shape, dtype=parts[0][1].dtype, device="cpu")
    for box, tensor in parts:
        block(whole, box).copy_(tensor)
    return whole


def _with_lists(node: Any) -> Any:
    """Restore the lists that flattening has turned into dicts with integer keys."""
    if type(node) is not dict:
        return node
    node = {key: _with_lists(value) for key, value in node.items()}
    is_list = node and node.keys() == set(range(len(node)))
    return [node[index] for index in range(len(node))] if is_list else node
