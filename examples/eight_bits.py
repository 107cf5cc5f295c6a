"""Fine-tune distilgpt2's last block with float32 and with 8-bit state, and compare held-out losses.

A seed decides the order of the data. To take only minutes, the lower blocks are run once, and the
softmax is over the tokens that the text has. It needs the package pytorch_optimizer.
"""

import copy
import statistics
from pydoc_data.topics import topics

import pytorch_optimizer
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import truestep as ts

MODEL, SEEDS = "distilbert/distilgpt2", range(3)
STEPS, BATCH, LENGTH, HELD_OUT = 60, 2, 64, 32
OPTIMIZERS = {
    "AdamW": lambda params, **width: ts.optim.AdamW(params, lr=2e-4, **width),
    "Lion": lambda params, **width: ts.optim.Lion(params, lr=5e-5, **width),
    "Prodigy": lambda params, **width: ts.optim.Prodigy(params, d0=1e-5, **width),
    "AdaBelief, fused": lambda params, **width: ts.fuse(
        pytorch_optimizer.AdaBelief(params, lr=2e-4), strict=True, **width
    ),
}

text = " ".join(" ".join(topics.values()).split())
tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False, return_tensors="pt").input_ids[0]
rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
rows = rows[order[: HELD_OUT + STEPS * BATCH]]
vocabulary, labels = rows.unique(return_inverse=True)

model = AutoModelForCausalLM.from_pretrained(MODEL).transformer.eval().requires_grad_(False)
inputs = model(rows, output_hidden_states=True).hidden_states[-2]
head = model.wte.weight[vocabulary]


def loss_of(block, chosen):
    logits = model.ln_f(block(inputs[chosen])) @ head.T
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[chosen, 1:])


def held_out_loss(make, seed, **width):
    block = copy.deepcopy(model.h[-1]).requires_grad_()
    optimizer = make(block.parameters(), **width)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    order = torch.randperm(STEPS * BATCH, generator=torch.Generator().manual_seed(seed))
    for chosen in (HELD_OUT + order).split(BATCH):
        optimizer.zero_grad()
        loss_of(block, chosen).backward()
        optimizer.step()
        schedule.step()
    assert any("8-bit" in each.encoding for each in ts.explain(optimizer).state) == bool(width)
    with torch.no_grad():
        return loss_of(block, slice(HELD_OUT)).item()


print(f"Held-out loss before: {loss_of(model.h[-1], slice(HELD_OUT)):.4f}")
for name, make in OPTIMIZERS.items():
    for label, width in {"float32": {}, "int8": {"state_dtype": "int8"}}.items():
        losses = [held_out_loss(make, seed, **width) for seed in SEEDS]
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"{name:17}{label:9}mean {statistics.mean(losses):.4f} of {each}", flush=True)
