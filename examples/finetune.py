"""Fine-tune distilgpt2 on Python's reference manual, resume it exactly, and compare with torch.

python examples/finetune.py                      # about three minutes on two cores
python examples/finetune.py --small --steps 8    # seconds, and no download
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import truestep as ts

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 4, 64
CLIP, DECAY = 1.0, 0.9


def pretrained(text):
    """A function that makes the model, the text as tokens, and a learning rate."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def make_model():
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    make_model()  # A download that is going to fail should fail now.
    return make_model, torch.tensor(tokenizer(text, verbose=False).input_ids), 1e-4


def small(text):
    """The same for a small GPT-2 that starts from nothing and reads bytes."""
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=LENGTH, n_embd=64, n_layer=2, n_head=4,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return lambda: transformers.GPT2LMHeadModel(config), torch.tensor(list(text.encode())), 3e-3


def make_run(model, lr, steps):
    """Everything that a checkpoint has to hold."""
    optimizer = ts.optim.AdamW(model.parameters(), lr=lr, clip_grad_norm=CLIP, state_dtype="int8")
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    ema = ts.EMA(model, decay=DECAY)
    ema.attach(optimizer)  # From now on, optimizer.step() clips, steps and averages.
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}


def loss_on(model, rows):
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def backward(model, rows):
    """The batch and the dropout both come from torch's generator, so that is saved too."""
    model.train().zero_grad()
    loss = loss_on(model, rows[torch.randint(len(rows), (BATCH,))])
    loss.backward()
    return loss.item()


def train(run, rows, first, last):
    """Take the steps from `first` to `last`."""
    for step in range(first, last + 1):
        loss = backward(run["model"], rows)
        run["optimizer"].step()
        run["scheduler"].step()
        if step % 5 == 0 or step == last:
            norm = run["optimizer"].grad_norm
            print(f"  step {step:3}  loss {loss:.3f}  gradient norm {norm:.2f}", flush=True)


def plain_update(model, lr, **options):
    """Clipping, AdamW and an EMA without truestep. Returns the optimizer and the update."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, **options)
    fold_in = torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=fold_in)

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        average.update_parameters(model)

    return optimizer, update


def our_update(model, lr, **options):
    optimizer = ts.optim.AdamW(model.parameters(), lr=lr, clip_grad_norm=CLIP, **options)
    ts.EMA(model, decay=DECAY).attach(optimizer)
    return optimizer, optimizer.step


def compare_updates(model, rows, lr):
    """Print the time and the memory of each way to update the model. They take turns."""
    ways = {
        "torch.optim.AdamW": plain_update(model, lr),
        "torch.optim.AdamW(fused=True)": plain_update(model, lr, fused=True),
        "ts.optim.AdamW": our_update(model, lr),
        '+ state_dtype="int8"': our_update(model, lr, state_dtype="int8"),
    }
    seconds = {label: [] for label in ways}
    for _ in range(6):
        backward(model, rows)
        for label, (_, update) in ways.items():
            seconds[label].append(timed(update))
    for label, (optimizer, _) in ways.items():
        # The first update creates the state, and ours compiles.
        time_taken = f"{statistics.median(seconds[label][1:]) * 1000:.1f} ms"
        show(label, time_taken, optimizer, gradient_bytes(model))


def smallest_update(model, rows, lr):
    """Print the memory with every option that saves some, as it is at the fullest moment."""
    optimizer = ts.optim.AdamW(
        model.bfloat16().parameters(), lr=lr, state_dtype="int8", stochastic_rounding=True
    )
    held = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: held.append(gradient_bytes(model)))
    model.zero_grad()
    with ts.step_in_backward(optimizer):
        loss_on(model, rows[:1, :9]).backward()
    show("+ bfloat16, stepping in backward", "", optimizer, max(held))
    print(f"  That includes {max(held) / 1e6:.1f} MB of gradients, mostly the embedding's.")


def gradient_bytes(model):
    return sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)


def show(label, time_taken, optimizer, gradients):
    weights = optimizer.param_groups[0]["params"]
    state = [value for each in optimizer.state.values() for value in each.values()]
    total = gradients + sum(tensor.nbytes for tensor in weights + state)
    each = total / sum(weight.numel() for weight in weights)
    print(f"  {label:33}{time_taken:>10}{total / 1e6:9.1f} MB{each:6.1f} bytes a parameter")


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def evaluate(model, rows):
    return statistics.mean(loss_on(model.eval(), batch).item() for batch in rows.split(BATCH))


def tensors_of(run):
    """The weights, their averages and the optimizer's state, by name."""
    found = {f"model.{name}": value for name, value in run["model"].state_dict().items()}
    found |= {f"ema.{name}": value for name, value in run["ema"].state_dict().items()}
    for name, parameter in run["model"].named_parameters():
        state = run["optimizer"].state[parameter]
        found |= {f"optimizer.{name}.{key}": value for key, value in state.items()}
    return found


