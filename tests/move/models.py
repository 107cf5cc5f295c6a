"""Small models with ties, for the tests of moves and averages."""

import functools

import torch
import transformers
from torch import nn

import truestep as ts


@functools.cache
def _start_lazy():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


def ready(device):
    if device == "lazy":
        _start_lazy()
    return device


def transformer(kind):
    torch.manual_seed(0)
    if kind == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
        both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        config = transformers.BartConfig(vocab_size=37, d_model=8, **both)
        return transformers.BartForConditionalGeneration(config)
    if kind == "t5":
        config = transformers.T5Config(
            vocab_size=37, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2
        )
        return transformers.T5ForConditionalGeneration(config)
    config = transformers.GPT2Config(
        vocab_size=37, n_embd=8, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


class Tied(nn.Module):
    """A tied weight, a shared buffer, a frozen bias, an integer buffer and a 0-d parameter."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(19, 5)
        self.first = nn.Linear(5, 5)
        self.second = nn.Linear(5, 5)
        self.norm = nn.BatchNorm1d(5)
        self.head = nn.Linear(5, 19, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.second.bias.requires_grad_(False)
        self.register_buffer("mask", torch.rand(5))
        self.first.register_buffer("mask", self.mask)

    def forward(self, tokens):
        hidden = self.second(self.first(self.embed(tokens)).tanh() * self.mask)
        return self.head(self.norm(hidden)) * self.scale


def backward(model, step=0):
    model.zero_grad()
    tokens = torch.randint(19, (2, 12), generator=torch.Generator().manual_seed(step))
    inputs, targets = (row.to(next(model.parameters()).device) for row in tokens)
    nn.functional.cross_entropy(model(inputs), targets).backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()


def structure(model):
    return ts.ties(model), len(list(model.parameters())), len(list(model.buffers()))


def copied(named):
    return {name: tensor.detach().clone() for name, tensor in named.items()}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, equal_nan=True)
