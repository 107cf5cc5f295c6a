"""Python values as JSON, so that each comes back with its type and nothing is pickled."""

import argparse
import base64
import dataclasses
import datetime
import enum
import math
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.storage.memory import DTYPE_NAMES, DTYPES, bytes_of, why_unsupported
from truestep.checkpoint.storage.nested import tensors_in
from truestep.checkpoint.storage.pieces import NO_BLOCK, Piece, is_sharded, piece_to_write
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.errors import TruestepError
from truestep.torch_internals.state_dicts import module_versions, set_module_versions

MAX_NESTING = 100
MAX_DIMENSIONS = 64
_INLINE_BYTES = 1024

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_NAMESPACES = {"namespace": argparse.Namespace, "simple_namespace": types.SimpleNamespace}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float, str, OrderedDict)}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_SEQUENCES | _NAMESPACES).items()}

# Values without parts: the tag, the exact types, the way to JSON, and the way back.
_ATOMS: list[tuple[str, tuple[type, ...], Callable[[Any], Any], Callable[[Any], Any]]] = [
    ("int", (int,), hex, lambda text: int(text, 16)),
    ("float", (float,), repr, float),
    ("complex", (complex,), repr, complex),
    ("range", (range,), lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    ("dtype", (torch.dtype,), DTYPE_NAMES.get, DTYPES.__getitem__),
    ("device", (torch.device,), str, torch.device),
    ("torch_version", (type(torch.__version__),), str, type(torch.__version__)),
    ("path", (pathlib.PosixPath, pathlib.WindowsPath), pathlib.PurePath.as_posix, pathlib.Path),
    ("date", (datetime.date,), datetime.date.isoformat, datetime.date.fromisoformat),
    (
        "datetime",
        (datetime.datetime,),
        datetime.datetime.isoformat,
        datetime.datetime.fromisoformat,
    ),
    (
        "timedelta",
        (datetime.timedelta,),
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
]
_ATOM_WRITERS = {kind: (tag, write) for tag, kinds, write, _ in _ATOMS for kind in kinds}
_ATOM_READERS = {tag: read for tag, _, _, read in _ATOMS}


class Encoder:
    """Turns values into JSON. Tensors go to `store`, and what cannot be stored to `refused`."""

    def __init__(self, store: Callable[[Tensor | Piece | StoredTensor, str], str]) -> None:
        self.store = store
        self.refused: list[str] = []
        self._open: set[int] = set()
        self._pieces: dict[int, tuple[Any, Piece | Tensor | None]] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if (
            value is None
            or kind in (str, bool)
            or (kind is int and value.bit_length() <= 53)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if is_sharded(value):
            return self._sharded(value, path)
        if isinstance(value, Tensor | Piece | StoredTensor):
            return self._tensor(value, path)
        if kind in _ATOM_WRITERS:
            tag, write = _ATOM_WRITERS[kind]
            return {tag: write(value)}
        if id(value) in self._open:
            return self._refuse(path, "a container that contains itself")
        if len(self._open) >= MAX_NESTING:
            return self._refuse(path, f"nested more than {MAX_NESTING} levels deep")
        self._open.add(id(value))
        node = self._container(value, path)
        self._open.remove(id(value))
        return node

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is dict:
            return {"dict": self._mapping(value, path)}
        if kind is list:
            return self._items(value, path)
        if isinstance(value, enum.Enum):
            return self.encode(value.value, path)
        if (fields := fields_of(value)) is not None:
            return {"dict": self._mapping(fields, path)}
        if kind in _SEQUENCES.values():
            if kind in (set, frozenset) and any(tensors_in(list(value))):
                return self._refuse(path, "a set of tensors; use a list")
            if kind in (set, frozenset) and not all(map(_stays_hashable, value)):
                return self._refuse(path, "a set whose items become dicts or lists; use a list")
            return {_TAGS[kind]: self._items(value, path)}
        if kind is OrderedDict:
            versions = module_versions(value)
            versions = None if versions is None else self.encode(dict(versions), path)
            return {"ordered_dict": [self._mapping(value, path), versions]}
        if kind is Counter:
            return {"counter": self._mapping(value, path)}
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            factory = value.default_factory and value.default_factory.__name__
            return {"default_dict": [self._mapping(value, path), factory]}
        if kind is deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if kind in _NAMESPACES.values():
            return {_TAGS[kind]: self._mapping(vars(value), path)}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._bytes(value, path)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and _is_storable(value.dtype):
            shape = list(value.shape) if kind is np.ndarray else None
            content = self._bytes(np.asarray(value).tobytes(), path)
            return {"numpy": [np.asarray(value).dtype.str, shape, content]}
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        if isinstance(value, np.ndarray):
            name += f" of dtype {value.dtype}"
        return self._refuse(path, f"a {name}; turn it into dicts, lists, numbers and strings")

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.encode(item, f"{path}/{index}") for index, item in enumerate(items)]

    def _mapping(self, mapping: Any, path: str) -> Any:
        if all(type(key) is str for key in mapping):
            return {key: self.encode(item, f"{path}/{key}") for key, item in mapping.items()}
        if any(tensors_in(list(mapping))):
            return self._refuse(path, "a dict with tensors for keys; key it by name")
        keys = [key.value if isinstance(key, enum.Enum) else key for key in mapping]
        if not all(map(_stays_hashable, keys)) or len(set(keys)) < len(keys):
            return self._refuse(path, "a dict whose keys would be equal or unhashable once saved")
        return [
            [self.encode(key, f"{path}/<key>"), self.encode(item, f"{path}/{key}")]
            for key, item in mapping.items()
        ]

    def _bytes(self, content: bytes | bytearray, path: str) -> Any:
        if len(content) <= _INLINE_BYTES:
            return base64.b64encode(content).decode()
        return self._tensor(torch.frombuffer(bytearray(content), dtype=torch.uint8), path)

    def _sharded(self, value: Any, path: str) -> Any:
        if id(value) not in self._pieces:  # Tied names must get the same piece.
            self._pieces[id(value)] = value, piece_to_write(value)
        piece = self._pieces[id(value)][1]
        return self._refuse(path, NO_BLOCK) if piece is None else self._tensor(piece, path)

    def _tensor(self, value: Tensor | Piece | StoredTensor, path: str) -> Any:
        data = value.data if isinstance(value, Piece) else value
        if isinstance(data, Tensor) and (reason := why_unsupported(data)):
            if data is not value or data.layout != torch.sparse_coo or data.is_meta:
                return self._refuse(path, reason)
            data = data.detach().coalesce()
            return {"sparse": self._items([data.indices(), data.values(), data.shape], path)}
        if (count := len(value.shape)) > MAX_DIMENSIONS:
            return self._refuse(
                path, f"a tensor of {count} dimensions; the limit is {MAX_DIMENSIONS}"
            )
        return {"tensor": self.store(value, path)}

    def _refuse(self, path: str, reason: str) -> None:
        self.refused.append(f"{path}: {reason}")


def decode(node: Any, find: Callable[[str], StoredTensor], depth: int = 0) -> Any:
    """The value that `node` encodes, with a `StoredTensor` in the place of each tensor."""
    kind = type(node)
    if kind is not dict and kind is not list:
        return node
    if depth > MAX_NESTING:
        raise ValueError(f"a value is nested more than {MAX_NESTING} levels deep")
    if kind is list:
        return [decode(item, find, depth + 1) for item in node]
    ((tag, body),) = node.items()
    if tag == "tensor":
        return find(body)
    if tag in _ATOM_READERS:
        return _ATOM_READERS[tag](body)

    def mapping(pairs: Any) -> dict[Any, Any]:
        if type(pairs) is dict:
            return {key: decode(item, find, depth + 1) for key, item in pairs.items()}
        return {decode(key, find, depth + 1): decode(item, find, depth + 1) for key, item in pairs}

    def content(data: Any) -> bytes:
        if type(data) is str:
            return base64.b64decode(data, validate=True)
        return bytes(bytes_of(find(data["tensor"]).read()))

    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(body, find, depth))
    if tag in _NAMESPACES:
        return _NAMESPACES[tag](**mapping(body))
    match tag:
        case "dict":
            return mapping(body)
        case "ordered_dict":
            ordered = OrderedDict(mapping(body[0]))
            if body[1] is not None:
                set_module_versions(ordered, OrderedDict(decode(body[1], find, depth + 1)))
            return ordered
        case "counter":
            return Counter(mapping(body))
        case "default_dict":
            return defaultdict(body[1] and _FACTORIES[body[1]], mapping(body[0]))
        case "deque":
            return deque(decode(body[0], find, depth), body[1])
        case "bytes":
            return content(body)
        case "bytearray":
            return bytearray(content(body))
        case "numpy" if type(body[0]) is str and _is_storable(dtype := np.dtype(body[0])):
            array = np.frombuffer(content(body[2]), dtype).reshape(body[1] or ()).copy()
            return array[()] if body[1] is None else array
        case "sparse":
            indices, values, shape = decode(body, find, depth)
            parts = indices.read(), values.read(), shape
            return torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
    raise ValueError(f"{tag!r} is not a kind of value")


def unstorable(reasons: list[str]) -> TruestepError:
    lines = "".join(f"\n  {line}" for line in reasons)
    return TruestepError(f"Nothing was saved, because these cannot be stored:{lines}")


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass's instance, by name. None for any other value."""
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return None
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _stays_hashable(value: Any) -> bool:
    if isinstance(value, enum.Enum):
        return _stays_hashable(value.value)
    if isinstance(value, tuple | frozenset):
        return all(map(_stays_hashable, value))
    return isinstance(value, Hashable) and fields_of(value) is None


def _is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcSUMm" and dtype.itemsize > 0
