import importlib
import subprocess
import sys

import pytest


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


def run(script, folder):
    subprocess.run([sys.executable, "-c", script], check=True, cwd=folder, timeout=240)


def test_truestep_imports_no_framework(tmp_path):
    script = """
import sys, truestep, truestep.cli, truestep.integrations
found = {"transformers", "accelerate", "peft", "lightning", "pytorch_lightning"} & set(sys.modules)
assert not found, found
"""
    run(script, tmp_path)


@pytest.mark.slow
def test_lightning_under_its_other_name(tmp_path):
    script = """
import pytorch_lightning as pl, torch
from truestep.integrations.lightning import CheckpointIO, EMACallback

class Task(pl.LightningModule):
    def training_step(self, batch, _):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

task, callback = Task(), EMACallback()
task.layer = torch.nn.Linear(3, 2)
options = {"accelerator": "cpu", "logger": False, "max_epochs": 1}
trainer = pl.Trainer(callbacks=[callback], plugins=[CheckpointIO()], **options)
trainer.fit(task, torch.utils.data.DataLoader(torch.randn(2, 3)))
assert callback.ema.updates == 2
"""
    run(script, tmp_path)
    assert next(tmp_path.glob("checkpoints/*.ckpt")).is_dir()
