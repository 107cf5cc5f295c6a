"""A folder written by transformers: a Trainer checkpoint, or the output of `save_pretrained`."""

from pathlib import Path
from typing import Any

from truestep.checkpoint.foreign import files
from truestep.checkpoint.foreign.imported import Imported
from truestep.checkpoint.storage.disk import damaged
from truestep.checkpoint.storage.folder import holds_checkpoint
from truestep.checkpoint.storage.reader import Checkpoint
from truestep.checkpoint.storage.source import ADAPTER, EXPORTED_FILES, TRAINER, Progress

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


class TrainerFolder(Imported):
    def __init__(self, folder: Path) -> None:
        content: dict[str, Any] = {}
        weights, state = _first(folder, _WEIGHTS), _first(folder, ["trainer_state.json"])
        self._paths = _shards(weights) if weights else []
        for shard in self._paths:
            tensors = files.read(shard)[1]
            if not isinstance(tensors, dict):
                raise damaged(shard, "it does not hold named tensors")
            content.setdefault("model", {}).update(tensors)
        for key, candidates in _OTHERS.items():
            if path := _first(folder, candidates):
                content[key] = files.read(path)[1]
                self._paths.append(path)
        if state:
            content["trainer_state"] = files.read_json(state)
        super().__init__(str(folder), "Trainer" if state else "transformers", content)

        if weights and (model := self._entries.get("model")):
            model.type = ADAPTER if "adapter" in weights.name else ""
            model.files = {
                name: (folder / name).read_text("utf-8-sig", errors="replace")
                for name in EXPORTED_FILES
                if (folder / name).is_file()
            }
        if state and "optimizer" in self._entries:
            self._entries["optimizer"].type = TRAINER
        self._average = None
        if holds_checkpoint(folder / TRAINER_EMA):
            self._average = Checkpoint(folder / TRAINER_EMA)
            self._entries.update(self._average.every_entry())

    def verify(self, everything: bool = False, progress: Progress | None = None) -> None:
        for path in self._paths:
            files.check_zip(path, progress)
        if self._average:
            self._average.verify(everything, progress)

    def close(self) -> None:
        if self._average:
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
