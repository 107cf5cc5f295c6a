"""A checkpoint in another form: ours, a plain torch file, or a folder for `from_pretrained`."""

import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.average import pack
from truestep.checkpoint.foreign.imported import is_weights
from truestep.checkpoint.foreign.keys import find
from truestep.checkpoint.foreign.spellings import role_of_key
from truestep.checkpoint.foreign.weights import adapter_name
from truestep.checkpoint.naming import unprefixed, without_wrappers
from truestep.checkpoint.plain import state_dict_of
from truestep.checkpoint.storage import datafile
from truestep.checkpoint.storage.disk import sync
from truestep.checkpoint.storage.memory import DTYPE_NAMES
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.regions import Region
from truestep.checkpoint.storage.source import ADAPTER, Entry, Progress, Source
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.checkpoint.storage.writer import Writer
from truestep.checkpoint.tools.summary import every_entry
from truestep.errors import TruestepError


def to_truestep(source: Source, path: Path, progress: Progress | None = None) -> None:
    """Another tool's state is kept as it is, and gets its names when it is loaded."""
    source.verify(everything=True, progress=progress)
    part = Writer()
    for key, entry in every_entry(source):
        part.add(key, entry)
    part.save(path.absolute(), progress)


def to_torch(source: Source, path: Path, progress: Progress | None = None) -> None:
    source.verify(everything=True, progress=progress)
    content = {}
    entries = dict(every_entry(source))
    for key, entry in entries.items():
        content[key] = state_dict_of(entry)
        for index in range(1, len(entry.state["averages"]) if entry.kind == "average" else 0):
            other = entry.state | {"averages": entry.state["averages"][index:]}
            content[f"{key}/{index}"] = state_dict_of(Entry("average", other))
    content = materialize(content)
    for key, entry in entries.items():
        if entry.kind == "average":  # So that a ts.EMA finds all of its decays again.
            others = [content[f"{key}/{n}"] for n in range(1, len(entry.state["averages"]))]
            content[key] = pack([content[key], *others], 0, entry.state["values"])
    with _replacing(path) as draft, open(draft, "xb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())


def export(
    source: Source,
    path: Path,
    key: str | None = None,
    averaged: bool = False,
    index: int = 0,
    dtype: torch.dtype | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write one model's weights under its own names. Returns the names of the files."""
    key = key or _only(source, averaged)
    if (found := find(source, key)) is None:
        raise TruestepError(f"{source.name} has no {key!r}. It has {', '.join(source.kinds())}.")
    entry = found[1]
    if averaged and not _is_average(key, entry) and entry.kind != "module":
        raise TruestepError(f"{key!r} in {source.name} is not an average.")
    weights, files = _weights(key, entry, index), entry.files or {}
    if _is_average(key, entry) and (model := _model_of(source, key, weights)):
        # An average may leave out what is frozen.
        live = _weights(key, model, 0)
        name_of = unprefixed(weights, live, str) if entry.is_imported else {}
        weights = live | {name_of.get(name, name): tensor for name, tensor in weights.items()}
        files = files or model.files or {}

    name = "model.safetensors"
    if "adapter_config.json" in files:
        name = "adapter_model.safetensors"
        if entry.type != ADAPTER:
            weights = {short: t for full, t in weights.items() if (short := adapter_name(full))}
    if odd := [
        n
        for n, t in weights.items()
        if not isinstance(t, StoredTensor) or not datafile.has_code(t.dtype)
    ]:
        raise TruestepError(f"A file of weights cannot hold {', '.join(odd)}. Use convert instead.")
    if dtype is not None:
        weights = {
            n: _Cast(t, dtype) if t.dtype.is_floating_point else t for n, t in weights.items()
        }
    # `from_pretrained` casts to the configuration's dtype, or else to that of some first tensor.
    if "config.json" in files and (usual := _usual_dtype(weights)):
        try:
            config = json.loads(files["config.json"]) | {"dtype": usual}
        except (ValueError, TypeError, RecursionError):
            raise TruestepError(f"The config.json of {source.name} is not a JSON object.") from None
        config |= {"torch_dtype": usual} if "torch_dtype" in config else {}
        files = files | {"config.json": json.dumps(config, indent=2)}

    source.verify()
    with _replacing(path / name) as draft:
        datafile.write(draft, weights, progress)
    for text_name, text in files.items():
        with _replacing(path / text_name) as draft:
            draft.write_text(text, encoding="utf-8")
    return [name, *files]


def _usual_dtype(weights: dict[str, Any]) -> str | None:
    """The name of the dtype, of those that a model can be built in, that most elements have."""
    sizes: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[DTYPE_NAMES[tensor.dtype]] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _is_average(key: str, entry: Entry) -> bool:
    if entry.kind == "average":
        return True
    return isinstance(entry.state, dict) and (
        role_of_key(key) == "ema" or "n_averaged" in entry.state or "shadow_params" in entry.state
    )


def _candidates(source: Source, averaged: bool) -> dict[str, Entry]:
    entries = {
        key: source.entry(key) for key, kind in source.kinds().items() if kind != "optimizer"
    }
    return {
        key: entry
        for key, entry in entries.items()
        if _is_average(key, entry) == averaged
        and (averaged or entry.kind == "module" or (role_of_key(key) and is_weights(entry.state)))
    }


def _only(source: Source, averaged: bool) -> str:
    keys, what = list(_candidates(source, averaged)), "average" if averaged else "model"
    if len(keys) != 1:
        count, listed = ("more than one", keys) if keys else ("no", source.kinds())
        raise TruestepError(
            f"{source.name} has {count} {what}. Choose with --entry from: {', '.join(listed)}."
        )
    return keys[0]


def _model_of(source: Source, key: str, averages: dict[str, Any]) -> Entry | None:
    """The saved model that an average belongs to, if there is one."""
    fitting = {
        name: entry
        for name, entry in _candidates(source, averaged=False).items()
        if _is_part(averages, _weights(name, entry, 0))
    }
    if len(fitting) < 2:
        return next(iter(fitting.values()), None)
    if all(len(entry.state) == len(averages) for entry in fitting.values()):
        return None  # The average is whole, so it does not matter whose it is.
    raise TruestepError(f"{key!r} is part of a model, which could be any of {', '.join(fitting)}.")


def _is_part(averages: dict[str, Any], live: dict[str, Any]) -> bool:
    """One name of a tied tensor is enough, for Trainer saves no other."""
    name_of = unprefixed(averages, live, str)
    known = {id(tensor) for name, tensor in averages.items() if name_of[name] in live}
    return all(id(tensor) in known for tensor in averages.values())


def _weights(key: str, entry: Entry, index: int) -> dict[str, Any]:
    sets = entry.state["averages"] if entry.kind == "average" else [entry.state]
    if not 0 <= index < len(sets):
        raise TruestepError(f"{key!r} has {len(sets)} set(s) of weights, so no index {index}.")
    weights: dict[str, Any] = sets[index]
    if isinstance(weights, dict) and "shadow_params" in weights:
        raise TruestepError(
            f"{key!r} has no names, so its order cannot be known without the model. "
            "Load it into a ts.EMA with ts.load, save that, and export from there."
        )
    if entry.kind not in ("module", "average") and not is_weights(weights):
        raise TruestepError(f"{key!r} does not hold the weights of a model.")
    if entry.kind == "average" or not (entry.is_imported or _is_average(key, entry)):
        return weights
    weights = {without_wrappers(n): t for n, t in weights.items() if n != "n_averaged"}
    while weights and all(name.startswith("module.") for name in weights):
        weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


class _Cast(StoredTensor):
    def __init__(self, stored: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__(stored.shape, dtype)
        self._stored = stored

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        self._stored.read_into(out, region)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only if the writing succeeds."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        sync(path.parent)
    except OSError as error:
        raise TruestepError(f"Could not write {path}: {error.strerror or error}.") from error
