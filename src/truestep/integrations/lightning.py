"""A callback for the EMA, and a plug-in for truestep's checkpoints, in Lightning."""

import importlib
import os
import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import Unpack

from truestep.average import EMA, Decay, refuse_if_applied
from truestep.checkpoint import load, made_plain, remove, save_values
from truestep.errors import TruestepError, warn
from truestep.integrations.extras import requiring
from truestep.integrations.options import EMAKeywords, EMAOptions
from truestep.torch_internals.state_dicts import module_versions, set_module_versions


def _package() -> str:
    """Lightning comes under two names, and the Trainer of one refuses the classes of the other."""
    both = ("lightning.pytorch", "pytorch_lightning")
    imported = [name for name in both if sys.modules.get(name)]
    installed = (name for name in both if find_spec(name.partition(".")[0]))
    return imported[0] if imported else next(installed, both[0])


if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins import TorchCheckpointIO
else:
    with requiring("lightning"):
        pl = importlib.import_module(_package())
    TorchCheckpointIO = importlib.import_module(f"{pl.__name__}.plugins").TorchCheckpointIO

__all__ = ["CheckpointIO", "EMACallback"]

_AVERAGE = "ema"
_PREFIX = "module."
_StrPath = str | os.PathLike[str]


class EMACallback(pl.Callback):
    """Keeps a `ts.EMA`, validates, tests and predicts with it, and saves and resumes it.

    Args:
        decay, options: As for `ts.EMA`. With a peft adapter, `trainable_only` is on by default.
        index: Which of several decays to evaluate with.
        optimizer: Which of several optimizers makes a step of the average.

    Attributes:
        ema: The `ts.EMA`, once a fit has begun or a checkpoint is loaded. The model keeps its
            live weights at the end; `ema.copy_to_model()` replaces them.

    Example:
        >>> import lightning as L
        >>> trainer = L.Trainer(callbacks=[EMACallback(decay=0.999)], logger=False)
    """

    def __init__(
        self,
        decay: Decay | Sequence[Decay] = 0.999,
        *,
        index: int = 0,
        optimizer: int = -1,
        **options: Unpack[EMAKeywords],
    ) -> None:
        self._options = EMAOptions(decay, index, options)
        self._optimizer = optimizer
        self.ema: EMA | None = None
        self._module: pl.LightningModule | None = None
        self._fits_weights = False  # Whether the average is known to be of the loaded weights.
        self._applied = ExitStack()

    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(each, EMACallback) for each in callbacks) > 1:
            raise TruestepError("A Trainer takes one EMACallback; give it a list of decays.")
        if "DeepSpeed" in type(trainer.strategy).__name__:
            raise TruestepError(
                "EMACallback cannot serve DeepSpeed, which takes the steps itself. Use another "
                "strategy, such as DDP with ts.shard."
            )
        if stage == "fit" and any(getattr(c, "save_weights_only", False) for c in callbacks):
            warn(
                "With save_weights_only=True, Lightning leaves the average out of checkpoints. "
                "To keep it, leave out that option."
            )
        if self._module is not pl_module:
            self.ema, self._module = None, pl_module
        self._fits_weights = False

    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        count = len(trainer.optimizers)
        if not -count <= self._optimizer < count:
            raise IndexError(
                f"There is no optimizer {self._optimizer}: the module has {count}. "
                "Give EMACallback the index of the one that steps last, as optimizer=."
            )
        self._drop_if_stale(trainer)
        if self.ema is None:
            if trainer.ckpt_path and trainer.global_step:
                warn(
                    f"{trainer.ckpt_path} has no average, so a new one starts here. "
                    "To go on from an earlier one, resume a checkpoint that was saved with "
                    "EMACallback."
                )
            self.ema = self._options.build(pl_module)
        self.ema.detach()
        self.ema.attach(trainer.optimizers[self._optimizer])

    def on_train_end(self, *_: Any) -> None:
        if self.ema is not None:
            self.ema.detach()

    def _apply_average(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self._drop_if_stale(trainer)
        if self.ema is not None:
            self._applied.enter_context(self.ema.applied(self._options.index))
        elif trainer.state.fn != "fit":
            warn(
                "EMACallback has no average of this model, so the live weights are evaluated. "
                "Fit it first, or pass a ckpt_path that was saved with EMACallback."
            )

    def _restore_weights(self, *_: Any) -> None:
        self._applied.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._restore_weights()
        self.on_train_end()

    # The averages go in after the module's `on_*_start`, and come out before its `on_*_end`,
    # where it may switch a schedule-free optimizer. Checkpoint callbacks run last of all.
    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _apply_average
    on_validation_end = on_test_end = on_predict_end = _restore_weights  # type: ignore[assignment]

    def on_save_checkpoint(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if self.ema is None:
            return
        refuse_if_applied(pl_module.parameters(), "save a checkpoint")
        averages = self.ema.state_dict()
        # AveragedModel's layout is one that `ts.load` and `truestep export` read.
        checkpoint[_AVERAGE] = {_PREFIX + name: tensor for name, tensor in averages.items()}
        checkpoint[_AVERAGE]["n_averaged"] = torch.tensor(self.ema.updates)
        checkpoint["callbacks"][self.state_key] = dict(module_versions(averages))

    def on_load_checkpoint(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if (rest := checkpoint["callbacks"].get(self.state_key)) is None:
            return
        averages = OrderedDict(
            (name.removeprefix(_PREFIX), tensor)
            for name, tensor in checkpoint[_AVERAGE].items()
            if name.startswith(_PREFIX)
        )
        set_module_versions(averages, rest)
        ema = self.ema or self._options.build(pl_module)
        ema.load_state_dict(averages)
        self.ema, self._fits_weights = ema, True

    def _drop_if_stale(self, trainer: "pl.Trainer") -> None:
        """Forget the average after loading a checkpoint without one: it is of older weights."""
        if trainer.ckpt_path and not self._fits_weights:
            self.ema = None
        self._fits_weights = True


class CheckpointIO(TorchCheckpointIO):
    """Writes Lightning's checkpoints in truestep's format: atomic, checksummed, never pickled.

    Each `.ckpt` is then a folder. Files that Lightning wrote by itself still load.

    Example:
        >>> import lightning as L
        >>> trainer = L.Trainer(plugins=[CheckpointIO()], logger=False)
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _StrPath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("truestep's CheckpointIO takes no storage_options; leave them out.")
        if "://" in os.fspath(path):
            raise TruestepError(
                f"truestep's CheckpointIO writes to folders, not to {path}. Give a local path."
            )
        states = {k: v for k, v in checkpoint.items() if not k.endswith("hyper_parameters")}
        if paths := ["/".join(map(str, each)) for each in made_plain(states)]:
            raise TruestepError(
                f"Nothing was saved, because Lightning would not get the enum or dataclass at "
                f"{', '.join(paths)} back. Turn it into dicts, lists, numbers and strings."
            )
        # All of it is plain values. `ts.save` would take a module among the hyperparameters for
        # something to restore in place, and a load would come back without it.
        save_values(Path(path), checkpoint)

    def load_checkpoint(self, path: _StrPath, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Tensors come back on the CPU, as they do in Lightning by default."""
        if os.path.isdir(path):
            return dict(load(path))
        return super().load_checkpoint(os.fspath(path), *args, **kwargs)

    def remove_checkpoint(self, path: _StrPath) -> None:
        if os.path.islink(path):
            os.unlink(path)
        elif os.path.isdir(path):
            remove(Path(path))
        else:
            super().remove_checkpoint(os.fspath(path))
