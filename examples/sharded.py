"""The fine-tune of finetune.py under torchrun, with the optimizer and the EMA sharded.

It resumes from the last checkpoint in the folder, however many ranks saved that:

torchrun --standalone --nproc-per-node 2 examples/sharded.py runs --steps 20 --stop 10
torchrun --standalone --nproc-per-node 3 examples/sharded.py runs --steps 20

With --small it takes seconds, and downloads nothing.
"""

import argparse
from pathlib import Path

import finetune
import torch
import torch.distributed as dist
import transformers

import truestep as ts

BATCH = 12  # of all ranks together, so that their number does not change what is learned


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(run, rows, first, last):
    # Without dropout, which each rank would draw for itself.
    model = torch.nn.parallel.DistributedDataParallel(run["model"].eval())
    for step in range(first, last + 1):
        batch = torch.randint(len(rows), (BATCH,), generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        finetune.loss_on(model, rows[batch[dist.get_rank() :: dist.get_world_size()]]).backward()
        run["optimizer"].step()
        run["scheduler"].step()
        if step % 5 == 0 or step == last:
            say(f"  step {step:3}  gradient norm {run['optimizer'].grad_norm:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=20, help="how many steps the whole run has")
    parser.add_argument("--stop", type=int, help="save and stop after this step")
    parser.add_argument("--small", action="store_true", help="train a small model from scratch")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    if BATCH % dist.get_world_size():
        parser.error(f"the number of ranks must divide the batch of {BATCH}")

    make_model, rows, held_out, lr = finetune.prepare(options.small)
    run = finetune.make_run(make_model(), lr, options.steps)
    ts.shard(run["optimizer"])  # The one line that differs. The attached EMA is sharded with it.

    done = 0
    if path := ts.latest(options.folder):
        done = ts.load(path, run)["step"]  # Each rank reads only its share.
        say(f"Resumed at step {done} on {dist.get_world_size()} ranks")
    last = max(done, min(options.stop or options.steps, options.steps))
    train(run, rows, done + 1, last)
    ts.save(options.folder / f"step-{last}", run | {"step": last})  # Each writes only its share.

    say("\n".join(ts.explain(run["optimizer"]).notes))
    with run["ema"].applied():  # On all ranks, for it gathers the averages.
        say(f"Held-out loss, averaged weights: {finetune.evaluate(run['model'], held_out):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
