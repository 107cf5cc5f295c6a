"""Fine-tune distilgpt2 in bfloat16 at a small learning rate, with each way of rounding.

Most of AdamW's updates are then below half the spacing of bfloat16, and plain rounding drops them.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import truestep as ts

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 30, 128
RUNS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "bfloat16, stochastic_rounding": (torch.bfloat16, {"stochastic_rounding": True}),
    "bfloat16, master_weights": (torch.bfloat16, {"master_weights": True}),
}

text = " ".join(" ".join(topics.values()).split())
tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False, return_tensors="pt").input_ids[0]
rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, batches = rows[:8], rows[8 : 8 + STEPS].split(1)

for label, (dtype, options) in RUNS.items():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()
    optimizer = ts.optim.AdamW(model.parameters(), lr=2e-5, **options)
    with torch.no_grad():
        before = model(held_out, labels=held_out).loss.item()
    for batch in batches:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    with torch.no_grad():
        after = model(held_out, labels=held_out).loss.item()
    print(f"{label:30} held-out loss {before:.3f} -> {after:.3f}", flush=True)
