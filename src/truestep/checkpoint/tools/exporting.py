"""One model's live or averaged weights as a folder for `from_pretrained`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from truestep import names
from truestep.checkpoint.foreign import adapters, pretrained
from truestep.checkpoint.foreign.exports import (
    ADAPTER_CONFIG,
    CONFIG,
    CONFIGS,
    GENERATION_CONFIG,
    texts_of,
)
from truestep.checkpoint.frozen import is_fingerprint
from truestep.checkpoint.naming import unprefixed
from truestep.checkpoint.storage import datafile
from truestep.checkpoint.storage.disk import replacing
from truestep.checkpoint.storage.memory import DTYPE_NAMES
from truestep.checkpoint.storage.source import ADAPTER, Entry, Progress, Source
from truestep.checkpoint.storage.stored import Derived, StoredTensor
from truestep.checkpoint.tools import choosing, schedule_free
from truestep.errors import TruestepError

Weights = dict[str, Any]
Tell = Callable[[str], object]
"""Is given each thing that the user should know of the result."""

_MODEL, _ADAPTER = "model.safetensors", "adapter_model.safetensors"
_DIFFUSERS = "diffusion_pytorch_model.safetensors"
READ_BY_LOADERS = (
    _MODEL,
    _ADAPTER,
    _DIFFUSERS,
    f"{_DIFFUSERS}.index.json",
    *CONFIGS,
    ADAPTER_CONFIG,
)
_WITH_THE_MODEL = "Load the checkpoint into its model with ts.load, and save that."


@dataclass
class Export:
    """The files of a folder, by their names in it, and what the user should know of them."""

    weights: dict[str, Weights]
    texts: dict[str, str]
    notes: list[str]

    @property
    def files(self) -> list[str]:
        return [*self.weights, *self.texts]

    def write(self, folder: Path, progress: Progress | None = None) -> None:
        for name, tensors in self.weights.items():
            with replacing(folder / name) as draft:
                datafile.write(draft, tensors, progress)
        for name, text in self.texts.items():
            with replacing(folder / name) as draft:
                draft.write_text(text, encoding="utf-8")


def prepare(
    source: Source,
    key: str | None = None,
    averaged: bool = False,
    index: int | None = None,
    dtype: torch.dtype | None = None,
) -> Export:
    """One model's weights as its library would write them, checked but not yet read."""
    notes: list[str] = []
    tell = notes.append
    key, entry = choosing.choose(source, key, averaged)
    weights, skeleton = choosing.weights_of(key, entry, index), cache(pretrained.skeleton)
    if choosing.is_average(key, entry):
        weights, entry = _with_its_model(source, key, entry, weights, skeleton, tell)
    else:
        weights = schedule_free.for_evaluation(source, key, weights, tell)

    texts = texts_of(entry)
    settings = {name: _fields(name, text, source.name) for name, text in texts.items()}
    if any(name.endswith(ADAPTER_CONFIG) for name in texts) or entry.type == ADAPTER:
        weights = weights if entry.type == ADAPTER else _as_adapters(entry, weights, tell)
        files = _adapter_files(_storable(weights, dtype), texts)
    elif CONFIG not in texts:
        files = {_MODEL: _storable(weights, dtype)}
    elif "_diffusers_version" in (fields := settings[CONFIG]):
        files = {_DIFFUSERS: _storable(weights, dtype)}
    else:
        if dtype is not None and "quantization_config" in fields:
            raise TruestepError("A quantized model cannot change its dtype. Leave out --dtype.")
        weights = _storable(weights, dtype)
        texts[CONFIG] = json.dumps(_with_dtype(fields, weights), indent=2)
        if not entry.is_imported:
            weights = _as_transformers_writes(model := skeleton(texts[CONFIG]), weights, tell)
            if model is not None and model.can_generate() and GENERATION_CONFIG not in texts:
                tell(
                    f"The checkpoint has no {GENERATION_CONFIG}, so its settings are the defaults."
                )
        files = {_MODEL: weights}

    source.verify()  # Another tool's file is checked here, and truestep's as it is read.
    return Export(files, texts, notes)


def _with_its_model(
    source: Source, key: str, entry: Entry, averages: Weights, skeleton: Any, tell: Tell
) -> tuple[Weights, Entry]:
    """Complete an average with its model's frozen weights. Returns the weights and their entry."""
    models = choosing.candidates(source, averaged=False)
    own = {
        name: _own_names(name, model, entry, averages, skeleton) for name, model in models.items()
    }
    if (owner := choosing.owner(key, averages, own)) is None:
        if (entry.about or {}).get("partial") and not (entry.about or {}).get("adapter"):
            lack = f"{key!r} leaves out some of its model, and {source.name} does not hold that."
            if texts_of(entry):
                raise TruestepError(f"{lack} Save the model and the average together.")
            tell(lack)
        return averages, entry
    source.find(owner)  # so that its files are verified
    model = models[owner]
    name_of = unprefixed(averages, own[owner], str) if entry.is_imported else {}
    whole = own[owner] | {name_of.get(name, name): tensor for name, tensor in averages.items()}
    if model.type == ADAPTER:  # Its file may hold more than the average, such as an embedding.
        short = _file_names(entry, averages)
        whole = choosing.weights_of(owner, model) | {
            s: whole[n] for s, n in short.items() if n in whole
        }
        return whole, model
    described = entry if texts_of(entry) else model
    files = (model.files or {}) | (described.files or {})
    return whole, Entry(
        "module", whole, "live", files, (model.about or {}) | (described.about or {})
    )


