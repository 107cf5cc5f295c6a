import importlib
import sys

import pytest

from tests.shard import pool


@pytest.mark.parametrize(
    ("extra", "missing"),
    [
        ("transformers", ["transformers"]),
        ("transformers", ["accelerate"]),
        ("lightning", ["lightning", "lightning.pytorch", "pytorch_lightning"]),
    ],
)
def test_a_missing_framework_says_what_to_install(monkeypatch, extra, missing):
    module = f"truestep.integrations.{extra}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(
        ImportError, match=rf'needs {missing[0]}.*pip install "truestep\[{extra}\]"'
    ):
        importlib.import_module(module)


def _imports(_):
    importlib.import_module("truestep.cli")
    importlib.import_module("truestep.integrations")
    return {"transformers", "accelerate", "peft", "lightning", "pytorch_lightning"} & set(
        sys.modules
    )


def _fit_under_the_other_name(_, folder):
    import pytorch_lightning as pl
    import torch

    from truestep.integrations.lightning import CheckpointIO, EMACallback

    class Task(pl.LightningModule):
        def training_step(self, batch, _):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    task, callback = Task(), EMACallback()
    task.layer = torch.nn.Linear(3, 2)
    options = {"accelerator": "cpu", "logger": False, "default_root_dir": folder, "max_epochs": 1}
    trainer = pl.Trainer(callbacks=[callback], plugins=[CheckpointIO()], **options)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(2, 3)))
    return callback.ema.updates


@pytest.fixture
def new_process():
    ranks = pool.Pool(1)
    yield lambda *arguments: ranks.run(arguments[0], 1, *arguments[1:])[0]
    ranks.close()


def test_truestep_imports_no_framework(new_process):
    assert new_process(_imports) == set()


@pytest.mark.slow
def test_lightning_under_its_other_name(new_process, tmp_path):
    assert new_process(_fit_under_the_other_name, tmp_path) == 2
    assert next(tmp_path.glob("checkpoints/*.ckpt")).is_dir()
