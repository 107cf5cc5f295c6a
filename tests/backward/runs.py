"""One small model trained both ways: with backward, step and zero_grad, and inside backward."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import truestep as ts
from tests.sameness import assert_identical, contents


class Net(nn.Module):
    """It has a tied weight, a checkpointed block, a frozen bias, buffers and two heads."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.block = nn.Sequential(nn.Linear(6, 17), nn.GELU(), nn.Linear(17, 6))
        self.norm = nn.BatchNorm1d(6)
        self.heads = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.output = nn.Linear(6, 11)
        self.output.weight = self.embedding.weight
        self.output.bias.requires_grad_(False)
        self.never_used = nn.Parameter(torch.ones(3))

    def forward(self, number, head=None):
        tokens = torch.randint(11, (5,), generator=torch.Generator().manual_seed(number))
        x = self.embedding(tokens)
        x = x + checkpoint(self.block, x, use_reentrant=False)
        x = self.heads[number % 2 if head is None else head](self.norm(x))
        return nn.functional.cross_entropy(self.output(x).float(), tokens.roll(1))


def start(make, dtype=torch.float32):
    torch.manual_seed(0)
    model = Net().to(dtype)
    named = list(model.named_parameters())
    groups = [{"params": named[::2]}, {"params": named[1::2], "lr": 0.02}]
    return model, make(groups)


def plain_step(optimizer, loss, **options):
    loss.backward()
    optimizer.step(**options)
    optimizer.zero_grad()


def inside_step(optimizer, loss, **options):
    with ts.step_in_backward(optimizer, **options):
        loss.backward()


def options_of(optimizer):
    return [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]


def assert_same_runs(ours, plain):
    assert_identical(contents(ours[1]), contents(plain[1]))
    assert_identical(ours[0].state_dict(), plain[0].state_dict())
    assert repr(options_of(ours[1])) == repr(options_of(plain[1]))
    assert all(p.grad is None and type(p) is nn.Parameter for p in ours[0].parameters())