def _own_names(key: str, model: Entry, average: Entry, averages: Weights, skeleton: Any) -> Weights:
    """A saved model's weights under its own names, which a file of transformers or peft lacks."""
    weights, config = choosing.weights_of(key, model), (model.files or {}).get(CONFIG)
    if model.type == ADAPTER:
        name_of = _file_names(average, averages)
        # The average of a whole model has the base too, which the adapter's file does not need.
        found = {name_of.get(short, short): tensor for short, tensor in weights.items()}
        return averages | found if found.keys() & averages.keys() else found
    if model.is_imported and config and (empty := skeleton(config)) is not None:
        return pretrained.from_file(empty, weights)
    return weights


def _file_names(entry: Entry, weights: Weights) -> dict[str, str]:
    found = (entry.about or {}).get("adapter", adapters.guessed_file_names(weights))
    if type(found) is not dict or not all(type(name) is str for name in found.values()):
        raise TruestepError(
            "peft computes the file of this kind of adapter from the model. Load the checkpoint "
            "into its model with ts.load, and call save_pretrained."
        )
    return found


def _as_adapters(entry: Entry, weights: Weights, tell: Tell) -> Weights:
    name_of = _file_names(entry, weights)
    if lacking := [name for name in name_of.values() if name not in weights]:
        raise TruestepError(f"The adapter needs {_some(lacking)}. {_WITH_THE_MODEL}")
    found = {short: weights[name] for short, name in name_of.items()}
    # A resized embedding that was frozen is no part of the adapter, but of the base that it needs.
    if base := [
        s for s, tensor in found.items() if is_fingerprint(tensor) and s.endswith(name_of[s])
    ]:
        tell(f"The checkpoint does not hold {_some(base)}, which the base model must bring.")
    return {short: tensor for short, tensor in found.items() if short not in base}


def _adapter_files(weights: Weights, texts: dict[str, str]) -> dict[str, Weights]:
    files: dict[str, Weights] = {}
    for name, tensor in weights.items():
        folder, slash, short = name.rpartition("/")
        if folder and f"{folder}/{ADAPTER_CONFIG}" not in texts:
            raise TruestepError(f"The adapter {folder!r} has no configuration. {_WITH_THE_MODEL}")
        files.setdefault(folder + slash + _ADAPTER, {})[short] = tensor
    return files


def _storable(weights: Weights, dtype: torch.dtype | None) -> Weights:
    if frozen := [name for name, tensor in weights.items() if is_fingerprint(tensor)]:
        raise TruestepError(
            f"The checkpoint was saved with trainable_only=True, so it does not hold "
            f"{_some(frozen)}. {_WITH_THE_MODEL}"
        )
    if odd := [
        name
        for name, tensor in weights.items()
        if not isinstance(tensor, StoredTensor) or not datafile.has_code(tensor.dtype)
    ]:
        raise TruestepError(f"A file of weights cannot hold {_some(odd)}. Use convert instead.")
    return {
        name: Derived(t.shape, dtype, t.read, t) if dtype and t.dtype.is_floating_point else t
        for name, t in weights.items()
    }


def _as_transformers_writes(model: Any, weights: Weights, tell: Tell) -> Weights:
    if model is None:
        tell("transformers could not build this model, so its tensors keep the model's own names.")
        return weights
    parameters = names.distinct(names.named_tensors(model, buffers=False))
    if lacking := [group[0] for group, _ in parameters if weights.keys().isdisjoint(group)]:
        tell(f"The model of this config.json has {_some(lacking)}, which the checkpoint lacks.")
    return pretrained.for_file(model, weights)


def _fields(name: str, text: str, origin: str) -> dict[str, Any]:
    """Parse a JSON file or raise, where `from_pretrained` might silently use its defaults."""
    try:
        if "\N{REPLACEMENT CHARACTER}" in text:
            raise ValueError("it is not UTF-8")
        fields: dict[str, Any] = json.loads(text) | {}
    except (ValueError, TypeError, RecursionError) as error:
        cause = f" ({error})" if isinstance(error, ValueError) else ""
        raise TruestepError(
            f"The {name} of {origin} is not a JSON object{cause}. Correct it, or remove it."
        ) from None
    return fields


def _with_dtype(fields: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """`from_pretrained` casts to the configuration's dtype, so it gets that of most elements."""
    sizes: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:  # No model is float8.
            sizes[DTYPE_NAMES[tensor.dtype]] += tensor.numel()
    if not sizes or "quantization_config" in fields:
        return fields
    ((dtype, _),) = sizes.most_common(1)

    def stated(part: Any) -> Any:
        if type(part) is not dict:
            return part
        return {
            name: dtype if name in ("dtype", "torch_dtype") and value else stated(value)
            for name, value in part.items()
        }

    return dict(stated(fields), dtype=dtype)


def _some(listed: Iterable[str]) -> str:
    first, *others = listed
    more = f" and {len(others) - 4:,} more" if len(others) > 4 else ""
    return ", ".join([first, *others[:4]]) + more
