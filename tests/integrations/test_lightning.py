import copy
import enum
import pickle
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy
from safetensors.torch import load_file

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical
from tests.integrations.contracts import loss_of
from tests.integrations.kinds import KINDS, Shadow, assert_close, assert_kernels_ran, kinds
from tests.integrations.lightning_runs import (
    DECAY,
    Task,
    batches,
    fit,
    make_trainer,
    train_stop_and_resume,
)
from truestep.cli import main
from truestep.errors import DamagedCheckpointError
from truestep.integrations.lightning import CheckpointIO, EMACallback

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:Checkpoint directory",
    "ignore:.*dirpath has changed",
    "error::truestep.TruestepWarning",
)
BUILT_IN = KINDS["built-in"]
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@kinds("built-in", "fused-third-party")
@pytest.mark.parametrize("our_format", [False, True])
def test_train_stop_and_resume(tmp_path, name, our_format):
    train_stop_and_resume(tmp_path, KINDS[name], our_format)


@kinds("fused-torch")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(tmp_path, name, precision):
    kind = KINDS[name]

    class Overflowing(Task):
        def training_step(self, batch, index):
            overflows = precision == "16-mixed" and (self.current_epoch, index) == (1, 0)
            return super().training_step(batch, index) * (torch.inf if overflows else 1)

    def make(params):
        optimizer = kind(params)
        shadows.append(Shadow(kind, optimizer, DECAY))
        return optimizer

    shadows, runs = [], []
    for resume in (None, tmp_path / "epoch=1.ckpt"):
        scaler = torch.amp.GradScaler("cpu", 8.0) if precision == "16-mixed" else None
        plugins = [MixedPrecision(precision, "cpu", scaler), CheckpointIO()]
        trainer = make_trainer(
            tmp_path, callback := EMACallback(DECAY), precision=None, plugins=plugins
        )
        task = fit(trainer, Overflowing(make, len(runs)), resume)
        assert_kernels_ran(trainer.optimizers[0])
        assert callback.ema.updates == (5 if scaler else 6)
        if not resume:
            shadows[0].check(task, callback.ema)
        runs.append((task.state_dict(), callback.ema.state_dict()))
    assert_identical(*runs)


def test_manual_optimization_with_two_optimizers(tmp_path):
    class Manual(Task):
        def configure_optimizers(self):
            params = [p for p in self.parameters() if p.requires_grad]
            return self.make[0](params[:3]), self.make[1](params[3:])

        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            first, second = self.optimizers()
            first.step()
            if index % 2:
                second.step()

    kinds, tasks = [KINDS["fused-third-party"], BUILT_IN], []
    for make, which in [(kinds, 0), ([kind.twin for kind in kinds], -1)]:
        callback = EMACallback(optimizer=which)
        trainer = make_trainer(
            tmp_path, callback, accumulate_grad_batches=1, gradient_clip_val=None
        )
        tasks.append(Manual(make).double())
        tasks[-1].automatic_optimization = False
        fit(trainer, tasks[-1])
        assert callback.ema.updates == (6 if which else 12)
    assert_close(*(task.state_dict() for task in tasks))
    for proxy in tasks[0].optimizers():
        assert_kernels_ran(proxy)


@every_kind
def test_a_load_through_lightnings_proxy_reaches_the_optimizer(tmp_path, kind):
    task = fit(make_trainer(tmp_path, max_epochs=1), Task(kind))
    ts.save(tmp_path / "run", {"model": task, "optimizer": task.optimizers()})
    expected = copy.deepcopy(task.trainer.optimizers[0].state_dict())
    other = fit(make_trainer(tmp_path, max_epochs=2), Task(kind))
    ts.load(tmp_path / "run", {"model": other, "optimizer": other.optimizers()})
    assert_identical(other.trainer.optimizers[0].state_dict(), expected)


@every_kind
def test_fabric(kind):
    results = []
    for make in (kind, kind.twin):
        fabric, net = lightning.Fabric(accelerator="cpu", precision="64-true"), Net().double()
        model, optimizer = fabric.setup(net, make(net.parameters()))
        ema = ts.EMA(net, DECAY).attach(optimizer)
        for step in range(3):
            optimizer.zero_grad()
            fabric.backward(loss_of(model, step))
            optimizer.step()
        if make is kind:
            assert_kernels_ran(optimizer)
        results.append((net.state_dict(), ema.state_dict(), ema.updates))
    assert_close(*results)


