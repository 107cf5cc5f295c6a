"""A small asymmetric training run, and exact comparison of everything in it."""

import copy
import signal
from contextlib import contextmanager

import torch
from torch import nn


class Net(nn.Module):
    """Four weights of one shape, a tie, a buffer and a parameter that never gets a gradient."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.embed = nn.Embedding(11, 5)
            self.a, self.b, self.c, self.d = (nn.Linear(5, 5) for _ in range(4))
            self.norm = nn.BatchNorm1d(5)
            self.head = nn.Linear(5, 11, bias=False)
            self.head.weight = self.embed.weight
            self.idle = nn.Parameter(torch.randn(3))

    def forward(self, tokens):
        hidden = self.norm(self.a(self.embed(tokens)).tanh())
        return self.head(self.d(self.c(self.b(hidden).tanh()).tanh()))


def train(model, optimizer, steps, *others):
    for step in steps:
        tokens = torch.randint(11, (9,), generator=torch.Generator().manual_seed(step))

        def closure(tokens=tokens):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens).float(), tokens.roll(1))
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        for other in others:
            other.step()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def make_run(seed=0, steps=0, build=adamw):
    model = Net(seed)
    optimizer = build(model)
    train(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer}


def state_by_name(run):
    state = run["optimizer"].state
    return {name: state[p] for name, p in run["model"].named_parameters() if state.get(p)}


def snapshot(run):
    return copy.deepcopy({key: thing.state_dict() for key, thing in run.items()})


def assert_identical(found, expected, path=""):
    """The same types, and the same bits."""
    assert type(found) is type(expected), f"{path}: {type(found)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        one, other = (
            t.detach().to_dense().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
            for t in (found, expected)
        )
        assert torch.equal(one, other), path
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_identical(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected)):
            assert_identical(*pair, f"{path}/{index}")
    else:
        assert repr(found) == repr(expected), path


@contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
