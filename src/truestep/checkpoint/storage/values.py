"""Python values as JSON, so that each comes back with its type and nothing is pickled."""

import argparse
import base64
import copy
import datetime
import math
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.storage.memory import DTYPE_NAMES, DTYPES, bytes_of, obstacle
from truestep.checkpoint.storage.pieces import NO_BLOCK, is_replica, is_spread, piece_of
from truestep.checkpoint.storage.regions import Piece, Span
from truestep.checkpoint.storage.stored import Stored
from truestep.ranks import Portion
from truestep.torch_internals.state_dicts import module_versions, set_module_versions

MAX_NESTING = 100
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

    def __init__(self, store: Callable[[Tensor | Piece | Stored, str], str]) -> None:
        self.store = store
        self.refused: list[str] = []
        self._open: set[int] = set()
        self._pieces: dict[int, tuple[Any, Piece | None]] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if (
            value is None
            or kind in (str, bool)
            or (kind is int and value.bit_length() <= 53)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if isinstance(value, Tensor | Piece | Stored | Portion):
            return self._spread(value, path) if is_spread(value) else self._tensor(value, path)  # type: ignore[arg-type]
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
        if kind in _SEQUENCES.values():
            if kind in (set, frozenset) and any(tensors_in(list(value))):
                return self._refuse(path, "a set of tensors; use a list")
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
        if (kind is np.ndarray or isinstance(value, np.generic)) and _is_plain(value.dtype):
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
        return [
            [self.encode(key, f"{path}/<key>"), self.encode(item, f"{path}/{key}")]
            for key, item in mapping.items()
        ]

    def _bytes(self, content: bytes | bytearray, path: str) -> Any:
        if len(content) <= _INLINE_BYTES:
            return base64.b64encode(content).decode()
        return self._tensor(torch.frombuffer(bytearray(content), dtype=torch.uint8), path)

    def _spread(self, value: Any, path: str) -> Any:
        if id(value) not in self._pieces:
            piece = piece_of(value)
            if piece and is_replica(value) and not _is_replicated(value):
                piece = Piece(piece.data.new_empty(0), piece.shape, Span(0, 0))
            self._pieces[id(value)] = value, piece
        piece = self._pieces[id(value)][1]
        if piece is None:
            return self._refuse(path, NO_BLOCK)
        is_everywhere = not isinstance(value, Portion) and _is_replicated(value)
        return self._tensor(piece.data if is_everywhere else piece, path)

    def _tensor(self, value: Tensor | Piece | Stored, path: str) -> Any:
        data = value.data if isinstance(value, Piece) else value
        if isinstance(data, Tensor) and (reason := obstacle(data)):
            if data is not value or data.layout != torch.sparse_coo or data.is_meta:
                return self._refuse(path, reason)
            data = data.detach().coalesce()
            return {"sparse": self._items([data.indices(), data.values(), data.shape], path)}
        return {"tensor": self.store(value, path)}

    def _refuse(self, path: str, reason: str) -> None:
        self.refused.append(f"{path}: {reason}")


def decode(node: Any, find: Callable[[str], Stored], depth: int = 0) -> Any:
    """The value that `node` encodes, with a `Stored` in the place of each tensor."""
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
        case "numpy" if type(body[0]) is str and _is_plain(dtype := np.dtype(body[0])):
            array = np.frombuffer(content(body[2]), dtype).reshape(body[1] or ()).copy()
            return array[()] if body[1] is None else array
        case "sparse":
            indices, values, shape = decode(body, find, depth)
            parts = indices.read(), values.read(), shape
            return torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
    raise ValueError(f"{tag!r} is not a kind of value")


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """The keys or indices of a container, each with its item; nothing for any other value."""
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return iter(vars(value).items() if type(value) in _NAMESPACES.values() else ())


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor in a value, real or stored, with its path."""
    if isinstance(value, Stored | Tensor):
        yield path, value
    else:
        for key, item in children(value):
            if type(item) not in (str, int, float, bool):
                yield from tensors_in(item, f"{path}/{key}" if path else str(key))


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a value's containers, with `change(tensor)` for each tensor, real or stored."""
    if isinstance(value, Stored | Tensor):
        return change(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_tensors(item, change)
        return result
    kind = type(value)
    if kind in (list, tuple):
        return kind([map_tensors(item, change) for item in value])
    if kind is deque:
        return deque([map_tensors(item, change) for item in value], value.maxlen)
    if kind in _NAMESPACES.values():
        return kind(**map_tensors(vars(value), change))
    return copy.copy(value) if kind in (set, bytearray, np.ndarray) else value


def materialize(value: Any, device: torch.device | str = "cpu") -> Any:
    """A copy of a decoded value with real tensors. Those that were one tensor are one again."""
    made: dict[int, Tensor] = {}

    def read(stored: Stored | Tensor) -> Tensor:
        if id(stored) not in made:
            is_real = isinstance(stored, Tensor)
            made[id(stored)] = stored.to(device, copy=True) if is_real else stored.read(device)  # type: ignore[union-attr]
        return made[id(stored)]

    return map_tensors(value, read)


def same(first: Any, second: Any) -> bool:
    """Whether two decoded values have the same types and bits. NaN equals NaN."""
    if first is second:
        return True
    if isinstance(first, Stored) and isinstance(second, Stored):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        one, other = (s.read().contiguous().view(-1).view(torch.uint8) for s in (first, second))
        return torch.equal(one, other)
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first.to_dense(), second.to_dense())
    if isinstance(first, np.ndarray | np.generic):
        return all(getattr(first, a) == getattr(second, a) for a in ("shape", "dtype")) and (
            first.tobytes() == second.tobytes()
        )
    left, right = dict(children(first)), dict(children(second))
    if left or right:
        return left.keys() == right.keys() and all(same(v, right[k]) for k, v in left.items())
    return bool(first == second or (first != first and second != second))


def _is_replicated(dtensor: Any) -> bool:
    return all(placement.is_replicate() for placement in dtensor.placements)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcSUMm" and dtype.itemsize > 0
