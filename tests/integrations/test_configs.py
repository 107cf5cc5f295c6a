"""Built-in and fused optimizers with 8-bit state, from one line of each trainer's config."""

import ast
import pkgutil
import sys

import pytest
import torch
import yaml
from torch import nn

import truestep as ts
from tests.integrations.configs import check, flat, pairs
from tests.sameness import BUILT_INS


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(48, 100), nn.Tanh(), nn.Linear(100, 3))


ROWS = torch.randn(6, 16, 48, generator=torch.Generator().manual_seed(0))


def loss_of(model, rows):
    return (model(rows) - rows[:, :3]).square().mean()


def plain_loop(folder, build):
    def train(model, config, resume):
        optimizer, path = build(model, config), folder / "state.pt"
        if resume:
            for part, saved in zip((model, optimizer), torch.load(path, weights_only=True)):
                part.load_state_dict(saved)
        for step in range(3 if resume else 0, 6):
            optimizer.zero_grad()
            loss_of(model, ROWS[step]).backward()
            optimizer.step()
            if step == 2:
                torch.save([model.state_dict(), optimizer.state_dict()], path)
        return optimizer

    return train


@pairs("fused")
def test_a_dotted_name_with_literals_in_strings(tmp_path, pair):
    def build(model, config):
        texts = [f"{key}={value!r}" for key, value in config.options.items()]
        options = {key: ast.literal_eval(value) for key, value in (t.split("=") for t in texts)}
        module, _, name = config.name.rpartition(".")
        kind = getattr(pkgutil.resolve_name(f"{module}:"), name)
        return kind([{"params": list(model.parameters())}], **options)

    check(plain_loop(tmp_path, build), mlp(), *pair)


@pairs("built-in")
@pytest.mark.parametrize("convert", ["all", pytest.param("none", marks=pytest.mark.slow)])
def test_hydra(tmp_path, pair, convert):
    """Unless it is told to convert them, Hydra passes lists as objects of its own."""
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    def build(model, config):
        node = OmegaConf.create({"_target_": config.name, "_convert_": convert, **config.options})
        return instantiate(node, model.parameters())

    if convert == "all":
        check(plain_loop(tmp_path, build), mlp(), *pair)
    else:  # torch.load would refuse those objects, from the plain optimizer too
        plain, ours = (mlp() for _ in pair)
        plain_loop(tmp_path, build)(plain, pair[0], resume=False)
        optimizer = plain_loop(tmp_path, build)(ours, pair[1], resume=False)
        assert ts.explain(optimizer).fused_fraction == 1
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pairs()
def test_trainer(tmp_path, pair):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from tests.integrations.trainer_runs import DATA, SETTINGS

    def train(model, config, resume):
        trainer = Trainer(
            model,
            TrainingArguments(tmp_path, **SETTINGS | {"eval_strategy": "no"}),
            train_dataset=DATA,
            optimizer_cls_and_kwargs=(pkgutil.resolve_name(config.name), config.options),
        )
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / "checkpoint-2"))
        return trainer.optimizer

    torch.manual_seed(0)
    sizes = {"vocab_size": 17, "n_positions": 8, "n_embd": 40, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer = check(train, model, *pair)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*BUILT_INS, "Muon"}))
def test_every_built_in_trains_an_adapter_in_trainer(tmp_path, name):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from tests.integrations.trainer_runs import DATA, SETTINGS

    weights = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        torch.manual_seed(0)
        base = GPT2LMHeadModel(GPT2Config(vocab_size=17, n_embd=48, n_layer=1, n_head=2))
        model = peft.get_peft_model(base, peft.LoraConfig(r=32, fan_in_fan_out=True))
        trainer = Trainer(
            model,
            TrainingArguments(tmp_path, **SETTINGS | {"eval_strategy": "no", "max_steps": 3}),
            train_dataset=DATA,
            optimizer_cls_and_kwargs=(getattr(ts.optim, name), {"state_dtype": "int8"}),
        )
        trainer.train(resume_from_checkpoint=resume)
        assert ts.explain(trainer.optimizer).fused_fraction == 1
        weights.append(flat(model))
    assert torch.equal(*weights)


@pairs()
def test_lightnings_cli(tmp_path, monkeypatch, pair):
    import lightning as L
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train.py"])

    def train(model, config, resume):
        class Task(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def train_dataloader(self):
                return torch.utils.data.DataLoader(ROWS[:3], batch_size=None)

            def training_step(self, rows):
                return loss_of(self.model, rows)

            def on_train_epoch_end(self):
                if self.current_epoch == 0:
                    self.trainer.save_checkpoint(tmp_path / "half.ckpt")

        optimizer = {"class_path": config.name, "init_args": config.options}
        if config.name == "truestep.Fused":
            name = config.options.pop("optimizer")
            optimizer["init_args"] = {"optimizer": name, "options": config.options}
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        settings = {
            "optimizer": optimizer,
            "lr_scheduler": {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}},
            "trainer": {"accelerator": "cpu", "max_epochs": 2, **quiet},
            "ckpt_path": str(tmp_path / "half.ckpt") if resume else None,
        }
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        cli = LightningCLI(Task, save_config_callback=None, args=["fit", "--config", str(path)])
        return cli.trainer.optimizers[0]

    check(train, mlp(), *pair)