def test_a_saved_average_is_evaluated_exported_and_converted(tmp_path):
    def new_trainer():
        callback = EMACallback([0.9, 0.5], index=1, start=1, every=2)
        plugins = [AsyncCheckpointIO(CheckpointIO())]
        return make_trainer(tmp_path, callback, plugins=plugins, num_sanity_val_steps=1), callback

    trainer, callback = new_trainer()
    task, path = fit(trainer, Task(BUILT_IN, 3).double()), tmp_path / "epoch=2.ckpt"
    (trainer, restored), fresh = new_trainer(), Task().double()
    trainer.test(fresh, batches(1), ckpt_path=path, verbose=False)
    assert fresh.losses == trainer.predict(fresh, batches(1)) == task.losses[-1:]
    assert_identical(fresh.state_dict(), task.state_dict())
    assert restored.ema._counts() == callback.ema._counts() == {"steps": 6, "updates": 3}

    assert main(["export", str(path), str(tmp_path / "out"), "--averaged"]) == 0
    assert_identical(load_file(tmp_path / "out/model.safetensors"), dict(callback.ema.state_dict()))
    assert main(["convert", str(path), str(tmp_path / "plain.ckpt")]) == 0
    assert Task.load_from_checkpoint(tmp_path / "plain.ckpt").hparams == {"seed": 3}

    fresh = Task().double()
    run = {"model": fresh, "optimizer": torch.optim.AdamW(list(fresh.parameters())[1:])}
    ts.load(path, run | {"ema": (ema := ts.EMA(fresh))})
    assert_identical(ema.state_dict(), callback.ema.state_dict())
    assert (ema.updates, run["optimizer"].state[fresh.net.a.weight]["step"]) == (3, 6)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_without_an_average_is_not_covered_by_an_older_one(tmp_path, weights_only):
    saving = ModelCheckpoint(tmp_path, "plain", save_weights_only=weights_only)
    plain = fit(make_trainer(tmp_path, saving, max_epochs=1), Task(BUILT_IN.twin, 1).double())
    trainer = make_trainer(tmp_path, EMACallback(), plugins=[CheckpointIO()])
    task = fit(trainer, Task(BUILT_IN).double())
    with pytest.warns(ts.TruestepWarning, match="live weights are evaluated"):
        trainer.test(task, batches(1), ckpt_path=tmp_path / "plain.ckpt", verbose=False)
    assert task.losses[-1] == plain.losses[-1]
    if not weights_only:
        trainer = make_trainer(tmp_path, callback := EMACallback(), plugins=[CheckpointIO()])
        with pytest.warns(ts.TruestepWarning, match="plain.ckpt has no average"):
            fit(trainer, Task(BUILT_IN).double(), tmp_path / "plain.ckpt")
        assert callback.ema.updates == 4


def test_an_error_in_validation_gives_the_weights_back(tmp_path):
    class Failing(Task):
        def on_validation_start(self):
            self.live = copy.deepcopy(self.state_dict())

        def validation_step(self, *_):
            assert not torch.equal(self.net.a.weight, self.live["net.a.weight"])
            raise OSError

    saving = ModelCheckpoint(tmp_path, "saved", save_on_exception=True)
    with pytest.raises(OSError):
        fit(make_trainer(tmp_path, saving, EMACallback()), task := Failing(BUILT_IN))
    assert_identical(task.state_dict(), task.live)
    assert_identical(torch.load(tmp_path / "saved.ckpt")["state_dict"], task.live)


def test_on_exception_detaches_the_average(tmp_path):
    class Failing(Task):
        def on_train_epoch_end(self):
            raise OSError

    trainer = make_trainer(tmp_path, callback := EMACallback())
    with pytest.raises(OSError):
        fit(trainer, task := Failing(BUILT_IN))
    loss_of(task.net, 0).backward()
    trainer.optimizers[0].step()
    assert callback.ema.updates == 2


def test_deepspeed_is_refused():
    """Its strategy cannot be initialised without the package."""
    callback = EMACallback()
    trainer = SimpleNamespace(callbacks=[callback], strategy=object.__new__(DeepSpeedStrategy))
    with pytest.raises(ts.TruestepError, match="cannot serve DeepSpeed"):
        callback.setup(trainer, Task(), "fit")


@pytest.mark.parametrize("save_last", [True, "link"])
def test_checkpoints_rotate_and_damage_is_found(tmp_path, save_last):
    def new_trainer(epochs):
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_last=save_last)
        return make_trainer(tmp_path, saving, plugins=[CheckpointIO()], max_epochs=epochs)

    fit(new_trainer(2), Task(BUILT_IN))
    task = fit(new_trainer(3), Task(BUILT_IN), "last")
    assert len(task.losses) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=2.ckpt", "last.ckpt"]
    (data,) = (tmp_path / "last.ckpt").glob("*.safetensors")
    data.write_bytes(data.read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedCheckpointError, match=data.name):
        fit(new_trainer(4), Task(BUILT_IN), "last")


def test_the_learning_rate_finder_leaves_no_trace_in_the_average(tmp_path):
    finder = LearningRateFinder(num_training_steps=4, update_attr=False)
    averages = []
    for finders in ([], [finder]):
        callback = pickle.loads(pickle.dumps(EMACallback(DECAY)))  # as "ddp_spawn" does
        trainer = make_trainer(tmp_path, *finders, callback, plugins=[CheckpointIO()])
        fit(trainer, Task(BUILT_IN).double())
        averages.append((callback.ema.state_dict(), callback.ema.updates))
    assert finder.optimal_lr.results["loss"]
    assert_identical(*averages)


def test_what_cannot_work_is_said(tmp_path):
    with pytest.raises(ts.TruestepError, match=r"hyper_parameters/body: a torch\.nn"):
        content = {"hyper_parameters": {"body": torch.nn.Tanh()}}
        CheckpointIO().save_checkpoint(content, tmp_path / "a.ckpt")
    with pytest.raises(ts.TruestepError, match="enum or dataclass at lr_schedulers/0/mode"):
        content = {"lr_schedulers": [{"mode": enum.Enum("Mode", "up").up}]}
        CheckpointIO().save_checkpoint(content, tmp_path / "a.ckpt")
    with pytest.raises(ts.TruestepError, match="writes to folders"):
        CheckpointIO().save_checkpoint({}, "memory://a.ckpt")
    assert not any(tmp_path.iterdir())
    with pytest.raises(ts.TruestepError, match="list of decays"):
        fit(make_trainer(tmp_path, EMACallback(), EMACallback()), Task(BUILT_IN))
    with pytest.raises(IndexError, match="no optimizer 1"):
        fit(make_trainer(tmp_path, EMACallback(optimizer=1)), Task(BUILT_IN))
    with pytest.warns(ts.TruestepWarning, match="leaves the average out"):
        saving = ModelCheckpoint(tmp_path, save_weights_only=True)
        fit(make_trainer(tmp_path, saving, EMACallback(), max_epochs=1), Task(BUILT_IN))
