"""What a checkpoint holds, and whether it is whole."""

import reprlib
from dataclasses import dataclass
from typing import Any

from truestep.checkpoint.storage.memory import DTYPE_NAMES
from truestep.checkpoint.storage.nested import materialize, path_text, tensors_in
from truestep.checkpoint.storage.source import Entry, Progress, Source


@dataclass
class TensorSummary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    same_as: str | None


@dataclass
class EntrySummary:
    key: str
    kind: str
    type: str
    tensor_count: int
    bytes: int
    """Tensors that an earlier name has, in this entry or another, are not counted again."""
    preview: str
    tensors: list[TensorSummary]


def summarize(source: Source) -> list[EntrySummary]:
    first_names: dict[int, tuple[str, Any]] = {}
    summaries = []
    for key, entry in source.every_entry():
        tensors = []
        for path, tensor in tensors_in(entry.state, (key,)):
            name = path_text(path)
            first, _ = first_names.setdefault(id(tensor), (name, tensor))
            size = tensor.numel() * tensor.dtype.itemsize
            shape, same_as = tuple(tensor.shape), None if first is name else first
            tensors.append(TensorSummary(name, DTYPE_NAMES[tensor.dtype], shape, size, same_as))
        own = [tensor.bytes for tensor in tensors if tensor.same_as is None]
        preview = _preview(entry, bool(tensors))
        summaries.append(
            EntrySummary(key, entry.kind, entry.type, len(own), sum(own), preview, tensors)
        )
    return summaries


def check(source: Source, progress: Progress | None = None) -> None:
    """Raise unless every byte matches its checksum and every entry can be read."""
    source.verify(everything=True, progress=progress)
    for _ in source.every_entry():
        pass


def brief(value: Any) -> str:
    if getattr(value, "shape", None) == () and any(tensors_in(value)):
        value = materialize(value).item()
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring, shortener.maxother = 2, 60, 60
    return shortener.repr(value)


def _preview(entry: Entry, has_tensors: bool) -> str:
    if entry.kind == "optimizer":
        groups = entry.state["groups"]
        rates = ", ".join(brief(group["options"].get("lr")) for group in groups[:4])
        return (
            f"{len(entry.state['parameters'])} parameters, lr {rates}{', ...' * (len(groups) > 4)}"
        )
    if entry.kind == "average":
        return brief(entry.state["values"])
    return brief(entry.state) if entry.kind == "value" or not has_tensors else ""
