"""Callbacks for transformers' `Trainer`.

Trainer has no event before an evaluation or a save, and none that tells where a run resumes from.
These callbacks therefore take the trainer, and wrap those few methods of that one object.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from typing_extensions import Unpack

from truestep.average import EMA, Decay
from truestep.checkpoint import TRAINER_EMA, is_collective, load, save, share_of
from truestep.engine import behind_proxies
from truestep.errors import TruestepError, warn
from truestep.integrations.extras import requiring
from truestep.integrations.options import EMAKeywords, EMAOptions
from truestep.shard import shard

with requiring("transformers"):
    import accelerate  # noqa: F401  Trainer imports without it, and fails when it is used.
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

__all__ = ["EMACallback", "ShardCallback"]


class _Callback(TrainerCallback):
    """A callback that can wrap its trainer's methods, and hears of each checkpoint in time."""

    def __init__(self, trainer: Trainer) -> None:
        name = type(self).__name__
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"{name} takes the Trainer first, but got {type(trainer).__name__}. "
                f"Write trainer.add_callback({name}(trainer))."
            )
        if trainer.is_deepspeed_enabled:
            raise TruestepError(
                f"{name} cannot serve DeepSpeed, which takes the steps itself. "
                "Leave out the callback, or deepspeed= in the TrainingArguments."
            )
        self._trainer = trainer
        self._wrap("save_model", self._save_model)

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        """Send calls of a method to `around(method, ...)`, while the trainer has this callback."""
        method = getattr(self._trainer, name)

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self in self._trainer.callback_handler.callbacks:
                return around(method, *args, **kwargs)
            return method(*args, **kwargs)

        setattr(self._trainer, name, wrapped)

    def _save_model(
        self, save_model: Callable[..., Any], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        result = save_model(output_dir, *args, **kwargs)
        folder = Path(output_dir or "")
        if folder.name == f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}":
            self._on_checkpoint(folder)
        return result

    def _on_checkpoint(self, folder: Path) -> None:
        """On all ranks, before Trainer saves its optimizer and state or deletes older folders."""


class EMACallback(_Callback):
    """Keeps a `ts.EMA`, evaluates and predicts with it, and saves and resumes it with the run.

    Args:
        decay, options: As for `ts.EMA`. With a peft adapter, `trainable_only` is on by default.
        index: Which of several decays to evaluate with.

    Attributes:
        ema: The `ts.EMA`, once training has begun. The model keeps its live weights at the end;
            `ema.copy_to_model()` replaces them.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> trainer = Trainer(nn.Linear(4, 2), TrainingArguments("out"))
        >>> trainer.add_callback(EMACallback(trainer, decay=0.999))
    """

    def __init__(
        self,
        trainer: Trainer,
        decay: Decay | Sequence[Decay] = 0.999,
        *,
        index: int = 0,
        **options: Unpack[EMAKeywords],
    ) -> None:
        self._options = EMAOptions(decay, index, options)
        super().__init__(trainer)
        self.ema: EMA | None = None
        self._model: nn.Module | None = None
        self._resumed_from: str | None = None
        self._wrap("evaluation_loop", self._evaluate)
        self._wrap("_load_optimizer_and_scheduler", self._note_resumption)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        if sum(isinstance(each, EMACallback) for each in trainer.callback_handler.callbacks) > 1:
            raise TruestepError("A Trainer takes one EMACallback; give it a list of decays.")
        folder, self._resumed_from = self._resumed_from, None
        if self.ema is not None:
            self.ema.detach()
        if self.ema is None or self._model is not trainer.model or state.global_step:
            self._model = trainer.model
            self.ema = self._options.build(trainer.model)  # type: ignore[arg-type]
        self.ema.attach(trainer.optimizer)  # type: ignore[arg-type]
        if state.global_step and not self._restore(folder):
            warn(
                f"{folder} has no average, so a new one starts at step {state.global_step}. "
                "To go on from an earlier one, resume a checkpoint that was saved with EMACallback."
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.ema is None:
            return
        self.ema.detach()
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        if best is not None and not self._restore(best):
            warn(
                f"{best} has no average, so evaluation now uses its live weights. To keep the "
                "last average, leave out load_best_model_at_end."
            )
            self.ema = None

    def _note_resumption(self, resume: Callable[..., Any], checkpoint: str | None) -> Any:
        self._resumed_from = checkpoint
        return resume(checkpoint)

    def _restore(self, folder: str | None) -> bool:
        if folder is None or not Path(folder, TRAINER_EMA).exists():
            return False
        load(Path(folder, TRAINER_EMA), {TRAINER_EMA: self.ema})
        return True

    def _on_checkpoint(self, folder: Path) -> None:
        run = {TRAINER_EMA: self.ema}
        if self.ema is not None and (self._trainer.args.should_save or is_collective(run)):
            save(folder / TRAINER_EMA, run)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.ema is None or self._model is not self._trainer.model:
            return evaluate(*args, **kwargs)
        # A schedule-free optimizer moves the weights in `eval()`. Were that left to Trainer, it
        # would move the averages, and the live weights would come back in the wrong mode.
        if callable(to_eval := getattr(self._trainer.optimizer, "eval", None)):
            to_eval()
        with self.ema.applied(self._options.index):
            return evaluate(*args, **kwargs)


class ShardCallback(_Callback):
    """Passes the trainer's optimizer to `ts.shard`, and gathers its state for each checkpoint.

    `optimizer.pt` is then the plain optimizer's, so the run resumes on any number of ranks, with
    or without this callback. In a single process it does nothing.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> trainer = Trainer(nn.Linear(4, 2), TrainingArguments("out"))
        >>> trainer.add_callback(ShardCallback(trainer))
    """

    def __init__(self, trainer: Trainer) -> None:
        if getattr(trainer, "is_fsdp_enabled", False):
            raise TruestepError("FSDP shards the optimizer already; leave out ShardCallback.")
        super().__init__(trainer)
        self._wrap("create_optimizer", self._create_optimizer)

    def _create_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = create(*args, **kwargs)
        if share_of(self._trainer.optimizer) is None:  # The user may have chosen a group.
            shard(behind_proxies(self._trainer.optimizer))
        return result

    def _on_checkpoint(self, folder: Path) -> None:
        args, optimizer = self._trainer.args, behind_proxies(self._trainer.optimizer)
        if share_of(optimizer) and not args.save_only_model:
            optimizer.consolidate_state_dict(to=None if args.save_on_each_node else 0)
