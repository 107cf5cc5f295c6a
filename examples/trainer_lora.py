"""A LoRA fine-tune under transformers' Trainer, with 8-bit state and an EMA.

    pip install ".[transformers]" peft torch-optimizer
    python examples/trainer_lora.py

The optimizer is a third-party LAMB, which has no 8-bit version of its own; `ts.fuse` gives it one.

Kill it at any moment and run it again: it goes on from the last checkpoint. At the end it exports
the averaged adapter, loads that into a fresh base model, and compares the two.
"""

import argparse
import json
import math
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch_optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import truestep as ts
from truestep.cli import main as truestep_command
from truestep.integrations.transformers import EMACallback

LENGTH = 48
HELD_OUT = 8


def python_manual(tokenizer) -> list[dict[str, torch.Tensor]]:
    """Text that comes with Python, in rows of equal length."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:60_000]
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def last_checkpoint(folder: Path) -> str | None:
    """Trainer writes its state last, so a folder without all of it was cut short."""
    whole = {}
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(json.JSONDecodeError):
            whole[json.loads(state.read_text())["global_step"]] = str(state.parent)
    return whole[max(whole)] if whole else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", type=Path, default=Path("runs/trainer-lora"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    arguments = parser.parse_args()

    set_seed(0)
    data = python_manual(AutoTokenizer.from_pretrained(arguments.model))
    lora = peft.LoraConfig(r=8, lora_alpha=16, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), lora)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = ts.fuse(torch_optimizer.Lamb(trainable, lr=0.01), strict=True, state_dtype="int8")

    settings = TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=arguments.save_every,
        save_steps=arguments.save_every,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
        optimizers=(optimizer, None),
    )
    trainer.add_callback(EMACallback(trainer, decay=0.9))

    resume = last_checkpoint(arguments.output)
    print(f"Resuming from {resume}" if resume else "Starting anew", flush=True)
    trainer.train(resume_from_checkpoint=resume)
    print(ts.explain(optimizer, model))

    export = arguments.output / "averaged"
    command = ["export", last_checkpoint(arguments.output), str(export), "--averaged", "--force"]
    if status := truestep_command(command):
        raise SystemExit(status)

    base = AutoModelForCausalLM.from_pretrained(arguments.model)
    exported = peft.PeftModel.from_pretrained(base, export)
    fresh = Trainer(exported, settings, eval_dataset=data[:HELD_OUT])
    averaged, loaded = (each.evaluate()["eval_loss"] for each in (trainer, fresh))
    with exported.disable_adapter():
        before = fresh.evaluate()["eval_loss"]
    print(f"Held-out loss: {before:.4f} before, {averaged:.4f} averaged, {loaded:.4f} exported")
    if not math.isclose(averaged, loaded, rel_tol=1e-6):
        raise SystemExit("The exported adapter is not the average.")


if __name__ == "__main__":
    main()
