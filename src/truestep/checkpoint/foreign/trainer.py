"""A folder written by `save_pretrained`, by transformers' Trainer, or by accelerate's `save_state`.

Each file is an entry under its own name without the suffix. accelerate numbers every model,
optimizer and scheduler but the first: "model", "model_1".
"""

import re
from pathlib import Path
from typing import Any

from truestep.checkpoint.foreign import files
from truestep.checkpoint.foreign.exports import ADAPTER_CONFIG, CONFIGS, described
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.storage.disk import damaged
from truestep.checkpoint.storage.folder import holds_checkpoint
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.source import ADAPTER, TRAINER
from truestep.errors import TruestepError

TRAINER_EMA = "ema"
"""The subfolder in which the EMA callback keeps its average, and the key of that entry."""

_FAMILIES = [
    "model",
    "pytorch_model",
    "diffusion_pytorch_model",
    "adapter_model",
    "pytorch_model_fsdp",
]
_WEIGHTS = re.compile(
    rf"(?P<family>{'|'.join(_FAMILIES)})(?P<number>_\d+)?(?P<variant>\.\w+)??"
    r"\.(?P<suffix>safetensors|bin)(?P<index>\.index(?P<late_variant>\.\w+)?\.json)?"
)
_STATES = re.compile(
    r"((optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|"
    r"custom_checkpoint|training_args)(_\d+)?)\.(pt|pth|bin|pkl)"
)


def recognises(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    states = [found[2] for found in map(_STATES.fullmatch, names) if found]
    return bool(
        any(map(_WEIGHTS.fullmatch, names))
        or {"optimizer", "random_states"} & {*states}
        or "trainer_state.json" in names
        or _named_adapters(folder)
    )


def read(source: Imported, folder: Path) -> None:
    names = sorted(path.name for path in folder.iterdir())
    is_trainer = "trainer_state.json" in names
    is_accelerate = any(name.startswith("random_states") for name in names)
    origin = "Trainer" if is_trainer else "accelerate" if is_accelerate else "transformers"
    source.format = source.format or origin

    chosen = _weight_files(folder)
    if named := _named_adapters(folder):
        chosen.setdefault("model", [])
    for key, paths in chosen.items():
        with source.reading(key, *paths):
            _read_model(source, key, folder, paths, named if key == "model" else [])
    for found in filter(
        None, map(_STATES.fullmatch, sorted(names, key=lambda n: n.endswith("bin")))
    ):
        key, path = found[1], folder / found[0]
        if key in source.kinds() or key in source.errors:
            source.leave(found[0], f"{key!r} was read from another file", path)
            continue
        with source.reading(key, path):
            origin = TRAINER if is_trainer and key == "optimizer" else ""
            source.add(key, files.read_part(path), path, type=origin)
    if is_trainer:
        with source.reading("trainer_state", path := folder / "trainer_state.json"):
            source.add("trainer_state", files.read_json(path))
    if holds_checkpoint(path := folder / TRAINER_EMA):
        with source.reading(TRAINER_EMA, path):
            source.include(Checkpoint(path))


def _weight_files(folder: Path) -> dict[str, list[Path]]:
    """For each model's key, the file that `from_pretrained` would take; or the variants of it."""
    ranked: dict[str, list[tuple[Any, Path]]] = {}
    for path in folder.iterdir():
        if found := _WEIGHTS.fullmatch(path.name):
            is_variant = bool(found["variant"] or found["late_variant"])
            is_bin, family = found["suffix"] == "bin", _FAMILIES.index(found["family"])
            rank = is_variant, family, is_bin, bool(found["index"])
            ranked.setdefault(f"model{found['number'] or ''}", []).append((rank, path))
    return {
        key: sorted(path for rank, path in found if rank == min(found)[0])
        for key, found in sorted(ranked.items())
    }


def _named_adapters(folder: Path) -> list[Path]:
    """peft writes each adapter but the default one into a subfolder of its name."""
    is_own = (folder / ADAPTER_CONFIG).exists() or (folder / "README.md").exists()
    found = folder.glob(f"*/{ADAPTER_CONFIG}") if is_own else ()
    return sorted(
        path.parent
        for path in found
        if "model" in _weight_files(path.parent) and not path.parent.name.startswith("checkpoint-")
    )


def _read_model(
    source: Imported, key: str, folder: Path, paths: list[Path], adapters: list[Path]
) -> None:
    if len(paths) > 1:
        raise TruestepError(
            f"{folder} has several variants of the weights: {', '.join(p.name for p in paths)}. "
            "Pass the file that you mean."
        )
    is_adapter = all(path.name.startswith("adapter") for path in paths)
    parts = {"": paths[0]} if paths else {}
    parts |= {f"{each.name}/": _weight_files(each)["model"][0] for each in adapters if is_adapter}
    weights: dict[str, Any] = {}
    texts, used = {}, []
    for prefix, path in parts.items():
        shards = _shards(path)
        source.paths |= {each: {key} for each in (path, *shards)}
        for shard, listed in shards.items():
            tensors = files.read_part(shard)
            if not isinstance(tensors, dict):
                raise damaged(shard, "it does not hold named tensors")
            if lacking := [name for name in listed if name not in tensors]:
                raise damaged(shard, f"it lacks {lacking[0]}, which {path.name} says that it holds")
            weights |= {f"{prefix}{name}": tensor for name, tensor in tensors.items()}
        for name in [ADAPTER_CONFIG] if is_adapter else CONFIGS:
            if key == "model" and (config := path.parent / name).is_file():
                texts[prefix + name] = files.read_text(config)
                used.append(config)
    source.paths |= {config: {config.name} for config in used}  # A load does not need them.
    source.add(key, weights, type=ADAPTER if is_adapter else "", **described(texts))


def _shards(weights: Path) -> dict[Path, list[str]]:
    """The files of the weights, each with the names that an index lists for it."""
    if weights.suffix != ".json":
        return {weights: []}
    index = files.read_json(weights)
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not all(
        type(name) is str and Path(name).name == name for name in names.values()
    ):
        raise damaged(weights, "its weight_map does not name files in this folder")
    shards: dict[Path, list[str]] = {}
    for name, file in names.items():
        shards.setdefault(weights.parent / file, []).append(name)
    return shards
