"""Short fits of Lightning's Trainer, in one process or on each rank."""

import copy

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.checkpoint.runs import Net, assert_identical
from tests.integrations.contracts import loss_of
from tests.integrations.kinds import assert_close, assert_kernels_ran
from truestep.integrations.lightning import CheckpointIO, EMACallback

DECAY = 0.6


class Task(lightning.LightningModule):
    def __init__(self, make=None, seed=0):
        super().__init__()
        self.save_hyperparameters("seed")
        self.make, self.net, self.losses = make, Net(seed), []
        self.net.idle.requires_grad_(False)

    def training_step(self, batch, _):
        return loss_of(self.net, int(batch) + 10 * self.current_epoch + 100 * self.global_rank)

    def validation_step(self, batch, _):
        self.losses.append(loss_of(self.net, int(batch)).item())
        self.log("loss", self.losses[-1], batch_size=1, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, _):
        return loss_of(self.net, int(batch)).item()

    def configure_optimizers(self):
        optimizer = self.make([p for p in self.parameters() if p.requires_grad])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TorchAverage(lightning.Callback):
    """The reference: torch's AveragedModel, and its loss at each validation."""

    def on_train_start(self, trainer, task):
        swa = torch.optim.swa_utils
        average = swa.get_ema_multi_avg_fn(DECAY)
        self.model, self.losses = swa.AveragedModel(task.net, multi_avg_fn=average).eval(), []

    def on_train_batch_end(self, trainer, task, *_):
        if trainer.global_step > self.model.n_averaged:
            self.model.update_parameters(task.net)

    def on_validation_epoch_end(self, *_):
        self.losses.append(loss_of(self.model, 0).item())


def batches(count):
    return torch.utils.data.DataLoader(range(count))


def make_trainer(folder, *callbacks, **settings):
    if not any(isinstance(each, ModelCheckpoint) for each in callbacks):
        callbacks += (ModelCheckpoint(folder, "{epoch}", save_top_k=-1),)
    defaults = {
        "accelerator": "cpu",
        "precision": "64-true",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "default_root_dir": folder,
    }
    return lightning.Trainer(callbacks=list(callbacks), **defaults | settings)


def fit(trainer, task, resume=None):
    trainer.fit(task, batches(4), batches(1), ckpt_path=resume)
    return task


def train_stop_and_resume(folder, kind, our_format, settings=lambda plugins: {"plugins": plugins}):
    """Against the plain optimizer and torch's average; and resumed, against itself bit for bit."""

    def run(name, seed=0, resume=None):
        callback = EMACallback(DECAY)
        plugins = [CheckpointIO()] if our_format else []
        trainer = make_trainer(folder / name, callback, **settings(plugins))
        task = fit(trainer, Task(kind, seed).double(), resume)
        assert_kernels_ran(trainer.optimizers[0])
        return task, callback.ema

    reference = TorchAverage()
    plain = fit(make_trainer(folder / "plain", reference, **settings([])), Task(kind.twin).double())
    ours, ema = run("ours")
    assert_close(dict(ours.named_parameters()), dict(plain.named_parameters()))
    averages = copy.deepcopy(ema.state_dict())
    expected = {f"net.{name}": p.detach() for name, p in reference.model.module.named_parameters()}
    assert_close({name: averages[name] for name in expected}, expected)
    if ours.global_rank == 0:  # The other ranks' batch statistics are replaced by those of rank 0.
        assert_close(ours.losses, reference.losses)
        assert abs(ours.losses[-1] - plain.losses[-1]) > 1e-4

    path = folder / "ours" / "epoch=0.ckpt"
    assert path.is_dir() == our_format
    resumed, resumed_ema = run("again", 1, path)
    assert_identical(resumed.state_dict(), ours.state_dict())
    assert_identical(resumed_ema.state_dict(), averages)
    assert (resumed_ema.updates, resumed.losses) == (6, ours.losses[1:])
    return ours
