"""Short runs of transformers' Trainer on a tiny random GPT-2, in one process or on each rank."""

import copy
import warnings

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.checkpoint.runs import assert_identical
from tests.checkpoint.test_frameworks import gpt2
from tests.integrations.kinds import assert_close, assert_kernels_ran
from truestep.integrations.transformers import EMACallback

DECAY = 0.6
ROWS = torch.randint(17, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
SETTINGS = {
    "max_steps": 5,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "weight_decay": 0.1,
    "warmup_steps": 1,
    "max_grad_norm": 0.5,
    "save_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
}


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def make_trainer(folder, make, model=None, lora=False, seed=0, **settings):
    model = gpt2(seed, lora).double() if model is None else model
    arguments = TrainingArguments(folder, **SETTINGS | settings)
    optimizer = make and make(trainable(model))
    return Trainer(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        optimizers=(optimizer, None),
        compute_metrics=lambda found: {"score": abs(found.predictions).sum().item()},
    )


def with_ema(trainer, decay=DECAY, **options):
    trainer.add_callback(callback := EMACallback(trainer, decay, **options))
    return callback


def scores(trainer):
    return [log["eval_score"] for log in trainer.state.log_history if "eval_score" in log]


class TorchAverage(TrainerCallback):
    """The reference: torch's AveragedModel, and its score at each evaluation."""

    def __init__(self, model):
        swa = torch.optim.swa_utils
        self.model = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(DECAY)).eval()
        self.scores = []

    def on_step_end(self, *_, model, **__):
        self.model.update_parameters(model)

    def on_evaluate(self, *_, **__):
        self.scores.append(self.model(ROWS[:4]).logits.abs().sum().item())


def train_stop_and_resume(folder, kind, lora, prepare=lambda trainer: None, **settings):
    """Against the plain optimizer and torch's average; and resumed, against itself bit for bit."""

    def run(name, make, seed=0, resume=None, **options):
        trainer = make_trainer(folder / name, make, lora=lora, seed=seed, **settings)
        prepare(trainer)
        callback = with_ema(trainer, **options)
        trainer.train(resume_from_checkpoint=resume)
        assert_kernels_ran(trainer.optimizer)
        return trainer, callback.ema

    plain = make_trainer(folder / "plain", kind.twin, lora=lora, **settings)
    plain.add_callback(reference := TorchAverage(plain.model))
    plain.train()
    ours, ema = run("ours", kind)
    assert_close(ours.model.state_dict(), plain.model.state_dict())
    averages, expected = copy.deepcopy(ema.state_dict()), reference.model.module.state_dict()
    assert_close(averages, {name: expected[name] for name in averages})
    assert len(averages) == (4 if lora else len(expected))
    assert_close(scores(ours), reference.scores)
    assert abs(scores(ours)[-1] - scores(plain)[-1]) > 1e-4

    ours.accelerator.wait_for_everyone()
    saved = [torch.load(folder / name / "checkpoint-4/optimizer.pt") for name in ("ours", "plain")]
    assert_close(*(each["state"] for each in saved))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no average")
        resumed, resumed_ema = run("again", kind, 1, str(folder / "ours/checkpoint-2"))
    assert_identical(resumed.model.state_dict(), ours.model.state_dict())
    assert_identical(resumed_ema.state_dict(), averages)
    assert (resumed_ema.updates, scores(resumed)) == (5, scores(ours))
    return ours
