"""One model's live or averaged weights as a folder for `from_pretrained`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.checkpoint.foreign.imported import is_weights, role_of_key
from truestep.checkpoint.foreign.weights import adapter_name
from truestep.checkpoint.naming import unprefixed, without_wrappers
from truestep.checkpoint.storage import datafile
from truestep.checkpoint.storage.disk import replacing
from truestep.checkpoint.storage.memory import DTYPE_NAMES
from truestep.checkpoint.storage.regions import Region
from truestep.checkpoint.storage.source import ADAPTER, Entry, Progress, Source
from truestep.checkpoint.storage.stored import StoredTensor
from truestep.errors import TruestepError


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
    if (found := source.find(key)) is None:
        raise TruestepError(
            f"{source.name} has no {key!r}. It has {', '.join(source.kinds())}. "
            "Choose one with --entry."
        )
    entry = found.entry
    if averaged and not _is_average(key, entry) and entry.kind != "module":
        raise TruestepError(f"{key!r} in {source.name} is not an average. Leave out --averaged.")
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
    if "config.json" in files:
        files = files | {"config.json": _with_dtype(files["config.json"], weights, source.name)}

    source.verify()  # Another tool's file is checked here, and truestep's as it is read.
    with replacing(path / name) as draft:
        datafile.write(draft, weights, progress)
    for text_name, text in files.items():
        with replacing(path / text_name) as draft:
            draft.write_text(text, encoding="utf-8")
    return [name, *files]


def _with_dtype(config: str, weights: dict[str, Any], origin: str) -> str:
    """`from_pretrained` casts to the configuration's dtype, so it gets that of most elements."""
    sizes: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:  # No model is float8.
            sizes[DTYPE_NAMES[tensor.dtype]] += tensor.numel()
    if not sizes:
        return config
    ((dtype, _),) = sizes.most_common(1)
    try:
        fields = json.loads(config) | {"dtype": dtype}
    except (ValueError, TypeError, RecursionError):
        raise TruestepError(
            f"The config.json of {origin} is not a JSON object. Correct it, or remove it."
        ) from None
    return json.dumps(
        fields | ({"torch_dtype": dtype} if "torch_dtype" in fields else {}), indent=2
    )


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
    raise TruestepError(
        f"{key!r} is part of a model, which could be any of {', '.join(fitting)}. "
        "Load the right one with it, save those two alone, and export from there."
    )


def _is_part(averages: dict[str, Any], live: dict[str, Any]) -> bool:
    """One name of a tied tensor is enough, for Trainer saves no other."""
    name_of = unprefixed(averages, live, str)
    known = {id(tensor) for name, tensor in averages.items() if name_of[name] in live}
    return all(id(tensor) in known for tensor in averages.values())


def _weights(key: str, entry: Entry, index: int) -> dict[str, Any]:
    sets = entry.state["averages"] if entry.kind == "average" else [entry.state]
    if not 0 <= index < len(sets):
        raise TruestepError(
            f"{key!r} has {len(sets)} set(s) of weights, so no index {index}. "
            f"Choose --index from 0 to {len(sets) - 1}."
        )
    weights: dict[str, Any] = sets[index]
    if isinstance(weights, dict) and "shadow_params" in weights:
        raise TruestepError(
            f"{key!r} has no names, so its order cannot be known without the model. "
            "Load it into a ts.EMA with ts.load, save that, and export from there."
        )
    if entry.kind not in ("module", "average") and not is_weights(weights):
        raise TruestepError(f"{key!r} does not hold the weights of a model. See truestep inspect.")
    if entry.kind == "average" or not (entry.is_imported or _is_average(key, entry)):
        return weights
    weights = {without_wrappers(n): t for n, t in weights.items() if n != "n_averaged"}
    while weights and all(name.startswith("module.") for name in weights):
        weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


class _Cast(StoredTensor):
    """A stored tensor that is read in another dtype."""

    def __init__(self, stored: StoredTensor, dtype: torch.dtype) -> None:
        super().__init__(stored.shape, dtype)
        self._stored = stored

    def read_into(self, out: Tensor, region: Region | None = None) -> None:
        self._stored.read_into(out, region)
