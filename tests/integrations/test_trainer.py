import copy
import shutil

import peft
import pytest
import pytorch_optimizer
import torch
import torch_optimizer
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import truestep as ts
from tests.checkpoint.runs import assert_identical
from tests.checkpoint.test_frameworks import gpt2
from tests.integrations.kinds import KINDS, Shadow, assert_close, assert_kernels_ran, kinds
from tests.integrations.trainer_runs import (
    DATA,
    DECAY,
    SETTINGS,
    make_trainer,
    train_stop_and_resume,
    with_ema,
)
from truestep.cli import main
from truestep.integrations.transformers import EMACallback, ShardCallback

BUILT_IN = KINDS["built-in"]


@kinds("built-in")
def test_train_stop_and_resume(tmp_path, name):
    train_stop_and_resume(tmp_path, KINDS[name], lora=False)


@kinds("fused-third-party")
def test_train_stop_and_resume_with_lora(tmp_path, name):
    train_stop_and_resume(tmp_path, KINDS[name], lora=True)


@kinds("fused-torch")
def test_mixed_precision(tmp_path, name):
    kind, runs = KINDS[name], []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer = make_trainer(tmp_path, kind, gpt2(len(runs), lora=True), bf16=True)
        shadow, callback = Shadow(kind, trainer.optimizer, DECAY), with_ema(trainer)
        dtypes = set()
        head = trainer.model.get_output_embeddings()
        head.register_forward_hook(lambda _, __, out, seen=dtypes: seen.add(out.dtype))
        trainer.train(resume_from_checkpoint=resume)
        assert_kernels_ran(trainer.optimizer)
        assert dtypes == {torch.bfloat16}
        if not resume:
            shadow.check(trainer.model, callback.ema)
        runs.append((trainer.model.state_dict(), callback.ema.state_dict()))
    assert_identical(*runs)


@pytest.mark.parametrize("name", ["built-in", "fused-third-party"])
def test_one_line_keeps_trainers_own_groups(tmp_path, name):
    kind, models = KINDS[name], []
    for cls in (kind.plain, kind.built_in or kind.plain):
        trainer = Trainer(
            gpt2(0).double(),
            TrainingArguments(
                tmp_path, **SETTINGS | {"eval_strategy": "no", "save_strategy": "no"}
            ),
            train_dataset=DATA,
            optimizer_cls_and_kwargs=(cls, {"lr": 0.01}),
        )
        if models and not kind.built_in:
            ts.fuse(trainer.create_optimizer())
        trainer.train()
        models.append(trainer.model.state_dict())
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0]
    assert_kernels_ran(trainer.optimizer)
    assert_close(*models)


def test_every_evaluation_uses_the_average_and_gives_the_weights_back(tmp_path):
    trainer = make_trainer(tmp_path, None, learning_rate=0.02, save_strategy="no")
    callback = with_ema(trainer, [0.9, 0.5], index=1)
    untrained = trainer.evaluate()["eval_loss"]
    trainer.train()
    live = copy.deepcopy(trainer.model.state_dict())
    loss, logits = trainer.evaluate()["eval_loss"], trainer.predict(DATA[:2]).predictions
    trainer.compute_metrics = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate()
    trainer.compute_metrics = None
    assert_identical(trainer.model.state_dict(), live)

    trainer.remove_callback(callback)
    assert len({untrained, loss, trainer.evaluate()["eval_loss"]}) == 3
    callback.ema.copy_to_model(1)
    assert trainer.evaluate()["eval_loss"] == loss
    assert (trainer.predict(DATA[:2]).predictions == logits).all()


def test_a_schedule_free_optimizer_trains_as_it_does_without_the_callback(tmp_path):
    def make(params):
        return pytorch_optimizer.ScheduleFreeAdamW(params, lr=0.02)

    plain = make_trainer(tmp_path, make, save_strategy="no")
    plain.train()
    ours = make_trainer(tmp_path, lambda p: ts.fuse(make(p), strict=True), save_strategy="no")
    with_ema(ours)
    ours.train()
    assert_kernels_ran(ours.optimizer)
    assert_close(ours.model.state_dict(), plain.model.state_dict())