def choose_model(text, want_small):
    if not want_small:
        try:
            return pretrained(text)
        except OSError as error:
            print(f"{MODEL} could not be downloaded: {str(error).splitlines()[0]}")
    print("Training a small GPT-2 from scratch.")
    return small(text)


def prepare(want_small):
    """A function that makes the model, rows to train on, held-out rows, and a learning rate."""
    # Some topics repeat others, which would put held-out text into the training set.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    make_model, tokens, lr = choose_model(text, want_small)
    torch.manual_seed(0)
    rows = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
    held_out, rows = rows[torch.randperm(len(rows))].split([16, len(rows) - 16])
    return make_model, rows, held_out, lr


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50, help="how many steps to train for")
    parser.add_argument("--small", action="store_true", help="train a small model from scratch")
    options = parser.parse_args(argv)
    if options.steps < 4:
        parser.error("--steps must be 4 or more")
    steps, half = options.steps, options.steps // 2
    transformers.logging.disable_progress_bar()

    make_model, rows, held_out, lr = prepare(options.small)
    run = make_run(make_model(), lr, steps)
    model = run["model"]
    print(f"{model.num_parameters():,} parameters; tied: {ts.ties(model)}")
    print(f"Held-out loss before training: {evaluate(model, held_out):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "half-way")
        print(
            f"\nTraining for {steps} steps with 8-bit AdamW, clipping, a cosine schedule and an EMA"
        )
        train(run, rows, 1, half)
        ts.save(path, run | {"step": half, "random": torch.get_rng_state()})
        print(f"  saved at step {half}")
        train(run, rows, half + 1, steps)

        print(f"Held-out loss, live weights:     {evaluate(model, held_out):.3f}")
        with run["ema"].applied():
            print(f"Held-out loss, averaged weights: {evaluate(model, held_out):.3f}")
        report = ts.explain(run["optimizer"])
        print(f"{report.fused_fraction:.0%} of each update ran on {report.backend} kernels.")

        print("\nResuming from the checkpoint, into fresh objects")
        resumed = make_run(make_model(), lr, steps)
        loaded = ts.load(path, resumed)
        torch.set_rng_state(loaded["random"])
        train(resumed, rows, loaded["step"] + 1, steps)

    expected, found = tensors_of(run), tensors_of(resumed)
    if different := [name for name in expected if not torch.equal(expected[name], found[name])]:
        sys.exit(f"The resumed run differs from the uninterrupted one in: {', '.join(different)}")
    print(f"The resumed run equals the uninterrupted one bit for bit, in all {len(found)} tensors.")
    del run, resumed, expected, found

    print("\nThe time to clip, step and average; and the memory of weights, gradients and state")
    compare_updates(model, rows, lr)
    smallest_update(make_model(), rows, lr)


if __name__ == "__main__":
    main()
