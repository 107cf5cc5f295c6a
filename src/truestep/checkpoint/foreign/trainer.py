"""A folder written by transformers: a Trainer checkpoint, or the output of `save_pretrained`."""

from pathlib import Path
from typing import Any

from truestep.checkpoint.foreign import files
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.storage.disk import damaged
from truestep.checkpoint.storage.folder import holds_checkpoint
from truestep.checkpoint.storage.layouts import EXPORTED_FILES
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.source import ADAPTER, TRAINER, Entry, EntryKind, Progress, Source

TRAINER_EMA = "ema"
"""The subfolder in which the EMA callback keeps its average, and the key of that entry."""

_WEIGHTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
    "adapter_model.bin",
]
# training_args.bin is a pickled class, so it stays unread. accelerate writes the .bin names.
_OTHERS = {
    "optimizer": ["optimizer.pt", "optimizer.bin"],
    "scheduler": ["scheduler.pt", "scheduler.bin"],
    "scaler": ["scaler.pt"],
    "rng_state": ["rng_state.pth"],
}


def is_folder(folder: Path) -> bool:
    return _first(folder, _WEIGHTS + _OTHERS["optimizer"]) is not None


def open_folder(folder: Path) -> Source:
    content: dict[str, Any] = {}
    origins: dict[str, Entry] = {}
    read: list[Path] = []
    if weights := _first(folder, _WEIGHTS):
        content["model"] = {}
        for shard in _shards(weights):
            tensors = files.read(shard)[1]
            if not isinstance(tensors, dict):
                raise damaged(shard, "it does not hold named tensors")
            content["model"] |= tensors
            read.append(shard)
        texts = {
            name: (folder / name).read_text("utf-8-sig", errors="replace")
            for name in EXPORTED_FILES
            if (folder / name).is_file()
        }
        origins["model"] = Entry(
            "module", None, ADAPTER if "adapter" in weights.name else "", texts
        )
    for key, candidates in _OTHERS.items():
        if path := _first(folder, candidates):
            content[key] = files.read(path)[1]
            read.append(path)
    if state := _first(folder, ["trainer_state.json"]):
        content["trainer_state"] = files.read_json(state)
        origins["optimizer"] = Entry("object", None, TRAINER)

    def check(progress: Progress | None) -> None:
        for path in read:
            files.check_zip(path, progress)

    own = Imported(str(folder), "Trainer" if state else "transformers", content, origins, check)
    return (
        _WithAverage(own, folder / TRAINER_EMA) if holds_checkpoint(folder / TRAINER_EMA) else own
    )


class _WithAverage(Source):
    def __init__(self, own: Source, average: Path) -> None:
        self.name, self.format = own.name, own.format
        self._own, self._average = own, Checkpoint(average)

    def kinds(self) -> dict[str, EntryKind]:
        return self._own.kinds() | self._average.kinds()

    def entry(self, key: str, rank: int = 0) -> Entry:
        return (self._average if key in self._average.kinds() else self._own).entry(key, rank)

    def verify(self, everything: bool = False, progress: Progress | None = None) -> None:
        self._own.verify(everything, progress)
        self._average.verify(everything, progress)

    def close(self) -> None:
        self._average.close()


def _first(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _shards(weights: Path) -> list[Path]:
    if weights.suffix != ".json":
        return [weights]
    index = files.read_json(weights)
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not all(
        type(name) is str and Path(name).name == name for name in names.values()
    ):
        raise damaged(weights, "its weight_map does not name files in this folder")
    return [weights.parent / name for name in sorted(set(names.values()))]