def test_the_best_checkpoint_comes_back_with_its_average(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    trainer = make_trainer(tmp_path, BUILT_IN, **best)
    callback = with_ema(trainer)
    trainer.train()
    assert (trainer.state.best_global_step, callback.ema.updates) == (2, 2)
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_the_average_is_on_disk_before_the_last_checkpoint_goes(tmp_path):
    class Crash(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 4:
                raise KeyboardInterrupt

    trainer = make_trainer(tmp_path / "a", BUILT_IN, save_total_limit=1)
    trainer.add_callback(Crash())
    with_ema(trainer)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["checkpoint-4"]

    shutil.move(tmp_path / "a", tmp_path / "moved")
    trainer = make_trainer(tmp_path / "moved", BUILT_IN)
    callback = with_ema(trainer)
    trainer.train(resume_from_checkpoint=True)
    assert callback.ema.updates == 5


def test_a_run_of_the_plain_optimizer_is_taken_over(tmp_path):
    plain = make_trainer(tmp_path, None, learning_rate=0.02)
    plain.train()
    trainer = make_trainer(tmp_path / "ours", None, seed=1)
    trainer.optimizer_cls_and_kwargs = ts.optim.AdamW, {}
    trainer.add_callback(ShardCallback(trainer))
    callback = with_ema(trainer)
    with pytest.warns(ts.TruestepWarning, match="checkpoint-2 has no average.*at step 2"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert callback.ema.updates == 3
    assert_kernels_ran(trainer.optimizer)
    assert_close(trainer.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("lora", [False, True])
def test_the_average_is_exported_from_trainers_folder(tmp_path, lora):
    model = gpt2(0, lora)
    model.transformer.wpe.requires_grad_(False)
    trainer = make_trainer(tmp_path, lambda params: ts.fuse(torch_optimizer.Lamb(params)), model)
    callback = with_ema(trainer, trainable_only=True)
    trainer.train()
    folder, out = str(tmp_path / "checkpoint-5"), tmp_path / "out"
    assert main(["check", folder]) == main(["export", folder, str(out), "--averaged"]) == 0
    if lora:
        loaded = peft.PeftModel.from_pretrained(gpt2(0), out)
    else:
        loaded, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert not any(info.values())
    with callback.ema.applied():
        assert_identical(loaded.state_dict(), model.state_dict())

    fresh = gpt2(1, lora)
    fresh.transformer.wpe.requires_grad_(False)
    run = {"model": fresh, "ema": ts.EMA(fresh, trainable_only=True)}
    ts.load(folder, run)
    assert_identical(run["ema"].state_dict(), callback.ema.state_dict())


def test_mistakes_are_reported_at_once(tmp_path):
    trainer = make_trainer(tmp_path, BUILT_IN)
    with pytest.raises(TypeError, match=r"trainer.add_callback\(EMACallback\(trainer\)\)"):
        EMACallback(0.999)
    with pytest.raises(ValueError, match="decay"):
        EMACallback(trainer, 1.5)
    with pytest.raises(TypeError, match="warm_up"):
        EMACallback(trainer, warm_up=10)
    with pytest.raises(IndexError, match="no decay 1"):
        EMACallback(trainer, index=1)
    with_ema(trainer), with_ema(trainer)
    with pytest.raises(ts.TruestepError, match="list of decays"):
        trainer.train()


@pytest.mark.parametrize(
    ("flag", "callback", "message"),
    [
        ("is_deepspeed_enabled", EMACallback, "EMACallback cannot serve DeepSpeed"),
        ("is_deepspeed_enabled", ShardCallback, "ShardCallback cannot serve DeepSpeed"),
        ("is_fsdp_enabled", ShardCallback, "FSDP shards the optimizer already"),
    ],
)
def test_what_takes_or_shards_the_steps_itself_is_refused(tmp_path, flag, callback, message):
    trainer = make_trainer(tmp_path, BUILT_IN)
    assert not getattr(trainer, flag)
    setattr(trainer, flag, True)
    with pytest.raises(ts.TruestepError, match=message):
        callback(trainer)
    assert "save_model" not in vars(trainer)
